"""Count a dataset's images and boxes, and list its issues."""

from dataclasses import replace
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any

import numpy as np

from detection.api.data import DataPaths, list_data_paths, open_dataset
from detection.config.options import TaskName
from detection.data.checks import check_images
from detection.data.classes import ClassMap
from detection.data.dataset import Dataset, DatasetNote
from detection.data.discovery.layouts import AnnotationParseError
from detection.data.images import ExifMode
from detection.data.model_labels import find_model_labeled_images
from detection.partitions.partitions import Partitions
from detection.reporting.dataset_statistics import compute_dataset_statistics
from detection.reporting.image_grid import save_dataset_grid
from detection.utils.errors import UserError
from detection.utils.files import write_json
from detection.utils.outputs import check_outputs


def check(
    data: DataPaths,
    *,
    task: TaskName = "box",
    format: str | None = None,
    exif: ExifMode | None = None,
    map_classes: ClassMap | None = None,
    split: str | PathLike[str] | None = None,
    group_by: str | None = None,
    seed: int = 0,
    labels_corrected: bool = False,
    json: str | PathLike[str] | None = None,
    sheet: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Count a dataset's images and boxes, and run the checks that training runs before its first step.

    Args:
        data: A directory, an annotation file or a sources.yaml, or a list of them to merge by class name.
        task: The geometry to read and draw: "box", "obb" for oriented boxes, or "mask".
        format: The format to read, such as "voc", "coco" or "yolo", if a directory contains more than one.
        exif: "apply" or "ignore": whether the labeling tool rotated the images according to their EXIF tag.
        map_classes: Classes to merge, rename and drop, such as `{"van": "car", "other": None}`.
        split: The split to check, as for `train`. `group_by`, `seed` and `labels_corrected` are also as for `train`.
        json: A file to write the result to.
        sheet: A JPEG or PNG file for a grid of 16 sample images with their boxes.

    Returns:
        The dict that `stratadet check --json` writes. `images`, `boxes` and `classes` count the usable data, and
        `partitions` has the same counts for each predefined partition. Each entry of `problems` has `kind`, `file`,
        `action` and `detail`. `notes` state how valid data was read, such as polygons as boxes. `refusal` is the error
        that training would raise, or None; data with only model-labeled images gets a note instead. `sheet` is the
        path of the sample grid, or None.

    Raises:
        UserError: If `data` contains no dataset.

    Example:
        >>> result = detection.check("my-export")
        >>> result["images"], result["refusal"], {problem["kind"] for problem in result["problems"]}
        (364, None, {'box past the edge of its image'})
    """
    split = str(split) if split else None
    json_path = Path(json) if json else None
    sheet_path = Path(sheet) if sheet else None
    option_files = [path for path in (split, group_by) if path and isfile(path)]  # noqa: PTH113
    check_outputs([*list_data_paths(data), *option_files], statistics=json_path, image=sheet_path)

    error_message = None
    try:
        dataset = open_dataset(data, format=format, exif=exif, map_classes=map_classes, task=task)
    except AnnotationParseError as error:
        dataset = error.dataset
        error_message = str(error)
    check_outputs(dataset.inputs, statistics=json_path, image=sheet_path)

    checked = None
    if not labels_corrected and len(dataset) > 0 and find_model_labeled_images(dataset).all():
        # A batch of pre-labels is valid data. It is split only once it is corrected or merged with other data.
        action = "only trained on; to train on these alone, correct them and pass --labels-corrected"
        dataset = dataset.add_notes([DatasetNote("model-labelled image", str(dataset.files[0]), action, len(dataset))])
    elif not error_message:
        try:
            partitions = Partitions.from_dataset(
                dataset, split, seed=seed, group_by=group_by, labels_corrected=labels_corrected
            )
            checked = partitions.dataset
            partitions.require_trainable()
        except UserError as error:
            error_message = str(error)
    if checked is None:
        checked = check_images(dataset)
    if not len(checked):
        sheet_path = None

    result = compute_dataset_statistics(_select_counted_images(dataset, checked))
    result |= {"refusal": error_message, "sheet": str(sheet_path) if sheet_path else None}
    if json_path:
        write_json(json_path, result)
    if sheet_path:
        save_dataset_grid(checked, sheet_path, seed)
    return result


def _select_counted_images(dataset: Dataset, checked: Dataset) -> Dataset:
    """Return the images of `checked` in the predefined partitions of `dataset`, with the issues of both.

    If no image is usable, return all of `dataset`, so that its annotations are still counted.
    """
    issues = dataset.issues + checked.issues
    if not len(checked):
        return replace(dataset, issues=issues)
    partitions = dataset.filter_images(np.isin(dataset.files, checked.files)).partitions
    return replace(checked, partitions=partitions, issues=issues)
