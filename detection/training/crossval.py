"""Cross-validation: one run per candidate and fold, then a refit of the best candidate, evaluated once on test."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detection.config import MAY_CHANGE_ON_RESUME, read_recipe
from detection.config.detectors import StrataConfig
from detection.config.options import DEFAULT_ARCH
from detection.config.recipes import Recipe
from detection.data import Dataset, Instances
from detection.data.predictions import write_coco_results
from detection.inference.checkpoint import Checkpoint
from detection.inference.loading import load
from detection.inference.model import Model
from detection.metrics.scoring import (
    Evaluation,
    MetricsDict,
    compute_mean_and_std,
    compute_metrics,
    get_metric,
    get_selection_metric,
)
from detection.models.vit import get_vit_options
from detection.partitions.partitions import Partitions
from detection.reporting.report import write_report
from detection.reporting.tables import METRIC_TITLES, format_options
from detection.training.autoconfig.initial_weights import has_bundled_network
from detection.training.configuration import (
    DEFAULT_RECIPES,
    LATER_PLANNED_OPTIONS,
    ConfigRequest,
    select_default_recipe,
)
from detection.training.interruptions import StopRequest
from detection.training.kept_classes import drop_kept_classes
from detection.training.run_directory import RunDirectory
from detection.training.schedule import MAX_TIMED_EPOCHS
from detection.training.start import create_initial_checkpoint, load_resume_checkpoint, require_no_earlier_result
from detection.training.trainer import Trainer
from detection.utils.errors import DivergenceError, UserError
from detection.utils.files import write_json
from detection.utils.log import log
from detection.utils.outputs import lock_directory

FORMAT_VERSION = 1
TRAINING_TIME_FRACTION = 0.975  # of a review's time limit; the rest is for ranking the label issues and the report
SINGLE_TIMED_EPOCH = {"epochs": 1, "epoch_repeats": MAX_TIMED_EPOCHS}  # ended by the time limit, and validated once


def build_search_request(output_directory: Path, recipe: Recipe, flags: Mapping[str, Any]) -> ConfigRequest:
    """Return the request for a search's runs. A started search keeps its recipe, detector and selection metric."""
    stored_runs = [read_recipe(str(path)) for path in sorted(output_directory.glob("candidate*-fold*/config.yaml"))]
    if not stored_runs:
        return ConfigRequest(recipe, flags)
    stored_options = stored_runs[0]
    request = ConfigRequest(recipe, flags)
    if request.has_default_recipe and "arch" not in flags:
        request = request.override_flags({"arch": stored_options["arch"]})
    if not request.inherits_options:
        request = ConfigRequest(_infer_stored_recipe(recipe, flags, stored_options), request.flags)
    if "best_metric" not in request.options:
        request = request.override_flags({"best_metric": stored_options["best_metric"]})
    if stored_options["arch"] == DEFAULT_ARCH:
        explicit_options = request.flags if request.inherits_options else request.options
        disabled_names = set().union(*map(_find_disabled_options, stored_runs)) - explicit_options.keys()
        if any(options.get("balance_classes") for options in stored_runs):  # folds near the rule's limit may differ
            disabled_names.discard("balance_classes")
        request = request.override_flags({name: LATER_PLANNED_OPTIONS[name] for name in disabled_names})
    return request


def _find_disabled_options(stored_options: Mapping[str, Any]) -> set[str]:
    """Return the LATER_PLANNED_OPTIONS that a run's config.yaml lacks, or disables although they apply to the run.

    The search's other runs must not enable them, to stay comparable. A resumed run stores missing ones as disabled.
    """
    if stored_options["arch"] != DEFAULT_ARCH:
        return set()
    is_applicable = {
        "pretrained": has_bundled_network(stored_options),
        "vit_adapter": bool(get_vit_options(stored_options.get("backbone", StrataConfig.backbone))),
        "balance_classes": True,
    }
    return {
        name
        for name in LATER_PLANNED_OPTIONS
        if name not in stored_options or (is_applicable[name] and not stored_options[name])
    }


def _infer_stored_recipe(recipe: Recipe, flags: Mapping[str, Any], stored_options: Mapping[str, Any]) -> Recipe:
    """Return the current name of the recipe that a search was started with, given the options of one of its runs.

    The default recipe depends on the device, and the recipes yolov2-NAME were once selected by NAME.
    """
    arch = stored_options["arch"]
    if arch not in (DEFAULT_ARCH, "yolov2"):
        return recipe
    prefix = "yolov2-" if arch == "yolov2" else ""
    if recipe in ("demo", *DEFAULT_RECIPES):
        return f"{prefix}{recipe}"
    if recipe is not None:
        return recipe
    fast_options = read_recipe(f"{prefix}fast")
    compared_names = fast_options.keys() - flags.keys() - {"grid_stride"}  # the plan replaces grid_stride=0
    if all(stored_options.get(name) == fast_options[name] for name in compared_names):
        return f"{prefix}fast"
    if flags.get("arch") == "yolov2":
        return None
    return f"{prefix}{select_default_recipe(flags)}"


