"""The search for re-encoded and resized copies: nearest neighbors of thumbnails, verified pixel by pixel."""

import hashlib
import time
from typing import NamedTuple

import numpy as np

from detection.data.dataset import Dataset
from detection.data.images import Size
from detection.partitions import cache
from detection.partitions.thumbnails import (
    apply_orientation,
    compute_dct,
    is_readable,
    load_thumbnails,
    map_in_threads,
    read_reduced,
)

FREQUENCY_COUNT = 12
NEIGHBOR_COUNT = 16
MAX_RMS_DIFFERENCE = 3.5  # between the low frequencies of two candidates, in gray levels
PREVIEW_SIZE = (64, 64)
MAX_REJECTION_COUNT = 2  # a pair is skipped once both of its images have failed this many comparisons
MAX_GROUP_MISMATCH = 1.5  # between the representatives of two groups that merge
MAX_RELATIVE_DIFFERENCE = 0.6  # of the standard deviation of an image; independent images give 1.4
MIN_STRUCTURE = 0.01  # gray levels
MAX_COMPARED_SIDE = 960
MIN_COMPARED_SIDE = 32


class Tolerance(NamedTuple):
    """How much a pixel of a copy may differ, once the difference is blurred."""

    blur_sigma: float
    gray_levels: float
    contrast_fraction: float  # of the local range of gray levels, in addition


# Frames of one camera have one size, so they get only the tolerance that JPEG quality 50 needs.
REENCODED_TOLERANCE = Tolerance(blur_sigma=0.7, gray_levels=5, contrast_fraction=0.12)
RESIZED_TOLERANCE = Tolerance(blur_sigma=1.4, gray_levels=6, contrast_fraction=0.35)


class OrientedImage(NamedTuple):
    """An image with an EXIF orientation is compared both ways, since a copy may have applied the tag or lost it."""

    image_index: int
    orientation: int


type Pair = tuple[OrientedImage, OrientedImage]


def find_copies(dataset: Dataset, thumbnails: np.ndarray | None = None) -> list[list[int]]:
    """Return pairs of image indices whose connected components are the sets of copies."""
    if thumbnails is None:
        thumbnails = load_thumbnails(dataset)
    # One entry for each set of images, so that the search of a subset does not evict that of the whole dataset.
    entry_name = f"copies-{hashlib.sha256(thumbnails.tobytes()).hexdigest()[:32]}"
    cached = cache.read_arrays(dataset.root, entry_name)
    if cached:
        return cached["pairs"].tolist()
    start_time = time.monotonic()
    pairs = _search_copies(dataset, thumbnails)
    if thumbnails["state_key"][is_readable(thumbnails)].all():
        entry = {"pairs": np.array(pairs, np.int64)}
        cache.write_arrays(dataset.root, entry_name, entry, time.monotonic() - start_time)
    return pairs


def measure_mismatch(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> float:
    """Return the largest local difference of two grayscale images, scaled so that a copy is at most 1.

    The maximum, unlike a mean, responds to one small object that moved in front of a fixed camera.
    """
    import cv2

    window = np.ones((5, 5), np.uint8)
    contrasts = [cv2.morphologyEx(np.ascontiguousarray(image), cv2.MORPH_GRADIENT, window) for image in (first, second)]
    max_difference = tolerance.gray_levels + tolerance.contrast_fraction * np.minimum(*contrasts).astype(np.float32)
    blurred = [cv2.GaussianBlur(image.astype(np.float32), (0, 0), tolerance.blur_sigma) for image in (first, second)]
    difference = blurred[0] - blurred[1]
    # Blank images, and noise, are within any tolerance of each other without being copies.
    if difference.std() + MIN_STRUCTURE > MAX_RELATIVE_DIFFERENCE * min(image.std() for image in blurred):
        return np.inf
    return float((np.abs(difference) / max_difference).max())


def _search_copies(dataset: Dataset, thumbnails: np.ndarray) -> list[list[int]]:
    readable_indices = np.flatnonzero(is_readable(thumbnails)).tolist()
    orientations = thumbnails["orientation"].tolist()
    oriented_images = [OrientedImage(image_index, 1) for image_index in readable_indices]
    oriented_images += [
        OrientedImage(image_index, orientations[image_index])
        for image_index in readable_indices
        if orientations[image_index] > 1
    ]
    if len(readable_indices) < 2:
        return []
    candidates = [
        (oriented_images[first], oriented_images[second])
        for first, second in _find_neighbors(thumbnails, oriented_images)
    ]
    candidates = [(first, second) for first, second in candidates if first.image_index != second.image_index]
    if not candidates:
        return []
    return _verify_candidates(dataset, thumbnails, _rank_candidates(dataset, thumbnails, candidates))


def _find_neighbors(thumbnails: np.ndarray, oriented_images: list[OrientedImage]) -> list[list[int]]:
    """Return candidate pairs of indices into `oriented_images`: a bounded number per image, even for one scene."""
    from scipy.spatial import KDTree

    pixels = thumbnails["pixels"][[oriented_image.image_index for oriented_image in oriented_images]]
    for row, oriented_image in enumerate(oriented_images):
        if oriented_image.orientation > 1:
            pixels[row] = apply_orientation(pixels[row].copy(), oriented_image.orientation)
    features = compute_dct(pixels, FREQUENCY_COUNT).reshape(len(oriented_images), -1)
    # Equal thumbnails would fill each other's lists of neighbors. So they are chained, and only one is indexed.
    keys = pixels.reshape(len(oriented_images), -1).view(f"V{pixels[0].size}").ravel()
    _, unique_rows, labels = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(labels, kind="stable")
    chained_pairs = np.column_stack([order[:-1], order[1:]])[np.diff(labels[order]) == 0]
    tree = KDTree(features[unique_rows])
    _, neighbors = tree.query(tree.data, NEIGHBOR_COUNT + 1, distance_upper_bound=MAX_RMS_DIFFERENCE, workers=-1)
    rows, columns = np.nonzero(neighbors < tree.n)
    pairs = np.concatenate([chained_pairs, unique_rows[np.column_stack([rows, neighbors[rows, columns]])]])
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0).tolist()


