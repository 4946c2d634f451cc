"""The reader that the labeling tools' formats and delimited text share.

A format supplies a function that parses one file into `ImageAnnotation`s. `FormatReader` does the rest: it finds the
files and their images, assigns partitions, converts boxes to pixels, and numbers the classes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from detection.data.dataset import Dataset, DatasetIssue, DatasetNote
from detection.data.discovery.file_index import (
    FileIndex,
    get_parent_directory,
    get_stem,
    group_by_directory,
    normalize_case,
)
from detection.data.discovery.label_pairing import pair_labels_with_images
from detection.data.discovery.partition_lists import apply_partition_lists, find_partition_lists, merge_unlisted_sources
from detection.data.discovery.sources import Layout
from detection.data.formats.image_lookup import build_sources, create_resolver_cache, resolve_image_files
from detection.data.formats.outlines import Outline, denormalize_outline
from detection.data.formats.records import (
    BOXLESS_ANNOTATION_KIND,
    ImageRecord,
    LabeledBox,
    build_conflict_error,
    build_dataset,
    build_parse_issue,
    build_unreadable_image_issue,
    denormalize_boxes,
    validate_name,
)
from detection.data.formats.shapes import Shape
from detection.data.formats.yolo_settings import YoloSettings
from detection.data.images import ExifMode, read_header
from detection.data.issue_actions import IGNORED_ACTION, SKIPPED_ACTION
from detection.utils.errors import UserError

MAX_PROBED_FILES = 200  # per directory, to identify the format of the files that have an image's stem
MAX_CLASS_ID_DIGITS = 9
DEFAULT_CLASS_NAME = "object"  # for boxes whose class is empty


class ImageAnnotation(NamedTuple):
    """The annotations that one file has for one image."""

    image: str  # as the file names it; empty in a format with one file per image
    objects: Sequence[LabeledBox[str]] | None  # None if the image is not labeled yet
    size: Sequence[float] = (0, 0)  # the declared width and height
    partition: str | None = None
    is_normalized: bool = False  # the boxes are fractions of the image's width and height
    skipped_items: Sequence[str] = ()  # a description of each item that was not read
    shapes: Sequence[Shape] = ()  # one item per annotation that is not a plain box
    boxless_types: Sequence[str] = ()  # the type of each point or line; an image with only those is not background
    unreadable_type: str = ""  # the type of an object whose box cannot be read, which excludes the whole image
    ignored_keys: Sequence[str] = ()  # keys of the objects that were not read
    location: str = ""  # in the annotation file, such as "line 3"
    # One item per object, or none if all are plain boxes. It is lazy, so that --task box decodes no outline.
    outlines: Iterable[Outline] = ()  # raises ValueError for invalid data


@dataclass(frozen=True)
class FormatReader:
    """An `AnnotationFormat` that is defined by a signature and a parser."""

    name: str
    SUFFIXES: tuple[str, ...]
    has_signature: Callable[[bytes], object]  # takes the first bytes of a file
    read_annotations: Callable[[FileIndex, Path], Iterable[ImageAnnotation]]
    HAS_FILE_PER_IMAGE: bool = False

    def find_files(self, file_index: FileIndex) -> list[str]:
        """Return the files that have the signature.

        Beside those, every file with an image's stem is included, so that a corrupt one is reported instead of ignored.
        """
        matches = []
        for files in group_by_directory(file_index.get_files(*self.SUFFIXES)).values():
            paired_files = [file for file in files if has_image_stem(file_index, file)]
            other_files = set(files).difference(paired_files)
            identified_files = [file for file in other_files if self.has_signature(file_index.read_head(file))]
            probed_files = paired_files[:: 1 + len(paired_files) // MAX_PROBED_FILES]
            if identified_files or any(self.has_signature(file_index.read_head(file)) for file in probed_files):
                matches += sorted(identified_files + paired_files)
        return matches

    def detect_layout(self, file_index: FileIndex, files: list[str]) -> Layout:
        if self.HAS_FILE_PER_IMAGE:
            lists = find_partition_lists(file_index, files)
            sources = pair_labels_with_images(file_index, files, file_index.images, lists)
            layout, unlisted_sources = apply_partition_lists(file_index, sources, lists)
            sources = merge_unlisted_sources(layout.sources, unlisted_sources)
            return replace(layout, sources=sources, covers_all_images=len(files) > 1)
        # Beside test_tube.jpg, the name of test_tube.json does not indicate a partition.
        sources = [
            source._replace(partition=None) if has_image_stem(file_index, source.annotations) else source
            for source in build_sources(file_index, files)
        ]
        return Layout(sources, covers_all_images=len(files) > 1 or files == self.find_files(file_index))

    def read(self, file_index: FileIndex, layout: Layout) -> Dataset:
        """Parse the files of `layout`, and merge the annotations of each image into one record."""
        records: dict[tuple[str | None, ...], ImageRecord] = {}  # by image and partitions
        issues: list[DatasetIssue] = []
        images_with_boxless_shapes: set[str] = set()
        exclusion_reasons: dict[str, str] = {}  # by image
        ignored_keys: dict[tuple[str, str], None] = {}  # an ordered set of (file, key)
        for file, image, annotation, partitions in self._iter_annotations(file_index, layout, issues):
            for shape_type in annotation.boxless_types:
                issues.append(DatasetIssue(f"{shape_type}, which has no box", image, IGNORED_ACTION, file))
                images_with_boxless_shapes.add(image)
            issues += [DatasetIssue(item, image, IGNORED_ACTION, file) for item in annotation.skipped_items]
            ignored_keys |= {(file, key): None for key in annotation.ignored_keys}
            if annotation.unreadable_type:
                exclusion_reasons[image] = f"{annotation.unreadable_type} in {file}"
            if annotation.objects is None:
                issues.append(DatasetIssue("image that is not labelled yet", image, SKIPPED_ACTION))
                continue
            size = annotation.size
            objects = annotation.objects
            if annotation.is_normalized:
                try:
                    size = _read_size(file_index.root / image, annotation.size, layout.exif)
                except OSError as error:
                    issues.append(build_unreadable_image_issue(image, error))
                    continue
                objects = denormalize_boxes(objects, size)
            try:
                outlines = () if layout.task == "box" else _load_outlines(annotation, size)
            except (ValueError, OverflowError) as error:
                message = f"{file_index.root / file}, image {image}: {error}. Correct that shape, or export it again."
                issues.append(build_parse_issue(file, UserError(message)))
                continue
            record = ImageRecord(get_stem(image), image, size, objects, partitions, file, annotation.shapes, outlines)
            key = (image, *partitions)
            records[key] = _merge_records(file_index.root, records[key], record) if key in records else record

        for record in records.values():
            if record.file in images_with_boxless_shapes and not record.objects:
                exclusion_reasons.setdefault(record.file, f"only points or lines in {record.label_file}")
        for image, reason in exclusion_reasons.items():
            issues.append(DatasetIssue(BOXLESS_ANNOTATION_KIND, image, SKIPPED_ACTION, reason))
        kept_records = [record for record in records.values() if record.file not in exclusion_reasons]
        kept_records.sort(key=lambda record: record.file)  # so that reordering a table's rows does not change a split
        notes = [DatasetNote(f"key {key!a}", file, "not read") for file, key in ignored_keys]
        dataset = build_dataset(file_index, self.name, kept_records, issues, task=layout.task).add_notes(notes)
        return _assign_class_ids(_rename_empty_class(dataset), file_index, layout)

    def _iter_annotations(
        self, file_index: FileIndex, layout: Layout, issues: list[DatasetIssue]
    ) -> Iterator[tuple[str, str, ImageAnnotation, Sequence[str | None]]]:
        """Yield (annotation file, image file, annotation, partitions). Append each invalid file to `issues`."""

        def parse_file(file: str) -> list[ImageAnnotation]:
            try:
                path = Path(file_index.register_input(file))
                annotations = self.read_annotations(file_index, path)
                if layout.task == "box":  # frees the parsed shapes that the outlines refer to
                    annotations = (annotation._replace(outlines=()) for annotation in annotations)
                return [_validate_names(annotation, path) for annotation in annotations]
            except UserError as error:
                issues.append(build_parse_issue(file, error))
                return []

        for (file, image), partitions in layout.get_pair_partitions().items():
            for annotation in parse_file(file):
                yield file, image or f"{file.rpartition('.')[0]}.jpg", annotation, partitions
        if self.HAS_FILE_PER_IMAGE:
            return
        get_resolver = create_resolver_cache(file_index)
        for source in layout.sources:
            annotations = parse_file(source.annotations)
            names = [annotation.image for annotation in annotations]
            images = resolve_image_files(
                file_index.root / source.annotations, source, get_resolver(source.images), names
            )
            for image, annotation in zip(images, annotations, strict=True):
                partition = (
                    annotation.partition
                    or source.partition
                    or file_index.directory_partitions[get_parent_directory(image)]
                )
                yield source.annotations, image, annotation, [partition]


def has_image_stem(file_index: FileIndex, file: str) -> bool:
    """Return whether any indexed image has the stem of `file`."""
    return normalize_case(get_stem(file)) in file_index.image_stems


def _validate_names(annotation: ImageAnnotation, path: Path) -> ImageAnnotation:
    """Return `annotation`, or raise UserError if its image name or a class name has an invalid character."""
    try:
        validate_name(annotation.image, is_path=True)
        for class_name, _, _ in annotation.objects or ():
            validate_name(class_name)
    except ValueError as error:
        location = f"{path}, {annotation.location}" if annotation.location else path
        raise UserError(f"{location}: {error}. Remove that character.") from error
    return annotation


def _load_outlines(annotation: ImageAnnotation, image_size: Sequence[float]) -> list[Outline]:
    """Return the outline of each object of `annotation`, in pixels."""
    outlines = list(annotation.outlines) or [None] * len(annotation.objects or ())
    return [denormalize_outline(item, image_size) for item in outlines] if annotation.is_normalized else outlines


def _read_size(path: Path, declared_size: Sequence[float], exif: ExifMode | None) -> Sequence[float]:
    """Return the size that normalized boxes refer to: the image's, or `declared_size` if the image is unreadable."""
    try:
        return read_header(path).get_oriented_size(exif)
    except OSError:
        if not all(declared_size):
            raise
        return declared_size


