"""The class names and partitions of a YOLO dataset, from data.yaml, Darknet's obj.data, or a list of class names."""

import re
from typing import Any, NamedTuple

from detection.data.discovery.file_index import (
    GENERIC_WORD_SUFFIX,
    FileIndex,
    get_file_name,
    get_parent_directory,
    infer_partition,
    list_ancestors,
)
from detection.utils.errors import UserError
from detection.utils.files import read_text, read_yaml

CLASS_LIST_PATTERN = re.compile(
    r"(predefined_)?(classes|class_?names|labels|names)\.txt|.*\.(names|labels)", re.IGNORECASE
)
LIST_SUFFIXES = (".txt", ".names", ".labels")


class PartitionEntry(NamedTuple):
    """One path that a settings file has for a partition."""

    partition: str
    value: str  # as written
    resolved_path: str | None  # the image directory or list file, or None if it does not exist


def find_settings_file(file_index: FileIndex) -> str | None:
    """Return the dataset's data.yaml, or else its obj.data. Return None if there is none, or several .data files."""
    yaml_files = file_index.get_files(".yaml", ".yml")
    candidates = [file for file in yaml_files if re.fullmatch(r"data(set)?\.ya?ml", get_file_name(file))]
    if not candidates:
        candidates = [
            file for file in yaml_files if re.search(r"(?m)^['\"]?names\b", read_text(file_index.root / file))
        ]
    if len(candidates) > 1:
        raise UserError(
            f"{file_index.root} contains two YOLO settings files, {candidates[0]} and {candidates[1]}. "
            "Pass one of them as DATA."
        )
    darknet_files = [
        file for file in file_index.get_files(".data") if re.search(rb"\b(train|names)\s*=", file_index.read_head(file))
    ]
    # A Darknet checkout includes example .data files, whose image lists do not exist.
    files_with_lists = [
        file
        for file in darknet_files
        if any(entry.resolved_path for entry in YoloSettings(file_index, file).list_partition_entries())
    ]
    obj_data_files = [file for file in darknet_files if get_file_name(file) == "obj.data"]
    candidates = candidates or obj_data_files or files_with_lists or darknet_files
    return candidates[0] if len(candidates) == 1 else None


class YoloSettings:
    """The content of `file`: a data.yaml, an obj.data or a list of class names. It is empty if `file` is None."""

    def __init__(self, file_index: FileIndex, file: str | None) -> None:
        self.file_index = file_index
        self.file = file or ""
        self.path = file_index.root / self.file
        self.is_darknet = self.file.lower().endswith(".data")
        self.values: dict[str, Any] = {}
        if file:
            file_index.input_files.add(file)
        if self.is_darknet:
            assignments = (line.partition("=") for line in file_index.read_lines(self.file))
            self.values = {key.strip(): value.strip() for key, _, value in assignments}
        elif self.file.lower().endswith((".yaml", ".yml")):
            self.values = read_yaml(self.path)
        elif file:
            self.values = {"names": list(self._read_class_lists([file]).values())}
        if not isinstance(self.values, dict):
            raise UserError(f"{self.path} is not a YAML mapping. It must have keys, such as 'names: [cat, dog]'.")

    def read_class_names(self) -> dict[int, str]:
        """Return the class names by id: from the key `names`, or else from files such as classes.txt."""
        names = self.values.get("names")
        if isinstance(names, str):
            names_file = self._resolve_path(names)
            if names_file and not self.file_index.has_directory(names_file):
                return self._read_class_lists([names_file])
        if isinstance(names, list):
            names = {str(class_id): name for class_id, name in enumerate(names)}
        if not names or not isinstance(names, dict):
            files = self.file_index.get_files(*LIST_SUFFIXES)
            return self._read_class_lists([file for file in files if CLASS_LIST_PATTERN.fullmatch(get_file_name(file))])
        if not all(re.fullmatch("[0-9]{1,9}", key) and name and isinstance(name, str) for key, name in names.items()):
            raise UserError(f"{self.path}: 'names' must be a list of class names, or a mapping such as '0: cat'.")
        class_count = self.values.get("nc", "")
        if class_count not in (str(len(names)), ""):
            raise UserError(
                f"{self.path}: nc differs from the number of class names: nc is {class_count}, but 'names' has "
                f"{len(names)}. Correct one of them."
            )
        return dict(sorted((int(key), name) for key, name in names.items()))

    def list_partition_entries(self) -> list[PartitionEntry]:
        """Return the paths under keys such as `train` and `val`, each of which has one path or a list of paths."""
        entries = []
        for key, key_values in self.values.items():
            partition = infer_partition(key) if key.isalpha() else None
            if not partition:
                continue
            for value in key_values if isinstance(key_values, list) else [key_values]:
                if isinstance(value, str) and value.strip("./~"):
                    entries.append(PartitionEntry(partition, value, self._resolve_path(value)))
        return entries

    def _resolve_path(self, value: str) -> str | None:
        """Return the existing list file or directory that the path `value` refers to, or None."""
        directories = list_ancestors(get_parent_directory(self.file))
        if not self.is_darknet:  # Darknet's paths are relative to its working directory, which may be any ancestor
            directories = directories[:1]
        for directory in directories:
            for path in (f"{self.values.get('path', '')}/{value}", value):
                resolved_path = self._find_longest_tail(directory, path)
                if resolved_path:
                    return resolved_path
        return None

    def _find_longest_tail(self, directory: str, path: str) -> str | None:
        """Return the longest tail of `path` that exists in `directory`, since its head may be from another machine."""
        parts = [part for part in path.replace("\\", "/").split("/") if part.strip(".")]
        list_files = self.file_index.get_files(*LIST_SUFFIXES)
        for start in range(len(parts)):
            candidate = "/".join(filter(None, [directory, *parts[start:]]))
            dropped_part = parts[start - 1].lower() if start else ""
            is_partition_dropped = infer_partition(dropped_part) and not GENERIC_WORD_SUFFIX.search(dropped_part)
            if is_partition_dropped and not infer_partition(candidate):
                break  # test/images must not resolve to images/
            if candidate in list_files or self.file_index.has_directory(candidate):
                return candidate
        return None

    def _read_class_lists(self, files: list[str]) -> dict[int, str]:
        """Return the longest class list in `files`. Raise UserError unless every other list is a prefix of it.

        Labeling tools write one list per directory, and append to it as new classes appear.
        """
        root = self.file_index.root
        names_by_file = {file: self.file_index.read_lines(file) for file in files}
        longest_file = max(names_by_file, key=lambda file: len(names_by_file[file]), default="")
        for file, names in names_by_file.items():
            if "" in names:
                raise UserError(
                    f"{root / file}, line {names.index('') + 1}: the class name is empty. "
                    "Add a name, or remove the line."
                )
            if names != names_by_file[longest_file][: len(names)]:
                raise UserError(f"In {root}, {file} and {longest_file} list different classes. Remove the wrong file.")
        return dict(enumerate(names_by_file.get(longest_file, [])))
