"""The images with the most errors, with the boxes that the report draws on them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from detection.data import Dataset
from detection.metrics.scoring import Evaluation
from detection.reporting.shapes import format_svg_outline
from detection.structures.boxes import compute_box_sizes
from detection.utils.errors import UserError

MAX_IMAGES = 12
MAX_BOXES_PER_OUTCOME = 100  # in one image; those with the highest scores are drawn
THUMBNAIL_SIZE = 480  # pixels


class OverlayBox(NamedTuple):
    outcome: str
    xywh: list[float]
    caption: str
    outline: str  # SVG path data, which replaces the rectangle unless it is empty


class ImageOverlay(NamedTuple):
    file_name: str
    size: tuple[int, int]  # width and height, in the coordinates of the boxes
    jpeg_base64: str | None  # None if the image cannot be read
    outcome_counts: dict[str, int]
    boxes: list[OverlayBox]


def find_worst_images(evaluation: Evaluation) -> list[ImageOverlay]:
    """Return the images with the most objects and predictions that are not in a correct pair."""
    gt_counts, prediction_counts, _, correct_counts = evaluation.outcomes.count_per_image()
    error_counts = gt_counts + prediction_counts - 2 * correct_counts
    image_indices = np.argsort(-error_counts, kind="stable")[:MAX_IMAGES]
    return [_build_overlay(evaluation, index) for index in image_indices.tolist() if error_counts[index]]


def try_load_image(dataset: Dataset, image_index: int, min_side: int | None) -> np.ndarray | None:
    """Return the image, or None if it is missing or corrupt. A report then draws the boxes on a blank background."""
    try:
        return dataset.load_image(image_index, min_side)
    except UserError:
        return None


def encode_thumbnail(image: np.ndarray) -> str:
    """Return the RGB image as a base64 JPEG of at most THUMBNAIL_SIZE pixels per side."""
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=70)
    return base64.b64encode(buffer.getvalue()).decode()


def _build_overlay(evaluation: Evaluation, image_index: int) -> ImageOverlay:
    dataset = evaluation.dataset
    ground_truth = evaluation.outcomes.ground_truth
    predictions = evaluation.outcomes.predictions
    # In drawing order. Each name is also a class in report.css, with a hyphen for the space.
    selections = {
        "false positive": (predictions, ~predictions.is_matched),
        "ground truth": (ground_truth, ground_truth.is_matched),
        "false negative": (ground_truth, ~ground_truth.is_matched),
        "wrong class": (predictions, predictions.is_matched & ~predictions.is_correct),
        "true positive": (predictions, predictions.is_correct),
    }
    outcome_counts = {}
    boxes = []
    max_coordinates = np.ones(2)
    for outcome, (side, mask) in selections.items():
        instances = side.instances
        image_rows = instances.get_image_slice(image_index)
        rows = image_rows.start + np.flatnonzero(mask[image_rows])
        outcome_counts[outcome] = len(rows)
        for row in rows[np.argsort(-instances.scores[rows], kind="stable")[:MAX_BOXES_PER_OUTCOME]]:
            xyxy = instances.xyxy[row]
            caption = dataset.class_names[instances.labels[row]]
            if side is predictions:
                caption += f" {instances.scores[row]:.2f}"
            xywh = np.append(xyxy[:2], compute_box_sizes(xyxy).clip(0))
            outline = format_svg_outline(instances, row, tuple(dataset.sizes[image_index].tolist()))
            boxes.append(OverlayBox(outcome, xywh.round(1).tolist(), caption, outline))
            max_coordinates = np.maximum(max_coordinates, xyxy[2:])

    # If the annotations give no image size, only the full-resolution image does.
    has_size = dataset.sizes[image_index].all()
    image = try_load_image(dataset, image_index, THUMBNAIL_SIZE if has_size else None)
    if has_size:
        width, height = dataset.sizes[image_index]
    elif image is not None:
        height, width = image.shape[:2]
    else:
        width, height = max_coordinates
    jpeg_base64 = None if image is None else encode_thumbnail(image)
    return ImageOverlay(str(dataset.files[image_index]), (int(width), int(height)), jpeg_base64, outcome_counts, boxes)
