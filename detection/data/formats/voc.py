"""Pascal VOC: reading and writing.

Layout: one XML file per image, in Annotations/ beside JPEGImages/, or next to the image. The optional lists
ImageSets/Main/PARTITION.txt name the stems of each partition.
Coordinates: <bndbox> has xmin, ymin, xmax and ymax in pixels. The VOC devkit counts from 1 and includes both ends, but
most labeling tools count from 0. The origin is taken from --format, else from the signature of the tool that wrote the
file. Other files are 1-based, unless one of them has a coordinate of 0 or labelmap.txt declares otherwise.
roLabelImg's <robndbox> has a center, a size and a clockwise angle in radians. For masks, see `voc_masks`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import degrees
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.sax.saxutils import escape

import numpy as np

from detection.config.options import TaskName
from detection.data.dataset import Dataset, DatasetIssue, DatasetNote, PartitionIndices
from detection.data.discovery.file_index import (
    FileIndex,
    get_file_name,
    get_parent_directory,
    get_stem,
    infer_partition,
)
from detection.data.discovery.label_pairing import pair_labels_with_images
from detection.data.discovery.partition_lists import apply_partition_lists, find_partition_lists, merge_unlisted_sources
from detection.data.discovery.sources import Layout
from detection.data.formats.outlines import Outline, build_polygon_mask, build_rotated_corners
from detection.data.formats.records import (
    BoxFlag,
    ImageRecord,
    LabeledBox,
    OutputFile,
    build_dataset,
    build_parse_issue,
    encode_lines,
)
from detection.data.formats.shapes import Shape
from detection.data.formats.voc_masks import MaskMismatchError, get_mask_file, read_masks
from detection.data.issue_actions import SKIPPED_ACTION
from detection.structures.boxes import compute_rotated_bounds, convert_center_to_xyxy, parse_degrees
from detection.structures.polygons import convert_polygons_to_rotated
from detection.utils.errors import UserError
from detection.utils.files import read_bytes

SUFFIXES = (".xml",)
HAS_FILE_PER_IMAGE = True
IMAGE_DIRECTORY = "JPEGImages"
LABEL_DIRECTORY = "Annotations"
LABEL_MAP = "labelmap.txt"  # CVAT's list of classes
ZERO_ORIGIN_COMMENT = "# coordinate_origin: 0"
EMPTY_CONTENT = re.compile(rb"[\s\0\xef\xbb\xbf]*")  # allows a byte-order mark
BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
ANGLE_TAGS = {"angle", "rotation", "theta"}
FILE_TEMPLATE = """<annotation>
  <filename>{}</filename>
  <source><annotation>{}</annotation><coordinate_origin>{}</coordinate_origin></source>
  <size><width>{}</width><height>{}</height><depth>3</depth></size>{}
