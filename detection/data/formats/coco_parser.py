"""Parsing and validating one COCO annotation file. `coco` describes the format."""

import re
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from detection.config.options import TaskName
from detection.data.dataset import Dataset, DatasetIssue, SourceId, get_class_key, sanitize_image_sizes
from detection.data.discovery.file_index import FileIndex, get_parent_directory
from detection.data.discovery.path_resolver import PathResolver
from detection.data.discovery.predefined_splits import PARTITION_ORDER
from detection.data.discovery.sources import AnnotationSource
from detection.data.formats.box_formats import is_xyxy_by_area
from detection.data.formats.image_lookup import resolve_image_files
from detection.data.formats.outlines import (
    CocoSegmentation,
    Outline,
    build_geometry_columns,
    build_rotated_corners,
    describe_missing_geometry,
    has_geometry,
    parse_coco_segmentation,
)
from detection.data.formats.records import BOXLESS_ANNOTATION_KIND
from detection.data.formats.shapes import Shape, build_shape_notes
from detection.data.images import read_upright_size
from detection.data.issue_actions import SKIPPED_ACTION
from detection.structures.boxes import compute_rotated_bounds, convert_xywh_to_xyxy, parse_degrees
from detection.structures.instances import Instances
from detection.structures.masks import RleMask
from detection.utils.errors import UserError, suggest_closest
from detection.utils.files import read_json

FILE_DESCRIPTION = "a COCO annotation file"
BBOX_HINT = "Write each bbox as [x, y, width, height]."
SEGMENTATION_HINT = 'Write it as [[x1, y1, x2, y2, ...]], or as {"size": [height, width], "counts": ...}.'
MISSING_BOX = (np.nan,) * 4
NULL = msgspec.Raw(b"null")
NONZERO_DIGIT = re.compile(rb"[1-9]")
XYWH_MODES = (None, 1, "XYWH_ABS", "xywh")  # 1 is Detectron2's BoxMode.XYWH_ABS


class Image(msgspec.Struct, gc=False):
    id: SourceId
    file_name: str | None = None
    filename: Any = None  # a common misspelling, which is reported
    width: float | None = None
    height: float | None = None


class CvatAttributes(msgspec.Struct, gc=False):
    rotation: Any = None  # in degrees
    occluded: Any = None  # CVAT sets it on every annotation, so it identifies a CVAT export


class Annotation(msgspec.Struct, gc=False):
    image_id: SourceId
    category_id: SourceId
    bbox: msgspec.Raw = NULL  # decoded later: as floats, it needs four times the memory while the file is loaded
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: Any = None
    segmentation: msgspec.Raw = NULL
    keypoints: msgspec.Raw = NULL
    bbox_mode: Any = None
    rotation: Any = None
    angle: Any = None
    attributes: CvatAttributes | list[Any] | str | float | bool | None = None


class Category(msgspec.Struct, gc=False):
    id: SourceId
    name: str | int
    supercategory: str | int | None = None


class CocoFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] | None = None
    info: Any = None


class AnnotationColumns(NamedTuple):
    """The geometry and the flags of a file's annotations, one row per annotation."""

    xyxy: np.ndarray  # NaN if there is no bbox
    areas: np.ndarray  # NaN if there is no positive area
    is_crowd: np.ndarray
    shapes: list[Shape | None]
    outlines: list[Outline]  # empty with --task box


