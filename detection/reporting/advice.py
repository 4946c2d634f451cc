"""Diagnostics of a training run: what limits the model, the evidence for it, and what to do next."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from detection.data import Dataset
from detection.metrics.schema import DetailedMetrics
from detection.metrics.scoring import get_metric
from detection.structures.boxes import compute_box_sizes

MIN_OBJECT_SIZE = 12  # pixels of the network input
MIN_OBJECTS_PER_CLASS = 50
MIN_EPOCHS_FOR_TREND = 4
MAX_LISTED_CLASSES = 5
MIN_GAIN = 0.02  # in mAP50; an error type with a lower gain gets advice only on other evidence
MAX_MISSED_FRACTION = 0.25  # of the objects, at the score threshold


class Advice(NamedTuple):
    title: str
    evidence: str
    recommendation: str  # with flags between backticks, which the report renders as code
    gain: float | None = None  # the increase in mAP50 from fixing this type of error alone, from MIN_GAIN


def generate_advice(
    metrics: DetailedMetrics,
    history: Sequence[Mapping[str, Any]],
    train_dataset: Dataset,
    input_scale: ArrayLike | None = None,
) -> list[Advice]:
    """Return the diagnostics that apply, given the validation `metrics` and the record of each epoch.

    The types of error come first, in descending order of gain. The diagnostics of the data and the schedule follow.

    `input_scale` is the number of network input pixels per original pixel: a scalar, one value per training image, or
    an (x, y) pair per training image.
    """
    error_checks = (
        _check_missed_objects,
        _check_class_confusion,
        _check_localization,
        _check_background,
        _check_duplicates,
    )
    error_advice = [advice for check in error_checks if (advice := check(metrics))]
    candidates = [
        *map(_omit_small_gain, sorted(error_advice, key=lambda advice: -(advice.gain or 0))),
        None if input_scale is None else _check_object_size(train_dataset, np.asarray(input_scale, float)),
        _check_convergence(history),
        _check_rare_classes(metrics, train_dataset),
    ]
    return [advice for advice in candidates if advice]


def _omit_small_gain(advice: Advice) -> Advice:
    """Remove the gain from advice that rests on evidence which mAP50 does not measure."""
    return advice if (advice.gain or 0) >= MIN_GAIN else advice._replace(gain=None)


def _check_object_size(train_dataset: Dataset, scale: np.ndarray) -> Advice | None:
    objects = train_dataset.get_objects()
    if not len(objects):
        return None
    scale = np.broadcast_to(scale[:, None] if scale.ndim == 1 else scale, (len(train_dataset), 2))
    object_sizes = np.sqrt((compute_box_sizes(objects.xyxy) * scale[objects.image_indices]).prod(1))
    lower_quartile = np.quantile(object_sizes, 0.25)
    if lower_quartile >= MIN_OBJECT_SIZE:
        return None
    input_size = np.median((train_dataset.sizes * scale).max(1))
    factor = np.clip(1.25 * MIN_OBJECT_SIZE / max(lower_quartile, 1), 1.25, 3)
    suggested_size = min(32 * math.ceil(input_size * factor / 32), 4096)
    return Advice(
        "Objects are too small for the input size",
        f"{np.mean(object_sizes < MIN_OBJECT_SIZE):.0%} of the training objects are smaller than {MIN_OBJECT_SIZE} "
        "pixels in the network input.",
        f"Train again with `--img-size {suggested_size}`, and allow more training time.",
    )


def _check_convergence(history: Sequence[Mapping[str, Any]]) -> Advice | None:
    epoch_count = len(history)
    train_longer = f"Train again with `--epochs {max(3 * epoch_count, 10)}`, or with three times the `--time-limit`."
    if epoch_count < MIN_EPOCHS_FOR_TREND:
        return Advice("The run was very short", f"Training ended after epoch {epoch_count}.", train_longer)
    has_coco_ap = all(get_metric(record, "coco_ap") is not None for record in history)
    title, key = ("mAP50-95", "coco_ap") if has_coco_ap else ("mAP50", "voc_map")
    values = np.array([get_metric(record, key) or 0 for record in history])
    best_index = int(values.argmax())
    final_value = values[-2:].max()
    min_change = max(0.01, 0.05 * values[best_index])
    if final_value < values[best_index] - min_change and history[-1]["loss"] < history[best_index]["loss"]:
        return Advice(
            "The model is overfitting",
            f"Validation {title} fell from {values[best_index]:.1%} at epoch {best_index + 1} to {values[-1]:.1%}, "
            "while the training loss kept decreasing.",
            f"Annotate more images. With the current dataset, `--epochs {best_index + 1}` is enough.",
        )
    gain = final_value - values[: 2 * epoch_count // 3].max()
    if gain > min_change:
        evidence = f"Validation {title} rose by {100 * gain:.1f} points in the last third of the run."
        return Advice("The model was still improving", evidence, train_longer)
    return None


def _check_rare_classes(metrics: DetailedMetrics, train_dataset: Dataset) -> Advice | None:
    class_names = train_dataset.class_names
    counts = np.bincount(train_dataset.get_objects().labels, minlength=len(class_names)).tolist()
    class_aps = {name: row["voc_ap"] for name, row in metrics["per_class"].items() if row["voc_ap"] is not None}
    rare_classes = sorted(
        (count, name)
        for name, count in zip(class_names, counts, strict=True)
        if count < MIN_OBJECTS_PER_CLASS and class_aps.get(name, 1) < 0.8
    )
    if not rare_classes:
        return None
    items = [f"{name} has {count} (AP50 {class_aps[name]:.0%})" for count, name in rare_classes[:MAX_LISTED_CLASSES]]
    if len(rare_classes) > MAX_LISTED_CLASSES:
        items.append(f"and {len(rare_classes) - MAX_LISTED_CLASSES:,} more classes")
    return Advice(
        "Some classes have too few objects",
        f"Training objects per class: {'; '.join(items)}.",
        f"Annotate at least {MIN_OBJECTS_PER_CLASS} objects of each, then pass this run's directory to `--init`.",
    )


def _check_missed_objects(metrics: DetailedMetrics) -> Advice | None:
    gain = _get_gain(metrics, "missed")
    missed_count = metrics["errors"]["missed"]
    object_count = metrics["counts"]["truths"]
    if gain < MIN_GAIN and missed_count <= MAX_MISSED_FRACTION * object_count:
        return None
    evidence = f"{missed_count:,} of {object_count:,} objects are missed at the score threshold."
    recommendation = "Train longer or with `--config accurate`, and annotate more objects like the missed ones below."
    small_counts = metrics["per_size"]["small"]["counts"]
    small_missed_count = small_counts["truths"] - small_counts["matched"]
    if 2 * small_missed_count > missed_count:
        evidence += (
            f" {small_missed_count / missed_count:.0%} of them are small (under 32 × 32 pixels), as are "
            f"{small_counts['truths'] / object_count:.0%} of all objects."
        )
        recommendation = "Train with a larger `--img-size` or with `--finest-stride 4`, and allow more training time."
    return Advice("Objects are missed", evidence, recommendation, gain)


def _check_background(metrics: DetailedMetrics) -> Advice | None:
    gain = _get_gain(metrics, "background")
    if gain < MIN_GAIN:
        return None
    return Advice(
        "Background is detected as objects",
        f"{metrics['errors']['background']:,} predictions above the score threshold overlap no annotated object.",
        "If the false positives below are real objects, find the missing annotations with `stratadet review`. "
        "Otherwise add training images of that background.",
        gain,
    )


def _check_duplicates(metrics: DetailedMetrics) -> Advice | None:
    gain = _get_gain(metrics, "duplicate")
    if gain < MIN_GAIN:
        return None
    return Advice(
        "Objects are detected twice",
        f"{metrics['errors']['duplicate']:,} predictions above the score threshold repeat another one's object.",
        "Train longer, or suppress more overlapping boxes with a lower `--nms-iou`.",
        gain,
    )


def _get_gain(metrics: DetailedMetrics, error_type: str) -> float:
    return metrics["error_gains"][error_type] or 0.0


def _check_class_confusion(metrics: DetailedMetrics) -> Advice | None:
    names = metrics["confusion"]["classes"]
    gain = _get_gain(metrics, "wrong_class")
    confusions = []
    for gt_label, predicted_label, count in metrics["confusion"]["cells"]:
        is_background = max(gt_label, predicted_label) == len(names)
        if is_background or gt_label == predicted_label:
            continue
        if gain >= MIN_GAIN or count >= max(5, 0.15 * metrics["per_class"][names[gt_label]]["counts"]["matched"]):
            confusions.append((count, names[gt_label], names[predicted_label]))
    if not confusions and gain < MIN_GAIN:
        return None
    items = [
        f"{gt_name} as {predicted_name} {count:,} times"
        for count, gt_name, predicted_name in sorted(confusions, reverse=True)[:MAX_LISTED_CLASSES]
    ]
    return Advice(
        "Classes are confused",
        f"The model classified {'; '.join(items)}." if items else "The wrong classes score below the threshold.",
        "Check their annotations in the images below. If one class mirrors the other, train with `--flip 0`.",
        gain,
    )


def _check_localization(metrics: DetailedMetrics) -> Advice | None:
    coco_metrics = metrics.get("coco", {})
    ap50 = coco_metrics.get("AP50") or 0
    ap75 = coco_metrics.get("AP75") or 0
    gain = _get_gain(metrics, "poorly_placed")
    if gain < MIN_GAIN and (ap50 < 0.3 or ap75 > 0.55 * ap50):
        return None
    return Advice(
        "Boxes are poorly localized",
        f"{metrics['errors']['poorly_placed']:,} predictions above the score threshold overlap an object too little to "
        f"match it. mAP is {ap50:.1%} at IoU 0.5, and {ap75:.1%} at IoU 0.75.",
        "Check in the images below whether the annotated boxes are tight. If they are, train with `--config accurate` "
        "or a larger `--img-size`.",
        gain,
    )
