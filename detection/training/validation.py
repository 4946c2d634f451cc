"""Evaluating the EMA weights on the validation partition."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from detection.config import Config
from detection.data import Dataset
from detection.inference.checkpoint import Checkpoint
from detection.inference.predictor import DatasetPredictions
from detection.inference.torch_network import build_predictor
from detection.metrics.scoring import compute_metrics, get_metric, get_selection_metric
from detection.runtime.device import DeviceContext
from detection.training.autoconfig.device_profile import measure_validation_seconds
from detection.training.feature_cache import FeatureCache
from detection.training.history import EpochRecord, History
from detection.training.interruptions import StopRequest
from detection.training.kept_classes import drop_kept_classes, select_validation_model
from detection.training.run_directory import RunDirectory
from detection.training.sampler import select_stratified_subset
from detection.training.schedule import Schedule
from detection.training.train_step import TrainStep
from detection.utils import distributed

RECORDED_METRICS = (
    *("coco_ap", "voc_map", "voc07_map", "loc_err", "clf_err", "det_err"),
    *("loc_precision", "loc_recall", "det_precision", "det_recall", "threshold"),
)
# The first measurement is short and uses untrained weights, whose number of proposals is atypical.
REMEASURE_PROGRESS = 0.7
REMEASURE_FRACTION = 0.02  # of the validation images


class EvaluatedCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    predictions: DatasetPredictions
    metrics: Mapping[str, Any]


def get_evaluation_context(device_context: DeviceContext, config: Config) -> DeviceContext:
    """Return the context in which a run's reported metrics are computed: fp32, unless the user set --precision."""
    return replace(device_context, precision="fp32") if config.precision == "auto" else device_context