</annotation>"""
OBJECT_TEMPLATE = """
  <object>
    <name>{}</name><pose>Unspecified</pose><truncated>0</truncated><difficult>{:d}</difficult>
    <bndbox><xmin>{:.10g}</xmin><ymin>{:.10g}</ymin><xmax>{:.10g}</xmax><ymax>{:.10g}</ymax></bndbox>
  </object>"""
ROTATED_OBJECT_TEMPLATE = """
  <object>
    <type>robndbox</type>
    <name>{}</name><pose>Unspecified</pose><truncated>0</truncated><difficult>{:d}</difficult>
    <robndbox><cx>{:.4f}</cx><cy>{:.4f}</cy><w>{:.4f}</w><h>{:.4f}</h><angle>{:.8f}</angle></robndbox>
  </object>"""


class PixelOffsets(NamedTuple):
    """What a file adds to 0-based coordinates."""

    minimum: int  # to xmin and ymin
    maximum: int  # to xmax and ymax


ZERO_BASED = PixelOffsets(0, 0)
ONE_BASED = PixelOffsets(1, 0)  # the maxima are inclusive
ROBOFLOW_OFFSETS = PixelOffsets(1, 1)


class VocBox(NamedTuple):
    """One box, in the file's own coordinates."""

    class_name: str
    values: tuple[float, ...]  # xmin, ymin, xmax, ymax
    flag: BoxFlag
    shape: Shape | None = None
    rotation: str | None = None  # in degrees, not yet applied
    is_continuous: bool = False  # the values are not pixel indices, and so have no offsets
    polygon: Element | None = None  # not yet parsed

    def to_labeled_box(self, offsets: PixelOffsets) -> LabeledBox[str]:
        """Subtract `offsets`, and then apply the rotation."""
        xyxy: Sequence[float] = self._subtract_offsets(offsets)
        if self.rotation:
            xyxy = compute_rotated_bounds(xyxy, self.rotation)
        if self.is_continuous:
            xyxy = [round(value, 4) for value in xyxy]
        return self.class_name, xyxy, self.flag

    def build_outline(self, offsets: PixelOffsets) -> Outline:
        """Return the rotated box, or the <polygon>, whose descendants are x1, y1, x2, ... or x, y, x, ..."""
        if self.polygon is not None:
            return build_polygon_mask([float(item.text or "") for item in self.polygon.iter() if item.tag[0] in "xy"])
        if self.rotation is None:
            return None
        return build_rotated_corners(self._subtract_offsets(offsets), parse_degrees(self.rotation))

    def _subtract_offsets(self, offsets: PixelOffsets) -> tuple[float, ...]:
        if self.is_continuous:
            return self.values
        left, top, right, bottom = self.values
        min_offset, max_offset = offsets
        return left - min_offset, top - min_offset, right - max_offset, bottom - max_offset


class VocAnnotation(NamedTuple):
    """The content of one XML file."""

    size: tuple[float, ...]
    boxes: tuple[VocBox, ...]
    offsets: PixelOffsets | None  # None if the tool that wrote the file is unknown

    def has_zero_coordinate(self) -> bool:
        """Return whether a coordinate is 0, which no 1-based file has. An all-zero box is only a placeholder."""
        return any(0 in box.values and any(box.values) and not box.is_continuous for box in self.boxes)


class ParsedFile(NamedTuple):
    label_file: str
    image: str
    partitions: tuple[str | None, ...]
    annotation: VocAnnotation


def find_files(file_index: FileIndex) -> list[str]:
    """Return all XML files if any of them is VOC, so that a corrupt one is reported instead of ignored."""
    files = file_index.get_files(".xml")
    return files if any(_has_signature(file_index, file) for file in files) else []


def detect_layout(file_index: FileIndex, files: list[str], task: TaskName = "box") -> Layout:
    """Pair `files` with images. Partitions come from ImageSets, else from other lists, else from directories."""
    mask_lists = _find_official_lists(file_index, "/segmentation") if task == "mask" else {}
    official_lists = mask_lists or _find_official_lists(file_index, "(/main)?")
    lists = official_lists or find_partition_lists(file_index)
    sources = pair_labels_with_images(file_index, files, file_index.images, lists)
    layout, unlisted_sources = apply_partition_lists(file_index, sources, lists)
    if official_lists and layout.sources:
        # The official VOC2012 also contains the annotations of its other tasks.
        unlisted_files = [pair.image or pair.label for source in unlisted_sources for pair in source.pairs]
        layout.notes += [DatasetNote("annotation file in no list", file, SKIPPED_ACTION) for file in unlisted_files]
    else:
        layout.sources = merge_unlisted_sources(layout.sources, unlisted_sources)
    return replace(layout, covers_all_images=len(files) == len(file_index.get_files(".xml")))


