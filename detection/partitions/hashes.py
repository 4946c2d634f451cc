"""128-bit perceptual hashes, by which a stored model recognizes its training images without having their pixels."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from detection.data.dataset import Dataset
from detection.partitions.copies import find_copies
from detection.partitions.groups import compute_group_ids
from detection.partitions.thumbnails import compute_dct, get_upright_pixels, load_thumbnails

# Checkpoints and exports store these hashes, so their definition must never change.
FREQUENCY_COUNT = 13
FREQUENCIES = sorted(np.ndindex(FREQUENCY_COUNT, FREQUENCY_COUNT), key=lambda pair: pair[0] ** 2 + pair[1] ** 2)[1:129]

BAND_COUNT = 8  # of 16 bits each
MAX_DISTANCE = 12  # bits; the index is exact below 2 * BAND_COUNT
MIN_COEFFICIENT = 0.03  # gray levels. Below this median magnitude, noise decides the bits.
SORTED_NEIGHBOR_COUNT = 8
CHUNK_SIZE = 4096


def compute_stored_hashes(dataset: Dataset, held_out: Iterable[Dataset] = ()) -> np.ndarray:
    """Return the sorted, unique hashes of a dataset's images, as N × 2 int64.

    An image gets none if it is unreadable or featureless, or if a different image has a similar hash, as frames of a
    fixed camera do: such a hash would also match new frames. No hash matches an image of `held_out`.
    """
    thumbnails = load_thumbnails(dataset)
    hashes, is_valid = compute_hashes(thumbnails)
    stored = np.unique(hashes[_drop_ambiguous(dataset, thumbnails, hashes, np.flatnonzero(is_valid))], axis=0)
    for held_out_dataset in held_out:
        held_out_hashes, _ = compute_hashes(load_thumbnails(held_out_dataset))
        stored = stored[~has_neighbor(stored, held_out_hashes)]
    return stored


def match_stored_hashes(dataset: Dataset, stored_hashes: ArrayLike) -> np.ndarray:
    """Return whether each image matches one of `stored_hashes`, at any size, aspect ratio or JPEG quality."""
    stored = np.ascontiguousarray(stored_hashes, np.int64).reshape(-1, 2)
    is_match = np.zeros(len(dataset), bool)
    if len(stored):
        thumbnails = load_thumbnails(dataset)
        hashes, is_valid = compute_hashes(thumbnails)
        indices = np.flatnonzero(is_valid & has_neighbor(hashes, stored))
        is_match[_drop_ambiguous(dataset, thumbnails, hashes, indices)] = True
    return is_match


def compute_hashes(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the signs of each thumbnail's 128 lowest frequencies as N × 2 int64, and whether they are reliable."""
    rows, columns = np.transpose(FREQUENCIES)
    coefficients = compute_dct(get_upright_pixels(thumbnails), FREQUENCY_COUNT)[:, rows, columns]
    hashes = np.ascontiguousarray(np.packbits(coefficients > 0, axis=1)).view("<i8")
    return hashes, np.median(np.abs(coefficients), axis=1) >= MIN_COEFFICIENT


def has_neighbor(hashes: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return whether each hash is within MAX_DISTANCE bits of a stored one.

    Such a pair differs by at most one bit in some band, so only those pairs are compared (multi-index hashing).
    """
    is_match = np.zeros(len(hashes), bool)
    flips = np.array([0, *(1 << bit for bit in range(16))], np.uint16)
    for bands, stored_bands in zip(_split_bands(hashes), _split_bands(stored), strict=True):
        order = np.argsort(stored_bands, kind="stable")
        bucket_sizes = np.bincount(stored_bands, minlength=2**16)
        bucket_ends = np.cumsum(bucket_sizes)
        for start in range(0, len(hashes), CHUNK_SIZE):
            indices = start + np.flatnonzero(~is_match[start : start + CHUNK_SIZE])
            buckets = (bands[indices, None] ^ flips).ravel()
            sizes = bucket_sizes[buckets]
            queries = np.repeat(np.repeat(indices, len(flips)), sizes)
            positions = np.arange(len(queries)) + np.repeat(bucket_ends[buckets] - np.cumsum(sizes), sizes)
            is_match[queries[_compute_hamming_distance(hashes[queries], stored[order[positions]]) <= MAX_DISTANCE]] = (
                True
            )
    return is_match


def _drop_ambiguous(dataset: Dataset, thumbnails: np.ndarray, hashes: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `indices` without the images whose hash is near that of another one, which is not their copy."""
    pairs = []
    for bands in _split_bands(hashes[indices]):
        order = indices[np.argsort(bands, kind="stable")]
        for offset in range(1, SORTED_NEIGHBOR_COUNT + 1):
            neighbors = np.column_stack([order[:-offset], order[offset:]])
            distances = _compute_hamming_distance(hashes[neighbors[:, 0]], hashes[neighbors[:, 1]])
            pairs.append(neighbors[distances <= MAX_DISTANCE])
    image_indices, local_pairs = np.unique(np.concatenate(pairs), return_inverse=True)
    if not len(image_indices):
        return indices
    group_ids = compute_group_ids(
        find_copies(dataset.select_images(image_indices), thumbnails[image_indices]), len(image_indices)
    )
    distinct_pairs = local_pairs[group_ids[local_pairs[:, 0]] != group_ids[local_pairs[:, 1]]]
    return np.setdiff1d(indices, image_indices[distinct_pairs])


def _split_bands(hashes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(hashes).view(np.uint16).reshape(-1, BAND_COUNT).T


def _compute_hamming_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    counts = np.bitwise_count((first ^ second).view(np.uint64))
    return counts[:, 0] + counts[:, 1]
