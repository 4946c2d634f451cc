"""A run's progress, by batches or by wall-clock time, and the learning rate as a function of it."""

import math
import time
from typing import Any

from detection.config.options import OptimConfig
from detection.utils import distributed

MIN_EPOCHS = 10
MAX_EPOCHS = 150
MAX_TIMED_EPOCHS = 1000
DEFAULT_WARMUP = {"onecycle": 0.3, "cosine": 0.05, "linear": 0.05}
INITIAL_LR_FACTOR = 0.04
FINAL_LR_FACTOR = 0.002
REPORT_SECONDS = 3.0  # reserved for the summary and the report
MIN_BATCH_TIME_GROWTH = 1.03  # per batch, so that the minimum follows a sample size that grows during the run
VALIDATION_TIME_MARGIN = 1.1


def compute_epoch_count(config: OptimConfig, image_count: int) -> int:
    """Return the number of epochs on `image_count` training images. With a time limit, it is an upper bound."""
    if config.epochs:
        return config.epochs
    if config.time_limit:
        return MAX_TIMED_EPOCHS
    return min(max(round(config.samples / (image_count * config.epoch_repeats)), MIN_EPOCHS), MAX_EPOCHS)


def compute_lr_factor(config: OptimConfig, progress: float) -> float:
    """Return the learning rate at `progress` as a fraction of its peak. The warmup is linear except for onecycle."""
    warmup = DEFAULT_WARMUP[config.sched] if config.warmup is None else config.warmup
    if progress < warmup:
        warmup_progress = progress / warmup
        factor = _compute_cosine_decay(1 - warmup_progress) if config.sched == "onecycle" else warmup_progress
        return INITIAL_LR_FACTOR + (1 - INITIAL_LR_FACTOR) * factor
    decay_progress = (progress - warmup) / (1 - warmup)
    factor = 1 - decay_progress if config.sched == "linear" else _compute_cosine_decay(decay_progress)
    return FINAL_LR_FACTOR + (1 - FINAL_LR_FACTOR) * factor


def _compute_cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class Schedule:
    """Track `progress` from 0 to 1: the fraction of `max_batches` or of `time_limit`, whichever is larger.

    `start_time` is a `time.monotonic()` value. All other times are seconds of run time, summed over the run's jobs.
    """

    def __init__(self, max_batches: int, time_limit: float | None, start_time: float) -> None:
        self.max_batches = max_batches
        self.time_limit = time_limit
        self.start_time = start_time
        self.validation_seconds: float | None = None  # of one epoch's validation
        self.final_evaluation_seconds = 0.0  # of evaluating the best epoch again, on all images and in fp32
        self.first_candidate_batch = 0  # a run that ends before this batch has one epoch, and validates only once
        self.first_batch_time = 0.0
        self.last_batch_time = 0.0
        self.min_batch_seconds = 0.0
        self.batch_count = 0
        self.progress = 0.0

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def advance(self) -> None:
        """Count one batch. Every rank must call this."""
        self.batch_count += 1
        now = self.get_elapsed_seconds()
        if self.batch_count == 1:  # its time is mostly start-up, which would skip the warmup and bias the estimates
            self.first_batch_time = now
        else:
            previous_minimum = MIN_BATCH_TIME_GROWTH * self.min_batch_seconds or math.inf
            self.min_batch_seconds = min(previous_minimum, now - self.last_batch_time)
        self.last_batch_time = now
        self._update_progress(now)

    def record_validation(self, seconds: float) -> None:
        """Record how long an epoch's validation took. Every rank must call this."""
        self.validation_seconds = seconds
        self._update_progress(self.get_elapsed_seconds())

    def estimate_remaining_seconds(self) -> float:
        return (self.get_elapsed_seconds() - self.first_batch_time) * (1 - self.progress) / self.progress

    def state_dict(self) -> dict[str, Any]:
        return {
            "validation_seconds": self.validation_seconds,
            "began": self.first_batch_time,
            "quickest_batch": self.min_batch_seconds,
            "done": self.batch_count,
            "progress": self.progress,
            "seconds": self.get_elapsed_seconds(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.validation_seconds = state["validation_seconds"]
        self.first_batch_time = state["began"]
        self.min_batch_seconds = state["quickest_batch"]
        self.batch_count = state["done"]
        self.progress = state["progress"]
        self.start_time -= state["seconds"]
        self.last_batch_time = state["seconds"]

    def _estimate_validation_seconds(self, remaining_seconds: float) -> float:
        """Return the time of the validations that follow the last batch."""
        durations = (self.validation_seconds or 0, self.final_evaluation_seconds)
        remaining_batch_count = self.first_candidate_batch - self.batch_count
        is_too_long = self.batch_count == 1 or remaining_batch_count * self.min_batch_seconds > remaining_seconds
        return max(durations) if remaining_batch_count > 0 and is_too_long else sum(durations)

    def _update_progress(self, now: float) -> None:
        time_progress = 0.0
        if self.time_limit is not None:
            validation_seconds = VALIDATION_TIME_MARGIN * self._estimate_validation_seconds(self.time_limit - now)
            available_seconds = self.time_limit - self.first_batch_time - validation_seconds - REPORT_SECONDS
            used_seconds = now + self.min_batch_seconds - self.first_batch_time  # the next batch must fit too
            local_progress = used_seconds / available_seconds if available_seconds > 0 else 1
            (time_progress,) = distributed.all_reduce_max(local_progress)
        if self.progress < 1:
            self.progress = min(1.0, max(self.batch_count / self.max_batches, time_progress))
