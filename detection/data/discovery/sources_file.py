"""Discovery without steps 2 and 3: read a sources.yaml, in which the user states each source explicitly."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import msgspec

from detection.data.discovery.file_index import (
    FileIndex,
    get_directory_key,
    get_file_name,
    group_by_directory,
    infer_partition,
    is_inside,
)
from detection.data.discovery.label_pairing import add_background_images, pair_labels_with_images
from detection.data.discovery.partition_lists import apply_partition_lists
from detection.data.discovery.sources import AnnotationSource, Layout
from detection.data.discovery.sources_drafts import SOURCES_FILE_VERSION, format_sources_draft
from detection.data.formats import FORMATS, AnnotationFormat, parse_format
from detection.data.formats.columns import RowFormat
from detection.data.formats.delimited_text import TextFormat
from detection.utils.errors import UserError
from detection.utils.files import MAX_YAML_BYTES, check_format_version, read_bytes, read_yaml


class SourceSpec(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of `sources`. The field names are the file's keys."""

    format: str
    annotations: str
    images: str
    partition: Literal["train", "val", "test", ""] = ""
    list: str = ""
    classes: str = ""
    columns: tuple[str, ...] = ()
    header_rows: Annotated[int, msgspec.Meta(ge=0)] = 0


class SourcesFile(msgspec.Struct, forbid_unknown_fields=True):
    """The content of a sources.yaml. The field names are the file's keys."""

    stratadet_sources: int
    sources: list[SourceSpec]
    root: str = "."


def is_sources_file(path: Path) -> bool:
    """Return whether `path` is a YAML file with the key stratadet_sources, whatever its name."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml") and path.is_file()
    return is_yaml and bool(re.search(rb"stratadet_sources\W* ", read_bytes(path, MAX_YAML_BYTES)))


def parse_sources_file(path: Path) -> tuple[Path, list[SourceSpec]]:
    """Return the dataset's root and the sources that `path` lists."""
    content = read_yaml(path)
    try:
        version = msgspec.convert(content["stratadet_sources"], int, strict=False)
        check_format_version(path, version, SOURCES_FILE_VERSION)
        sources_file = msgspec.convert(content, SourcesFile, strict=False)
    except (msgspec.ValidationError, TypeError, KeyError) as error:
        raise UserError(f"{path} is not a valid sources file: {error}. Correct it.") from error
    if not sources_file.sources:
        raise UserError(f"{path} lists no sources. Add one with the keys format, annotations and images.")
    return path.parent / Path(sources_file.root).expanduser(), sources_file.sources


def read_sources_file(path: Path) -> tuple[FileIndex, list[tuple[AnnotationFormat, Layout]]]:
    """Return the index of the root, and one layout for each group of sources that are read in the same way."""
    root, specs = parse_sources_file(path)
    file_index = FileIndex(root)
    groups: dict[tuple[object, ...], tuple[AnnotationFormat, Layout]] = {}
    files_by_group: dict[tuple[object, ...], list[str]] = {}
    for number, spec in enumerate(specs, 1):
        key = spec.format, spec.classes, spec.columns, spec.header_rows
        try:
            format = _get_format(spec)
            if key not in files_by_group:
                files_by_group[key] = format.find_files(file_index)
            layout = _build_layout(file_index, spec, format, files_by_group[key])
        except ValueError as error:
            raise UserError(f"{path}, source {number}: {error}. Correct it.") from error
        if key not in groups:
            _, pixel_origin = parse_format(spec.format)
            groups[key] = format, Layout([], classes=layout.classes, covers_all_images=False, pixel_origin=pixel_origin)
        _, group_layout = groups[key]
        group_layout.sources += layout.sources
        group_layout.issues += layout.issues
    return file_index, list(groups.values())


def suggest_sources_file(file_index: FileIndex, format: str) -> str:
    """Return a hint with a draft sources.yaml, which has one source per annotation file or directory."""
    files = FORMATS[format].find_files(file_index)
    annotation_paths = list(group_by_directory(files)) if FORMATS[format].HAS_FILE_PER_IMAGE else files
    image_directories = list(group_by_directory(file_index.images)) or [""]
    directories_by_key = {get_directory_key(directory): directory for directory in image_directories}
    sources = []
    for path in annotation_paths:
        partition = file_index.directory_partitions[path]
        if not partition and path in files:
            partition = infer_partition(get_file_name(path))
        image_directory = directories_by_key.get(get_directory_key(path), image_directories[0])
        sources.append(AnnotationSource(path, image_directory, partition))
    settings_files = file_index.get_files(".yaml", ".yml") if format == "yolo" else []
    options = {"classes": settings_files[0]} if settings_files else {}
    return (
        "To state which images belong to which annotations, save this as sources.yaml, correct it, and pass it as "
        f"DATA.\n\n{format_sources_draft(file_index, format, sources, options)}"
    )


def _get_format(spec: SourceSpec) -> AnnotationFormat:
    name, _ = parse_format(spec.format)
    if spec.columns and name in ("text", "csv"):
        row_format = RowFormat(spec.columns, spec.header_rows)
        row_format.validate()
        return TextFormat(name, row_format)
    if name == "text":
        raise ValueError("the format 'text' needs columns, such as [class, xmin, ymin, xmax, ymax]")
    if spec.columns or spec.header_rows:
        raise ValueError(f"columns and header_rows apply to the format 'text', but the format is {spec.format!r}")
    if name not in FORMATS:
        raise ValueError(f"the format {spec.format!r} is not one of {', '.join([*FORMATS, 'text'])}")
    return FORMATS[name]


def _build_layout(file_index: FileIndex, spec: SourceSpec, format: AnnotationFormat, format_files: list[str]) -> Layout:
    """Build the layout of one source. `format_files` are all annotation files of its format below the root."""
    annotations = _validate_path(file_index, spec.annotations)
    image_directory = _validate_path(file_index, spec.images)
    list_file = _validate_path(file_index, spec.list)
    classes_file = _validate_path(file_index, spec.classes) or None
    partition = spec.partition or None
    is_file = (file_index.root / annotations).is_file()
    files = [annotations] if is_file else [file for file in format_files if is_inside(file, annotations)]
    if not files:
        raise ValueError(f"{spec.annotations} contains no {spec.format.upper()} annotations")
    if not format.HAS_FILE_PER_IMAGE:
        if list_file:
            raise ValueError(f"the key `list` does not apply to {spec.format.upper()} files, which list their images")
        return Layout([AnnotationSource(file, image_directory, partition) for file in files], classes=classes_file)

    list_partitions: dict[str, str | None] = {list_file: partition} if list_file else {}
    images = [image for image in file_index.images if is_inside(image, image_directory)]
    sources = pair_labels_with_images(file_index, files, images, list_partitions, is_explicit=True)
    if spec.format == "yolo" and not is_file:
        sources = add_background_images(file_index, sources)
    layout = apply_partition_lists(file_index, sources, list_partitions)[0] if list_file else Layout(sources)
    return Layout([source._replace(partition=partition) for source in layout.sources], layout.issues, classes_file)


def _validate_path(file_index: FileIndex, value: str) -> str:
    """Return `value` as a normalized relative path. Raise ValueError unless it exists inside the root."""
    path = PurePosixPath(value.replace("\\", "/"))
    full_path = file_index.root / path
    if path.is_absolute() or ".." in path.parts or not (full_path.is_file() or full_path.is_dir()):
        raise ValueError(f"{value} is not a file or directory inside the root {file_index.root}")
    return "/".join(path.parts)
