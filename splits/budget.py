"""The stopping rule: a deterministic count of work, with a wall-clock time limit as a fallback."""

from time import monotonic


class Budget:
    """Counts work in ticks, which are the same on every machine. A tick takes about a microsecond on a recent core."""

    def __init__(self, time_limit: float, effort: float = 1.0) -> None:
        self.effort = effort  # multiplies the default tick limit
        self._deadline = monotonic() + time_limit
        self.spent_ticks = 0.0
        self.timed_out = False

    def get_remaining_seconds(self) -> float:
        return max(self._deadline - monotonic(), 0.0)

    def can_continue(self, tick_limit: float) -> bool:
        """Return whether `spent_ticks` is below `tick_limit` and time remains. Set `timed_out` if none does."""
        if self.spent_ticks >= tick_limit:
            return False
        self.timed_out = self.timed_out or not self.get_remaining_seconds()
        return not self.timed_out
