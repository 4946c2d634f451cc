"""The rule for horizontal flips: they are disabled if there is any evidence that flipping changes an object's class."""

import re
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from detection.data import Dataset, Instances
from detection.models.planning import Plan, get_training_objects
from detection.transforms.geometry import resize_image
from detection.utils.errors import UserError

DIRECTION_WORDS = re.compile(
    r"left(?!over)|(?<![bfw])(?<!up)(?<!copy)right|clockwise|links|rechts|gauche|droit|izquierd|derech|esquerd|direit|左|右"
    r"|(?<![a-z])(l|r|lh|rh|cw|ccw|east|west)(?![a-z])"
)
CAMEL_CASE_SUFFIX = re.compile("(?<=[a-z])(?=[A-Z](?![A-Za-z]))")  # splits handR into two words

# Objects are compared by histograms of oriented gradients (HOG) of their thumbnails.
THUMBNAIL_SIDE = 32
HOG_CELL_SIDE = 8
HOG_BINS = 8
HOG_LENGTH = (THUMBNAIL_SIDE // HOG_CELL_SIDE) ** 2 * HOG_BINS

MIN_OBJECTS_PER_CLASS = 6
MAX_OBJECTS_PER_CLASS = 40
MAX_OBJECTS = 4000  # all pairs are compared
MAX_IMAGES = 900
MAX_DECODED_PIXELS = 1e9  # about ten seconds of decoding
MIN_MAJORITY = 0.85
MIN_Z_SCORE = 3.0
MIN_CENTER_OFFSET = 0.06  # as a fraction of the image width


class ObjectFeatures(NamedTuple):
    """The HOG features (N × HOG_LENGTH) of a sample of objects and of their mirror images."""

    original: np.ndarray
    flipped: np.ndarray
    labels: np.ndarray
    image_indices: np.ndarray


def plan_flips(plan: Plan) -> None:
    if "flip" in plan.given:
        return
    evidence = find_flip_asymmetry(plan.training)
    if evidence:
        plan.choose(f"{evidence}, so a horizontal flip might change an object's class", flip=0.0)
    else:
        plan.choose("no class depends on left and right in its name, position or appearance", flip=0.5)


def find_flip_asymmetry(dataset: Dataset) -> str | None:
    """Describe the first evidence that a class may depend on left and right, or return None if there is none."""
    objects, normalized_boxes = get_training_objects(dataset)
    names = dataset.class_names
    class_counts = np.bincount(objects.labels)
    for label in np.flatnonzero(class_counts):
        if DIRECTION_WORDS.search(CAMEL_CASE_SUFFIX.sub(" ", names[label]).lower()):
            return f"the class name {names[label]!r} contains a direction"
    if np.count_nonzero(class_counts) > 1 and np.median(class_counts[class_counts > 0]) < MIN_OBJECTS_PER_CLASS:
        return f"most classes have fewer than {MIN_OBJECTS_PER_CLASS} objects, too few to test for left-right symmetry"
    if pair := _find_left_right_pair(objects, normalized_boxes[:, [0, 2]].mean(1)):
        return f"{names[pair[0]]!r} is nearly always to the left of {names[pair[1]]!r}"
    features = _extract_object_features(dataset, objects, normalized_boxes)
    asymmetric_label = _find_asymmetric_class(features)
    if asymmetric_label is not None:
        return f"nearly all objects of {names[asymmetric_label]!r} face the same direction"
    if pair := _find_mirrored_pair(features):
        return f"{names[pair[0]]!r} looks like the mirror image of {names[pair[1]]!r}"
    return None


def _find_left_right_pair(objects: Instances, center_x: np.ndarray) -> tuple[int, int] | None:
    """Find a class that is nearly always left of the center and one that is right of it, as with numbered teeth.

    The center is first that of the image, and then the mean position of the image's objects.
    """
    labels = objects.labels
    image_indices = objects.image_indices
    mean_x = np.bincount(image_indices, center_x) / np.bincount(image_indices).clip(1)
    for offsets in (center_x - 0.5, center_x - mean_x[image_indices]):
        left_counts = np.bincount(labels, -offsets > MIN_CENTER_OFFSET / 4)
        right_counts = np.bincount(labels, offsets > MIN_CENTER_OFFSET / 4)
        total_counts = left_counts + right_counts
        is_off_center = np.abs(np.bincount(labels, offsets)) > MIN_CENTER_OFFSET * total_counts
        left_labels = np.flatnonzero(is_off_center & _is_significant_majority(left_counts, total_counts))
        right_labels = np.flatnonzero(is_off_center & _is_significant_majority(right_counts, total_counts))
        if len(left_labels) and len(right_labels):
            return int(left_labels[0]), int(right_labels[0])
    return None


def _find_asymmetric_class(features: ObjectFeatures) -> int | None:
    """Find a class whose objects nearly all differ from their mirror images in the same way."""
    differences = features.original - features.flipped
    for label in np.unique(features.labels):
        class_differences = differences[features.labels == label]
        leave_one_out_sums = class_differences.sum(0) - class_differences
        agreeing_count = np.sum((class_differences * leave_one_out_sums).sum(1) > 0)
        if _is_significant_majority(agreeing_count, len(class_differences), min_z_score=MIN_Z_SCORE + 1):
            return label
    return None


def _find_mirrored_pair(features: ObjectFeatures) -> tuple[int, int] | None:
    """Find two classes that a nearest-neighbor classifier swaps when the objects are flipped."""
    if not len(features.labels):
        return None
    classes, labels = np.unique(features.labels, return_inverse=True)
    is_same_image = features.image_indices[:, None] == features.image_indices

    def compute_confusion_matrix(queries: np.ndarray) -> np.ndarray:
        similarities = np.where(is_same_image, -np.inf, queries @ features.original.T)
        confusion = np.zeros((len(classes), len(classes)))
        np.add.at(confusion, (labels, labels[similarities.argmax(1)]), 1)
        return confusion

    original = compute_confusion_matrix(features.original)
    flipped = compute_confusion_matrix(features.flipped)
    increase = flipped - original
    z_scores = (increase + increase.T) / np.sqrt(1 + flipped + original + (flipped + original).T)
    np.fill_diagonal(z_scores, 0)
    correct_counts = flipped.diagonal()
    is_swapped = (z_scores > MIN_Z_SCORE) & (flipped > correct_counts[:, None]) & (correct_counts < flipped.T)
    return next(((classes[first], classes[second]) for first, second in np.argwhere(is_swapped)), None)


def _is_significant_majority(
    count: np.ndarray | int, total: np.ndarray | int, min_z_score: float = MIN_Z_SCORE
) -> np.ndarray | np.bool:
    """Return whether `count` is at least MIN_MAJORITY of `total`, and significantly above half by a sign test."""
    return np.logical_and(count >= MIN_MAJORITY * total, 2 * count - total > min_z_score * np.sqrt(total))


def _sample_objects(dataset: Dataset, objects: Instances, normalized_sizes: np.ndarray) -> dict[int, list[int]]:
    """Select a bounded number of objects of each class. Return their row indices by image index."""
    labels = objects.labels
    image_indices = objects.image_indices
    shuffled_rows = np.random.default_rng(0).permutation(len(dataset))[image_indices].argsort(kind="stable")
    sorted_rows = shuffled_rows[labels[shuffled_rows].argsort(kind="stable")]
    rows_by_class = np.split(sorted_rows, np.cumsum(np.bincount(labels))[:-1])
    max_images = np.clip(MAX_DECODED_PIXELS / dataset.sizes.prod(1).mean(), 3 * MAX_OBJECTS_PER_CLASS, MAX_IMAGES)

    rows_by_image: dict[int, list[int]] = {}
    for rows in sorted(rows_by_class, key=len, reverse=True):
        if len(rows_by_image) >= max_images or sum(map(len, rows_by_image.values())) >= MAX_OBJECTS:
            break
        # The objects of one image often face the same direction, so take one per image if there are enough images.
        _, first_in_image = np.unique(image_indices[rows], return_index=True)
        if len(first_in_image) >= 3 * MIN_OBJECTS_PER_CLASS:
            rows = rows[first_in_image]
        largest_first = rows[np.argsort(-normalized_sizes[rows].prod(1), kind="stable")]
        for row in largest_first[:MAX_OBJECTS_PER_CLASS]:
            rows_by_image.setdefault(image_indices[row], []).append(row)
    return rows_by_image


def _extract_object_features(dataset: Dataset, objects: Instances, normalized_boxes: np.ndarray) -> ObjectFeatures:
    """Compute the features of a sample of the objects, skipping images that cannot be decoded."""
    normalized_sizes = normalized_boxes[:, 2:] - normalized_boxes[:, :2]
    feature_pairs = []
    sampled_rows = []
    for image_index, rows in _sample_objects(dataset, objects, normalized_sizes).items():
        with suppress(UserError):
            image = dataset.load_image(image_index, int(THUMBNAIL_SIDE / normalized_sizes[rows].min()))
            height, width = image.shape[:2]
            for row in rows:
                left, top, right, bottom = normalized_boxes[row] * (width, height, width, height)
                crop = image[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
                thumbnail = resize_image(crop, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
                feature_pairs.append([_compute_hog(thumbnail), _compute_hog(thumbnail[:, ::-1])])
                sampled_rows.append(row)
    original, flipped = np.reshape(feature_pairs, (len(sampled_rows), 2, HOG_LENGTH)).swapaxes(0, 1)
    return ObjectFeatures(original, flipped, objects.labels[sampled_rows], objects.image_indices[sampled_rows])


def _compute_hog(thumbnail: np.ndarray) -> np.ndarray:
    """Return the histograms of unsigned gradient orientations of all cells, as one centered unit vector."""
    gradient_y, gradient_x = np.gradient(cv2.blur(thumbnail.astype(np.float32), (3, 3)), axis=(0, 1))
    # Squaring doubles the angle, which makes light-on-dark and dark-on-light edges equal.
    squared_gradients = ((gradient_x + 1j * gradient_y) ** 2).sum(2)
    bin_angles = np.arange(HOG_BINS) * 2 * np.pi / HOG_BINS
    bin_weights = np.cos(np.angle(squared_gradients)[..., None] - bin_angles).clip(0) ** 3
    votes = np.sqrt(abs(squared_gradients))[..., None] * bin_weights
    histograms = votes.reshape(THUMBNAIL_SIDE // HOG_CELL_SIDE, HOG_CELL_SIDE, -1, HOG_CELL_SIDE, HOG_BINS).sum((1, 3))
    features = np.sqrt(histograms).ravel() - np.sqrt(histograms).mean()
    return features / (np.linalg.norm(features) + 1e-9)
