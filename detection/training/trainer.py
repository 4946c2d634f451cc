"""The `Trainer`: one job of a run, from its starting checkpoint until the run finishes or is stopped."""

import signal
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from detection.data import Instances
from detection.inference.checkpoint import Checkpoint
from detection.metrics.scoring import MetricsDict
from detection.models.freezing import apply_freezing
from detection.partitions.partitions import Partitions
from detection.reporting.terminal import format_epoch_line
from detection.runtime.device import DeviceContext
from detection.training.autoconfig.planner import log_plan
from detection.training.batches import LoadedBatch, TrainingBatches, Transform
from detection.training.callbacks import open_loggers
from detection.training.checkpointer import Checkpointer
from detection.training.feature_cache import FeatureCache
from detection.training.history import Callback, EpochRecord, History
from detection.training.interruptions import StopRequest
from detection.training.loader import load_batches
from detection.training.meter import EpochMeter
from detection.training.run_directory import RunDirectory
from detection.training.schedule import Schedule, compute_epoch_count, compute_lr_factor
from detection.training.summary import SummaryBuilder
from detection.training.train_step import TrainStep, format_divergence_hint
from detection.training.validation import Validator
from detection.utils import distributed
from detection.utils.errors import DivergenceError, Stopped
from detection.utils.log import log

MIN_TIMED_BATCHES = 100  # a time-limited run with fewer batches gets a warning
GPU_LOGGING_INTERVAL = 10  # in batches, since reading the loss makes the host wait for the device


