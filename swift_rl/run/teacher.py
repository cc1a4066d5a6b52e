"""Finds a run's teacher, and checks that it can be compared with the student."""

import logging
from dataclasses import replace
from pathlib import Path

from swift_rl.backends.layout import check_layout, teacher_layout
from swift_rl.backends.teacher import OwnWeights, TeacherFiles
from swift_rl.config import Config
from swift_rl.config.backends import zero_stage
from swift_rl.data.media import MEDIA_COLUMNS
from swift_rl.data.teachers_view import VIEW_COLUMNS
from swift_rl.data.tokenizer import load_tokenizer
from swift_rl.errors import UsageError
from swift_rl.models import Architecture, Model
from swift_rl.models.lora_start import LoraStart
from swift_rl.run.inputs import Inputs
from swift_rl.run.selection import describe_model, refuse_classifier

logger = logging.getLogger(__name__)


def check_teachers_rows(config: Config, inputs: Inputs) -> None:
    found = sorted(name for split in inputs.rows for name in split.column_names & VIEW_COLUMNS)
    if config.teacher.self_distill and not found:
        raise UsageError(
            "There is no teacher: give --teacher_model or --teacher_model_server. The student can teach itself only "
            "from rows that have a `teacher_prompt` or `teacher_images`"
        )
    if found and config.objective == "grpo" and config.teacher.teacher_kl_coef and not config.teacher.enabled:
        logger.warning("The rows' `%s` teaches nothing; for ms-swift 4.6's default, add --self_distill true", found[0])
    if found and config.teacher.enabled and config.conversation.enabled:
        raise UsageError(f"The rows have a `{found[0]}`, which needs rollouts of one turn")


def own_weights(config: Config, lora: LoraStart | None) -> OwnWeights | None:
    """If the teacher needs no weights but those that the student has."""
    if config.teacher.self_distill:
        return OwnWeights(without_adapter=False)
    is_base = lora and not lora.reference_adapter and config.teacher.teacher_model == config.model.model
    return OwnWeights(without_adapter=True) if is_base and zero_stage(config) < 3 else None


def describe_teacher(config: Config, inputs: Inputs, student: Model, folder: Path) -> TeacherFiles:
    backend = "megatron" if isinstance(student, Architecture) else "transformers"
    flags = replace(config.trainer, train_backend=backend)  # type: ignore[arg-type]
    refuse_classifier(folder)
    try:
        teacher = describe_model(replace(config, trainer=flags), folder)
        if isinstance(teacher, Architecture):
            check_layout(teacher_layout(config.parallel, teacher), teacher)
    except UsageError as error:
        raise UsageError(
            f"--teacher_model runs on the student's back end, {backend}, and in its layout: {error}"
        ) from error
    has_media = any(split.column_names & {*MEDIA_COLUMNS, "teacher_images"} for split in inputs.rows)
    if has_media and student.vision and not (teacher.vision and teacher.vision.kind is student.vision.kind):
        raise UsageError(
            f"The rows have media, which the teacher, a {teacher.model_type}, does not read as the student does"
        )
    _check_tokens(inputs.template.tokenizer.get_vocab(), set(inputs.template.tokenizer.get_added_vocab()), folder)
    return TeacherFiles(teacher, folder)


def _check_tokens(own: dict[str, int], added: set[str], folder: Path) -> None:
    theirs = load_tokenizer(folder).get_vocab()
    differing = sorted((token for token, id_ in own.items() if theirs.get(token) != id_), key=own.__getitem__)
    if words := [token for token in differing if token not in added]:
        raise UsageError(
            f"--teacher_model has another tokenizer: {words[0]!r} is {own[words[0]]} to the student, "
            f"and {theirs.get(words[0], 'unknown')} to the teacher"
        )
    if differing:
        logger.warning("The teacher does not know these tokens by the student's ids: %s", " ".join(differing[:8]))
