"""Locating the images of an annotation file that lists them by name, as COCO and most labeling tools do."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from detection.data.discovery.file_index import (
    ROLE_DIRECTORY,
    FileIndex,
    get_directory_key,
    get_file_name,
    get_parent_directory,
    group_by_directory,
    infer_partition,
    list_ancestors,
)
from detection.data.discovery.path_resolver import PathResolver
from detection.data.discovery.sources import AnnotationSource, UnknownLayoutError


def build_sources(file_index: FileIndex, annotation_files: list[str]) -> list[AnnotationSource]:
    """Return a source for each annotation file, with its partition and its image directory.

    That directory is the one named after the file, as val2017/ is for instances_val2017.json. Failing that, it is the
    directory of the file's partition, or else the nearest ancestor of the file that contains images.
    """
    images_by_directory = group_by_directory(file_index.images)
    image_directories_below = defaultdict(list)
    for directory in images_by_directory:
        for ancestor in list_ancestors(directory):
            image_directories_below[ancestor].append(directory)
    directories_by_key = {
        get_directory_key(directory): directory
        for directory in reversed(image_directories_below)
        if get_directory_key(directory) != get_directory_key(get_parent_directory(directory))
    }
    directory_partitions = file_index.directory_partitions

    def find_nearest_image_directory(file: str, partition: str | None) -> str:
        ancestors = list_ancestors(_get_base_directory(file))
        nearest = next((ancestor for ancestor in ancestors if ancestor in image_directories_below), "")
        directories = image_directories_below[nearest]
        matches = [name for name in directories if partition and directory_partitions[name] == partition]
        image_count = sum(len(images_by_directory[name]) for name in directories)
        partitioned_count = sum(len(images_by_directory[name]) for name in directories if directory_partitions[name])
        if 2 * partitioned_count <= image_count:
            # Unless most images are in partitions, a deeper directory such as runs/train is probably unrelated.
            depth = len(get_directory_key(nearest)) + 1
            matches = [name for name in matches if any(map(infer_partition, get_directory_key(name)[:depth]))]
        elif not matches and directory_partitions[get_parent_directory(file)]:
            return get_parent_directory(file)  # val/1.jpg must not replace a missing train/1.jpg
        return posixpath.commonpath(matches or [nearest])

    sources = []
    for file in annotation_files:
        parent = get_parent_directory(file)
        partition = infer_partition(get_file_name(file)) or directory_partitions[parent]
        key = (*get_directory_key(parent), _get_subset_name(file).casefold())
        image_directory = directories_by_key.get(key) or find_nearest_image_directory(file, partition)
        sources.append(AnnotationSource(file, image_directory, partition))
    return sources


def create_resolver_cache(file_index: FileIndex) -> Callable[[str], PathResolver]:
    """Return a function from an image directory to its `PathResolver`, which is built once per directory."""
    return cache(partial(PathResolver, sorted(file_index.images)))


def resolve_image_files(path: Path, source: AnnotationSource, resolver: PathResolver, names: list[str]) -> list[str]:
    """Return the image file for each of `names`, which the annotation file at `path` lists.

    A missing image gets the path at which it is expected, which is always inside the dataset root.
    """
    default_directory = _get_base_directory(source.annotations)
    subset_name = _get_subset_name(source.annotations)
    if infer_partition(subset_name):
        default_directory += f"/{subset_name}"
    files = []
    for name, matches in zip(names, resolver.resolve_images(names), strict=True):
        if len(matches) > 1:
            raise UnknownLayoutError(
                f"In {path}, the image name {name!r} could be {matches[0]} or {matches[1]}. "
                "Remove or rename one of these files."
            )
        if matches:
            files.append(matches[0])
            continue
        expected_file = _sanitize_path(f"{default_directory}/{name}")
        if expected_file in resolver:  # another image: a sources.yaml has set an image directory that excludes it
            expected_file = _sanitize_path(f"{source.images}/{name}")
        files.append(expected_file)
    return files


def _get_base_directory(file: str) -> str:
    """Return the directory of `file`, or its parent if that directory has a name such as annotations/."""
    directory = get_parent_directory(file)
    return get_parent_directory(directory) if ROLE_DIRECTORY.fullmatch(get_file_name(directory)) else directory


def _get_subset_name(file: str) -> str:
    """Return the subset that `file` is named after, such as "val2017" for instances_val2017.json."""
    return get_file_name(file).rpartition(".")[0].removeprefix("instances_")


def _sanitize_path(path: str) -> str:
    """Remove the drive and the empty, "." and ".." parts of `path`, so that it cannot leave the dataset root."""
    parts = path.replace("\\", "/").split("/")
    return "/".join(part for part in parts if part.strip(".") and not part.endswith(":"))
