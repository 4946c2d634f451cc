"""Detect the label files that a model wrote and that no labeling tool has saved since."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from detection.data.dataset import Dataset
from detection.data.formats.annotation_writers import MODEL_LABELED_MARK
from detection.data.formats.records import encode_lines
from detection.utils.files import open_atomic, read_bytes

# The YOLO format has no field for a mark, so this file lists the checksums of the model-labeled files in its directory.
CHECKSUM_FILE = ".model-labelled"
MARK_SEARCH_BYTES = 4096  # at each end of a VOC or COCO file


def find_model_labeled_images(dataset: Dataset) -> np.ndarray:
    """Return whether each image's label file is still marked as model-labeled."""
    if dataset.label_files is None:
        return np.zeros(len(dataset), bool)
    read_checksums = cache(_read_checksums)

    @cache
    def is_marked(file: str) -> bool:
        try:
            if not file.endswith(".txt"):
                return _has_mark(file)
            checksums = read_checksums(os.path.dirname(file))  # noqa: PTH120  (a Path is slower)
            return bool(checksums) and _compute_checksum(Path(file), read_bytes(file)) in checksums
        except OSError:
            return False

    return np.array([bool(file) and is_marked(str(file)) for file in dataset.label_files.tolist()], bool)


def mark_yolo_files(directory: Path, label_files: Iterable[tuple[str, bytes]]) -> None:
    """Record `label_files`, which are pairs of a path in `directory` and its content, as model-labeled."""
    checksums = defaultdict(set)
    for name, content in label_files:
        checksums[(directory / name).parent].add(_compute_checksum(Path(name), content))
    for parent, new_checksums in checksums.items():
        lines = sorted(new_checksums | _read_checksums(parent))
        with open_atomic(parent / CHECKSUM_FILE) as file:
            file.write(encode_lines(lines))


def _has_mark(file: str) -> bool:
    with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        content = stream.read(MARK_SEARCH_BYTES)
        if len(content) == MARK_SEARCH_BYTES:
            stream.seek(-MARK_SEARCH_BYTES, os.SEEK_END)
            content += stream.read()
    return MODEL_LABELED_MARK.encode() in content


def _compute_checksum(path: Path, content: bytes) -> str:
    """Hash the file name and `content`, ignoring differences in whitespace."""
    return hashlib.sha256(os.fsencode(path.name) + b"/" + b" ".join(content.split())).hexdigest()[:16]


def _read_checksums(directory: str | Path) -> set[str]:
    path = Path(directory, CHECKSUM_FILE)
    return set(read_bytes(path).decode(errors="replace").split()) if path.is_file() else set()
