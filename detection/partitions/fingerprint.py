"""Hashes that identify a dataset or a model's training images, also after the files are moved or renamed."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from detection.data.dataset import Dataset, get_class_key
from detection.partitions.duplicates import get_roboflow_sources
from detection.partitions.group_names import get_group_names
from detection.partitions.hashes import compute_stored_hashes, match_stored_hashes
from detection.partitions.thumbnails import hash_text
from detection.utils.errors import UserError

SAMPLE_BYTES = 8192
COMPRESSED_MAGIC = (b"\xff\xd8", b"\x89P")  # JPEG and PNG, where a change anywhere alters the bytes that follow it
COCO_HASHES_PATH = Path(__file__).with_name("coco_hashes.npy")  # of the images that strata-coco was trained on
# train2017 consists of all 2014 images except 5,000.
COCO_TRAINING_IMAGE = re.compile(r"train2017/\d{12}\.|COCO_(train|val)2014_\d{12}\.")


class TrainingImageHashes(NamedTuple):
    """Identifies the images that a model was trained on."""

    signatures: ArrayLike  # a checkpoint's `trained_on`: negative for file contents, positive for names and sizes
    coco: bool = False  # whether the starting weights were trained on COCO
    groups: ArrayLike = ()  # hashes of the images' group names and class names
    hashes: ArrayLike = ()  # perceptual hashes, as N × 2
    group_by: str | None = None  # the --group-by rule of the model's run

    @classmethod
    def from_dataset(cls, dataset: Dataset, group_by: str | None = None, held_out: Iterable[Dataset] = ()) -> Self:
        """Hash the images of `dataset`. No perceptual hash will match an image of `held_out`."""
        group_hashes = np.zeros(0, np.int64)
        if group_by != "none":
            group_hashes = np.concatenate([_hash_roboflow_sources(dataset), _hash_group_names(dataset, group_by)])
        return cls(
            signatures=np.unique(compute_content_signatures(dataset)),
            groups=np.union1d(group_hashes[group_hashes > 0], _hash_class_names(dataset)),
            hashes=compute_stored_hashes(dataset, held_out),
            group_by=group_by,
        )

    def merge(self, other: TrainingImageHashes) -> Self:
        """Return the union of both image sets, with int64 arrays."""
        hashes = [np.asarray(source.hashes, np.int64).reshape(-1, 2) for source in (self, other)]
        return self._replace(
            signatures=np.union1d(np.asarray(self.signatures, np.int64), np.asarray(other.signatures, np.int64)),
            groups=np.union1d(np.asarray(self.groups, np.int64), np.asarray(other.groups, np.int64)),
            hashes=np.unique(np.concatenate(hashes), axis=0),
        )

    def match_images(self, dataset: Dataset, group_by: str | None = None) -> np.ndarray:
        """Return whether each image, a copy of it or a member of its group was trained on.

        `group_by` is the rule for `dataset`, and defaults to that of the model's run.
        """
        signatures = np.asarray(self.signatures, np.int64)
        is_match = match_stored_hashes(dataset, self.hashes)
        if (signatures < 0).any():
            is_match |= np.isin(compute_content_signatures(dataset), signatures[signatures < 0])
        if (signatures > 0).any():
            is_match |= np.isin(_compute_name_signatures(dataset), signatures[signatures > 0])
        group_hashes = np.asarray(self.groups, np.int64)
        if group_by != "none" and len(group_hashes):
            # Unrelated datasets reuse names such as 1_jpg or video1. Related ones have a class or an image in common.
            is_related = is_match.any() or np.isin(_hash_class_names(dataset), group_hashes).any()
            if is_related:
                is_match |= np.isin(_hash_roboflow_sources(dataset), group_hashes)
                is_match |= np.isin(_hash_group_names(dataset, group_by or self.group_by), group_hashes)
        if self.coco:
            is_match |= match_stored_hashes(dataset, np.load(COCO_HASHES_PATH))
            is_match |= np.array([bool(COCO_TRAINING_IMAGE.search(file)) for file in dataset.files.tolist()], bool)
        return is_match


def compute_content_signatures(dataset: Dataset) -> np.ndarray:
    """Return a negative int64 hash of each file's content, or 0 for a file that cannot be read."""
    return np.array([_hash_content(dataset.get_image_path(index)) for index in range(len(dataset))], np.int64)


def compute_fingerprint(dataset: Dataset) -> dict[str, str]:
    """Return digests of the classes, images and boxes, so that a change can be named. None depends on a directory."""
    boxes = dataset.boxes
    box_columns = (boxes.offsets, boxes.xyxy, boxes.labels, boxes.difficult, boxes.crowd)
    # Checkpoints store these keys, and they are hashed into `data_digest`. They must not be reworded.
    return {
        "the data's classes": ", ".join(dataset.class_names),
        "the data's images": _format_digest(len(dataset), _compute_name_signatures(dataset)),
        "the data's boxes": _format_digest(len(boxes), *box_columns),
    }


def hash_fingerprint(fingerprint: dict[str, str]) -> str:
    """Reduce a fingerprint to 8 hexadecimal digits."""
    return hashlib.sha256(repr(fingerprint).encode()).hexdigest()[:8]


def _format_digest(count: int, *columns: np.ndarray) -> str:
    return f"{count:,} ({hashlib.sha256(b''.join(column.tobytes() for column in columns)).hexdigest()[:8]})"


def _hash_content(path: Path) -> int:
    """Hash the size and two samples of a large JPEG or PNG file, and all bytes of any other file."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size > 4 * SAMPLE_BYTES and file.read(2) in COMPRESSED_MAGIC:
                digest = hashlib.sha256(str(size).encode())
                for offset in (size // 2, size - SAMPLE_BYTES):
                    file.seek(offset)
                    digest.update(file.read(SAMPLE_BYTES))
            else:
                file.seek(0)
                digest = hashlib.sha256(file.read())
    except OSError:
        return 0
    return ~(int.from_bytes(digest.digest()[:8]) >> 1)


def _compute_name_signatures(dataset: Dataset) -> np.ndarray:
    """Return a positive hash of each file's name and size, as stored in fingerprints and version 1 checkpoints."""
    return np.array([_hash_name_and_size(dataset.get_image_path(index)) for index in range(len(dataset))], np.int64)


def _hash_name_and_size(path: Path) -> int:
    try:
        return path.stat().st_size % 2**31 << 32 | zlib.crc32(path.name.encode(errors="replace"))
    except OSError:
        return 0


def _hash_roboflow_sources(dataset: Dataset) -> np.ndarray:
    return _hash_names("roboflow", get_roboflow_sources(dataset))


def _hash_class_names(dataset: Dataset) -> np.ndarray:
    return _hash_names("class", map(get_class_key, dataset.class_names))


def _hash_group_names(dataset: Dataset, group_by: str | None) -> np.ndarray:
    """Return a hash of each image's group name. All are 0 if `group_by` does not apply, as another dataset's table."""
    if group_by not in (None, "none"):
        with suppress(UserError, OSError):
            names = get_group_names(dataset, str(group_by), allow_unknown_images=True)
            return _hash_names("group", ("/".join(name) if isinstance(name, tuple) else name for name in names))
    return np.zeros(len(dataset), np.int64)


def _hash_names(namespace: str, names: Iterable[object]) -> np.ndarray:
    """Return a positive hash for each name, and 0 for None."""
    return np.array([0 if name is None else hash_text(f"{namespace}:{name}") for name in names], np.int64)
