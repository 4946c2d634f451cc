"""split.json, which records the images of each partition."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from detection.data.dataset import Dataset, PartitionIndices, SourceId
from detection.data.discovery.file_index import get_file_name, get_stem
from detection.partitions.group_names import build_image_lookup
from detection.partitions.groups import list_groups
from detection.utils.errors import UserError
from detection.utils.files import check_format_version, read_json, write_json

FORMAT_VERSION = 1


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of split.json. The field names are its keys, and checkpoints and exports store them too."""

    format_version: int = FORMAT_VERSION
    method: str = "file"
    seed: int | None = None
    ratios: dict[str, float] = {}  # of the partitions that the solver assigned; any other was held out
    group_by: str | None = None
    near_duplicates: bool = False
    labels_corrected: bool = False  # whether files that are marked as model-labelled may be evaluated on
    settings: dict[str, Any] = {}  # explicit arguments of the solver
    objective: float | None = None
    lower_bound: float | None = None
    optimal: bool = False
    timed_out: bool = False
    notes: list[str] = []
    leaks: list[str] = []
    partitions: dict[str, list[SourceId]]
    files: dict[str, str] = {}  # by image id, since different datasets often have the same ids
    groups: list[list[SourceId]] | None = None  # of two or more images; None if the file does not record groups
    gaps: list[SourceId] = []  # unused video frames between the blocks of two partitions

    @classmethod
    def from_indices(cls, dataset: Dataset, partitions: PartitionIndices, group_ids: np.ndarray, **fields: Any) -> Self:
        """Convert indices into `dataset` to image ids. `fields` are any other fields of the manifest."""
        keys = dataset.get_image_keys()
        files = dataset.files.tolist()
        index_lists = {name: indices.tolist() for name, indices in partitions.items()}
        return cls(
            partitions={name: [keys[index] for index in indices] for name, indices in index_lists.items()},
            files={str(keys[index]): files[index] for indices in index_lists.values() for index in indices},
            groups=[[keys[index] for index in group] for group in list_groups(group_ids)],
            **fields,
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = read_json(path, cls, "a split")
        check_format_version(path, manifest.format_version, FORMAT_VERSION)
        return manifest

    def write(self, path: Path) -> None:
        write_json(path, msgspec.to_builtins(self))

    def resolve(self, dataset: Dataset) -> PartitionIndices:
        """Return the partitions as indices into `dataset`. Raise UserError unless it has every image of the split."""
        index_by_key = _index_image_keys(dataset)
        files = dataset.files.tolist()

        def get_index(key: str) -> int:
            if key not in index_by_key:
                raise UserError(f"The split lists the image id {key}, which {dataset.root} does not have.")
            file = files[index_by_key[key]]
            stored_file = self.files.get(key, file)
            if stored_file != file and Path(stored_file).stem != Path(file).stem:
                raise UserError(
                    f"The split belongs to another dataset: its image id {key} is {stored_file}, "
                    f"but in {dataset.root} it is {file}."
                )
            return index_by_key[key]

        return {name: np.array([get_index(str(key)) for key in keys], int) for name, keys in self.partitions.items()}

    def find_remaining_images(self, dataset: Dataset) -> PartitionIndices:
        """Return the partitions as indices into `dataset`, without the images that it no longer has."""
        return dict(zip(self.partitions, self._find_images(dataset, self.partitions.values()), strict=True))

    def find_stored_groups(self, dataset: Dataset) -> list[list[int]]:
        """Return the recorded groups that still have two or more images, as indices into `dataset`."""
        if not self.groups:
            return []
        return [indices.tolist() for indices in self._find_images(dataset, self.groups) if len(indices) > 1]

    def describe(self) -> str:
        """Return a line with the method, the sizes and the objective, followed by a line per note and leak."""
        summary = f"{self.method}: " + ", ".join(f"{name} {len(keys):,}" for name, keys in self.partitions.items())
        if self.objective is not None:
            status = "proved optimal" if self.optimal else f"lower bound {self.lower_bound or 0:.5f}"
            if self.timed_out:
                status += "; the search reached its time limit, so another machine may give another split"
            summary += f" (objective {self.objective:.5f}, {status})"
        return "\n  ".join([summary, *self.notes, *(f"LEAK: {leak}" for leak in self.leaks)])

    def _find_images(self, dataset: Dataset, key_lists: Iterable[list[SourceId]]) -> list[np.ndarray]:
        """Convert each list of image ids to indices into `dataset`, and skip the images that are missing.

        An image is matched by path, since a new export may renumber the ids; else by id and stem; else by unique name.
        """
        files = dataset.files.tolist()
        index_by_path = {file: index for index, file in enumerate(files)}
        # The fallbacks are built lazily, since most images match by path.
        get_index_by_key = cache(lambda: _index_image_keys(dataset))
        get_index_by_name = cache(lambda: build_image_lookup(dataset))
        get_name_counts = cache(lambda: Counter(map(get_file_name, self.files.values())))

        def find_index(key: str) -> int | None:
            stored_file = self.files.get(key)
            if stored_file in index_by_path:
                return index_by_path[stored_file]
            index = get_index_by_key().get(key)
            if stored_file is None or (index is not None and get_stem(files[index]) == get_stem(stored_file)):
                return index
            name = get_file_name(stored_file)
            return get_index_by_name().get(name) if get_name_counts()[name] == 1 else None

        index_lists = ([find_index(str(key)) for key in keys] for keys in key_lists)
        return [np.array([index for index in indices if index is not None], int) for indices in index_lists]


def locate_split_file(path: Path) -> Path:
    """Return `path`, or the split.json in it if it is a directory."""
    return path / "split.json" if path.is_dir() else path


def _index_image_keys(dataset: Dataset) -> dict[str, int]:
    return {str(key): index for index, key in enumerate(dataset.get_image_keys())}
