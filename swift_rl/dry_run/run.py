"""A dry run from start to finish."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from swift_rl.checkpoints.folder import find_checkpoint
from swift_rl.cluster.launch import node_ranks
from swift_rl.cluster.watchdog import Watchdog, cpu_time
from swift_rl.config import Config, ModelConfig
from swift_rl.data.demonstrations import Demonstration
from swift_rl.dry_run.page import Page, count
from swift_rl.environment import configure_libraries
from swift_rl.hub import resolve_model
from swift_rl.run.inputs import Inputs, read_inputs

logger = logging.getLogger(__name__)

_USUAL_GPU_GB = 80


class _SmallFiles:
    """Finds models without fetching their weights, and checks the weights only where there are any."""

    def __init__(self) -> None:
        self._from_hub: dict[str, Path] = {}

    def find(self, name: str, config: ModelConfig) -> Path:
        if Path(name).expanduser().is_dir():
            return resolve_model(name, config)
        if name not in self._from_hub:
            self._from_hub[name] = resolve_model(name, config, weights=False)
        return self._from_hub[name]

    def check_weights(self, folder: Path) -> None:
        from swift_rl.models import WeightReader

        if folder in self._from_hub.values():
            return
        if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
            WeightReader(folder)
        else:
            logger.warning("%s holds no weights, which the real run needs", folder)


def dry_run(config: Config, watchdog: Watchdog, ranks: int) -> int:
    """Prints the report, and returns the exit status: 1 if the job will not fit."""
    if os.environ.get("RANK", "0") != "0":  # Started by the user's own launcher.
        return 0
    configure_libraries()
    page, ours = Page(), logging.getLogger("swift_rl")
    ours.handlers, ours.propagate = [page], False
    ours.setLevel(logging.INFO)
    try:
        return _check(config, watchdog, ranks, page)
    finally:
        page.notes()  # They may explain an error.


def _check(config: Config, watchdog: Watchdog, ranks: int, page: Page) -> int:
    files = _SmallFiles()
    inputs = read_inputs(config, find_checkpoint(config.checkpoint), watchdog, files.find)
    with watchdog.phase("the dry run", gauge=cpu_time):
        status = _report(inputs, files, ranks, page)
        inputs.scorer.close()
    return status


def _report(inputs: Inputs, files: _SmallFiles, ranks: int, page: Page) -> int:
    import torch

    from swift_rl.dry_run import prompts, rewards, sizes
    from swift_rl.planning.forecast import gpu_of_size
    from swift_rl.planning.host_memory import host_problem, node_memory
    from swift_rl.run.job import prepare_job

    config, template, rows = inputs.config, inputs.template, inputs.rows
    job = prepare_job(inputs, on_gpu=True, find_model=files.find, check_weights=files.check_weights)
    inputs.scorer.models.outline(job.dtype)
    gigabytes, card = _card(config)
    forecast = job.forecast(ranks, gpu_of_size(gigabytes))
    page.section("Dry run", sizes.describe_model(job, forecast.context))
    page.section("Batches", sizes.describe_batches(job, forecast))
    page.section("Ranks", sizes.describe_ranks(forecast))

    prompt = job.prompts.take(1)[0]
    subject = f"as the model sees it ({prompt.id}, {count(len(prompt.token_ids), 'token')})"
    if isinstance(prompt, Demonstration):
        page.section(f"The first row, {subject}", prompts.describe_demonstration(prompt, template))
    else:
        page.section(f"The first prompt, {subject}", prompts.describe_prompt(prompt, template))
    for title, split in (("Prompts", rows.train), ("Validation prompts", rows.validation)):
        if split:
            survey = prompts.survey_rows(job, split)
            page.section(
                title,
                prompts.describe_survey(
                    survey, forecast.context, config.sampling.max_completion_length * (not config.reads_replies)
                ),
            )
            if split is rows.train:
                forecast = replace(forecast, more_lengths=survey.lengths)

    if inputs.scorer.names:
        page.section("Rewards, for made-up completions of the first prompt", rewards.try_rewards(inputs, prompt))
    for note in forecast.notes:
        logger.info("note: %s", note)
    page.notes()
    page.section(f"Memory of each GPU ({card})", sizes.describe_memory(forecast))
    local, available = node_ranks(), node_memory(config, is_node=torch.cuda.is_available())
    page.section(
        f"Host memory of a node with {count(local, 'rank')}, in GiB", sizes.describe_node(forecast, local, available)
    )
    page.section(*sizes.verdict(forecast, problem := host_problem(forecast, local, available)))
    return int(bool(forecast.estimate.shortfall or problem))


def _card(config: Config) -> tuple[float, str]:
    """The GPU's size, and where that figure comes from."""
    import torch

    if gigabytes := config.dry_run.gpu_memory_gb:
        return gigabytes, f"--gpu_memory_gb {gigabytes:g}"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        return card.total_memory / 2**30, f"this machine's {card.name}; --gpu_memory_gb names another size"
    return _USUAL_GPU_GB, f"assuming {_USUAL_GPU_GB} GB; --gpu_memory_gb names another size"
