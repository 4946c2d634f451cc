"""Detection of identical files, Roboflow's augmented copies and near-duplicates, as lists of image indices."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import count, pairwise

import numpy as np

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import get_file_name
from detection.partitions.thumbnails import compute_dct, get_upright_pixels, is_readable

SAMPLE_BYTES = 4096
HASH_BITS = 64
MAX_HAMMING_DISTANCE = 6  # between the perceptual hashes of near-duplicates


def group_by_key(get_key: Callable[[int], Hashable | None], image_indices: Iterable[int]) -> list[list[int]]:
    """Return the groups of two or more images with an equal key. A key of None matches nothing."""
    indices_by_key = defaultdict(list)
    for image_index in image_indices:
        indices_by_key[get_key(image_index)].append(image_index)
    return [indices for key, indices in indices_by_key.items() if key is not None and len(indices) > 1]


def get_roboflow_sources(dataset: Dataset) -> list[str | None]:
    """Return the name of each image's source image, or None if Roboflow did not export it.

    Roboflow names every copy of photo.jpg photo_jpg.rf.HASH.jpg, and may add another hash to a copy of that.
    """
    names = map(get_file_name, dataset.files.tolist())
    return [name.partition(".rf.")[0] if ".rf." in name else None for name in names]


def find_roboflow_copies(dataset: Dataset, image_indices: Iterable[int] | None = None) -> list[list[int]]:
    """Group `image_indices` (default: all) by their source image."""
    return group_by_key(get_roboflow_sources(dataset).__getitem__, image_indices or range(len(dataset)))


def find_identical_files(dataset: Dataset, image_indices: Iterable[int] | None = None) -> list[list[int]]:
    """Group `image_indices` (default: all) by file content. A missing or empty file matches only its own path.

    Files are compared by size, then by a sample, and only then in full, so that few are opened.
    """
    paths = [os.path.join(dataset.root, file) for file in dataset.files.tolist()]  # noqa: PTH118  (a Path is slower)

    def get_file_size(image_index: int) -> int | str:
        try:
            return os.stat(paths[image_index]).st_size or paths[image_index]  # noqa: PTH116
        except OSError, ValueError:
            return paths[image_index]

    def hash_file(image_index: int, is_sampled: bool) -> bytes | str:
        try:
            with dataset.get_image_path(image_index).open("rb") as file:
                if not is_sampled:
                    return hashlib.file_digest(file, "sha256").digest()
                file.seek(file.seek(0, os.SEEK_END) // 2)
                return hashlib.sha256(file.read(SAMPLE_BYTES)).digest()
        except OSError, ValueError:
            return paths[image_index]

    groups = group_by_key(get_file_size, image_indices or range(len(dataset)))
    for get_key in (partial(hash_file, is_sampled=True), partial(hash_file, is_sampled=False)):
        groups = [subgroup for group in groups for subgroup in group_by_key(get_key, group)]
    return groups


def compute_near_duplicate_hashes(thumbnails: np.ndarray) -> dict[int, int]:
    """Return a pHash by image index for each readable thumbnail: which of 64 low frequencies exceed their median."""
    image_indices = np.flatnonzero(is_readable(thumbnails))
    coefficients = compute_dct(get_upright_pixels(thumbnails[image_indices]), 9)[:, 1:, 1:].reshape(-1, HASH_BITS)
    coefficients = coefficients.round(3)  # or floating-point noise would decide the bits of a uniform image
    bits = np.packbits(coefficients > np.median(coefficients, axis=1, keepdims=True), axis=1)
    return {index: int.from_bytes(row.tobytes()) for index, row in zip(image_indices.tolist(), bits, strict=True)}


def find_near_duplicates(hash_by_image: dict[int, int]) -> Iterator[list[int]]:
    """Yield the groups of images with equal hashes, and then the pairs within MAX_HAMMING_DISTANCE.

    Such a pair is equal in at least one of MAX_HAMMING_DISTANCE + 1 bands of bits, so only those pairs are compared.
    """
    yield from group_by_key(hash_by_image.get, hash_by_image)
    hashes, first_indices = np.unique(np.array(list(hash_by_image.values()), np.uint64), return_index=True)
    image_indices = np.array(list(hash_by_image), int)[first_indices]
    band_count = MAX_HAMMING_DISTANCE + 1
    for start_bit, end_bit in pairwise(HASH_BITS * index // band_count for index in range(band_count + 1)):
        bands = hashes & np.uint64(2**end_bit - 2**start_bit)
        order = np.argsort(bands)
        ranks = np.arange(len(order))
        for offset in count(1):
            ranks = ranks[ranks + offset < len(order)]
            ranks = ranks[bands[order[ranks]] == bands[order[ranks + offset]]]
            if not len(ranks):
                break
            pairs = np.column_stack([order[ranks], order[ranks + offset]])
            distances = np.bitwise_count(hashes[pairs[:, 0]] ^ hashes[pairs[:, 1]])
            yield from image_indices[pairs[distances <= MAX_HAMMING_DISTANCE]].tolist()
