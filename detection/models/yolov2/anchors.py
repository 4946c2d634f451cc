"""Selection of the anchors and the grid stride. Sizes are N × (width, height), in pixels of the network's input."""

from typing import Literal

import numpy as np

from detection.config.detectors import YoloConfig

# Darknet's five anchors for VOC, as fractions of the image size.
PAPER_ANCHORS = np.c_[[1.3221, 3.19275, 5.05587, 9.47112, 11.2364], [1.73145, 4.00944, 8.09892, 4.84053, 10.0071]] / 13
MIN_IOU_GAIN = 0.05  # in mean IoU with the nearest anchor, for fitted anchors to replace the paper's
MAX_FITTED_BOXES = 20_000
ANCHOR_COUNTS = {32: 5, 16: 6, 8: 8}  # by the finest stride
MAX_ANCHOR_CELLS = 6
KMEANS_ITERATIONS = 30


def assign_anchor_strides(anchors: list[list[float]], finest_stride: int) -> list[int]:
    """Return, for each anchor, the finest stride at which it spans at most MAX_ANCHOR_CELLS cells, or else 32."""
    fine_strides = [stride for stride in (8, 16) if stride >= finest_stride]
    sides = np.sqrt(np.prod(anchors, 1))
    return [next((stride for stride in fine_strides if side <= MAX_ANCHOR_CELLS * stride), 32) for side in sides]


def choose_anchors(config: YoloConfig, box_sizes: np.ndarray) -> np.ndarray:
    """Return k-means anchors or the paper's, according to `config.anchors`."""
    box_sizes = box_sizes[:: len(box_sizes) // MAX_FITTED_BOXES + 1]
    fitted_anchors = fit_anchors(box_sizes, ANCHOR_COUNTS[config.grid_stride])
    paper_anchors = PAPER_ANCHORS * config.input_size
    if config.anchors == "fit" or len(fitted_anchors) != len(paper_anchors):
        return fitted_anchors
    fitted_iou = compute_shape_iou(box_sizes, fitted_anchors).max(1).mean()
    paper_iou = compute_shape_iou(box_sizes, paper_anchors).max(1).mean()
    return fitted_anchors if config.anchors == "auto" and fitted_iou - paper_iou > MIN_IOU_GAIN else paper_anchors


def choose_grid_stride(box_sizes: np.ndarray, labels: np.ndarray) -> Literal[8, 16]:
    """Return 16 if the median object of every class spans two such cells, else 8. mAP weights all classes equally."""
    return 16 if measure_smallest_class(box_sizes, labels) >= 2 * 16 else 8


def measure_smallest_class(box_sizes: np.ndarray, labels: np.ndarray) -> float:
    """Return the minimum over the classes of the median square root of the box area."""
    sides = np.sqrt(box_sizes.prod(1))
    return float(min(np.median(sides[labels == label]) for label in np.unique(labels)))


def fit_anchors(box_sizes: np.ndarray, anchor_count: int) -> np.ndarray:
    """Run k-means with 1 − IoU as the distance. It starts from quantiles of the area, so it needs no seed."""
    sorted_sizes = box_sizes[np.argsort(box_sizes.prod(1), kind="stable")]
    anchors = sorted_sizes[((np.arange(anchor_count) + 0.5) / anchor_count * len(box_sizes)).astype(int)]
    for _ in range(KMEANS_ITERATIONS):
        nearest_anchors = compute_shape_iou(box_sizes, anchors).argmax(1)
        for anchor_index in np.unique(nearest_anchors):
            anchors[anchor_index] = box_sizes[nearest_anchors == anchor_index].mean(0)
    return anchors[np.argsort(anchors.prod(1))]


def compute_shape_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the IoU of each box with each anchor when their centers coincide, as boxes × anchors."""
    intersection = np.minimum(box_sizes[:, None], anchors).prod(2)
    return intersection / (box_sizes.prod(1)[:, None] + anchors.prod(1) - intersection)
