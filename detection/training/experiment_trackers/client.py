"""The interface that each experiment tracker implements."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

DEFAULT_PROJECT = "stratadet"
JobStatus = Literal["finished", "stopped", "failed"]


class RunDescription(NamedTuple):
    directory: Path  # absolute
    options: Mapping[str, Any]
    plan: Sequence[str]


class TrackerClient(Protocol):
    """Any method may block or raise, and may be called again after it has raised."""

    def start_run(self, run_id: str | None, description: RunDescription) -> str:
        """Continue the run `run_id`, or create a run if there is none. Return its id."""
        ...

    def log_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None: ...

    def log_results(self, metrics: Mapping[str, float], paths: Sequence[Path]) -> None:
        """Log the metrics of the best checkpoint, and upload the files."""
        ...

    def end_run(self, status: JobStatus) -> None: ...
