"""Discovery, step 3: assign label and image pairs to partitions by list files, such as train.txt."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial

from detection.data.dataset import DatasetIssue
from detection.data.discovery.file_index import (
    FileIndex,
    collect_ancestors,
    get_parent_directory,
    get_stem,
    infer_partition,
    list_ancestors,
    normalize_case,
)
from detection.data.discovery.path_resolver import PathResolver
from detection.data.discovery.sources import AnnotationSource, Layout, UnknownLayoutError
from detection.data.issue_actions import SKIPPED_ACTION
from detection.utils.files import read_text


def find_partition_lists(file_index: FileIndex, label_files: Sequence[str] = ()) -> dict[str, str | None]:
    """Map text files such as train.txt and val2017.txt, except `label_files`, to their partitions."""
    partitions: dict[str, str | None] = {}
    for file in sorted(set(file_index.get_files(".txt")) - set(label_files)):
        stem = get_stem(file)
        if stem.rstrip("0123456789").removesuffix("_list").isalpha() and infer_partition(stem):
            partitions[file] = infer_partition(stem)
    return partitions


def apply_partition_lists(
    file_index: FileIndex, sources: list[AnnotationSource], list_partitions: dict[str, str | None]
) -> tuple[Layout, list[AnnotationSource]]:
    """Assign the pairs of `sources` to partitions by the list files in `list_partitions`.

    Returns:
        A layout of the listed pairs, and the sources of the pairs that no list names.
    """
    files = sorted(pair.image or pair.label for source in sources for pair in source.pairs)
    directories = collect_ancestors(map(get_parent_directory, files))
    get_resolver = cache(partial(PathResolver, files))
    files_by_partition: dict[str | None, set[str]] = defaultdict(set)
    trainval_files: set[str] = set()
    issues = []
    for list_file, partition in list_partitions.items():
        parents = list_ancestors(get_parent_directory(list_file))
        resolver = get_resolver(next((parent for parent in parents if parent in directories), ""))
        listed_files, missing_lines = _read_partition_list(file_index, resolver, list_file, partition)
        if get_stem(list_file).lower() == "trainval":
            trainval_files.update(listed_files)
        else:
            files_by_partition[partition].update(listed_files)
        kind = "list names an image that is missing or unlabelled"
        issues += [DatasetIssue(kind, list_file, SKIPPED_ACTION, line) for line in missing_lines]
    files_by_partition["train"] |= trainval_files - files_by_partition["val"]

    listed_sources = [
        source._replace(partition=partition)
        for partition, partition_files in files_by_partition.items()
        for source in _filter_pairs(sources, partition_files)
    ]
    unlisted_files = set(files).difference(*files_by_partition.values())
    return Layout(listed_sources, issues), _filter_pairs(sources, unlisted_files)


def merge_unlisted_sources(
    listed_sources: list[AnnotationSource], unlisted_sources: list[AnnotationSource]
) -> list[AnnotationSource]:
    """Append `unlisted_sources`. Each keeps its directory's partition, unless a list defines that partition."""
    listed_partitions = {source.partition for source in listed_sources}
    return listed_sources + [
        source._replace(partition=None) if source.partition in listed_partitions else source
        for source in unlisted_sources
    ]


def _read_partition_list(
    file_index: FileIndex, resolver: PathResolver, list_file: str, partition: str | None
) -> tuple[list[str], list[str]]:
    """Return the files that `list_file` names, and its lines that match no file."""
    text = read_text(file_index.register_input(list_file))
    lines = [_strip_list_line(file_index, line) for line in text.splitlines() if line.strip()]
    matches = resolver.resolve_list_entries(lines)
    if not all(matches):  # some lists have a flag or the annotation file after the image
        names = [line.rsplit(maxsplit=1)[0] if line.strip() else line for line in lines]
        fallbacks = resolver.resolve_list_entries(names)
        matches = [files or fallback for files, fallback in zip(matches, fallbacks, strict=True)]

    listed_files = []
    missing_lines = []
    for line, files in zip(lines, matches, strict=True):
        if len(files) > 1:
            partitions = file_index.directory_partitions
            files_in_partition = [file for file in files if partitions[get_parent_directory(file)] == partition]
            if len(files_in_partition) != 1:
                raise UnknownLayoutError(
                    f"In {file_index.root / list_file}, {line!r} could be {files[0]} or {files[1]}. "
                    "Add the image's directory to that line."
                )
            files = files_in_partition
        if files:
            listed_files.append(files[0])
        else:
            missing_lines.append(line)
    return listed_files, missing_lines


def _strip_list_line(file_index: FileIndex, line: str) -> str:
    """Strip whitespace and quotes from `line`, unless they are part of an image's stem."""
    stripped = line.strip().strip('"')
    if line == stripped or get_stem(line) == get_stem(stripped):
        return stripped
    return line if normalize_case(get_stem(line)) in file_index.image_stems else stripped


def _filter_pairs(sources: list[AnnotationSource], files: set[str]) -> list[AnnotationSource]:
    """Keep the pairs whose image, or else label file, is in `files`. Drop the sources that have no pair left."""
    filtered_sources = []
    for source in sources:
        pairs = [pair for pair in source.pairs if (pair.image or pair.label) in files]
        if pairs:
            filtered_sources.append(source._replace(pairs=pairs))
    return filtered_sources