class Validator:
    """Validate each epoch, and evaluate the best one at the end of the run.

    An epoch's validation may be approximate: on a subset, in mixed precision or from cached features. The metrics that
    the run reports are always exact. `save_or_stop` is called after inference, which a stop request may have truncated.
    """

    def __init__(
        self,
        dataset: Dataset,
        train_step: TrainStep,
        history: History,
        stop: StopRequest,
        save_or_stop: Callable[[], None],
        batches_per_epoch: int,
    ) -> None:
        self.batches_per_epoch = batches_per_epoch
        self.dataset = dataset
        self.train_step = train_step
        self.history = history
        self.stop = stop
        self.save_or_stop = save_or_stop
        config = train_step.config
        self.subset = dataset
        if 0 < config.val_images < len(dataset):
            self.subset = dataset.select_images(select_stratified_subset(dataset, config.val_images))
        self.evaluation_context = get_evaluation_context(train_step.device_context, config)
        self.feature_cache: FeatureCache | None = None
        self.exact_predictions: dict[int, DatasetPredictions] = {}  # by epoch: this job's latest and best
        self.is_remeasured = False

    @property
    def is_exact(self) -> bool:
        """Whether an epoch's validation gives the metrics that the run reports."""
        is_same_precision = self.train_step.device_context == self.evaluation_context
        return self.subset is self.dataset and is_same_precision and not self.feature_cache

    def validate_epoch(self, epoch: int, is_last: bool = False) -> EpochRecord:
        """Return the metrics of the current EMA weights. Every rank must call this."""
        self.train_step.broadcast_ema_statistics()
        ema = select_validation_model(self.train_step.ema, self.dataset)
        best_epoch = self.history.get_best_epoch()
        # If this epoch is certain to be the best, one exact validation replaces an approximate and an exact one.
        is_only_candidate = is_last and best_epoch is None
        dataset = self.dataset if is_only_candidate else self.subset
        if is_only_candidate:
            predictor = build_predictor(ema, self.evaluation_context)
        elif self.feature_cache:
            predictor = self.feature_cache.build_predictor(ema, self.train_step.device_context)
        else:
            predictor = build_predictor(ema, self.train_step.device_context)
        predictions = predictor.predict_dataset(dataset, should_stop=lambda: bool(self.stop.signal))
        predictions = drop_kept_classes(predictions, dataset)
        self.save_or_stop()

        self.exact_predictions = {key: value for key, value in self.exact_predictions.items() if key == best_epoch}
        if is_only_candidate or self.is_exact:
            self.exact_predictions[epoch] = predictions
        metrics = compute_metrics(dataset, predictions.boxes, self.train_step.config.threshold, tuned_on="val")
        record: EpochRecord = {name: get_metric(metrics, name) for name in RECORDED_METRICS}
        record["images_unreadable"] = len(predictions.unreadable)
        return record

    def reserve_time(self, schedule: Schedule, min_image_count: int = 1) -> None:
        """Time inference on a few images, and tell `schedule` how long the remaining validations will take."""
        ema = select_validation_model(self.train_step.ema, self.dataset)
        seconds_per_image = measure_validation_seconds(ema, self.dataset, self.evaluation_context, min_image_count)
        if not self.history.records:
            schedule.validation_seconds = seconds_per_image * len(self.subset)
            schedule.first_candidate_batch = 0 if self.history.initial_record else self.batches_per_epoch
        if not self.is_exact:
            checkpoint_count = 2 if self.history.initial_record else 1
            schedule.final_evaluation_seconds = checkpoint_count * seconds_per_image * len(self.dataset)

    def update_reserved_time(self, schedule: Schedule) -> None:
        """Repeat the measurement of `reserve_time` once, late in a time-limited run and on more images."""
        if schedule.time_limit and not self.is_remeasured and REMEASURE_PROGRESS <= schedule.progress < 0.9:
            self.is_remeasured = True
            if not (self.is_exact and self.history.records):  # a real validation has not measured it already
                self.reserve_time(schedule, round(REMEASURE_FRACTION * len(self.dataset)))

    def evaluate_best_checkpoint(self, run_directory: RunDirectory) -> tuple[int, DatasetPredictions]:
        """Return the epoch of best.pt and its exact predictions, and store the threshold tuned on them in best.pt.

        An epoch that beat the starting weights only in an approximate validation is replaced by them.
        """
        has_initial = distributed.run_on_main_process(run_directory.initial_path.exists)
        best_epoch = self.history.get_best_epoch()
        if best_epoch in self.exact_predictions and not has_initial:
            return best_epoch, self.exact_predictions[best_epoch]
        best = distributed.run_on_main_process(lambda: Checkpoint.load(run_directory.best_path))
        if has_initial and best.epoch:
            initial = distributed.run_on_main_process(lambda: Checkpoint.load(run_directory.initial_path))
            candidates = [self._evaluate_checkpoint(checkpoint, with_coco=True) for checkpoint in (best, initial)]
            winner = max(candidates, key=lambda result: get_selection_metric(result.metrics, best.config.best_metric))
        else:
            winner = self._evaluate_checkpoint(best, with_coco=False)
        threshold = winner.metrics["threshold"]
        if winner.checkpoint is not best or threshold != best.threshold:
            updated = replace(winner.checkpoint, threshold=threshold)
            distributed.run_on_main_process(lambda: updated.save(run_directory.best_path))
        distributed.run_on_main_process(lambda: run_directory.initial_path.unlink(missing_ok=True))
        return winner.checkpoint.epoch, winner.predictions

    def _evaluate_checkpoint(self, checkpoint: Checkpoint, with_coco: bool) -> EvaluatedCheckpoint:
        model = select_validation_model(checkpoint.build_model(), self.dataset)
        model = self.evaluation_context.move_to_device(model).requires_grad_(False)
        predictions = build_predictor(model, self.evaluation_context).predict_dataset(self.dataset)
        predictions = drop_kept_classes(predictions, self.dataset)
        metrics = compute_metrics(self.dataset, predictions.boxes, checkpoint.config.threshold, with_coco=with_coco)
        return EvaluatedCheckpoint(checkpoint, predictions, metrics)
