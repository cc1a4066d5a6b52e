"""What the loop needs from whatever supplies its samples."""

from typing import Any, NamedTuple, Protocol

from swift_rl.checkpoints.progress import Progress
from swift_rl.cluster.share import Share
from swift_rl.errors import SwiftRLError
from swift_rl.records import Sample


class Interrupted(Exception):
    """The run was asked to stop in the middle of a draw."""


class Collapse(SwiftRLError):
    """The samples show that training on is useless. Every rank raises this together."""


class Looping(Collapse):
    """An earlier checkpoint may be free of this."""


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    merit: float | None
    """The checkpoint with the highest reward, or the lowest loss, is the best."""


class Source(Protocol):
    """Every rank makes the same calls."""

    @property
    def can_evaluate(self) -> bool: ...

    def draw(self, progress: Progress) -> tuple[Share[Sample], dict[str, float]]:
        """The samples of one or more steps, which `Policy.prepare` has seen, and their metrics.

        Notes in `progress` where the source then stands.
        """

    def position(self) -> dict[str, Any]:
        """Where it stands, as in `Progress.prompts`. Rows that were drawn for later steps are under `queued`."""

    def go_to(self, progress: Progress) -> None:
        """Goes on from another place, and perhaps under other weights than their version suggests."""

    def evaluate(self, step: int) -> Evaluation | None: ...
