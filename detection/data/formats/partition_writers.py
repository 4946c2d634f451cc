"""Writing the partitions of a split in the dataset's own format, for use with other tools."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from detection.data.dataset import Dataset, PartitionIndices
from detection.data.formats import coco_writer, voc, yolo
from detection.data.formats.records import encode_image_lists
from detection.utils.files import open_atomic

PARTITION_ENCODERS = {
    "voc": voc.encode_partitions,
    "coco": coco_writer.encode_partitions,
    "yolo": yolo.encode_partitions,
    "folders": encode_image_lists,
}


def write_partitions(dataset: Dataset, partitions: PartitionIndices, output_directory: Path) -> list[str]:
    """Write `partitions` into `output_directory`, replacing files of the same name. Return one line per file."""
    if dataset.format != "coco" and np.strings.startswith(dataset.files, "../").any():
        # Stems and class indices are valid within one root only, so merged datasets get lists of image paths.
        encode = encode_image_lists
    else:
        # Other trainers do not read the labeling tools' formats, so those are converted to COCO.
        encode = PARTITION_ENCODERS.get(dataset.format, coco_writer.encode_converted_partitions)
    lines = []
    for output_file in encode(dataset, partitions):
        with open_atomic(output_directory / output_file.path) as stream:
            stream.write(output_file.content)
        lines.append(output_file.path + output_file.remark)
    if encode is voc.encode_partitions:
        lines += _create_voc_symlinks(dataset.root, output_directory)
    return lines


def _create_voc_symlinks(root: Path, output_directory: Path) -> list[str]:
    """Make `output_directory` a complete VOC dataset where the system allows symlinks. Return one line per symlink."""
    lines = []
    for name in (voc.LABEL_DIRECTORY, voc.IMAGE_DIRECTORY):
        if (root / name).is_dir():
            with suppress(OSError):
                (output_directory / name).symlink_to((root / name).resolve(), target_is_directory=True)
                lines.append(f"{name} (a symlink to the dataset's {name} directory)")
    return lines