def _rank_candidates(dataset: Dataset, thumbnails: np.ndarray, candidates: list[Pair]) -> list[Pair]:
    """Return the pairs whose previews are similar, the most similar first. Each image is decoded once."""
    image_indices = sorted({oriented_image.image_index for pair in candidates for oriented_image in pair})
    reduced_images = map_in_threads(
        lambda image_index: read_reduced(dataset.get_image_path(image_index), PREVIEW_SIZE), image_indices
    )
    previews = {
        image_index: reduced.pixels
        for image_index, reduced in zip(image_indices, reduced_images, strict=True)
        if reduced
    }
    ranked = []
    for pair in candidates:
        if all(oriented_image.image_index in previews for oriented_image in pair):
            first, second = (
                apply_orientation(previews[oriented_image.image_index], oriented_image.orientation)
                for oriented_image in pair
            )
            mismatch = measure_mismatch(first, second, _choose_tolerance(thumbnails, pair))
            if mismatch <= 1:
                ranked.append((mismatch, pair))
    return [pair for _, pair in sorted(ranked)]


def _verify_candidates(dataset: Dataset, thumbnails: np.ndarray, candidates: list[Pair]) -> list[list[int]]:
    """Return the pairs of image indices that match at a higher resolution and join two sets of copies."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(oriented_image for pair in candidates for oriented_image in pair)
    rejection_counts = np.zeros(len(dataset), int)
    copies = []
    for pair in candidates:
        image_indices = [oriented_image.image_index for oriented_image in pair]
        if groups.connected(*pair) or rejection_counts[image_indices].min() >= MAX_REJECTION_COUNT:
            continue
        # Without a test of the representatives, a slow video would be one chain of copies from end to end.
        representatives = (groups[pair[0]], groups[pair[1]])
        is_copy = _compare_images(dataset, thumbnails, pair) <= 1
        if is_copy and representatives != pair:
            is_copy = _compare_images(dataset, thumbnails, representatives) <= MAX_GROUP_MISMATCH
        if is_copy:
            groups.merge(*pair)
            copies.append(image_indices)
        else:
            rejection_counts[image_indices] += 1
    return copies


def _compare_images(dataset: Dataset, thumbnails: np.ndarray, pair: Pair) -> float:
    """Return the mismatch of two images at half the smaller one's resolution, where JPEG's artifacts average out."""
    size = np.min([_get_oriented_size(thumbnails, oriented_image) for oriented_image in pair], axis=0)
    scale = min(max(0.5, MIN_COMPARED_SIDE / size.max()), MAX_COMPARED_SIDE / size.max(), 1)
    width, height = np.ceil(size * scale).astype(int).tolist()
    pixels = []
    for oriented_image in pair:
        stored_size = _apply_orientation_to_size((width, height), oriented_image.orientation)
        reduced = read_reduced(dataset.get_image_path(oriented_image.image_index), stored_size)
        if reduced is None:
            return np.inf
        pixels.append(apply_orientation(reduced.pixels, oriented_image.orientation))
    return measure_mismatch(pixels[0], pixels[1], _choose_tolerance(thumbnails, pair))


def _choose_tolerance(thumbnails: np.ndarray, pair: Pair) -> Tolerance:
    is_resized = _get_oriented_size(thumbnails, pair[0]) != _get_oriented_size(thumbnails, pair[1])
    return RESIZED_TOLERANCE if is_resized else REENCODED_TOLERANCE


def _get_oriented_size(thumbnails: np.ndarray, oriented_image: OrientedImage) -> Size:
    width, height = thumbnails["size"][oriented_image.image_index].tolist()
    return _apply_orientation_to_size((width, height), oriented_image.orientation)


def _apply_orientation_to_size(size: Size, orientation: int) -> Size:
    """Swap width and height if the EXIF `orientation` transposes the image."""
    return (size[1], size[0]) if orientation > 4 else size
