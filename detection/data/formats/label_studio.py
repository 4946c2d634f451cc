"""Label Studio's JSON and JSON-MIN exports.

Layout: one JSON list of tasks. A task has the URLs of its images and a list of annotations. The export contains no
images, so they are matched by name with the files around it.
Coordinates: x, y, width and height in percent of the upright image, where (x, y) is the top left corner.

`label_studio_regions` converts the results of one annotation to boxes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from detection.data.discovery.file_index import FileIndex, get_file_name, normalize_case
from detection.data.formats.label_studio_regions import Region, convert_results
from detection.data.formats.reader import ImageAnnotation
from detection.data.images import IMAGE_SUFFIXES
from detection.utils.errors import UserError
from detection.utils.files import read_json

SIGNATURE = re.compile(rb'(?s)\A\W*\[\s*\{.*"(completed_by|original_width|file_upload|annotation_id|data|points)"\s*:')
UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}[-_]")  # Label Studio adds it to the name of an uploaded file
FILE_DESCRIPTION = "a list of Label Studio tasks"
SUPERSEDED_KIND = "annotation of a task that has a later or a ground-truth one"


class Annotation(Struct, gc=False):
    result: Sequence[Region] = ()
    updated_at: Any = None
    ground_truth: bool | None = None
    was_cancelled: bool | None = None


class Task(Struct, gc=False):
    data: Any = None
    annotations: list[Annotation] | None = None
    completions: list[Annotation] | None = None  # the name of `annotations` before version 1


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    """Yield one annotation per image, selected from those of all tasks that contain the image."""
    tasks = read_json(path, list[Task], FILE_DESCRIPTION)
    if not all(isinstance(task.data, dict) for task in tasks):
        tasks = [_convert_json_min_row(row, path) for row in read_json(path, list[dict[str, Any]], FILE_DESCRIPTION)]
    tag_names = {
        result.to_name
        for task in tasks
        for annotation in _get_annotations(task)
        for result in annotation.result
        if result.to_name and _is_region(result)
    }
    annotations_by_image: dict[str, list[Annotation]] = defaultdict(list)
    locations = {}
    for task_number, task in enumerate(tasks, 1):
        try:
            task_annotations = _split_by_image(task, tag_names)
        except ValueError as error:
            raise UserError(f"{path}, task {task_number} {error}.") from error
        for image, annotations in task_annotations.items():
            annotations_by_image[image] += annotations
            locations[image] = f"task {task_number}"
    images = list(annotations_by_image)
    for image, name in zip(images, _restore_uploaded_names(images, file_index), strict=True):
        yield _select_annotation(name, annotations_by_image[image])._replace(location=locations[image])


def _get_annotations(task: Task) -> list[Annotation]:
    """Return the annotations of `task` that were not cancelled."""
    return [annotation for annotation in task.annotations or task.completions or () if not annotation.was_cancelled]


def _is_region(result: Region) -> bool:
    """Return whether `result` lies on an image, unlike a relation or a choice for the whole task."""
    value = result.value or result
    return bool(result.original_width or value.x is not None or value.points or value.rle)


def _split_by_image(task: Task, tag_names: set[str]) -> dict[str, list[Annotation]]:
    """Return the annotations of each image in `task`. `tag_names` are the `to_name` values of the whole export.

    The export lacks the labeling configuration, so among several images, a tag's name must equal its data key.
    """
    images_by_key = {}
    for key, value in task.data.items():
        urls = value if isinstance(value, list) else [value]
        names = [str(url).rpartition("?d=")[2].partition("?")[0] for url in urls]
        if names and (key == "image" or key in tag_names or names[0].lower().endswith(IMAGE_SUFFIXES)):
            images_by_key[key] = names
    images = {name for names in images_by_key.values() for name in names}
    annotations = _get_annotations(task)
    if not images:
        raise ValueError("has no image file in its 'data'. Put the image's path or URL under the key 'image'")
    if len(images) == 1:
        return {images.pop(): annotations}
    if len(images_by_key) == 1:  # a list of images, in one tag of any name
        images_by_key = dict.fromkeys(tag_names, *images_by_key.values())
    if not tag_names:
        raise ValueError(
            f"has {len(images)} image files, but no region has a 'to_name' that identifies its image. "
            "Export the project as JSON, not JSON-MIN"
        )
    if not tag_names <= images_by_key.keys():
        raise ValueError(
            f"has images under {', '.join(map(ascii, images_by_key))}, but regions on the tags "
            f"{', '.join(map(ascii, sorted(tag_names)))}. "
            "Rename each key in 'data' to the name of the <Image> tag that shows it"
        )

    def find_image(result: Region) -> str:
        names = images_by_key.get(result.to_name or "", [])
        index = result.item_index or 0
        if not 0 <= index < len(names):
            raise ValueError(
                f"has a region with item_index {index}, but the tag {result.to_name!a} has {len(names)} images. "
                "Export the project again"
            )
        return names[index]

    def select_results(annotation: Annotation, image: str) -> Annotation:
        results = [result for result in annotation.result if _is_region(result) and find_image(result) == image]
        return replace(annotation, result=results)

    # An image whose tag has no region in the whole export may be only a thumbnail or a reference.
    annotated_images = [name for key in sorted(tag_names) for name in images_by_key[key]]
    return {image: [select_results(annotation, image) for annotation in annotations] for image in annotated_images}


def _convert_json_min_row(row: dict[str, Any], path: Path) -> Task:
    """Convert a JSON-MIN row, which has one list of results per control tag, under keys that the user chose.

    JSON-MIN has no region ids, so results of different tags get the same id if their shapes are equal.
    """
    regions = []
    for value in row.values():
        results = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
        try:
            tag_regions = convert(results, list[Region], strict=False)
        except ValidationError as error:
            raise UserError(f"{path}, task {row.get('id')}: {error}. Export the project again, as JSON.") from error
        occurrences = Counter[str]()
        for region in tag_regions:
            geometry_key = region.get_geometry_key()
            occurrences[geometry_key] += 1
            region.id = f"{geometry_key} {occurrences[geometry_key]}"
        regions += tag_regions
    data = {key: value for key, value in row.items() if isinstance(value, str)}
    annotation = Annotation(regions, row.get("updated_at"))
    return Task(data, [annotation] if regions or row.get("annotation_id") else [])


def _select_annotation(image: str, annotations: list[Annotation]) -> ImageAnnotation:
    """Convert the annotation that is marked as ground truth, or else the latest. Report the others as skipped."""
    if not annotations:
        return ImageAnnotation(image, None)
    selected = max(reversed(annotations), key=lambda item: (bool(item.ground_truth), str(item.updated_at)))
    converted = convert_results(image, selected.result)
    superseded = [SUPERSEDED_KIND] * (len(annotations) - 1)
    return converted._replace(skipped_items=[*converted.skipped_items, *superseded])


def _restore_uploaded_names(images: list[str], file_index: FileIndex) -> Iterator[str]:
    """Yield the original file name of each uploaded image if exactly one local file matches, and else its URL.

    An upload adds a prefix, replaces spaces with underscores, and removes other punctuation.
    """
    local_names = set(map(get_file_name, file_index.images))
    local_names_by_key = defaultdict(list)
    for name in local_names:
        local_names_by_key[re.sub(r"[^-\w.]", "", normalize_case(name).replace(" ", "_"))].append(name)
    uploaded_names = [unquote(get_file_name(image)) for image in images]
    keys = [normalize_case(UPLOAD_PREFIX.sub("", name)) for name in uploaded_names]
    key_counts = Counter(keys)
    for image, uploaded_name, key in zip(images, uploaded_names, keys, strict=True):
        was_renamed = UPLOAD_PREFIX.match(uploaded_name) and uploaded_name not in local_names
        is_unique = key_counts[key] == len(local_names_by_key[key]) == 1
        yield local_names_by_key[key][0] if was_renamed and is_unique else image
