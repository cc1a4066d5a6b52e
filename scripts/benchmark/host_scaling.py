"""The host's time and memory for one step on one rank, as the ranks grow and each one's share stays the same.

Everything that a rank does on the host runs as in training: tokenising, assigning, decoding, advantages, dealing,
packing, the loss, the metrics and the report. The engine, the rewards and the model are stand-ins that cost nothing.
All ranks first run as threads. Then one runs again alone, on a recording of what it received, and is measured; so the
figures leave out the time on the wire, and any waiting.

    python scripts/benchmark/host_scaling.py HuggingFaceTB/SmolLM2-135M-Instruct

A time is the least of several replays, and differs by up to a fifth between runs of the script. Memory is the peak of
Python's and NumPy's allocations. The script itself needs 8 GiB for 512 ranks.
"""

import argparse
import io
import json
import sys
import time
import tracemalloc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.benchmark.simulated_ranks import ReplayedRank, ThreadRank, on_ranks
from swift_rl.backends.backend import Loss, scores_by_sample
from swift_rl.backends.packing import Pack, PackBudget
from swift_rl.checkpoints.progress import Progress
from swift_rl.cluster.phases import Phases
from swift_rl.cluster.ranks import Ranks
from swift_rl.config import Config, ModelConfig, parse_args
from swift_rl.data import ChatTemplate, PromptStream, load_rows
from swift_rl.hub import resolve_model
from swift_rl.objectives.grpo import Grpo
from swift_rl.records import Completion, Sample, TokenScores
from swift_rl.reporting import Reporter
from swift_rl.trainers.loop import Loop
from swift_rl.trainers.policy import Policy
from swift_rl.trainers.recovery import Recovery
from swift_rl.trainers.rollouts import Rollouts
from swift_rl.trainers.sampler import Sampler
from swift_rl.trainers.verification import Verifier

_GROUP = 10
_LOGPROB = -1.0


class _Engine:
    """Writes random tokens, from half to one and a half times the mean length."""

    ranks, context_length, stop_token_ids, probed_engines = 1, 2**20, (), (0,)

    def __init__(self, tokens: int, vocabulary: int) -> None:
        self._tokens, self._vocabulary = tokens, vocabulary

    def turn(self, *, resync: bool = False) -> Any:
        return nullcontext(0)

    def generate(self, requests: Sequence[Any], *, on_finished: Any, **_: Any) -> list[Completion]:
        completions = []
        for index, request in enumerate(requests):
            random = np.random.default_rng(request.seed)
            length = int(self._tokens * random.uniform(0.5, 1.5))
            length = request.sampling.max_completion_length if request.sampling else length
            logprobs = np.full(length, _LOGPROB, np.float32) if request.logprobs else None
            completions.append(
                Completion(random.integers(self._vocabulary, size=length, dtype=np.int32), "stop", logprobs)
            )
            on_finished(index, completions[-1])
        return completions

    def take_metrics(self) -> dict[str, float]:
        return {}


class _Model:
    dtype, balancing, replay = torch.float32, None, None

    def __init__(self, ranks: Ranks) -> None:
        self.rank, self.ranks = ranks.rank, ranks.size
        self.optimizer = SimpleNamespace(steps_taken=0, step=lambda learning_rate: 1.0)
        self.optimizer_memory = SimpleNamespace(reloading=nullcontext)

    def score(self, packs: Sequence[Pack], *, reference: bool = False) -> dict[int, TokenScores]:
        return self.accumulate_gradients(packs, lambda samples, logprobs: logprobs)

    def accumulate_gradients(
        self, packs: Sequence[Pack], loss: Loss, distillation: None = None
    ) -> dict[int, TokenScores]:
        scores = {}
        for pack in packs:
            loss(pack.samples, (values := torch.full((2, len(pack.targets)), _LOGPROB))[0])
            scores |= scores_by_sample(values, pack.samples, pack.lengths)
        return scores


def _reward(samples: list[Sample]) -> None:
    for sample in samples:
        sample.rewards = np.array([len(sample.text) % 2], np.float64)


