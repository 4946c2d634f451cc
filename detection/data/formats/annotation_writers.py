"""Writing a new dataset directory in COCO, VOC or YOLO format: file paths, format limits, and image copies.

In these functions, `dataset.files` are the paths of the images relative to the new directory.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import get_file_name, get_stem, normalize_case
from detection.data.formats import voc, voc_masks, yolo
from detection.structures.boxes import clip_boxes, compute_box_area
from detection.structures.instances import Instances
from detection.structures.masks import PolygonMask, build_mask_column
from detection.structures.polygons import compute_polygon_area, convert_polygons_to_rotated
from detection.utils.errors import format_count

IMAGE_DIRECTORIES = {"coco": "images", "voc": voc.IMAGE_DIRECTORY, "yolo": "images"}
LABEL_DIRECTORIES = {"voc": voc.LABEL_DIRECTORY, "yolo": "labels"}
LABEL_SUFFIXES = {"voc": ".xml", "yolo": ".txt"}
CLASS_LIST_NAME = "classes.txt"
MODEL_LABELED_MARK = "model-labelled by stratadet"
MAX_STEM_BYTES = 200  # so that a name with a prefix or counter, and a suffix, stays under 255 bytes
CLIP_TOLERANCE_PIXELS = 0.01  # a smaller change is not reported
RECTANGLE_TOLERANCE = 0.01  # a smaller relative change of area is not reported


def encode_label_files(
    dataset: Dataset, label_format: str, origin: str = "", is_zero_based: bool = False
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each image's label file, for the `label_format` "voc" or "yolo".

    `origin` and `is_zero_based` apply to VOC only: see `voc.encode_label_files`.
    """
    if label_format == "voc":
        contents = voc.encode_label_files(dataset, origin, is_zero_based)
    else:
        contents = yolo.encode_label_files(dataset)
    for image, content in zip(dataset.files.tolist(), contents, strict=True):
        yield get_label_path(image, label_format), content


def encode_mask_files(dataset: Dataset, label_format: str) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of the mask images, which only VOC has."""
    if label_format == "voc":
        yield from voc_masks.encode_mask_files(
            dataset, [get_label_path(file, "voc") for file in dataset.files.tolist()]
        )


def get_label_path(image: str, label_format: str) -> str:
    """Return the label file of `image`: images/x/a.jpg has labels/x/a.txt, and any other image has one beside it."""
    directory = "/" + image.removesuffix(get_file_name(image))
    head, separator, tail = directory.rpartition(f"/{IMAGE_DIRECTORIES[label_format]}/")
    if separator:
        directory = f"{head}/{LABEL_DIRECTORIES[label_format]}/{tail}"
    return directory[1:] + get_stem(image) + LABEL_SUFFIXES[label_format]


def restrict_to_format(dataset: Dataset, label_format: str) -> tuple[Dataset, list[str]]:
    """Drop or clip the boxes that `label_format` cannot store. Also return one message per type of lost information."""
    boxes = dataset.boxes
    keep = np.ones(len(boxes), bool)
    messages = []

    def report_loss(is_affected: np.ndarray, noun: str, template: str) -> None:
        if is_affected.any():
            items = format_count(int(is_affected.sum()), noun)
            messages.append(template.format(items=items, format=label_format.upper()))

    if label_format != "coco":
        keep = ~boxes.crowd
        report_loss(boxes.crowd, "crowd region", "Skipped {items}, which {format} cannot store.")
    if label_format == "voc":
        is_empty_class = dataset.count_boxes_per_class() == 0
        report_loss(is_empty_class, "class", "Skipped {items} without objects, which {format} cannot store.")
    else:
        report_loss(boxes.difficult, "object", "Removed the 'difficult' flag of {items}, which {format} cannot store.")
    if label_format == "voc" and boxes.polygons is not None:
        rectangle_areas = convert_polygons_to_rotated(boxes.polygons)[:, 2:-1].prod(1)
        is_changed = keep & (rectangle_areas > (1 + RECTANGLE_TOLERANCE) * compute_polygon_area(boxes.polygons))
        report_loss(
            is_changed, "quadrilateral", "Enlarged {items} to a rectangle, since {format} stores no other shape."
        )
    if label_format == "voc" and boxes.masks is not None:
        is_overlapping = voc_masks.find_overlapping_masks(replace(dataset, boxes=boxes[keep]))
        template = "Gave the shared pixels to the smaller mask in {items}, since {format} cannot store overlaps."
        report_loss(is_overlapping, "image", template)
    if label_format == "yolo":
        clipped_xyxy = clip_boxes(boxes.xyxy, dataset.sizes[boxes.image_indices])
        is_clipped = keep & (abs(clipped_xyxy - boxes.xyxy) > CLIP_TOLERANCE_PIXELS).any(1)
        report_loss(is_clipped, "object", "Clipped {items} to the image, since {format} coordinates are from 0 to 1.")
        boxes = _clip_geometry(replace(boxes, xyxy=clipped_xyxy), dataset.sizes[boxes.image_indices])
        keep &= compute_box_area(clipped_xyxy) > 0
    if boxes.task != "box":
        keep &= boxes.compute_area() > 0
    return replace(dataset, boxes=boxes[keep]), messages


def _clip_geometry(boxes: Instances, image_sizes: np.ndarray) -> Instances:
    """Clip any oriented boxes and masks to `image_sizes`, which has one width and height per row."""
    if boxes.polygons is not None:
        return replace(boxes, polygons=boxes.polygons.clip(0, image_sizes[:, None]))
    if boxes.masks is None:
        return boxes
    masks = []
    for mask, size in zip(boxes.masks, image_sizes, strict=True):
        bounds = mask.compute_bounds()
        is_inside = abs(clip_boxes(bounds, size) - bounds).max() <= CLIP_TOLERANCE_PIXELS
        # Clipping the vertices instead would also move the edges inside the image.
        masks.append(mask if is_inside and isinstance(mask, PolygonMask) else mask.encode(tuple(size.tolist())))
    return replace(boxes, masks=build_mask_column(masks))


def assign_unique_names(images: Iterable[Path], is_available: Callable[[str], bool] = lambda name: True) -> list[str]:
    """Return a file name for each image, so that all fit in one directory and no two have the same stem.

    A name that is taken, or that `is_available` rejects, gets its directory's name as a prefix, or else a counter.
    """
    counter = count(2)
    used_stems = {get_stem(CLASS_LIST_NAME)}  # a label file must not overwrite the class list
    names = []
    for image in images:
        full_stem = get_stem(image.name)
        suffix = image.name.removeprefix(full_stem)
        stem = os.fsencode(full_stem)[:MAX_STEM_BYTES].decode(errors="ignore")
        prefixed_stem = f"{image.parent.name[:10]}_{stem}".lstrip(".")
        for candidate in chain([stem, prefixed_stem], (f"{stem}_{number}" for number in counter)):
            if candidate and normalize_case(candidate) not in used_stems and is_available(candidate + suffix):
                used_stems.add(normalize_case(candidate))
                names.append(candidate + suffix)
                break
    return names


def copy_image(source: Path, destination: Path, link: bool) -> None:
    """Copy an image. With `link`, create a symlink instead, unless the system does not allow one."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with suppress(OSError):
            destination.symlink_to(source.resolve())
    if not destination.is_symlink():
        shutil.copyfile(source, destination)
