"""The running totals of the current epoch, and its progress display."""

import sys
import time
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from detection.training.schedule import Schedule
from detection.utils import distributed
from detection.utils.log import log

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"
LOG_INTERVAL_SECONDS = 60  # between progress lines, if stderr is not a terminal


class EpochMeter:
    """Accumulate an epoch's losses on the device, and measure its throughput."""

    def __init__(self, batches_per_epoch: int, batch_size: int, device: torch.device) -> None:
        self.batches_per_epoch = batches_per_epoch
        self.batch_size = batch_size
        self.device = device
        self.progress_bar: tqdm[Any] | None = None
        self.reset()

    def reset(self) -> None:
        self.loss_totals: dict[str, Tensor] = {}  # for each loss, the sum and the count of its finite values
        self.batch_count = 0
        self.training_seconds = 0.0
        self.undecodable_paths: set[str] = set()
        self.restart_timer()

    def restart_timer(self) -> None:
        """Exclude the time since the last batch from the throughput."""
        self.last_batch_time = time.monotonic()
        self.last_log_time = self.last_batch_time

    @property
    def images_per_second(self) -> float:
        return self.batch_count * self.batch_size / max(self.training_seconds, 1e-9)

    def update(self, losses: dict[str, Tensor], undecodable_paths: list[str]) -> None:
        """Add one batch."""
        for name, loss in losses.items():
            increment = torch.stack([loss.nan_to_num(0, 0, 0), loss.isfinite()])
            self.loss_totals[name] = self.loss_totals.get(name, 0) + increment
        self.batch_count += 1
        self.undecodable_paths.update(undecodable_paths)
        now = time.monotonic()
        self.training_seconds += now - self.last_batch_time
        self.last_batch_time = now

    def summarize_epoch(self) -> dict[str, Any]:
        """Return the mean losses and the image counts, and warn of skipped images. Every rank must call this."""
        self.close()
        undecodable_paths = self._gather_undecodable_paths()
        for path in undecodable_paths:
            log.warning(f"{path} cannot be decoded, and was skipped. Replace or remove it.")
        return {
            **{name: self._compute_mean_loss(name) for name in self.loss_totals},
            "images_trained": self.batch_count * self.batch_size,
            "images_skipped": len(undecodable_paths),
        }

    def show_progress(self, epoch: int, schedule: Schedule) -> None:
        """Update the progress bar, or without a terminal log a line every LOG_INTERVAL_SECONDS."""
        if not distributed.is_main_process():
            return
        remaining_seconds = schedule.estimate_remaining_seconds()
        status = (
            f"loss {self._compute_mean_loss('loss') or 0:.3f}, {self.images_per_second:.1f} images/s, "
            f"{tqdm.format_interval(remaining_seconds)} left"
        )
        total_batches = self.batches_per_epoch
        if schedule.time_limit:  # it may end the epoch early
            remaining_batches = int(remaining_seconds * self.images_per_second / self.batch_size)
            total_batches = min(total_batches, self.batch_count + remaining_batches)
        if sys.stderr.isatty():
            if self.progress_bar is None:
                self.progress_bar = tqdm(desc=f"epoch {epoch}", bar_format=BAR_FORMAT, leave=False)
            self.progress_bar.n = self.batch_count
            self.progress_bar.total = total_batches
            self.progress_bar.set_postfix_str(status)
        elif self.last_batch_time - self.last_log_time > LOG_INTERVAL_SECONDS:
            self.last_log_time = self.last_batch_time
            log.info(f"  epoch {epoch}, batch {self.batch_count}/{total_batches}: {status}")

    def close(self) -> None:
        """Remove the progress bar."""
        if self.progress_bar is not None:
            self.progress_bar.close()
            self.progress_bar = None

    def state_dict(self) -> dict[str, Any]:
        """Return the totals so far. Every rank must call this."""
        return {
            "sums": {name: totals.cpu() for name, totals in self.loss_totals.items()},
            "batches": self.batch_count,
            "seconds": self.training_seconds,
            "undecodable": self._gather_undecodable_paths(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_totals = {name: totals.to(self.device) for name, totals in state["sums"].items()}
        self.batch_count = state["batches"]
        self.training_seconds = state["seconds"]
        self.undecodable_paths = set(state["undecodable"])

    def _compute_mean_loss(self, name: str) -> float | None:
        total, count = self.loss_totals[name].tolist()
        return total / count if count else None

    def _gather_undecodable_paths(self) -> list[str]:
        return sorted(set().union(*distributed.all_gather(self.undecodable_paths)))