def read(file_index: FileIndex, layout: Layout) -> Dataset:
    """Parse all XML files, determine their pixel origin, and convert their boxes to 0-based coordinates."""
    parsed_files, issues = _parse_files(file_index, layout)
    unknown_origin_files = [parsed for parsed in parsed_files if parsed.annotation.offsets is None]
    zero_file = next((parsed for parsed in unknown_origin_files if parsed.annotation.has_zero_coordinate()), None)
    default_offsets = ZERO_BASED if has_zero_origin_comment(file_index) or zero_file else ONE_BASED
    records = []
    origins = set()
    for label_file, image, partitions, annotation in parsed_files:
        offsets = annotation.offsets or default_offsets
        if layout.pixel_origin is not None and offsets.minimum != layout.pixel_origin:
            offsets = ONE_BASED if layout.pixel_origin else ZERO_BASED
        origins.add(offsets.minimum)
        objects = tuple(box.to_labeled_box(offsets) for box in annotation.boxes)
        shapes = [box.shape for box in annotation.boxes if box.shape]
        record = ImageRecord(get_stem(label_file), image, annotation.size, objects, partitions, label_file, shapes)
        if layout.task != "box":
            try:
                record = record._replace(outlines=_read_outlines(file_index, record, annotation, offsets, layout.task))
            except UserError as error:
                issues.append(build_parse_issue(label_file, error))
                continue
            except MaskMismatchError as error:
                issues.append(DatasetIssue("mask that does not match its XML file", image, SKIPPED_ACTION, str(error)))
                continue
        records.append(record)
    dataset = build_dataset(file_index, "voc", records, issues, task=layout.task)
    dataset = replace(dataset, pixel_origin=min(origins, default=0))
    if zero_file and layout.pixel_origin is None:
        action = "read as 0-based, since a coordinate is 0; --format voc-1-based overrides this"
        file_count = len({parsed.label_file for parsed in unknown_origin_files})
        return dataset.add_notes([DatasetNote("VOC file", zero_file.label_file, action, file_count)])
    return dataset


def has_zero_origin_comment(file_index: FileIndex) -> bool:
    """Return whether labelmap.txt declares 0-based files. labelImg preserves it, unlike a mark inside an XML file."""
    if LABEL_MAP not in file_index.get_files(".txt"):
        return False
    return file_index.read_head(LABEL_MAP).startswith(ZERO_ORIGIN_COMMENT.encode())


def sort_classes(dataset: Dataset) -> Dataset:
    """Sort the classes by name and number them from 1, as prediction files do, since VOC has no class ids."""
    return dataset.reorder_classes(sorted(dataset.class_names), range(1, len(dataset.class_names) + 1))


def encode_partitions(dataset: Dataset, partitions: PartitionIndices) -> Iterator[OutputFile]:
    """Yield the lists in ImageSets/Main: one per partition, and trainval.txt."""
    if {"train", "val"} <= partitions.keys():
        partitions = {"trainval": np.union1d(partitions["train"], partitions["val"])} | partitions
    image_keys = dataset.get_image_keys()
    for name, image_indices in partitions.items():
        lines = (str(image_keys[image_index]) for image_index in image_indices.tolist())
        content = encode_lines(lines)
        yield OutputFile(f"ImageSets/Main/{name}.txt", content)
        if dataset.boxes.masks is not None:
            yield OutputFile(f"ImageSets/Segmentation/{name}.txt", content)


def encode_label_files(dataset: Dataset, origin: str = "", is_zero_based: bool = False) -> Iterator[bytes]:
    """Yield the XML file of each image. Each file declares its pixel origin.

    Args:
        dataset: A dataset in any format.
        origin: The mark of model-labeled data, for <source>.
        is_zero_based: Count pixels from 0, as labeling tools do, instead of from 1, as the VOC devkit does.
    """
    offsets = ZERO_BASED if is_zero_based else ONE_BASED
    boxes = dataset.boxes
    if boxes.polygons is None:
        template = OBJECT_TEMPLATE
        values = (boxes.xyxy + np.repeat(offsets, 2)).round(4)
    else:
        template = ROTATED_OBJECT_TEMPLATE
        values = convert_polygons_to_rotated(boxes.polygons)
        values[:, -1] %= np.pi  # the range of roLabelImg's angles
    class_names = list(map(escape, dataset.class_names))
    for image_index, image in enumerate(dataset.files.tolist()):
        rows = boxes.get_image_slice(image_index)
        objects = zip(boxes.labels[rows].tolist(), boxes.difficult[rows].tolist(), values[rows].tolist(), strict=True)
        elements = "".join(template.format(class_names[label], flag, *box) for label, flag, box in objects)
        width, height = dataset.sizes[image_index]
        text = FILE_TEMPLATE.format(escape(get_file_name(image)), origin, offsets.minimum, width, height, elements)
        yield text.encode(errors="replace")