def _merge_records(root: Path, first: ImageRecord, second: ImageRecord) -> ImageRecord:
    """Merge two records of one image. One file may list an image repeatedly, but two files may not both list it."""
    if first.label_file != second.label_file:
        raise build_conflict_error(root, first.label_file, second.label_file, second.file)
    return second._replace(
        objects=[*first.objects, *second.objects],
        shapes=[*first.shapes, *second.shapes],
        outlines=[*first.outlines, *second.outlines],
    )


def _rename_empty_class(dataset: Dataset) -> Dataset:
    """Rename the class "" to `DEFAULT_CLASS_NAME`, and add an issue for each of its boxes."""
    if "" not in dataset.class_names:
        return dataset
    is_unnamed = dataset.boxes.labels == dataset.class_names.index("")
    files = dataset.files[dataset.boxes.image_indices[is_unnamed]].tolist()
    issues = [DatasetIssue("box with no class", file, f"named {DEFAULT_CLASS_NAME!r}") for file in files]
    class_names = tuple(name or DEFAULT_CLASS_NAME for name in dataset.class_names)
    return replace(dataset, class_names=class_names).add_issues(issues)


def _assign_class_ids(dataset: Dataset, file_index: FileIndex, layout: Layout) -> Dataset:
    """Sort the classes by name and number them from 1, as for VOC.

    If all names are integers, they are the ids instead, and a class list such as classes.txt names them, as for YOLO.
    """
    if not all(name.isdecimal() and len(name) <= MAX_CLASS_ID_DIGITS for name in dataset.class_names):
        class_names = sorted(set(dataset.class_names))
        return dataset.reorder_classes(class_names, range(1, len(class_names) + 1))
    numeric_names = sorted(dataset.class_names, key=int)
    class_ids = list(map(int, numeric_names))
    names_by_id = YoloSettings(file_index, layout.classes).read_class_names()
    dataset = dataset.reorder_classes(numeric_names, class_ids)
    if not all(class_id in names_by_id for class_id in class_ids):
        return dataset
    return replace(dataset, class_names=tuple(names_by_id[class_id] for class_id in class_ids))
