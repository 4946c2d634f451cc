"""Converting a dataset to another annotation format."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from os import fspath
from pathlib import Path

import numpy as np

from detection.api.data import OBJECT_NOUNS, DataPaths, list_data_paths, open_dataset
from detection.config.options import TaskName
from detection.data import Dataset
from detection.data.checks import check_images
from detection.data.classes import ClassMap
from detection.data.dataset import PartitionIndices, SourceId, log_issues
from detection.data.discovery.file_index import get_stem
from detection.data.formats import annotation_writers, coco_writer, voc, yolo
from detection.data.formats.annotation_writers import CLASS_LIST_NAME, IMAGE_DIRECTORIES, MODEL_LABELED_MARK
from detection.data.formats.records import OutputFile, encode_lines
from detection.data.images import ExifMode, read_header
from detection.data.model_labels import find_model_labeled_images, mark_yolo_files
from detection.partitions.partitions import Partitions
from detection.utils.errors import UserError
from detection.utils.log import log
from detection.utils.outputs import StrPath, check_outputs, stage_directory


def convert(
    data: DataPaths,
    out: StrPath,
    *,
    to: str,
    task: TaskName = "box",
    split: StrPath | None = None,
    group_by: StrPath | None = None,
    labels_corrected: bool = False,
    link: bool = False,
    format: str | None = None,
    exif: ExifMode | None = None,
    map_classes: ClassMap | None = None,
) -> list[str]:
    """Write the boxes and images of a dataset in COCO, VOC or YOLO format, for use with other trainers.

    Args:
        data: A directory or an annotation file, or a list of them, which are merged by class name.
        out: The output directory, which must be new or empty.
        to: The output format: "coco", "voc" or "yolo".
        task: The geometry to write: "box", "obb" for oriented boxes, or "mask".
        split: "milp", "official", a split.json or its directory. The default is the dataset's predefined partitions.
            As in `train`, images that leak between partitions are removed.
        group_by: The rule that groups images, as for `split`. With "none", only identical files count as leaks.
        labels_corrected: Whether a person has checked the files that are still marked as model-labeled.
        link: Whether to create symlinks to the images instead of copies.
        format: The input format, if the directory contains more than one.
        exif: "apply" or "ignore": whether the labeling tool applied the images' EXIF orientation.
        map_classes: Classes to merge, rename or drop, such as {"van": "car", "other": ""}.

    Returns:
        One message for each type of information that the output format cannot store.

    Raises:
        UserError: If `data` cannot be read, or `out` is not empty.

    Example:
        >>> detection.convert("my-export", "for-yolo", to="yolo", split="milp")
        ['Skipped 12 crowd regions, which YOLO cannot store.']
    """
    if to not in IMAGE_DIRECTORIES:
        raise UserError(f"to={to!r} is not a supported output format. Pass one of {', '.join(IMAGE_DIRECTORIES)}.")
    check_outputs(list_data_paths(data), new_directory=out)
    dataset = open_dataset(data, format=format, exif=exif, map_classes=map_classes, task=task)
    has_images = any(dataset.get_image_path(image_index).exists() for image_index in range(len(dataset)))
    if not has_images and (split or not dataset.sizes.all()):
        reason = "--split needs them" if split else "the annotations do not state every image's size"
        raise UserError(f"{dataset.root} contains none of the annotated images, and {reason}. Add the image files.")
    if split or (has_images and len(dataset.partitions) > 1):
        dataset = _apply_split(dataset, split, group_by, labels_corrected)
    elif has_images:
        dataset = check_images(dataset)
        log_issues(dataset)
    if has_images:
        dataset = _transform_to_upright(dataset)
    dataset, loss_messages = annotation_writers.restrict_to_format(dataset, to)

    partitions = _complete_partitions(dataset)
    if not any(name.startswith(("val", "fold")) for name in partitions):
        log.warning(
            "The output has no validation partition, which most trainers need. Pass --split milp to create one."
        )
    output_dataset = _assign_output_paths(dataset, partitions, to)
    is_model_labeled = np.zeros(len(dataset), bool) if labels_corrected else find_model_labeled_images(dataset)
    if to == "coco" and any(len(set(is_model_labeled[indices])) > 1 for indices in partitions.values()):
        loss_messages.append(
            "A partition mixes model-labeled images with others. COCO can only mark a whole file as model-labeled, "
            "so its file is not marked."
        )

    with stage_directory(Path(out)) as directory:
        _write_annotations(directory, output_dataset, partitions, to, is_model_labeled)
        if has_images:
            for image_index, file in enumerate(output_dataset.files.tolist()):
                annotation_writers.copy_image(dataset.get_image_path(image_index), directory / file, link)
    sizes = ", ".join(f"{name} {len(indices):,}" for name, indices in partitions.items())
    objects = f"{len(dataset.boxes):,} {OBJECT_NOUNS[task]}"
    log.info(f"Saved {len(dataset):,} images ({sizes}) and {objects} as {to.upper()} in {out}")
    return loss_messages


def _apply_split(dataset: Dataset, split: StrPath | None, group_by: StrPath | None, labels_corrected: bool) -> Dataset:
    """Partition `dataset` as training would, and drop the video frames that the split leaves between partitions."""
    partitions = Partitions.from_dataset(
        dataset,
        fspath(split or "official"),
        group_by=fspath(group_by) if group_by else None,
        labels_corrected=labels_corrected,
    )
    gap_keys = set(partitions.split.gaps)
    gap_files = [file for key, file in zip(dataset.get_image_keys(), dataset.files, strict=True) if key in gap_keys]
    return partitions.dataset.filter_images(~np.isin(partitions.dataset.files, gap_files))


def _transform_to_upright(dataset: Dataset) -> Dataset:
    """Map the objects onto each image at its actual size and in its EXIF orientation, as other trainers expect."""
    boxes = dataset.boxes
    sizes = dataset.sizes.copy()
    xyxy = boxes.xyxy.copy()
    areas = boxes.area.copy()
    polygons = copy(boxes.polygons)
    masks = copy(boxes.masks)
    for image_index, declared_size in enumerate(dataset.sizes.tolist()):
        header = read_header(dataset.get_image_path(image_index))
        orientation = header.orientation if header.is_labeled_as_stored(declared_size, exif=dataset.exif) else 1
        if orientation <= 1 and header.upright_size == tuple(declared_size):
            continue
        rows = boxes.get_image_slice(image_index)
        corners = _apply_orientation(xyxy[rows].reshape(-1, 2, 2) / declared_size, orientation)
        xyxy[rows] = (np.sort(corners, axis=1) * header.upright_size).reshape(-1, 4)
        areas[rows] *= np.prod(header.upright_size) / np.prod(declared_size)
        sizes[image_index] = header.upright_size
        if polygons is not None:
            polygons[rows] = _apply_orientation(polygons[rows] / declared_size, orientation) * header.upright_size
        if masks is not None:
            basis = np.array([[0, 0], [1, 0], [0, 1]]) / declared_size
            origin, x_point, y_point = _apply_orientation(basis, orientation) * header.upright_size
            matrix = np.column_stack([x_point - origin, y_point - origin, origin])
            masks[rows] = [mask.transform(matrix) for mask in masks[rows]]
    return replace(dataset, sizes=sizes, boxes=replace(boxes, xyxy=xyxy, area=areas, polygons=polygons, masks=masks))


def _apply_orientation(points: np.ndarray, orientation: int) -> np.ndarray:
    """Map normalized (..., 2) `points` from the stored image to the upright one, for an EXIF `orientation` (1 to 8)."""
    if orientation > 4:  # transposed
        points = points[..., ::-1]
    is_x_flipped = orientation % 4 in (2, 3)
    is_y_flipped = orientation % 4 in (3, 0)
    return np.where([is_x_flipped, is_y_flipped], 1 - points, points)


def _complete_partitions(dataset: Dataset) -> PartitionIndices:
    """Return the dataset's partitions, plus one for all other images: "default", or "train" if it is the only one."""
    partitions = dict(dataset.partitions)
    assigned_indices = [image_index for indices in partitions.values() for image_index in indices]
    unassigned_indices = np.setdiff1d(np.arange(len(dataset)), assigned_indices)
    if len(unassigned_indices):
        partitions["default" if partitions else "train"] = unassigned_indices
    return partitions


