"""Discovery, step 4: resolve the image names in annotation files and partition lists to indexed files."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cached_property
from urllib.parse import unquote

from detection.data.discovery.file_index import (
    get_directory_key,
    get_file_name,
    get_parent_directory,
    get_stem,
    group_by_directory,
    list_ancestors,
    normalize_case,
)

PathKey = tuple[str, ...]  # a directory key followed by a stem. A "tail" of a key is its last n items
# Any image in masks/, or a non-JPEG image in a directory such as labels/ or seg_masks/.
MASK_PATH = re.compile(r"(?i)(^|/)masks/|(\bmask|masks|seg|segmentation|trimap|label|annotation)s?/.*(?<!jpg|peg)$")


class PathResolver:
    """Resolve names to the files below one directory: by path, or else by a tail of the path that is unique."""

    def __init__(self, files: Sequence[str], directory: str) -> None:
        """`files` must be sorted, so that those of `directory` are found by binary search."""
        self._files = files
        self._directory = directory
        self._directory_key = get_directory_key(directory)
        self._prefixes = [f"{ancestor}/" if ancestor else "" for ancestor in list_ancestors(directory)]
        if directory:  # "0" is the character after "/"
            files = files[bisect_left(files, f"{directory}/") : bisect_left(files, f"{directory}0")]
        self._files_by_directory = group_by_directory(files)
        self._files_by_key: dict[PathKey, list[str]] = defaultdict(list)
        for file in files:
            self._files_by_key[_get_path_key(file)].append(file)

    def __contains__(self, file: str) -> bool:
        index = bisect_left(self._files, file)
        return file in self._files[index : index + 1]

    def resolve_images(self, names: Sequence[str]) -> list[list[str]]:
        """Return the files that each image name of an annotation file may refer to: none, one or several."""
        if not self._files:
            return [[]] * len(names)
        names = [self._normalize_name(name) for name in names]
        matches = [self._match_by_path(name) for name in names]
        if all(matches):
            return matches

        # If other names in a directory resolve, its path is not outdated, so an image that it lacks is missing.
        valid_directory_keys = {_get_path_key(name)[:-1] for name, files in zip(names, matches, strict=True) if files}
        tail_matches = [
            self._drop_masks(name, _filter_by_suffix(name, files))
            for name, files in zip(names, self._match_by_tail(names, matches, valid_directory_keys), strict=True)
        ]
        moved_images = [files[0] for files in tail_matches if files]
        if has_majority_match(moved_images, matches.count([]), self._files_by_directory):
            matches = _fill_missing_matches(matches, tail_matches)

        # Accept a converted image with another suffix, unless the dataset has files that differ only in suffix.
        if all(len(files) == 1 for files in self._files_by_key.values()):
            matches = [
                files or self._drop_masks(name, self._match_by_key(name))
                for name, files in zip(names, matches, strict=True)
            ]
        if any(matches):
            return matches
        return [_filter_by_suffix(name, self._match_by_key(name)) for name in names]

    def resolve_list_entries(self, names: Sequence[str]) -> list[list[str]]:
        """Return the files that each line of a partition list may refer to. Its suffix only breaks ties."""
        names = [self._normalize_name(name) for name in names]
        matches = [self._match_by_key(name) for name in names]
        matches = _fill_missing_matches(matches, self._match_by_tail(names, matches, set()))
        return [
            select_exact_names(get_file_name(name), files) if len(files) > 1 else files
            for name, files in zip(names, matches, strict=True)
        ]

    def _match_by_path(self, name: str) -> list[str]:
        """Match `name` exactly, relative to the directory or one of its parents, or else by key and suffix."""
        for prefix in self._prefixes:
            if prefix + name in self:
                return [prefix + name]
        return self._drop_masks(name, _filter_by_suffix(name, self._match_by_key(name)))

    def _match_by_key(self, name: str) -> list[str]:
        """Match `name`, ignoring its suffix, letter case and role directories such as images/."""
        return self._files_by_key.get(self._directory_key + _get_path_key(name), [])

    def _match_by_tail(
        self, names: Sequence[str], matches: list[list[str]], valid_directory_keys: set[PathKey]
    ) -> list[list[str]]:
        """Match each name with no `matches` by the longest tail of its key, if no other name has that tail.

        A stem alone matches only if the directory in the name is outdated.
        """
        if all(matches) or not self._files_by_key:
            return [[]] * len(names)
        keys = [_get_path_key(name) for name in names]
        tail_counts = Counter(tail for key in set(keys) for tail in _iter_tails(key))
        valid_directory_keys = valid_directory_keys | {key[:-1] for key in keys if tail_counts[key[-1:]] > 1}
        directory_names = {key[-2] for key in self._files_by_key if len(key) > 1}

        def match_tail(key: PathKey) -> list[str]:
            tail = next((tail for tail in _iter_tails(key) if tail in self._files_by_tail), ())
            is_outdated = key[:-1] not in valid_directory_keys and directory_names.isdisjoint(key[-2:-1])
            return self._files_by_tail[tail] if tail_counts[tail] == 1 and (len(tail) > 1 or is_outdated) else []

        return [[] if files else match_tail(key) for key, files in zip(keys, matches, strict=True)]

    def _drop_masks(self, name: str, files: list[str]) -> list[str]:
        """Remove the segmentation masks from `files`, unless `name` itself is the path of a mask."""
        return [
            file for file in files if get_parent_directory(file) not in self._mask_directories or MASK_PATH.search(name)
        ]

    def _normalize_name(self, name: str) -> str:
        """Convert Windows separators, and decode the URL escapes that browser-based tools write."""
        name = name.replace("\\", "/")
        return unquote(name) if "%" in name and _get_path_key(name)[-1:] not in self._files_by_tail else name

    @cached_property
    def _mask_directories(self) -> set[str]:
        return {directory for directory, files in self._files_by_directory.items() if are_masks(files, self._directory)}

    @cached_property
    def _files_by_tail(self) -> dict[PathKey, list[str]]:
        files_by_tail: dict[PathKey, list[str]] = defaultdict(list)
        for key, files in self._files_by_key.items():
            for tail in _iter_tails(key):
                files_by_tail[tail] += files
        return dict(files_by_tail)


def are_masks(images: Sequence[str], base_directory: str = "") -> bool:
    """Return whether all `images` are segmentation masks, judging by their paths below `base_directory`."""
    return all(MASK_PATH.search(image[len(base_directory) :]) for image in images)


def has_majority_match(
    matched_images: Sequence[str], expected_count: int, images_by_directory: Mapping[str, Sized]
) -> bool:
    """Return whether `matched_images` are most of `expected_count`, or most of the images in their directories.

    A few matches by name alone may be a coincidence, as with 1.jpg in an unrelated directory.
    """
    directories = set(map(get_parent_directory, matched_images))
    available_count = sum(len(images_by_directory[directory]) for directory in directories)
    return 2 * len(matched_images) > min(expected_count, available_count)


def select_exact_names(name: str, files: list[str]) -> list[str]:
    """Return the `files` whose file name or stem is exactly `name`, or all of them if there is none."""
    return [file for file in files if name in (get_file_name(file), get_stem(file))] or files


def _fill_missing_matches(matches: list[list[str]], fallbacks: list[list[str]]) -> list[list[str]]:
    return [files or fallback for files, fallback in zip(matches, fallbacks, strict=True)]


def _get_path_key(file: str) -> PathKey:
    directory, _, name = file.rpartition("/")
    return *get_directory_key(directory), normalize_case(get_stem(name))


def _iter_tails(key: PathKey) -> Iterator[PathKey]:
    """Yield the tails of `key`, longest first."""
    return (key[start:] for start in range(len(key)))


def _filter_by_suffix(name: str, files: list[str]) -> list[str]:
    """Return the `files` that have the suffix of `name`, or all of them if `name` has no suffix."""
    return [file for file in files if _get_suffix(name) in ("", _get_suffix(file))]


def _get_suffix(file: str) -> str:
    return get_file_name(file)[len(get_stem(file)) :].lower().replace("jpeg", "jpg")
