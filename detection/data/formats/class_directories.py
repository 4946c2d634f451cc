"""Image classification datasets, which can be split but not trained on.

Layout: CLASS/image.jpg or PARTITION/CLASS/image.jpg. There are no coordinates: each image gets one empty box.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import (
    PARTITION_ALIASES,
    ROLE_DIRECTORY,
    FileIndex,
    get_parent_directory,
    infer_partition,
)
from detection.data.formats.records import BoxFlag, ImageRecord, build_dataset
from detection.data.formats.tool_formats import has_tool_format

BOX_ROW = re.compile(rb"(?i)\.(jpe?g|png|bmp|tiff?)\b.*([ \t,;]+\d[\d.]*){4}")  # an image name, then four numbers
MAX_PROBED_TABLES = 100
EMPTY_BOX = (0, 0, 0, 0)


def read_class_directories(root: Path) -> Dataset | None:
    """Read `root` as a dataset with one directory per class. Return None if it has any other layout."""
    file_index = FileIndex(root)
    files = sorted(file for file in file_index.images if "/" in file)  # an image in the root is a cover or a preview
    if not files or _has_annotations(file_index):
        return None
    common_depth = len(Path(os.path.commonpath(list(map(get_parent_directory, files)))).parts)
    partitions = []
    class_names = []
    for file in files:
        directories = file.split("/")[common_depth:-1]
        partition = PARTITION_ALIASES.get(directories[0].lower()) if directories else None
        class_directories = directories[1:] if partition else directories
        if not class_directories:
            return None
        partitions.append(partition)
        class_names.append(class_directories[0])
    labels = {name: label for label, name in enumerate(sorted(set(class_names)))}
    if all(infer_partition(name) or ROLE_DIRECTORY.fullmatch(name) or name == "masks" for name in labels):
        return None  # directories such as training_images, images and masks are not classes
    records = [
        ImageRecord(file, file, (0, 0), [(labels[name], EMPTY_BOX, BoxFlag.NONE)], [partition])
        for file, name, partition in zip(files, class_names, partitions, strict=True)
    ]
    dataset = build_dataset(file_index, "folders", records, [], dict(enumerate(labels)))
    return replace(dataset, inputs=(str(root),))


def _has_annotations(file_index: FileIndex) -> bool:
    """Return whether any file may contain boxes."""
    if file_index.get_files(".xml", ".json", ".yaml", ".yml"):
        return True
    if any("/" in file for file in file_index.get_files(".txt")):  # YOLO labels, whereas one in the root is a README
        return True
    tables = file_index.get_files(".csv", ".tsv", ".txt")[:MAX_PROBED_TABLES]
    return any(BOX_ROW.search(file_index.read_head(file)) for file in tables) or has_tool_format(file_index)
