"""--skip_solved_prompts: a stream that draws a row less often while its groups teach nothing."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_rl.data.rows import Rows
from swift_rl.data.stream import PromptStream

_LONGEST_STREAK = 3
"""So that a row still comes up in one epoch of eight."""


class SolvedSkippingStream(PromptStream):
    """Each group in a row whose rewards were all equal halves the chance that its row is drawn in an epoch."""

    def __init__(self, rows: Rows, **options: Any) -> None:
        self._streaks = np.zeros(len(rows), np.uint8)
        super().__init__(rows, **options)
        self.skipped = 0

    def note(self, rows: NDArray[np.int64], were_alike: NDArray[np.bool_]) -> None:
        self._streaks[rows] = np.minimum(self._streaks[rows] + 1, _LONGEST_STREAK) * were_alike

    def chances(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """Of being drawn in an epoch."""
        return 0.5 ** self._streaks[rows].astype(float)

    def state_dict(self) -> dict[str, Any]:
        streaks = base64.b64encode(zlib.compress(self._streaks.tobytes(), 1)).decode()
        return super().state_dict() | {"streaks": streaks, "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.skipped, self._streaks[:] = state.get("skipped", 0), 0
        if "streaks" in state and state["rows"] == len(self):
            self._streaks[:] = np.frombuffer(zlib.decompress(base64.b64decode(state["streaks"])), np.uint8)

    def _start_epoch(self, epoch: int) -> None:
        super()._start_epoch(epoch)
        self._luck = np.random.default_rng([self._seed or 0, epoch, 2]).random(len(self))

    def _wanted(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        wanted = indices[self._luck[indices] < self.chances(indices)]
        self.skipped += len(indices) - len(wanted)
        return wanted