def read_coco_file(file_index: FileIndex, source: AnnotationSource, resolver: PathResolver, task: TaskName) -> Dataset:
    """Read the annotation file of `source`, and locate its images with `resolver`."""
    path = Path(file_index.register_input(source.annotations))
    content = read_json(path, CocoFile, FILE_DESCRIPTION)
    _reject_misnamed_keys(path, content, task)
    annotations = content.annotations or []
    category_ids = [category.id for category in content.categories]
    image_ids = [image.id for image in content.images]
    _index_unique_ids(path, "category", category_ids)
    _reject_geometry_keys(path, annotations)

    category_references = _resolve_ids([annotation.category_id for annotation in annotations], category_ids)
    image_references = _resolve_ids([annotation.image_id for annotation in annotations], image_ids)
    categories = _drop_parent_categories(content.categories, set(category_references))
    labels_by_id = {category.id: label for label, category in enumerate(categories)}
    image_indices = _map_ids_to_indices(path, "image_id", image_references, _index_unique_ids(path, "image", image_ids))
    labels = _map_ids_to_indices(path, "category_id", category_references, labels_by_id)
    columns = _extract_columns(path, annotations, task)

    files = resolve_image_files(path, source, resolver, [image.file_name or str(image.id) for image in content.images])
    partitions = [source.partition or file_index.directory_partitions[get_parent_directory(file)] for file in files]
    sizes = _read_image_sizes(file_index.root, files, content)
    _validate_outlines(path, columns, sizes, image_indices, task)
    geometry = build_geometry_columns(columns.outlines, columns.xyxy, task)
    columns = columns._replace(xyxy=geometry["xyxy"])
    dataset = Dataset(
        root=file_index.root,
        format="coco",
        sources=(path,),
        source_indices=np.zeros(len(files), int),
        label_files=np.array([str(path)] * len(files), object),
        source_class_ids=({get_class_key(str(category.name)): category.id for category in reversed(categories)},),
        class_names=tuple(str(category.name) for category in categories),
        class_ids=tuple(labels_by_id),
        image_ids=np.array(image_ids, object),
        files=np.array(files, str),
        sizes=sizes,
        boxes=Instances.from_rows(
            len(files), image_indices, labels=labels, area=columns.areas, crowd=columns.is_crowd, **geometry
        ),
        partitions={
            name: np.flatnonzero([partition == name for partition in partitions])
            for name in PARTITION_ORDER
            if name in partitions
        },
        notes=tuple(build_shape_notes(source.annotations, [shape for shape in columns.shapes if shape], task)),
    )
    return _drop_images_with_boxless_objects(dataset, image_indices, columns)


def _extract_columns(path: Path, annotations: list[Annotation], task: TaskName) -> AnnotationColumns:
    """Convert `annotations` to columns, and empty the list, which frees the file's bytes before boxes are decoded."""
    areas = np.array([annotation.area for annotation in annotations], float)
    encoded_boxes = msgspec.json.encode([annotation.bbox for annotation in annotations])
    cvat_attributes = {
        index: annotation.attributes
        for index, annotation in enumerate(annotations)
        if isinstance(annotation.attributes, CvatAttributes)
    }
    is_crowd = np.array([annotation.iscrowd for annotation in annotations], bool)
    # In a CVAT export, iscrowd only means that the object was drawn as a mask.
    is_crowd[[index for index, attributes in cvat_attributes.items() if attributes.occluded is not None]] = False
    is_crowd |= np.array([annotation.ignore in (1, "1") for annotation in annotations], bool)
    shapes = [_get_shape(annotation) for annotation in annotations]
    outlines = [] if task == "box" else _decode_segmentations(path, annotations)
    annotations.clear()

    xyxy = _decode_boxes(path, encoded_boxes, areas)
    for index, attributes in cvat_attributes.items():
        if outlines and outlines[index] is None and attributes.rotation is not None:
            outlines[index] = build_rotated_corners(xyxy[index].tolist(), parse_degrees(attributes.rotation))
        if attributes.rotation:
            unrotated_box = xyxy[index].tolist()
            xyxy[index] = compute_rotated_bounds(unrotated_box, attributes.rotation)
            if xyxy[index].tolist() != unrotated_box:
                shapes[index] = "rotated box"
    return AnnotationColumns(xyxy, np.where(areas > 0, areas, np.nan), is_crowd, shapes, outlines)