def _has_signature(file_index: FileIndex, file: str) -> bool:
    head = file_index.read_head(file).replace(b"\0", b"")  # UTF-16 has one NUL per ASCII character
    return bool(re.search(rb"<annotation\b", head))


def _read_outlines(
    file_index: FileIndex, record: ImageRecord, annotation: VocAnnotation, offsets: PixelOffsets, task: TaskName
) -> Sequence[Outline]:
    """Return the outline of each object: from the image's PNG mask if `task` needs masks, or else from `annotation`."""
    mask_file = get_mask_file(record.label_file)
    if task == "mask" and (file_index.root / mask_file).is_file():
        return read_masks(file_index.register_input(mask_file), [xyxy for _, xyxy, _ in record.objects], record.size)
    try:
        return [box.build_outline(offsets) for box in annotation.boxes]
    except ValueError as error:
        raise UserError(
            f"{file_index.root / record.label_file} has an invalid <polygon>: {error}. Correct it."
        ) from error


def _find_official_lists(file_index: FileIndex, subdirectory_pattern: str) -> dict[str, str | None]:
    """Map each list in one directory of ImageSets to its partition, except per-class lists such as cat_train.txt."""
    files = [
        file
        for file in file_index.get_files(".txt")
        if re.search(f"(^|/)imagesets{subdirectory_pattern}$", get_parent_directory(file).lower())
    ]
    per_class_suffixes = tuple(f"_{get_stem(file)}" for file in files)
    return {file: infer_partition(get_stem(file)) for file in files if not get_stem(file).endswith(per_class_suffixes)}


def _parse_files(file_index: FileIndex, layout: Layout) -> tuple[list[ParsedFile], list[DatasetIssue]]:
    """Parse the XML files of `layout` in sorted order. Return the valid ones, and an issue for each other one."""
    parsed_files = []
    issues = []
    pairs = sorted(layout.get_pair_partitions().items(), key=lambda item: item[0].label[: -len(".xml")])
    for (label_file, image), partitions in pairs:
        try:
            annotation = _parse_file(file_index.register_input(label_file), keeps_polygons=layout.task != "box")
        except UserError as error:
            if image or _has_signature(file_index, label_file):
                issues.append(build_parse_issue(label_file, error))
                continue
            annotation = None
        if annotation:
            parsed_files.append(ParsedFile(label_file, image or _guess_image_path(label_file), partitions, annotation))
        else:
            issues.append(DatasetIssue("XML file that is empty or not VOC", label_file, SKIPPED_ACTION))
    return parsed_files, issues


def _guess_image_path(label_file: str) -> str:
    """Return the path at which the missing image of `label_file` is expected."""
    path = f"/{label_file[: -len('.xml')]}.jpg"
    return path.replace(f"/{LABEL_DIRECTORY}/", f"/{IMAGE_DIRECTORY}/")[1:]


def _parse_file(path: str, keeps_polygons: bool) -> VocAnnotation | None:
    """Parse one XML file. Return None if it is empty, or if its root element is not <annotation>."""
    try:
        content = read_bytes(path).lstrip()
        if EMPTY_CONTENT.fullmatch(content):
            return None
        root = fromstring(content)
        if root.tag != "annotation":
            return None
        return VocAnnotation(_parse_size(root), tuple(_parse_boxes(root, keeps_polygons)), _detect_tool_offsets(root))
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is not a valid VOC annotation: {error}. Correct the file and save it as UTF-8, or remove it."
        ) from error