@dataclass(frozen=True)
class CrossValidation:
    """A search in `output_directory`. Finished runs are skipped and stopped ones are resumed."""

    partitions: Partitions  # fold0, fold1, ... and test; with one fold or --init, also train
    request: ConfigRequest
    candidates: Sequence[Mapping[str, Any]]  # the options of each grid point
    output_directory: Path
    stop: StopRequest

    @property
    def tasks(self) -> list[tuple[int, str]]:
        """Every pair of a candidate index and a fold name, in the order of --task."""
        return [(index, fold) for index in range(len(self.candidates)) for fold in self.partitions.folds]

    def run_task(self, candidate_index: int, fold: str) -> MetricsDict | None:
        """Train one candidate with `fold` held out. Return the run's summary, or None if it diverged."""
        options = self.candidates[candidate_index]
        log.info(f"\n== {format_options(options)}, {fold}")
        run_directory = self._get_run_directory(candidate_index, fold)
        try:
            summary, _ = self._train(
                run_directory, self.request.override_flags(options), self.partitions.select_fold(fold)
            )
        except DivergenceError as error:
            log.info(f"Diverged: {error}")
            return None
        return summary

    def run_search(self) -> MetricsDict:
        """Run the unfinished tasks, refit and test the best candidate, and write and return the search's summary."""
        config = self.request.config
        fold_summaries = [
            [self.run_task(index, fold) for fold in self.partitions.folds] for index in range(len(self.candidates))
        ]
        metric = "coco_ap" if config.best_metric == "last" else config.best_metric  # "last" cannot rank candidates
        best_index = _select_best_candidate(fold_summaries, metric)
        held_out, predictions = self._collect_out_of_fold_predictions(best_index, {})
        out_of_fold_metrics = compute_metrics(held_out, predictions, config.threshold, tuned_on="val")
        best_epochs = [max(1, summary["best_epoch"]) for summary in fold_summaries[best_index] if summary]
        epoch_count = statistics.median_high(best_epochs)

        model = self._refit(best_index, epoch_count, out_of_fold_metrics["threshold"])
        test_images = self.partitions["test"]
        test_predictions = drop_kept_classes(model.predict_dataset(test_images), test_images)
        evaluation = Evaluation(
            test_images,
            test_predictions.boxes,
            model.checkpoint.threshold,
            tuned_on="val",
            groups=self.partitions.get_group_ids("test"),
        )
        # Only the weights that the refit started from can have been trained on test images.
        leaked_image_count = int(model.checkpoint.training_image_hashes.match_images(test_images).sum())
        summary: MetricsDict = {
            "format_version": FORMAT_VERSION,
            "metric": metric,
            "candidates": list(map(_summarize_candidate, self.candidates, fold_summaries, strict=True)),
            "best": dict(self.candidates[best_index]),
            "epochs": epoch_count,
            "out_of_fold": out_of_fold_metrics,
            "test": {
                **evaluation.metrics,
                "images_trained_on": leaked_image_count,
                "images_unreadable": len(test_predictions.unreadable),
            },
        }
        title = f"Cross-validation {self.output_directory.name}"
        report_path = self.output_directory / "report.html"
        write_report(report_path, title, {"test": evaluation}, {"test": summary["test"]}, search=summary)
        write_json(self.output_directory / "summary.json", summary)
        return summary

    def predict_out_of_fold(self, time_limit: float | None, start_time: float) -> tuple[Dataset, Instances]:
        """Train the first candidate on every fold. Return all folds' images and their out-of-fold predictions.

        The folds divide `time_limit`, counted from the `time.monotonic()` value `start_time`. A fold that was already
        started keeps its own limit.
        """
        folds = self.partitions.folds
        has_explicit_length = bool(self.request.options.keys() & {*SINGLE_TIMED_EPOCH, "patience"})
        predictions_by_fold = {}
        for index, fold in enumerate(folds):
            run_directory = self._get_run_directory(0, fold)
            fold_limit = None
            if run_directory.last_path.exists():
                fold_limit = Checkpoint.load(run_directory.last_path).config.time_limit
            elif time_limit:
                remaining_seconds = TRAINING_TIME_FRACTION * time_limit - (time.monotonic() - start_time)
                fold_limit = round(max(1, min(time_limit / len(folds), remaining_seconds / (len(folds) - index))), 1)
            flags: dict[str, Any] = {"time_limit": fold_limit}
            if fold_limit and not has_explicit_length:
                flags |= SINGLE_TIMED_EPOCH
            log.info(f"\n== {fold}")
            _, predictions_by_fold[fold] = self._train(
                run_directory, self.request.override_flags(flags), self.partitions.select_fold(fold)
            )
        return self._collect_out_of_fold_predictions(0, predictions_by_fold)

    def _collect_out_of_fold_predictions(
        self, candidate_index: int, known_predictions: Mapping[str, Instances | None]
    ) -> tuple[Dataset, Instances]:
        """Return all folds' images and their predictions, and write out_of_fold.json.

        A fold that is not in `known_predictions` is predicted by the run that held it out.
        """
        folds = self.partitions.folds
        fold_predictions = []
        for fold in folds:
            predictions = known_predictions.get(fold)
            if predictions is None:
                model = self._load_model(self._get_run_directory(candidate_index, fold))
                images = self.partitions[fold]
                predictions = drop_kept_classes(model.predict_dataset(images), images).boxes
            fold_predictions.append(predictions)
        dataset = self.partitions.dataset
        held_out = dataset.select_images(np.concatenate([dataset.partitions[fold] for fold in folds]))
        all_predictions = Instances.concatenate(fold_predictions)
        write_coco_results(self.output_directory / "out_of_fold.json", held_out, all_predictions)
        return held_out, all_predictions

    def _refit(self, candidate_index: int, epoch_count: int, threshold: float) -> Model:
        """Train a candidate on all images but test, with its first fold's plan so that an epoch is equivalent."""
        options = dict(self.candidates[candidate_index])
        run_directory = RunDirectory(self.output_directory / "refit")
        log.info(f"\n== {format_options(options)}, refit on all folds for {epoch_count} epochs")
        if run_directory.last_path.exists():
            # The stored threshold is kept, since its last digits depend on the device that computed it.
            threshold = Checkpoint.load(run_directory.last_path).config.threshold or 0.0
        else:
            first_fold_directory = self._get_run_directory(candidate_index, self.partitions.folds[0])
            fold_options = asdict(Checkpoint.load(first_fold_directory.path).config)
            options |= {name: value for name, value in fold_options.items() if name not in MAY_CHANGE_ON_RESUME}
        options |= {
            "epochs": epoch_count,
            "time_limit": None,
            "patience": None,
            "best_metric": "last",
            "threshold": threshold,
        }
        self._train(run_directory, self.request.override_flags(options), self.partitions.select_refit())
        return self._load_model(run_directory)

    def _train(
        self, run_directory: RunDirectory, request: ConfigRequest, partitions: Partitions
    ) -> tuple[MetricsDict, Instances | None]:
        """Start or resume a run. Return its summary, and its validation predictions unless it was already finished."""
        start_time = time.monotonic()
        run_directory.require_available(resume=True)
        # Locking creates the directory, so a new model is built first: an error then leaves nothing behind.
        checkpoint = None if run_directory.last_path.exists() else create_initial_checkpoint(partitions, request)
        with lock_directory(run_directory.path):
            if checkpoint is None or run_directory.last_path.exists():
                checkpoint = load_resume_checkpoint(run_directory, request)
                partitions.require_unchanged(checkpoint.data)
            else:
                require_no_earlier_result(run_directory, partitions)
            if run_directory.summary_path.exists():
                log.info("The run is already finished")
                return run_directory.read_summary(), None
            return Trainer(partitions, checkpoint, run_directory, start_time, self.stop).run()

    def _load_model(self, run_directory: RunDirectory) -> Model:
        config = self.request.config
        return load(run_directory.path, config.device, config.precision, workers=config.workers)

    def _get_run_directory(self, candidate_index: int, fold: str) -> RunDirectory:
        return RunDirectory(self.output_directory / f"candidate{candidate_index}-{fold}")


def _select_best_candidate(fold_summaries: Sequence[Sequence[MetricsDict | None]], metric: str) -> int:
    """Return the index of the candidate with the best mean `metric`, among those that diverged on no fold."""
    mean_metrics = {
        index: statistics.fmean(get_selection_metric(summary, metric) for summary in summaries if summary)
        for index, summaries in enumerate(fold_summaries)
        if all(summaries)
    }
    if not mean_metrics:
        raise UserError(
            "Every candidate diverged on at least one fold. Pass a lower --lr, or lower lr values in --grid."
        )
    return max(mean_metrics, key=mean_metrics.__getitem__)


def _summarize_candidate(options: Mapping[str, Any], summaries: Sequence[MetricsDict | None]) -> MetricsDict:
    """Return a candidate's metrics per fold (None for a diverged run), with their means and standard deviations."""
    keys = (*METRIC_TITLES, "threshold", "best_epoch")
    folds = [{key: get_metric(summary, key) for key in keys} if summary else None for summary in summaries]
    means = {}
    stds = {}
    for key in METRIC_TITLES:
        means[key], stds[key] = compute_mean_and_std([fold[key] if fold else None for fold in folds])
    return {"options": dict(options), "mean": means, "std": stds, "folds": folds}
