"""The per-epoch records of a run, and the choice of its best epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from detection.metrics.scoring import get_selection_metric

EpochRecord = dict[str, Any]  # an epoch's losses and metrics, as one line of metrics.jsonl
Callback = Callable[[EpochRecord], object]


@dataclass
class History:
    best_metric: str
    records: list[EpochRecord] = field(default_factory=list)
    timings: list[EpochRecord] = field(default_factory=list)  # separate, since they differ between identical runs
    initial_record: EpochRecord | None = None  # the metrics of a fine-tuning run's starting weights, as epoch 0

    @property
    def epoch_count(self) -> int:
        """The number of completed epochs."""
        return len(self.records)

    def get_best_epoch(self) -> int | None:
        """Return the epoch with the best `best_metric`: 0 for the starting weights, or None before any validation."""
        records = [self.initial_record, *self.records] if self.initial_record else self.records
        return self._find_best_epoch(records) if records else None

    def count_epochs_since_improvement(self) -> int:
        """Count the epochs after the best trained one, for early stopping. The starting weights are not compared."""
        return self.epoch_count - self._find_best_epoch(self.records)

    def _find_best_epoch(self, records: list[EpochRecord]) -> int:
        """Return the epoch of the best record. Ties go to the later epoch."""
        _, epoch = max((get_selection_metric(record, self.best_metric), record["epoch"]) for record in records)
        return epoch
