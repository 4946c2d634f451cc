"""Metrics for predictions that are in memory: flat arrays, or batches of torchvision-style dicts."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detection.data import Dataset, Instances
from detection.metrics.schema import DetailedMetrics
from detection.metrics.scoring import Evaluation
from detection.utils.errors import UserError

Columns = Mapping[str, Any]
# The default value of each column. None marks a required column.
GT_COLUMNS = {"boxes": None, "labels": None, "area": np.nan, "iscrowd": 0, "difficult": 0}
PREDICTION_COLUMNS = {"boxes": None, "labels": None, "scores": None}


def score_arrays(
    predictions: Columns,
    truth: Columns,
    *,
    image_ids: Iterable[int | str] | None = None,
    class_names: Sequence[str] | Mapping[int, str] | None = None,
    score_threshold: float | None = None,
    **settings: Any,
) -> DetailedMetrics:
    """Compute the metrics of `evaluate --json` from columns with one row per box.

    Args:
        predictions: The columns `image_id`, `boxes` (xyxy in pixels), `labels` and `scores`.
        truth: The columns `image_id`, `boxes` and `labels`, and optionally `area`, `iscrowd` and `difficult`.
        image_ids: All images to evaluate. Pass it so that images without any box count too.
        class_names: A name for each label, as a list or a dict.
        score_threshold: The minimum score that counts in the error rates. By default, all predictions count.
        **settings: Keyword arguments of `Evaluation`, such as `iou_threshold`.
    """
    gt_columns = _validate_columns(truth, GT_COLUMNS, "truth")
    prediction_columns = _validate_columns(predictions, PREDICTION_COLUMNS, "predictions")
    gt_image_ids = _to_array(truth.get("image_id", []), object).tolist()
    prediction_image_ids = _to_array(predictions.get("image_id", []), object).tolist()
    if image_ids is None:
        image_ids = [*gt_image_ids, *prediction_image_ids]
    unique_ids = list(dict.fromkeys(image_ids))
    if not unique_ids:
        raise UserError("There are no images to evaluate. Add an 'image_id' column, or pass image_ids.")

    if class_names is None:
        labels = np.union1d(gt_columns["labels"], prediction_columns["labels"]).astype(int)
        class_names = {label: str(label) for label in labels}
    names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names))
    if len(set(names.values())) < len(names):
        raise UserError(
            "class_names has a duplicate name. Pass a dict from label to name, without placeholder classes."
        )

    ground_truth = _build_instances(gt_columns, gt_image_ids, unique_ids, list(names), "truth")
    detections = _build_instances(prediction_columns, prediction_image_ids, unique_ids, list(names), "predictions")
    dataset = Dataset(
        root=Path(),
        format="arrays",
        class_names=tuple(names.values()),
        class_ids=tuple(names),
        image_ids=np.array(unique_ids, object),
        files=np.array(unique_ids, str),
        sizes=np.zeros((len(unique_ids), 2), np.int64),
        boxes=ground_truth,
    )
    if score_threshold is None:
        score_threshold = float(detections.scores.min(initial=0))
    return Evaluation(dataset, detections, score_threshold, **settings).metrics


class Accumulator:
    """Collect batches and compute their metrics. `options` are keyword arguments of `score_arrays`."""

    def __init__(self, **options: Any) -> None:
        self.options = options
        self.reset()

    def reset(self) -> None:
        """Discard all batches."""
        self.predictions: dict[int | str, Columns] = {}
        self.targets: dict[int | str, Columns] = {}

    def update(self, predictions: Sequence[Columns], targets: Sequence[Columns]) -> None:
        """Add a batch, with one dict per image. A repeated `image_id`, as from a padding sampler, counts once."""
        if len(predictions) != len(targets):
            raise UserError(
                f"update() got {len(predictions)} predictions and {len(targets)} targets. Pass one of each per image."
            )
        for prediction, target in zip(predictions, targets, strict=True):
            image_id = _to_array(target.get("image_id", len(self.targets)), object).item()
            # Validate both before storing either, so that an error leaves the two dicts aligned.
            prediction = _validate_columns(prediction, PREDICTION_COLUMNS, f"the predictions for image {image_id!r}")
            target = _validate_columns(target, GT_COLUMNS, f"the target of image {image_id!r}")
            self.predictions[image_id] = prediction
            self.targets[image_id] = target

    def compute(self) -> DetailedMetrics:
        """Return the metrics of all batches since the last reset."""
        if not self.targets:
            raise UserError("There are no images to evaluate. Call update() before compute().")
        predictions = _concatenate_columns(self.predictions)
        return score_arrays(predictions, _concatenate_columns(self.targets), image_ids=self.targets, **self.options)


def _concatenate_columns(columns_by_image: Mapping[int | str, Columns]) -> Columns:
    parts = list(columns_by_image.values())
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    columns["image_id"] = np.array(list(columns_by_image), object).repeat([len(part["boxes"]) for part in parts])
    return columns


def _to_array(values: Any, dtype: type) -> np.ndarray:
    """Copy `values`. A tensor is converted through a list, which works for any device, dtype and autograd state."""
    return np.array(values.tolist() if hasattr(values, "detach") else values, dtype)


def _validate_columns(columns: Columns, defaults: Mapping[str, float | None], source: str) -> dict[str, np.ndarray]:
    """Return the columns as float arrays, with defaults filled in. `source` names the input in error messages."""
    arrays: dict[str, np.ndarray] = {}
    for name, default in defaults.items():
        if name not in columns:
            if default is None:
                raise UserError(f"There is no {name!r} column in {source}. Add it, with one row per box.")
            arrays[name] = np.full(len(arrays["boxes"]), default)
            continue
        values = _to_array(columns[name], float)
        shape = (values.size // 4, 4) if name == "boxes" else (len(arrays["boxes"]),)
        if values.shape != shape and (values.size or shape[0]):
            expected = "(N, 4), as xyxy" if name == "boxes" else f"{shape}, with one value per box"
            raise UserError(f"{name!r} in {source} has the shape {values.shape}. Pass the shape {expected}.")
        non_finite = np.argwhere(~np.isfinite(values))
        if len(non_finite) and name != "area":  # an area of NaN stands for the area of the box
            raise UserError(f"Row {non_finite[0, 0]} of {name!r} in {source} is NaN or infinite. Correct or remove it.")
        arrays[name] = values.reshape(shape)
    return arrays


def _build_instances(
    columns: Columns, row_image_ids: list, image_ids: list, labels: list[int], source: str
) -> Instances:
    def find_indices(values: list, known_values: list, parameter: str) -> list[int]:
        indices = {value: index for index, value in enumerate(known_values)}
        try:
            return [indices[value] for value in values]
        except KeyError as error:
            row = values.index(error.args[0])
            raise UserError(f"Row {row} of {source} has {error}, which is not in {parameter}. Add it there.") from None

    box_count = len(columns["boxes"])
    if len(row_image_ids) != box_count:
        raise UserError(
            f"'image_id' in {source} has {len(row_image_ids)} rows for {box_count} boxes. Pass one per box."
        )
    class_indices = find_indices(columns["labels"].tolist(), labels, "class_names")
    image_indices = find_indices(row_image_ids, image_ids, "image_ids")
    optional_columns = {
        "crowd" if name == "iscrowd" else name: values
        for name, values in columns.items()
        if name not in ("boxes", "labels")
    }
    return Instances.from_rows(len(image_ids), image_indices, columns["boxes"], class_indices, **optional_columns)
