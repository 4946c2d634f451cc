"""Discovery, step 2: choose the annotation format of a directory or file, and find that format's annotation files."""

from pathlib import Path
from typing import NamedTuple

from detection.data.discovery import sources_file
from detection.data.discovery.file_index import ROLE_DIRECTORY, FileIndex, get_parent_directory
from detection.data.formats import FORMATS, PRIMARY_FORMATS, yolo
from detection.data.formats.delimited_text import TEXT_PRESETS, TEXT_SUFFIXES, describe_unknown_text
from detection.data.formats.tool_formats import TOOL_FORMATS
from detection.data.images import IMAGE_SUFFIXES
from detection.utils.errors import UserError

KNOWN_FORMATS_TEXT = f"a known format ({', '.join(FORMATS)})"
MAX_LISTED_UNKNOWN_FILES = 8


class FormatSelection(NamedTuple):
    file_index: FileIndex
    format: str  # a key of FORMATS
    annotation_files: list[str]


def select_format(path: Path, format: str | None) -> FormatSelection:
    """Index the dataset at `path`, and detect its format unless `format` states it."""
    return _select_directory_format(path, format) if path.is_dir() else _select_file_format(path, format)


def get_dataset_root(path: Path) -> Path:
    """Return the directory in which the images of the DATA argument `path` are searched for."""
    if not path.is_file():
        return path
    if sources_file.is_sources_file(path):
        return sources_file.parse_sources_file(path)[0]
    directory = path.absolute().parent
    is_yolo_settings = path.suffix.lower() in FORMATS["yolo"].SUFFIXES
    return directory.parent if ROLE_DIRECTORY.fullmatch(directory.name) and not is_yolo_settings else directory


def _select_directory_format(directory: Path, format: str | None) -> FormatSelection:
    file_index = FileIndex(_find_voc_year_directory(directory) or directory)
    files_by_format = _find_annotation_files(file_index, format)
    if len(files_by_format) > 1:
        examples = " and ".join(f"{name.upper()} ({files[0]})" for name, files in files_by_format.items())
        flags = " or ".join(f"--format {name}" for name in files_by_format)
        raise UserError(f"{directory} contains annotations in several formats: {examples}. Pass {flags}.")
    if not format and "yolo" in files_by_format and yolo.is_other_text(file_index, files_by_format["yolo"]):
        files_by_format = {}
    if not files_by_format:
        raise UserError(_describe_unknown_files(directory, file_index, format))
    return FormatSelection(file_index, *files_by_format.popitem())


def _find_voc_year_directory(directory: Path) -> Path | None:
    """Return the VOCdevkit/VOC<year> directory that `directory` stands for, if there is exactly one."""
    candidates = list(directory.glob("VOCdevkit/VOC*/"))
    if directory.name == "VOCdevkit":
        candidates += directory.glob("VOC*/")
    candidates = [candidate for candidate in candidates if candidate.name == directory.resolve().name] or candidates
    return candidates[0] if len(candidates) == 1 else None


def _find_annotation_files(file_index: FileIndex, format: str | None) -> dict[str, list[str]]:
    """Return the annotation files by format, for the first group of formats that has any."""
    format_groups = [[format]] if format else [list(PRIMARY_FORMATS), list(TOOL_FORMATS), list(TEXT_PRESETS)]
    for names in format_groups:
        files_by_format = {name: FORMATS[name].find_files(file_index) for name in names}
        if any(files_by_format.values()):
            return {name: files for name, files in files_by_format.items() if files}
    return {}


def _describe_unknown_files(directory: Path, file_index: FileIndex, format: str | None) -> str:
    """Return the error message for a directory in no known format. It names one file per directory and suffix."""
    if not format:
        message = describe_unknown_text(file_index, file_index.get_files(*TEXT_SUFFIXES))
        if message:
            return message
    examples: dict[tuple[str, str], str] = {}
    for suffix in dict.fromkeys([".xml", ".json", *TEXT_SUFFIXES, *file_index.files_by_suffix]):
        if suffix not in IMAGE_SUFFIXES:
            for file in file_index.get_files(suffix):
                examples.setdefault((get_parent_directory(file), suffix), file)
    files = list(examples.values())[:MAX_LISTED_UNKNOWN_FILES]

    expected = f"{format.upper()} format" if format else KNOWN_FORMATS_TEXT
    message = f"{directory} contains no annotations in {expected}."
    if files:
        message += f" These files are not recognized: {', '.join(files)}."
    text_file = next((file for file in files if file.lower().endswith(TEXT_SUFFIXES)), None)
    if text_file:
        head = file_index.read_head(text_file).decode("utf-8-sig", errors="replace")
        first_row = head.strip().partition("\n")[0].strip()
        message += f" The first row of {text_file} is {first_row[:100]!r}."
    return f"{message} Export the annotations in a supported format as UTF-8, and pass the unpacked directory."


def _select_file_format(path: Path, format: str | None) -> FormatSelection:
    suffix = path.suffix.lower()
    candidates = [name for name in FORMATS if suffix in FORMATS[name].SUFFIXES]
    if not candidates:
        raise UserError(
            f"{path} is not an annotation file. Pass the unpacked directory of a dataset in {KNOWN_FORMATS_TEXT}."
        )
    root = get_dataset_root(path)
    file_index = FileIndex(root)
    file = path.absolute().relative_to(root).as_posix()
    if format in candidates:
        return FormatSelection(file_index, format, [file])

    head = file_index.read_head(file)
    matches = [name for name in candidates if name in TOOL_FORMATS and TOOL_FORMATS[name].has_signature(head)]
    matches += [
        name for name in candidates if name in TEXT_PRESETS and file in TEXT_PRESETS[name].find_files(file_index)
    ]
    if suffix in TEXT_SUFFIXES and not matches:
        if yolo.starts_with_row(head):
            raise UserError(f"{path} is one YOLO label file. Pass the dataset's directory, or its data.yaml.")
        message = describe_unknown_text(file_index, [file])
        if message:
            raise UserError(message)
        if "csv" not in candidates:
            raise UserError(f"{path} has no row with a box. Pass the dataset's directory, or its data.yaml.")
    return FormatSelection(file_index, (matches or candidates)[0], [file])