def _decode_segmentations(path: Path, annotations: list[Annotation]) -> list[Outline]:
    decoder = msgspec.json.Decoder(CocoSegmentation, strict=False)
    outlines: list[Outline] = []
    try:
        for annotation in annotations:
            outlines.append(parse_coco_segmentation(decoder.decode(annotation.segmentation)))
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{path}: annotations[{len(outlines)}] has an invalid segmentation: {error}. {SEGMENTATION_HINT}"
        ) from error
    return outlines


def _validate_outlines(
    path: Path, columns: AnnotationColumns, sizes: np.ndarray, image_indices: np.ndarray, task: TaskName
) -> None:
    """Raise UserError if an object lacks the geometry of `task`, or if an RLE's size differs from its image's."""
    for index, outline in enumerate(columns.outlines):
        if not has_geometry(outline, task) and not columns.is_crowd[index]:
            raise UserError(describe_missing_geometry(f"{path}: annotations[{index}]", task))
        if isinstance(outline, RleMask):
            width, height = sizes[image_indices[index]].tolist()
            if width and height and outline.image_size != (width, height):
                raise UserError(
                    f"{path}: annotations[{index}] has an RLE of size {outline.rle['size']}, but its image's "
                    f"[height, width] is {[height, width]}. Correct one of them."
                )


def _get_shape(annotation: Annotation) -> Shape | None:
    """Return the shape that `annotation` has in addition to its bbox, without decoding it."""
    if annotation.keypoints is not NULL and NONZERO_DIGIT.search(annotation.keypoints):
        return "keypoint set"
    if not NONZERO_DIGIT.search(annotation.segmentation):
        return None
    return "mask" if memoryview(annotation.segmentation)[0] == ord("{") else "polygon"


def _decode_boxes(path: Path, encoded_boxes: bytes, areas: np.ndarray) -> np.ndarray:
    """Decode a JSON list of bboxes to N × 4 xyxy. A missing bbox becomes NaN, and is later counted as invalid."""
    try:
        xywh = [
            box or MISSING_BOX
            for box in msgspec.json.decode(encoded_boxes, type=list[tuple[float, ...] | None], strict=False)
        ]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: {str(error).replace('$', 'annotations')}. {BBOX_HINT}") from error
    if set(map(len, xywh)) - {4}:
        index = next(index for index, box in enumerate(xywh) if len(box) != 4)
        raise UserError(f"{path}: annotations[{index}] has the bbox {list(xywh[index])}. {BBOX_HINT}")
    boxes = np.fromiter(chain.from_iterable(xywh), np.float64, 4 * len(xywh)).reshape(-1, 4)
    if is_xyxy_by_area(boxes, areas):
        raise UserError(f"{path}: the 'area' values show that the box format is xyxy (two corners). {BBOX_HINT}")
    return convert_xywh_to_xyxy(boxes)


def _read_image_sizes(root: Path, files: list[str], content: CocoFile) -> np.ndarray:
    """Return the width and height that each image's boxes refer to, or 0 if the file declares none."""
    sizes = sanitize_image_sizes([(image.width or 0, image.height or 0) for image in content.images])
    contributor = content.info.get("contributor") if isinstance(content.info, dict) else None
    if str(contributor).replace(" ", "") != "LabelStudio":
        return sizes
    # Label Studio declares the stored size, but draws its boxes on the image with its EXIF orientation applied.
    return sanitize_image_sizes([read_upright_size(root / file, size) for file, size in zip(files, sizes, strict=True)])


def _drop_images_with_boxless_objects(
    dataset: Dataset, image_indices: np.ndarray, columns: AnnotationColumns
) -> Dataset:
    """Drop each image that has a mask or keypoints without a bbox, since that object would be learned as background."""
    keep = np.ones(len(dataset), bool)
    for row in np.flatnonzero(np.isnan(columns.xyxy[:, 0])).tolist():
        if columns.shapes[row]:
            keep[image_indices[row]] = False
    if keep.all():
        return dataset
    files = dataset.files[~keep].tolist()
    issues = [DatasetIssue(BOXLESS_ANNOTATION_KIND, file, SKIPPED_ACTION, "no bbox") for file in files]
    return dataset.filter_images(keep).add_issues(issues)