def _assign_output_paths(dataset: Dataset, partitions: PartitionIndices, output_format: str) -> Dataset:
    """Return `dataset` with the image paths, image ids and class ids that it has in the output directory."""

    def assign_integer_ids(ids: Sequence[SourceId]) -> Sequence[SourceId]:
        """Keep the integer ids of a COCO dataset, and number any others from 1."""
        if dataset.format == "coco" and all(isinstance(source_id, int) for source_id in ids):
            return ids
        return range(1, len(ids) + 1)

    names = annotation_writers.assign_unique_names(map(dataset.get_image_path, range(len(dataset))))
    directories = np.full(len(dataset), IMAGE_DIRECTORIES[output_format], object)
    if output_format != "voc":  # VOC has its partitions in lists, not in directories
        for partition, indices in partitions.items():
            directories[indices] += f"/{partition}"
    files = [f"{directory}/{name}" for directory, name in zip(directories, names, strict=True)]
    image_ids = assign_integer_ids(dataset.get_image_keys()) if output_format == "coco" else list(map(get_stem, names))
    return replace(
        dataset,
        files=np.array(files, str),
        image_ids=np.array(list(image_ids), object),
        class_ids=tuple(assign_integer_ids(dataset.class_ids)),
    )


def _write_annotations(
    directory: Path, dataset: Dataset, partitions: PartitionIndices, output_format: str, is_model_labeled: np.ndarray
) -> None:
    """Write all files except the images, and carry over the mark of the model-labeled ones."""
    for output_file in _encode_annotations(dataset, partitions, output_format, is_model_labeled):
        path = directory / output_file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(output_file.content)
    if output_format == "yolo":
        model_labeled = dataset.select_images(np.flatnonzero(is_model_labeled))
        mark_yolo_files(directory, annotation_writers.encode_label_files(model_labeled, "yolo"))


