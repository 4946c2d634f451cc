"""The outputs of the review command: the entries of suspects.json, and an HTML page with a crop of each issue."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detection.data import Dataset, Instances
from detection.metrics.label_issues import NO_ROW, LabelIssue
from detection.reporting.report import render_page
from detection.reporting.shapes import format_svg_outline
from detection.reporting.worst_images import encode_thumbnail, try_load_image
from detection.structures.boxes import convert_xywh_to_xyxy, convert_xyxy_to_xywh

MAX_CROPS = 120
MAX_CONTEXT_BOXES = 120  # other annotations drawn in one crop
CROP_SCALE = 2.2  # the size of a crop relative to the boxes in it
MIN_CROP_SIZE = 96  # pixels


def serialize_label_issue(issue: LabelIssue, dataset: Dataset, predictions: Instances) -> dict[str, Any]:
    """Return the issue's entry in suspects.json."""

    def get_class_and_box(instances: Instances, row: int) -> tuple[str | None, list[float] | None]:
        if row == NO_ROW:
            return None, None
        return dataset.class_names[instances.labels[row]], convert_xyxy_to_xywh(instances.xyxy[row]).round(2).tolist()

    gt_class, gt_box = get_class_and_box(dataset.boxes, issue.gt_row)
    predicted_class, predicted_box = get_class_and_box(predictions, issue.prediction_row)
    label_file = dataset.get_label_file(issue.image_index)
    return {
        "file_name": str(dataset.files[issue.image_index]),
        "label_file": os.path.relpath(label_file, dataset.root) if label_file else None,
        "kind": issue.issue_type,
        "bbox": gt_box or predicted_box,
        "score": round(issue.score, 4),
        "label": gt_class,
        "predicted": predicted_class,
        "predicted_bbox": predicted_box,
        "confidence": round(float(predictions.scores[issue.prediction_row]), 4) if predicted_box else None,
    }


def write_review_page(
    path: Path,
    dataset: Dataset,
    predictions: Instances,
    issues: Sequence[LabelIssue],
    entries: Sequence[dict[str, Any]],
    map50: float,
) -> None:
    """Write the page. `entries` holds `serialize_label_issue` of each issue, and `map50` is that of the predictions."""
    crops = [
        entry | _build_crop(dataset, predictions, issue, entry)
        for issue, entry in zip(issues[:MAX_CROPS], entries[:MAX_CROPS], strict=True)
    ]
    render_page(
        path,
        "review.html",
        root=dataset.root.resolve(),
        image_count=len(dataset),
        map50=map50,
        issue_counts=Counter(issue.issue_type for issue in issues),
        crops=crops,
    )


def _build_crop(dataset: Dataset, predictions: Instances, issue: LabelIssue, entry: dict[str, Any]) -> dict[str, Any]:
    """Return a square view around the issue (x, y, size), the image region in it, and the other boxes in it (xywh)."""
    corners = convert_xywh_to_xyxy([box for box in (entry["bbox"], entry["predicted_bbox"]) if box])
    top_left = corners[:, :2].min(0)
    bottom_right = corners[:, 2:].max(0)
    image = try_load_image(dataset, issue.image_index, None)
    image_size = dataset.sizes[issue.image_index]
    if not image_size.all():
        image_size = bottom_right if image is None else np.array(image.shape[1::-1])

    # The view stays inside the image along each axis where it fits, and is centered on the image otherwise.
    view_size = min(max(CROP_SCALE * (bottom_right - top_left).max(), MIN_CROP_SIZE), image_size.max())
    max_offset = image_size - view_size
    origin = (top_left + bottom_right - view_size) / 2
    origin = origin.clip(np.minimum(max_offset / 2, 0), np.maximum(max_offset, max_offset / 2))

    region = None
    if image is not None:
        scale = image.shape[1::-1] / image_size
        start = (origin * scale).clip(0).astype(int)
        end = np.ceil((origin + view_size) * scale).astype(int)
        crop = image[start[1] : end[1], start[0] : end[0]]
        region_xywh = np.append(start, crop.shape[1::-1]) / np.tile(scale, 2)
        region = encode_thumbnail(crop), *region_xywh.tolist()

    rows = dataset.boxes.get_image_slice(issue.image_index)
    other_boxes = dataset.boxes.xyxy[rows][np.arange(rows.start, rows.stop) != issue.gt_row]
    is_visible = ((other_boxes[:, :2] < origin + view_size) & (other_boxes[:, 2:] > origin)).all(1)
    size = tuple(image_size.tolist())
    return {
        "outline": "" if issue.gt_row == NO_ROW else format_svg_outline(dataset.boxes, issue.gt_row, size),
        "predicted_outline": (
            "" if issue.prediction_row == NO_ROW else format_svg_outline(predictions, issue.prediction_row, size)
        ),
        "view": [*origin.round(1).tolist(), round(float(view_size), 1)],
        "region": region,
        "other_boxes": convert_xyxy_to_xywh(other_boxes[is_visible][:MAX_CONTEXT_BOXES]).round(1).tolist(),
    }
