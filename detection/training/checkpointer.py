"""Writing a run's checkpoints. Every rank calls these methods, and only the main process writes."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from detection.inference.checkpoint import Checkpoint
from detection.inference.provenance import STORED_METRIC_NAMES
from detection.training.history import EpochRecord
from detection.training.run_directory import RunDirectory
from detection.utils import distributed

MAX_SAVING_FRACTION = 0.03  # of the run's time, for saving last.pt after short epochs


class Checkpointer:
    """Save the EMA weights with the metadata of `checkpoint`. `get_state` returns what last.pt needs for a resume."""

    def __init__(
        self,
        run_directory: RunDirectory,
        checkpoint: Checkpoint,
        ema: nn.Module,
        get_state: Callable[[], dict[str, Any]],
    ) -> None:
        self.run_directory = run_directory
        self.checkpoint = checkpoint
        self.ema = ema
        self.get_state = get_state
        self.last_save_time = time.monotonic()
        self.last_save_seconds = 0.0

    @property
    def is_save_due(self) -> bool:
        """Whether last.pt is older than config.save_every, by this rank's clock."""
        return time.monotonic() - self.last_save_time > self.checkpoint.config.save_every

    @property
    def is_save_cheap(self) -> bool:
        """Whether saving last.pt now would stay within MAX_SAVING_FRACTION of the time, by this rank's clock."""
        return self.last_save_seconds <= MAX_SAVING_FRACTION * (time.monotonic() - self.last_save_time)

    def record_epoch(self, record: EpochRecord, is_best: bool) -> None:
        """Put the record's epoch, score threshold and metrics in later checkpoints, and write best.pt if `is_best`."""
        metrics = {name: float(record[name]) for name in STORED_METRIC_NAMES if record.get(name) is not None}
        self.checkpoint = replace(
            self.checkpoint, threshold=record["threshold"], epoch=record["epoch"], metrics=metrics
        )
        if is_best:
            self._save(self.run_directory.best_path)

    def save_initial(self) -> None:
        self._save(self.run_directory.initial_path)

    def save_last(self) -> None:
        start_time = time.monotonic()
        self._save(self.run_directory.last_path, self.get_state())
        self.last_save_time = time.monotonic()
        self.last_save_seconds = self.last_save_time - start_time

    def _save(self, path: Path, state: dict[str, Any] | None = None) -> None:
        checkpoint = replace(self.checkpoint, weights=self.ema.state_dict(), state=state)
        distributed.run_on_main_process(lambda: checkpoint.save(path))