def make_loop(config: Config, template: ChatTemplate, rows: Any, ranks: Ranks, tokens: int, folder: Path) -> Loop:
    nothing: Any = lambda *_, **__: None  # noqa: E731
    watchdog: Any = SimpleNamespace(beat=nothing, phase=nullcontext, take_silences=dict)
    scoring = SimpleNamespace(add=nothing, finish=_reward)
    scorer: Any = SimpleNamespace(
        names=["parity"], weights=[1.0], runs_beside_engine=False, start=lambda *_: scoring, take_metrics=lambda _: {}
    )
    model: Any = _Model(ranks)
    engine: Any = _Engine(tokens, len(template.tokenizer))
    policy, phases = Policy(config, Grpo(config, scorer.names), model, PackBudget(16384), ranks), Phases(watchdog)
    sampler = Sampler(
        config,
        ranks,
        template,
        engine,
        Verifier(config, ranks, policy, engine),
        scorer,
        phases,
        nullcontext,
        bool,
        9,
        False,
    )
    prompts = PromptStream(rows, template, max_prompt_tokens=4096, truncation_strategy="delete", shuffle=True, seed=0)
    reporter = Reporter(config, folder, total_steps=9, first_step=1, console=io.StringIO()) if ranks.is_main else None
    source = Rollouts(config, prompts, None, sampler, policy, reporter)
    recovery = Recovery(config, source, policy, nothing, reporter, progress := Progress("", step=1), nothing)
    return Loop(config, ranks, source, policy, nothing, reporter, phases, progress, 9, bool, recovery)


def measure(model: Path, size: int, share: int, tokens: int, repeats: int = 5) -> dict[int, tuple[float, int]]:
    """For the first rank and the last: the fewest seconds that a step took, and the most bytes that it held."""
    with TemporaryDirectory() as scratch:
        data, words = Path(scratch, "rows.jsonl"), np.random.default_rng(0).integers(10**6, size=(4096, 40))
        questions = (" ".join(map(str, row[: 10 + row[0] % 30])) for row in words)
        data.write_text("".join(json.dumps({"query": question}) + "\n" for question in questions))
        flags = f"--rlhf_type grpo --model {model} --dataset {data} --reward_funcs format --report_to none"
        flags += f" --global_batch_size {size * share} --num_generations {_GROUP} --max_completion_length {2 * tokens}"
        config = parse_args(flags.split())
        template, rows = ChatTemplate.load(model, config.template), load_rows(config.data).train

        def loop_of(ranks: Ranks) -> Loop:
            return make_loop(config, template, rows, ranks, tokens, Path(scratch))

        def record(ranks: ThreadRank) -> list[Any] | None:
            ranks.recording = [] if ranks.rank in (0, size - 1) else None
            loop_of(ranks).step()
            return ranks.recording

        def replayed(rank: int, recording: list[Any], gauge: Callable[[Callable[[], None]], float]) -> float:
            return gauge(loop_of(ReplayedRank(rank, size, recording)).step)

        recordings = {rank: recording for rank, recording in enumerate(on_ranks(size, record)) if recording}
        return {
            rank: (min(replayed(rank, each, _seconds) for _ in range(repeats)), int(replayed(rank, each, _peak_bytes)))
            for rank, each in recordings.items()
        }


def _seconds(step: Callable[[], None]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def _peak_bytes(step: Callable[[], None]) -> int:
    """Of Python and NumPy. PyTorch's tensors, which hold only the rank's own tokens, do not count."""
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="only its tokenizer and template are used")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--share", type=int, default=50, help="completions for each rank")
    parser.add_argument("--tokens", type=int, default=2000, help="in a completion, on average")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = resolve_model(arguments.model, ModelConfig(), weights=False)
    for size in arguments.ranks:
        for rank, (seconds, peak) in measure(model, size, arguments.share, arguments.tokens).items():
            print(f"rank {rank:3} of {size:3}: {seconds * 1000:6.1f} ms, {peak / 2**20:5.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
