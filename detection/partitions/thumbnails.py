"""Reduced grayscale versions of a dataset's images, from which copies and video frames are recognized."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import batched
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from detection.data.dataset import Dataset
from detection.data.images import DECODE_ERRORS, Size, read_header, read_image
from detection.data.tiff import apply_orientation
from detection.partitions import cache
from detection.utils.errors import UserError

THUMBNAIL_SIDE = 16
MIN_DECODED_SIDE = 64
LARGE_IMAGE_PIXELS = 25_000_000  # images that are decoded one at a time, to bound the memory
TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # FAT's. A file that changed this recently could change again unnoticed.
THUMBNAIL_DTYPE = np.dtype(
    [
        ("path_key", np.uint64),
        ("state_key", np.uint64),  # of the path, the length and the timestamps; 0 if it must not be cached
        ("size", np.int32, 2),  # width and height as stored; 0 if the image cannot be read
        ("orientation", np.uint8),  # EXIF's
        ("pixels", np.uint8, (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),  # as stored
    ]
)
_large_image_lock = Lock()


class ReducedImage(NamedTuple):
    pixels: np.ndarray  # uint8, as stored
    size: Size  # of the file's image, as stored
    orientation: int


def load_thumbnails(dataset: Dataset) -> np.ndarray:
    """Return a THUMBNAIL_DTYPE record per image. Only files that are not cached, or have changed, are decoded."""
    root = os.fspath(dataset.root)
    paths = [os.path.join(root, file) for file in dataset.files.tolist()]  # noqa: PTH118  (a Path is slower)
    thumbnails = np.zeros(len(paths), THUMBNAIL_DTYPE)
    thumbnails["path_key"] = [hash_text(file) for file in dataset.files.tolist()]
    state_keys = [_get_state_key(file, path) for file, path in zip(dataset.files.tolist(), paths, strict=True)]
    thumbnails["state_key"] = [state_key or 0 for state_key in state_keys]
    cached = cache.read_arrays(dataset.root, "thumbnails").get("records", thumbnails[:0])
    row_by_state_key = {key: row for row, key in enumerate(cached["state_key"].tolist())}
    cached_rows = np.array([row_by_state_key.get(state_key, -1) for state_key in state_keys], int)
    thumbnails[cached_rows >= 0] = cached[cached_rows[cached_rows >= 0]]

    def decode_thumbnail(index: int) -> None:
        reduced = read_reduced(paths[index], (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        if reduced:
            thumbnails["pixels"][index], thumbnails["size"][index], thumbnails["orientation"][index] = reduced

    uncached_indices = [index for index in np.flatnonzero(cached_rows < 0).tolist() if state_keys[index] is not None]
    start_time = time.monotonic()
    map_in_threads(decode_thumbnail, uncached_indices)
    is_cacheable = (thumbnails["state_key"] > 0) & is_readable(thumbnails)
    if is_cacheable[uncached_indices].any():
        other_thumbnails = cached[~np.isin(cached["path_key"], thumbnails["path_key"])]
        entry = {"records": np.concatenate([other_thumbnails, thumbnails[is_cacheable]])}
        cache.write_arrays(dataset.root, "thumbnails", entry, time.monotonic() - start_time)
    return thumbnails


def is_readable(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails["size"].all(axis=1)


def get_upright_pixels(thumbnails: np.ndarray) -> np.ndarray:
    """Return the thumbnails as N × THUMBNAIL_SIDE × THUMBNAIL_SIDE, with their EXIF orientations applied."""
    pixels = thumbnails["pixels"].copy()
    for index in np.flatnonzero(thumbnails["orientation"] > 1):
        pixels[index] = apply_orientation(thumbnails["pixels"][index], thumbnails["orientation"][index])
    return pixels


def compute_dct(pixels: np.ndarray, frequency_count: int) -> np.ndarray:
    """Return each thumbnail's lowest DCT coefficients, scaled so that distances are RMS gray levels."""
    basis = np.cos(np.outer(np.arange(frequency_count), np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True) * np.sqrt(THUMBNAIL_SIDE)
    basis = basis.astype(np.float32)
    return basis @ pixels.astype(np.float32) @ basis.T


def read_reduced(path: str | Path, size: Size) -> ReducedImage | None:
    """Decode an image as stored, in grayscale and stretched to `size`. Return None if it cannot be read."""
    decoded_size = (max(MIN_DECODED_SIDE, 2 * size[0]), max(MIN_DECODED_SIDE, 2 * size[1]))
    try:
        return _read_jpeg(path, size, decoded_size) or _read_any_format(Path(path), size, max(decoded_size))
    except OSError, UserError:  # the image check reports these
        return None


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    thread_count = min(8, os.process_cpu_count() or 1)
    batch_size = max(1, min(64, len(items) // thread_count))
    with ThreadPoolExecutor(thread_count) as pool:
        batches = pool.map(lambda batch: list(map(function, batch)), batched(items, batch_size, strict=False))
        return [result for batch in batches for result in batch]


def hash_text(text: str) -> int:
    """Return a stable 63-bit hash."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()) >> 1


def _get_state_key(file: str, path: str) -> int | None:
    """Return a key that any edit changes: None if there is no regular file, and 0 if it has only just changed."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError, ValueError:
        return None
    if not status.st_size:  # pipes and devices too
        return None
    now = time.time_ns()
    if min(abs(now - status.st_ctime_ns), abs(now - status.st_mtime_ns)) < TIMESTAMP_RESOLUTION_NS:
        return 0
    return hash_text(f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}")


def _read_jpeg(path: str | Path, size: Size, decoded_size: Size) -> ReducedImage | None:
    """Decode only the luminance, at a reduced scale. Return None for any file that needs the general reader."""
    with suppress(*DECODE_ERRORS), open(path, "rb") as file, JpegImageFile(file) as image:  # noqa: PTH123
        stored_size = image.size
        if image.mode not in ("RGB", "L") or image.width * image.height > LARGE_IMAGE_PIXELS:
            return None
        orientation = read_header(Path(path)).orientation if "exif" in image.info else 1
        # The reduced image is padded to whole pixels. The box excludes the padding.
        draft = image.draft("L", decoded_size)
        reduced = image.resize(size, Image.Resampling.BILINEAR, draft[1] if draft else None)
        return ReducedImage(np.asarray(reduced), stored_size, orientation)
    return None


def _read_any_format(path: Path, size: Size, min_side: int) -> ReducedImage:
    header = read_header(path)
    is_large = header.stored_size[0] * header.stored_size[1] > LARGE_IMAGE_PIXELS
    with _large_image_lock if is_large else nullcontext():
        pixels = read_image(path, header.stored_size, max(min_side, 512), exif="ignore")
        reduced = Image.fromarray(pixels).convert("L").resize(size, Image.Resampling.BILINEAR)
    return ReducedImage(np.asarray(reduced), header.stored_size, header.orientation)