def _encode_annotations(
    dataset: Dataset, partitions: PartitionIndices, output_format: str, is_model_labeled: np.ndarray
) -> Iterator[OutputFile]:
    """Yield the annotation files, and for VOC and YOLO also the class list and the files that define partitions."""
    if output_format == "coco":
        for name, indices in partitions.items():
            origin = MODEL_LABELED_MARK if is_model_labeled[indices].all() else ""
            content = coco_writer.encode_coco_file(dataset.select_images(indices), f"images/{name}", origin)
            yield OutputFile(coco_writer.ANNOTATION_PATH.format(name), content)
        return
    for is_selected, origin in ((~is_model_labeled, ""), (is_model_labeled, MODEL_LABELED_MARK)):
        subset = dataset.select_images(np.flatnonzero(is_selected))
        for path, content in annotation_writers.encode_label_files(subset, output_format, origin):
            yield OutputFile(path, content)
    for path, content in annotation_writers.encode_mask_files(dataset, output_format):
        yield OutputFile(path, content)
    yield OutputFile(CLASS_LIST_NAME, encode_lines(dataset.class_names))
    if output_format == "voc":
        yield from voc.encode_partitions(dataset, partitions)
    else:
        required_keys = {"train": "", "val": ""}  # Ultralytics needs both
        partition_paths = required_keys | {name: f"images/{name}" for name in partitions}
        yield from yolo.encode_settings_files(partition_paths, dict(enumerate(dataset.class_names)), dataset.boxes.task)
