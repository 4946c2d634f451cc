"""Estimate the resize that maps ground-truth boxes onto predicted ones, by a Hough vote over pairs of boxes."""

from collections.abc import Iterator

import numpy as np

from detection.data.predictions.name_resolver import NameResolver
from detection.data.predictions.resizing import RESIZE_MODES, Resize
from detection.structures.boxes import compute_box_centers, compute_iou
from detection.structures.instances import Instances, concatenate_ranges
from detection.utils.errors import UserError

MAX_IMAGES = 200
MAX_PREDICTIONS_PER_IMAGE = 20
MAX_PAIRS = 100_000
BIN_WIDTH = 0.04  # of the logarithm of the size
MIN_VOTES = 4
MIN_VOTE_FRACTION = 0.03  # of the predictions that vote
MIN_VOTE_IOU = 0.6
ROUNDING_TOLERANCE = 0.02
LETTERBOX_IOU_TOLERANCE = 0.03  # a letterbox that only pads is itself a constant offset
DEFAULT_MAX_LONGER_SIDES = {800: 1333, 600: 1000}  # by shorter side, in the R-CNN and DETR code bases


def estimate_resizes(
    ground_truth: Instances, predictions: Instances, image_indices: np.ndarray, resolver: NameResolver
) -> Iterator[Resize]:
    """Yield candidate resizes, round sizes first within each mode.

    `predictions` are in descending score order within each image. `image_indices` has each image's dataset index.
    """
    is_top_ranked = rank_within_images(predictions) < MAX_PREDICTIONS_PER_IMAGE
    voting_rows = np.flatnonzero(is_top_ranked & (predictions.image_indices < MAX_IMAGES))
    gt_counts = ground_truth.counts_per_image[predictions.image_indices[voting_rows]]
    is_within_limit = gt_counts.cumsum() <= MAX_PAIRS
    voting_rows = voting_rows[is_within_limit]
    gt_counts = gt_counts[is_within_limit]

    # Pair each voting prediction with every object in its image.
    gt_rows = concatenate_ranges(ground_truth.offsets[predictions.image_indices[voting_rows]], gt_counts)
    gt_xyxy = ground_truth.xyxy[gt_rows]
    predicted_xyxy = predictions.xyxy[voting_rows.repeat(gt_counts)]
    min_votes = max(MIN_VOTES, MIN_VOTE_FRACTION * len(voting_rows))
    if len(gt_rows) < min_votes:
        return
    try:
        image_sizes = resolver.get_image_sizes(image_indices[ground_truth.image_indices[gt_rows]])
        modes = list(RESIZE_MODES)
    except UserError:
        image_sizes = np.ones((len(gt_rows), 2))
        modes = ["scale"]
    for mode in modes:
        size = _estimate_size(mode, gt_xyxy, predicted_xyxy, image_sizes, min_votes)
        if size is not None:
            yield from _iter_rounded_resizes(mode, size)


def rank_within_images(instances: Instances) -> np.ndarray:
    """Return each row's position within its image, from 0."""
    return np.arange(len(instances)) - instances.offsets[instances.image_indices]


def _estimate_size(
    mode: str, gt_xyxy: np.ndarray, predicted_xyxy: np.ndarray, image_sizes: np.ndarray, min_votes: float
) -> np.ndarray | None:
    """Return the size parameter of `mode` that most pairs of boxes imply, or None if too few agree.

    Every mode is linear in its size, so a pair's centers imply a size, and its widths and heights verify it.
    """
    unit_xyxy = Resize(mode, (1,)).apply_to_boxes(gt_xyxy, image_sizes)
    unit_centers = compute_box_centers(unit_xyxy)
    predicted_centers = compute_box_centers(predicted_xyxy)
    with np.errstate(divide="ignore", invalid="ignore"):
        if mode == "stretch":
            sizes = predicted_centers / unit_centers
        else:
            sizes = predicted_centers.sum(1, keepdims=True) / unit_centers.sum(1, keepdims=True)
        is_consistent = compute_iou(unit_xyxy * np.tile(sizes, 4 // sizes.shape[1]), predicted_xyxy) >= MIN_VOTE_IOU
    votes = np.flatnonzero(is_consistent & (sizes > 0).all(1))
    if len(votes) < min_votes:
        return None
    positions = np.log(sizes[votes]) / BIN_WIDTH
    bins, vote_counts = np.unique(positions.round(), axis=0, return_counts=True)
    inliers = votes[(abs(positions - bins[vote_counts.argmax()]) <= 1.5).all(1)]
    if len(inliers) < min_votes:
        return None
    size = np.median(sizes[inliers], axis=0)

    # If all objects lie in one region, a model's constant offset resembles a resize. So the resize must fit better.
    gt_xyxy = gt_xyxy[inliers]
    predicted_xyxy = predicted_xyxy[inliers]
    offset = np.median((predicted_xyxy - gt_xyxy).reshape(-1, 2, 2).mean(1), axis=0)
    shifted_iou = compute_iou(gt_xyxy + np.tile(offset, 2), predicted_xyxy).mean()
    resized_iou = compute_iou(unit_xyxy[inliers] * np.tile(size, 4 // len(size)), predicted_xyxy).mean()
    tolerance = LETTERBOX_IOU_TOLERANCE if mode == "letterbox" else 0
    return size if resized_iou > shifted_iou - tolerance else None


def _iter_rounded_resizes(mode: str, size: np.ndarray) -> Iterator[Resize]:
    """Yield a resize for each round value near `size`, the roundest first."""
    steps = (0.25, 0.05, 0.001) if mode == "scale" else (32, 100, 10, 1)
    rounded_sizes = [np.round(size / step) * step for step in steps]
    close_sizes = [rounded for rounded in rounded_sizes if abs(rounded / size - 1).max() <= ROUNDING_TOLERANCE]
    for rounded in dict.fromkeys(tuple(close_size.round(3).tolist()) for close_size in close_sizes):
        if mode == "shorter-side" and rounded[0] in DEFAULT_MAX_LONGER_SIDES:
            yield Resize(mode, (rounded[0], DEFAULT_MAX_LONGER_SIDES[rounded[0]]))
        yield Resize(mode, rounded)
