"""Discovery, step 1: list the files below a dataset's root, and infer partitions from directory names.

A name in an annotation file is looked up in this index and never opened directly, so it cannot lead outside the root.
"""

import io
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from detection.data.images import IMAGE_SUFFIXES, drop_converted_originals
from detection.utils.errors import UserError
from detection.utils.files import read_text

MAX_FILES = 10_000_000
MAX_DEPTH = 32
HEAD_BYTES = 1024
# In a name with both, a standard alias wins over one of these: COCO's test-dev is a test partition.
WEAK_PARTITION_ALIASES = {
    **dict.fromkeys(("dev", "devel", "development", "eval", "evaluation", "validate"), "val"),
    **dict.fromkeys(("holdout", "heldout"), "test"),
}
PARTITION_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **WEAK_PARTITION_ALIASES,
}
UNASSIGNED_PARTITION_NAMES = {"", "default", "none", "unassigned"}  # what tools write for an image without a partition
# A suffix that carries no meaning, as in TrainImages.
GENERIC_WORD_SUFFIX = re.compile(r"(obj|dataset|set|data|split|images?|imgs?|labels?|annotations?)$")
# A directory name that states the type of its files, and not which images they belong to.
ROLE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|annotations?|annots?|anns?|labels?|xmls?|", re.IGNORECASE)
SKIPPED_DIRECTORY = re.compile(r"__MACOSX|Segmentation(Class|Object)")
OUTPUT_MARKER_FILES = {"balance.png", "jobs.jsonl"}  # with a split.json, they identify an output of split or train


class FileIndex:
    """A recursive listing of `root`. Files and directories are strings relative to it, with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files_by_suffix: dict[str, list[str]] = defaultdict(list)
        self.irregular_files: list[str] = []  # pipes, devices and dangling links, which fail or block when read
        self.input_files: set[str] = set()  # see `register_input`
        self._entry_count = 0
        self._subdirectories: dict[str, list[str]] = {}
        self._directories_with_files: list[str] = []
        self._scan_directory("", root.resolve())
        self.images = drop_converted_originals(self.get_files(*IMAGE_SUFFIXES))

    def get_files(self, *suffixes: str) -> list[str]:
        """Return the files that have one of these lowercase `suffixes`."""
        return [file for suffix in suffixes for file in self.files_by_suffix[suffix]]

    def has_directory(self, directory: str) -> bool:
        """Return whether `directory` exists and has a file at any depth."""
        return directory in self._nonempty_directories

    def read_head(self, file: str) -> bytes:
        """Read the first HEAD_BYTES of `file`, which are enough to detect its format."""
        with io.FileIO(f"{self.root}/{file}") as stream:  # a Path and a buffer would cost more than the read
            return stream.read(HEAD_BYTES)

    def register_input(self, file: str) -> str:
        """Record that `file` is part of the dataset, so that no output overwrites it, and return its path."""
        self.input_files.add(file)
        return f"{self.root}/{file}"

    def read_lines(self, file: str) -> list[str]:
        """Register `file` as an input, and return its stripped lines."""
        return [line.strip() for line in read_text(self.register_input(file)).rstrip().splitlines()]

    @cached_property
    def directory_partitions(self) -> dict[str, str | None]:
        """The partition of each directory, or None.

        A directory that contains the whole dataset, as unzipping creates, has none whatever its name.
        """
        wrapper_directories = set(list_ancestors(posixpath.commonpath(self._directories_with_files or [""])))
        partitions: dict[str, str | None] = defaultdict(lambda: None)
        final_directories = set()  # at or below a level whose sibling directories name several partitions
        for parent, directories in self._subdirectories.items():
            named_partitions = _infer_sibling_partitions(directories)
            parent_partition = partitions[parent]
            # Directories inside a partition may be classes, but training/ may also contain just train/ and val/.
            can_split = parent not in final_directories or (parent_partition == "train" and all(named_partitions))
            is_split_level = can_split and len(set(named_partitions) - {None}) > 1
            for directory, named_partition in zip(directories, named_partitions, strict=True):
                if directory in wrapper_directories:
                    partition = None
                elif is_split_level:
                    partition = named_partition
                else:
                    partition = parent_partition or named_partition
                partitions[directory] = partition
                if partition and (is_split_level or parent in final_directories):
                    final_directories.add(directory)
        return partitions

    @cached_property
    def image_stems(self) -> set[str]:
        """The stems of all images, after `normalize_case`."""
        return {normalize_case(get_stem(image)) for image in self.images}

    @cached_property
    def _nonempty_directories(self) -> set[str]:
        return collect_ancestors(self._directories_with_files)

    def _scan_directory(self, directory: str, real_path: Path) -> None:
        """Add the files below `directory`, whose resolved path is `real_path`. Follow links, but not in a cycle."""
        entries: dict[str, os.DirEntry[str]] = {}
        with suppress(OSError), os.scandir(real_path) as listing:
            entries = {entry.name: entry for entry in listing if not entry.name.startswith(".")}
        self._entry_count += len(entries)
        if self._entry_count > MAX_FILES or directory.count("/") >= MAX_DEPTH:
            raise UserError(
                f"{self.root} exceeds the limit of {MAX_FILES:,} files or {MAX_DEPTH} levels of directories, "
                f"at {self.root / directory}. Pass the directory that contains only the dataset."
            )
        if directory and "split.json" in entries and OUTPUT_MARKER_FILES & entries.keys():
            return

        prefix = f"{directory}/" if directory else ""
        subdirectories = {}
        has_files = False
        for name, entry in sorted(entries.items()):
            # DirEntry.is_file raises for a cyclic link, where Path.is_file returns False.
            is_file = (real_path / name).is_file() if entry.is_symlink() else entry.is_file()
            if is_file:
                self.files_by_suffix["." + name.rpartition(".")[2].lower()].append(prefix + name)
                has_files = True
            elif not (real_path / name).is_dir():
                self.irregular_files.append(prefix + name)
            elif not SKIPPED_DIRECTORY.fullmatch(name):
                target = (real_path / name).resolve()
                if not real_path.is_relative_to(target):
                    subdirectories[prefix + name] = target
        if has_files:
            self._directories_with_files.append(directory)
        self._subdirectories[directory] = list(subdirectories)
        for subdirectory, target in subdirectories.items():
            self._scan_directory(subdirectory, target)


def infer_partition(name: str) -> str | None:
    """Return the partition that a word of `name` stands for, as in valid, obj_Train_data or instances_val2017."""
    return _parse_name(name)[0]


def parse_partition(value: str) -> str | None:
    """Return the partition that an annotation's `value` names, or None if it is unassigned.

    Raises:
        ValueError: If `value` is an unknown name, whose images may be held out.
    """
    partition = infer_partition(value)
    if not partition and value.strip().lower() not in UNASSIGNED_PARTITION_NAMES:
        raise ValueError(f"the partition name {value!r} is unknown; rename it to train, val or test")
    return partition


def get_parent_directory(file: str) -> str:
    return file.rpartition("/")[0]


def get_file_name(file: str) -> str:
    return file.rpartition("/")[2]


def get_stem(file: str) -> str:
    """Return the file name without its image or annotation suffixes. Other dots are part of the stem."""
    name = file.rpartition("/")[2]
    stem, dot, extension = name.rpartition(".")
    suffix = dot + extension.lower()
    if suffix in (".xml", ".txt", ".json"):  # it may follow the image's suffix, as in a.jpg.xml
        return get_stem(stem) if "." in stem else stem
    return stem if suffix in IMAGE_SUFFIXES else name


def list_ancestors(directory: str) -> list[str]:
    """Return `directory` and its parents, ending with the root, which is the empty string."""
    return [directory, *list_ancestors(get_parent_directory(directory))] if directory else [""]


def collect_ancestors(directories: Iterable[str]) -> set[str]:
    """Return `directories` together with all their parents."""
    return {ancestor for directory in set(directories) for ancestor in list_ancestors(directory)}


def is_inside(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is below it."""
    return not directory or f"{path}/".startswith(f"{directory}/")