def _parse_size(root: Element) -> tuple[float, ...]:
    """Return the declared width and height, with 0 for a missing value."""
    size = root.find("size")
    if size is None:
        return 0.0, 0.0
    return tuple(float((size.findtext(tag) or "").strip() or 0) for tag in ("width", "height"))


def _detect_tool_offsets(root: Element) -> PixelOffsets | None:
    """Return the offsets of the tool that wrote the file, or None if the file has no known signature."""
    source = root.find("source")
    if source is not None:
        declared_origin = source.findtext("coordinate_origin", "").strip()  # written by encode_label_files
        if declared_origin in ("0", "1"):
            return ONE_BASED if declared_origin == "1" else ZERO_BASED
        if source.findtext("database", "").startswith("roboflow"):
            return ROBOFLOW_OFFSETS
        if source.findtext("annotation") == source.findtext("image") == "Unknown":  # CVAT
            return ZERO_BASED
    author = root.find("owner")
    if author is not None and author.findtext("name") == "Label Studio":
        return ZERO_BASED
    return None


def _parse_boxes(root: Element, keeps_polygons: bool) -> Iterator[VocBox]:
    """Yield the boxes of each <object>. findall sees direct children only, which omits a person's <part> boxes."""
    for element in root.iter("object"):
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        flag = BoxFlag.DIFFICULT if is_difficult else BoxFlag.NONE
        names = element.findall("name")
        box_elements = element.findall("bndbox") or element.findall("robndbox")
        if not box_elements:
            children = ", ".join(dict.fromkeys(f"<{child.tag}>" for child in element)) or "nothing"
            raise ValueError(f"an <object> has no <bndbox> with <xmin>, and no <robndbox>; it contains {children}")
        _reject_angles(element)
        cvat_attributes = element.find("attributes")
        rotation = None if cvat_attributes is None else cvat_attributes.findtext("attribute[name='rotation']/value")
        # Some tools put several boxes into one <object>, with one <name> for all or one for each.
        for index, box_element in enumerate(box_elements):
            name_index = index if index < len(names) else 0
            class_name = (names[name_index].text or "").strip() if names else ""
            if not class_name:
                raise ValueError("an <object> has no <name>")
            if box_element.tag == "robndbox":
                x, y, width, height, angle = _parse_numbers(box_element, ROTATED_BOX_TAGS)
                values = tuple(convert_center_to_xyxy(x, y, width, height))
                yield VocBox(class_name, values, flag, "rotated box", f"{degrees(angle):f}", is_continuous=True)
                continue
            values = _parse_numbers(box_element, BOX_TAGS)
            polygon = element.find("polygon")
            shape: Shape | None = None if polygon is None else "polygon"
            if rotation and compute_rotated_bounds(values, rotation) != list(values):
                shape = "rotated box"
            yield VocBox(class_name, values, flag, shape, rotation, False, polygon if keeps_polygons else None)


def _parse_numbers(element: Element, tags: tuple[str, ...]) -> tuple[float, ...]:
    """Return the values of the children `tags` of `element`. Raise ValueError if one is missing or not a number."""
    texts = [element.findtext(tag) or "" for tag in tags]
    if "" in texts:
        children = ", ".join(f"<{child.tag}>" for child in element) or "nothing"
        raise ValueError(f"an <object> has no <{tags[texts.index('')]}>; its <{element.tag}> contains {children}")
    return tuple(map(float, texts))


def _reject_angles(element: Element) -> None:
    """Raise ValueError for a nonzero angle in an <object>, since VOC defines neither its unit nor its center."""
    for parent in (element, *element.findall("bndbox")):
        for child in parent:
            if child.tag in ANGLE_TAGS and (child.text or "").strip(" \t\r\n0.-"):
                raise ValueError(f"<{child.tag}> is {child.text!r}, but a rotated box is read only from <robndbox>")
