"""Pascal VOC's instance masks.

Layout: SegmentationObject/STEM.png beside Annotations/, with one palette index per pixel. 0 is background, 255 is the
unlabeled border of an object, and k is the k-th <object> of STEM.xml. SegmentationClass/ has class indices instead.
"""

import io
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import get_parent_directory, get_stem
from detection.structures.boxes import compute_intersection
from detection.structures.masks import RleMask
from detection.utils.errors import UserError

OBJECT_DIRECTORY = "SegmentationObject"
CLASS_DIRECTORY = "SegmentationClass"
VOID_INDEX = 255
# VOC's color map: bit 3 * level + channel of an index is bit 7 - level of that color channel.
PALETTE = bytes(
    sum((index >> (3 * level + channel) & 1) << (7 - level) for level in range(3))
    for index in range(256)
    for channel in range(3)
)


class MaskMismatchError(Exception):
    """A valid PNG file does not match the objects of its XML file, as in a few images of the official VOC2012."""


def get_mask_file(label_file: str, mask_directory: str = OBJECT_DIRECTORY) -> str:
    """Return the PNG file of the XML file `label_file`: parallel to Annotations/, or else in a subdirectory."""
    directory = get_parent_directory(label_file)
    head, separator, tail = f"/{directory}/".rpartition("/Annotations/")
    parts = (head, mask_directory, tail) if separator else (directory, mask_directory)
    return posixpath.join(*parts, f"{get_stem(label_file)}.png").removeprefix("/")


def read_masks(path: str, xyxy: Sequence[Sequence[float]], declared_size: Sequence[float]) -> list[RleMask]:
    """Return the mask of each object in `xyxy`, from the PNG file `path`.

    Raises:
        UserError: If the file is invalid.
        MaskMismatchError: If its indices do not correspond to the objects.
    """
    try:
        with Image.open(path) as image:
            indices = np.asarray(image)
        if indices.ndim != 2:
            raise ValueError("it stores colors instead of palette indices")
        height, width = indices.shape
        if all(declared_size) and tuple(declared_size) != (width, height):
            raise ValueError(
                "it is {} × {}, but the XML file declares {:g} × {:g}".format(width, height, *declared_size)
            )
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path} is not a valid VOC instance mask: {error}. Save it as a palette PNG in which index k marks the "
            "XML file's k-th <object>, or export the dataset as COCO."
        ) from error
    max_index = indices.max(where=indices != VOID_INDEX, initial=0)
    if max_index > len(xyxy):
        raise MaskMismatchError(f"{path} has the index {max_index}, but the object count is {len(xyxy)}")
    masks = [RleMask.from_array(indices == index) for index in range(1, len(xyxy) + 1)]
    for index, (mask, box) in enumerate(zip(masks, xyxy, strict=True), 1):
        if mask.compute_area() and not compute_intersection(mask.compute_bounds(), np.array(box)):
            raise MaskMismatchError(f"in {path}, the index {index} lies outside the box of <object> {index}")
    return masks


def find_overlapping_masks(dataset: Dataset) -> np.ndarray:
    """Return which images have masks that share pixels. Raise UserError if the indices do not fit in a PNG file."""
    from pycocotools import mask as coco_mask

    boxes = dataset.boxes.encode_masks(dataset.sizes)
    counts = boxes.counts_per_image
    if max(counts.max(initial=0), len(dataset.class_names)) >= VOID_INDEX:
        raise UserError(
            f"VOC stores at most {VOID_INDEX - 1} classes and masks per image. There are {len(dataset.class_names)} "
            f"classes and up to {counts.max(initial=0)} masks per image. Pass --to coco or --to yolo."
        )
    is_overlapping = np.zeros(len(dataset), bool)
    for image_index in np.flatnonzero(counts > 1).tolist():
        rles = [mask.rle for mask in np.asarray(boxes.masks)[boxes.get_image_slice(image_index)]]
        is_overlapping[image_index] = coco_mask.area(coco_mask.merge(rles)) < sum(map(coco_mask.area, rles))
    return is_overlapping


def encode_mask_files(dataset: Dataset, label_files: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of both PNG files of each image. Where masks overlap, the smaller one is kept."""
    boxes = dataset.boxes
    if boxes.masks is None:
        return
    for image_index, (width, height) in enumerate(dataset.sizes.tolist()):
        rows = boxes.get_image_slice(image_index)
        masks = boxes.masks[rows]
        object_indices = np.zeros((height, width), np.uint8)
        for row in np.argsort(-boxes.area[rows], kind="stable").tolist():
            object_indices[masks[row].to_array((width, height))] = row + 1
        class_indices = np.append(0, boxes.labels[rows] + 1).astype(np.uint8)[object_indices]
        for directory, indices in ((OBJECT_DIRECTORY, object_indices), (CLASS_DIRECTORY, class_indices)):
            image = Image.fromarray(indices)
            image.putpalette(PALETTE)
            stream = io.BytesIO()
            image.save(stream, "PNG")
            yield get_mask_file(label_files[image_index], directory), stream.getvalue()