class Trainer:
    """Build the parts of a job from `checkpoint`, and run its epochs. Every rank has one.

    Args:
        checkpoint: a new run's initial checkpoint, or the last.pt to resume from.
        start_time: the `time.monotonic()` from which the time limit counts.
        stop: polled between optimizer steps. If its signal is set, the job saves last.pt and raises `Stopped`.
        transform: the user's function that is applied to each training image.
        callbacks: the user's functions that receive each epoch's record, on the main process.
    """

    def __init__(
        self,
        partitions: Partitions,
        checkpoint: Checkpoint,
        run_directory: RunDirectory,
        start_time: float,
        stop: StopRequest,
        transform: Transform | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        config = checkpoint.config
        # A resumed run keeps the intensity scaling that it started with.
        partitions = replace(partitions, dataset=replace(partitions.dataset, scaling=checkpoint.scaling))
        self.config = config
        self.checkpoint = checkpoint
        self.run_directory = run_directory
        self.stop = stop
        self.callbacks = callbacks
        self.device_context = DeviceContext.from_config(config)
        self.batches = TrainingBatches(partitions.train, config, transform)
        self.max_epochs = compute_epoch_count(config, len(partitions.train))
        self.schedule = Schedule(self.max_epochs * self.batches.batches_per_epoch, config.time_limit, start_time)
        self.history = History(config.best_metric)
        with self.device_context.activate():
            self.train_step = TrainStep(apply_freezing(checkpoint.build_model()), self.device_context)
            self.meter = EpochMeter(self.batches.batches_per_epoch, self.batches.batch_size, self.device_context.device)
            if checkpoint.state:
                self.load_state_dict(checkpoint.state)
            self.summary_builder = SummaryBuilder(partitions, checkpoint, self.train_step.ema.size())
        self.checkpointer = Checkpointer(run_directory, checkpoint, self.train_step.ema, self.state_dict)
        self.validator = Validator(
            partitions.val,
            self.train_step,
            self.history,
            stop,
            self._save_or_stop_if_due,
            self.batches.batches_per_epoch,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state from which a later job resumes exactly. Every rank must call this."""
        return {
            "learner": self.train_step.state_dict(),
            "schedule": self.schedule.state_dict(),
            "meter": self.meter.state_dict(),
            "history": self.history.records,
            "timings": self.history.timings,
            "initial_record": self.history.initial_record,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.train_step.load_state_dict(state["learner"])
        self.schedule.load_state_dict(state["schedule"])
        self.meter.load_state_dict(state["meter"])
        self.history.records = state["history"]
        self.history.timings = state["timings"]
        self.history.initial_record = state["initial_record"]

    def is_finished(self) -> bool:
        """Return whether the last epoch is validated, because the schedule has ended or by early stopping."""
        if self.meter.batch_count or not self.history.records:
            return False
        if self.schedule.progress >= 1:
            return True
        patience = self.config.patience
        return patience is not None and self.history.count_epochs_since_improvement() >= patience

    def run(self) -> tuple[MetricsDict, Instances]:
        """Train to the end of the run. Return its summary, and the best epoch's predictions on validation."""
        with self.device_context.activate(), ExitStack() as exit_stack:
            self._record_job_start()
            callbacks: list[Callback] = []
            if distributed.is_main_process():
                loggers = open_loggers(self.checkpoint, self.run_directory, self.history.records)
                callbacks.extend(exit_stack.enter_context(loggers))
                callbacks.extend(self.callbacks)
            batches = exit_stack.enter_context(closing(self._load_remaining_batches()))
            exit_stack.callback(self.meter.close)
            exit_stack.enter_context(self.stop.enable_polling())
            self._validate_starting_weights()
            if self.config.time_limit and not self.is_finished():
                self.validator.reserve_time(self.schedule)
            self._fit(batches, callbacks)
            return self._finish()

    def _fit(self, batches: Iterator[LoadedBatch], callbacks: Sequence[Callback]) -> None:
        while not self.is_finished():
            epoch = self.history.epoch_count + 1
            record = {"epoch": epoch, **self._train_one_epoch(epoch, batches)}
            validation_start_time = time.monotonic()
            record |= self.validator.validate_epoch(epoch, is_last=self.schedule.progress >= 1)
            self._record_epoch(record, time.monotonic() - validation_start_time)
            for callback in callbacks:
                callback(dict(record))
            self._save_or_stop_if_due()
            self.meter.restart_timer()

    def _train_one_epoch(self, epoch: int, batches: Iterator[LoadedBatch]) -> EpochRecord:
        logging_interval = 1 if self.device_context.device.type == "cpu" else GPU_LOGGING_INTERVAL
        while self.meter.batch_count < self.batches.batches_per_epoch and self.schedule.progress < 1:
            batch, undecodable_paths = next(batches)
            losses = self.train_step.run(batch, compute_lr_factor(self.config, self.schedule.progress))
            self.meter.update(losses, undecodable_paths)
            self.schedule.advance()
            self.validator.update_reserved_time(self.schedule)
            if self.meter.batch_count % logging_interval == 0:
                self.train_step.count_skipped_steps()  # raises if the run has diverged
                self.meter.show_progress(epoch, self.schedule)
            if self.train_step.is_between_steps:
                self._save_or_stop_if_due()
        record = self.meter.summarize_epoch()
        if record["loss"] is None:
            hint = format_divergence_hint(self.config, self.device_context)
            raise DivergenceError(f"The loss was NaN or infinite for every batch of epoch {epoch} {hint}")
        record["lr"] = self.config.lr * compute_lr_factor(self.config, self.schedule.progress)
        record["steps_skipped"] = self.train_step.count_skipped_steps()
        return record

    def _record_epoch(self, record: EpochRecord, validation_seconds: float) -> None:
        """Add a validated epoch to the history, the run directory and the log."""
        epoch = record["epoch"]
        timing = {
            "epoch": epoch,
            "seconds": self.schedule.get_elapsed_seconds(),
            "images_per_second": self.meter.images_per_second,
        }
        self.history.records.append(record)
        self.history.timings.append(timing)
        self.schedule.record_validation(validation_seconds)
        self.meter.reset()

        self.checkpointer.record_epoch(record, is_best=self.history.get_best_epoch() == epoch)
        self._write_history()
        (should_save,) = distributed.all_reduce_max(self.checkpointer.is_save_cheap or self.is_finished())
        if should_save:
            self.checkpointer.save_last()
        title = f"epoch {epoch}" if self.config.time_limit else f"epoch {epoch}/{self.max_epochs}"
        log.info(format_epoch_line(title, record | timing))

    def _save_or_stop_if_due(self) -> None:
        """Save last.pt if it is due, and save and raise `Stopped` on a stop request.

        Call this only between optimizer steps. Both flags are all-reduced, so all ranks act on the same step.
        """
        should_save, stop_signal = distributed.all_reduce_max(self.checkpointer.is_save_due, self.stop.signal)
        if should_save or stop_signal:
            self.checkpointer.save_last()
        if stop_signal and not self.is_finished():
            self.stop.signal = int(stop_signal)
            if stop_signal != signal.SIGINT:
                distributed.run_on_main_process(self.run_directory.requeue_path.touch)
            progress = f"after batch {self.schedule.batch_count}, saved as {self.run_directory.last_path}"
            raise Stopped(self.stop.signal, progress, self.run_directory.path)

    def _record_job_start(self) -> None:
        log_plan(self.checkpoint.plan)
        log.info(
            f"Model: {self.summary_builder.describe_model()}\n"
            f"Hardware: {self.device_context}\n"
            f"Run directory: {self.run_directory.path}"
        )
        if self.is_finished():
            log.info("The run is already finished")
        elif self.checkpoint.state:
            log.info(f"Resuming after batch {self.schedule.batch_count}")
        distributed.run_on_main_process(
            lambda: self.run_directory.record_job(
                self.config, self.checkpoint.split, self.checkpoint.data, str(self.device_context)
            )
        )
        self._write_history()

    def _write_history(self) -> None:
        history = self.history
        distributed.run_on_main_process(lambda: self.run_directory.write_history(history.records, history.timings))

    def _load_remaining_batches(self) -> Generator[LoadedBatch]:
        """Fill the image cache or the feature caches, and return a generator of the batches not yet trained on."""
        schedule = self.schedule
        batch_indices = range(schedule.batch_count, schedule.max_batches)
        if getattr(self.config, "cache_features", False):
            ema = self.train_step.ema
            cache = FeatureCache(ema, self.batches.dataset, self.device_context, with_flips=self.config.flip > 0)
            self.train_step.fused_model.backbone = cache
            self.validator.feature_cache = FeatureCache(ema, self.validator.subset, self.device_context)
            return cache.iter_batches(self.batches, batch_indices)
        if self.device_context.workers and not self.is_finished():
            self.batches.fill_cache(self.device_context.workers)
        requests = ((index, max(index / schedule.max_batches, schedule.progress)) for index in batch_indices)
        return load_batches(self.batches, requests, self.device_context)

    def _validate_starting_weights(self) -> None:
        """Make a fine-tuning run's starting weights its first best.pt, so that it never ends with a worse model."""
        has_baseline = self.checkpoint.shared_class_count and self.config.best_metric != "last"
        if not has_baseline or self.schedule.batch_count or self.history.initial_record:
            return
        record = {"epoch": 0, **self.validator.validate_epoch(0)}
        self.history.initial_record = record
        self.checkpointer.record_epoch(record, is_best=True)
        if not self.validator.is_exact:
            self.checkpointer.save_initial()
        log.info(f"starting weights  mAP50-95 {record['coco_ap'] or 0:.2%}  mAP50 {record['voc_map'] or 0:.2%}")

    def _finish(self) -> tuple[MetricsDict, Instances]:
        """Evaluate the best epoch, and write the report and summary.json."""
        config = self.config
        batch_count = self.schedule.batch_count
        if config.time_limit and batch_count < min(MIN_TIMED_BATCHES, self.schedule.max_batches):
            log.warning(
                f"--time-limit {config.time_limit:g} allowed only {batch_count} batches, so the model is "
                "undertrained. The limit includes the evaluation of all "
                f"{len(self.validator.dataset):,} validation images. Raise it."
            )
        best_epoch, predictions = self.validator.evaluate_best_checkpoint(self.run_directory)
        if best_epoch == 0:
            log.warning(f"no epoch beat the starting weights in {config.best_metric}, so best.pt holds those weights.")
        summary = self.summary_builder.build_summary(predictions, best_epoch, self.history.epoch_count)
        if distributed.is_main_process():
            self.summary_builder.write_report(self.run_directory, summary, predictions.boxes, self.history.records)
            self.run_directory.write_summary(summary)
        return summary, predictions.boxes