def group_by_directory(files: Iterable[str]) -> dict[str, list[str]]:
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[get_parent_directory(file)].append(file)
    return files_by_directory


def normalize_case(text: str) -> str:
    """Fold case and compose accents, since macOS and Windows ignore case, and macOS stores accents decomposed."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


@lru_cache(maxsize=4096)
def get_directory_key(directory: str) -> tuple[str, ...]:
    """Return the key that parallel label and image directories share: train/labels and images/train give (train,)."""
    parts = normalize_case(directory).split("/")
    return tuple(part for part in parts if part.strip(".") and not ROLE_DIRECTORY.fullmatch(part))


def _infer_sibling_partitions(directories: list[str]) -> list[str | None]:
    """Return the partition that each of these sibling directories names, or all None if they are not a split.

    A name with further words, such as test_tube, may be a class. So the siblings are a split only if one name has
    no further words, or two names have the same further words, or all meaningful names are partitions.
    """
    parsed_names = [_parse_name(get_file_name(directory)) for directory in directories]
    is_pair = len(parsed_names) == 2
    word_counts = Counter(words for partition, words in set(parsed_names) if partition or is_pair)
    has_clear_name = any(partition and (not words or word_counts[words] > 1) for partition, words in parsed_names)
    partitions = {partition for partition, words in parsed_names if partition or words}
    is_split = has_clear_name or (all(partitions) and len(partitions) > 1)
    return [partition if is_split else None for partition, _ in parsed_names]


@lru_cache(maxsize=4096)
def _parse_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the partition that `name` stands for, and its other words."""
    name = re.sub("(h[oe]ld)[-_ ]out", r"\1out", name.lower())
    words = [GENERIC_WORD_SUFFIX.sub("", word) for word in re.findall("[a-z]+", name)]
    aliases = [word for word in words if word in PARTITION_ALIASES]
    aliases = [word for word in aliases if word not in WEAK_PARTITION_ALIASES] or aliases
    partition = PARTITION_ALIASES[aliases[-1]] if aliases else None
    return partition, tuple(word for word in words if word and word not in PARTITION_ALIASES)