def _drop_parent_categories(categories: list[Category], used_ids: set[SourceId]) -> list[Category]:
    """Drop a category that has no annotations and is the supercategory of others, as Roboflow adds one."""
    parent_names = {category.supercategory for category in categories}
    return [
        category
        for category in categories
        if category.id in used_ids or category.name not in parent_names or category.name == category.supercategory
    ]


def _resolve_ids(references: list[SourceId], ids: list[SourceId]) -> list[SourceId]:
    """Replace each reference with the item of `ids` that it means: "1" and 1 are one id, unless `ids` has both."""
    unlisted = set(references).difference(ids)
    if not unlisted:
        return references
    ids_by_text = {str(source_id): source_id for source_id in ids}
    aliases = {reference: ids_by_text.get(str(reference), reference) for reference in unlisted}
    return [aliases.get(reference, reference) for reference in references]


def _index_unique_ids(path: Path, item_name: str, ids: list[SourceId]) -> dict[SourceId, int]:
    """Map each id to its index in `ids`. Raise UserError if an id is repeated."""
    indices: dict[SourceId, int] = {}
    for index, source_id in enumerate(ids):
        if indices.setdefault(source_id, index) != index:
            raise UserError(f"{path} lists the {item_name} id {source_id!r} twice. Make each {item_name} id unique.")
    return indices


def _map_ids_to_indices(path: Path, key: str, ids: list[SourceId], indices: dict[SourceId, int]) -> np.ndarray:
    """Look up `ids`, the annotations' values of `key`, in `indices`. Raise UserError for an unknown id."""
    try:
        return np.fromiter(map(indices.__getitem__, ids), np.int64, len(ids))
    except KeyError as error:
        item_name = key.removesuffix("_id")
        raise UserError(
            f"{path}: annotations[{ids.index(error.args[0])}] has {key} {error}, but no {item_name} has that id. "
            f"Add the {item_name}, or remove the annotation."
        ) from error


def _reject_misnamed_keys(path: Path, content: CocoFile, task: TaskName) -> None:
    """Raise UserError if the file names, the boxes or the annotations are under another key than COCO's."""
    if any(image.filename and not image.file_name for image in content.images):
        raise UserError(f"{path}: an image has the key 'filename', but COCO requires 'file_name'. Rename the key.")
    needs_boxes = task == "box"  # other tasks derive a missing bbox from the segmentation
    if needs_boxes and content.annotations and all(bytes(item.bbox) == b"null" for item in content.annotations):
        raise UserError(f"{path}: no annotation has the key 'bbox'. Add it to each one, as [x, y, width, height].")
    if content.annotations is not None:
        return
    # A file without annotations is valid for a test partition whose boxes are withheld.
    values = read_json(path, dict[str, msgspec.Raw], FILE_DESCRIPTION)
    for key in values.keys() - {"annotations"}:
        if suggest_closest(key.lower(), ["annotations"]) or b'"bbox"' in bytes(values[key]):
            raise UserError(f"{path} has the key {key!r}, but COCO requires boxes under 'annotations'. Rename the key.")


def _reject_geometry_keys(path: Path, annotations: list[Annotation]) -> None:
    """Raise UserError for the keys that other tools add to change the meaning of a bbox."""
    for index, annotation in enumerate(annotations):
        if annotation.bbox_mode not in XYWH_MODES:
            raise UserError(
                f"{path}: annotations[{index}] has the bbox_mode {annotation.bbox_mode!a}, which COCO does not define. "
                f"{BBOX_HINT} Then remove 'bbox_mode'."
            )
        if annotation.rotation or annotation.angle:
            key = "rotation" if annotation.rotation else "angle"
            raise UserError(
                f"{path}: annotations[{index}] has the {key} {getattr(annotation, key)!a}, which COCO does not define. "
                f"Set 'bbox' to the object's axis-aligned bounding box, and remove {key!r}."
            )
