"""The `Dataset` type that every annotation format is read into, with its issues and notes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from detection.data.images import ExifMode, read_image
from detection.data.intensity import Scaling
from detection.structures.instances import Instances, compute_offsets
from detection.utils.errors import UserError
from detection.utils.log import log

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SourceId = int | str  # an image id or class id, as the annotation files state it
PartitionIndices = dict[str, np.ndarray]  # partition name → image indices


class DatasetIssue(NamedTuple):
    """A defect in the data. `check --json` writes the fields, so the text of `kind` and `action` must not change."""

    kind: str
    file: str  # relative to the dataset's root
    action: str  # what was done about it; see issue_actions.py
    detail: str = ""


class DatasetNote(NamedTuple):
    """A statement of how valid data was read. Unlike an issue, it leaves the user nothing to fix."""

    kind: str
    file: str
    action: str
    total: int = 1  # the number of occurrences


@dataclass(frozen=True)
class Dataset:
    """Annotations as flat NumPy columns, which forked loader workers share without copying. It holds no pixels."""

    root: Path
    format: str
    class_names: tuple[str, ...]
    class_ids: tuple[SourceId, ...]
    image_ids: np.ndarray  # of SourceId, with dtype object
    files: np.ndarray  # image paths relative to `root`
    sizes: np.ndarray  # N × 2, width and height; 0 where the annotations declare none
    boxes: Instances
    partitions: PartitionIndices = field(default_factory=dict)  # the predefined split
    unpartitioned_files: frozenset[str] = frozenset()  # in train only because their dataset has no partitions
    issues: tuple[DatasetIssue, ...] = ()
    notes: tuple[DatasetNote, ...] = ()
    pixel_origin: int = 0  # the first pixel's coordinate in the annotation files; `boxes` always counts from 0
    sources: tuple[Path, ...] = ()  # the COCO files or the data.yaml that were read
    label_files: np.ndarray | None = None  # each image's annotation file, or an empty string
    source_indices: np.ndarray | None = None  # for COCO, each image's index in `sources`
    source_class_ids: tuple[dict[str, SourceId], ...] = ()  # for COCO, each file's class ids by `get_class_key`
    merged_ids: dict[SourceId, str] = field(default_factory=dict)  # class names by id, where spellings were merged
    inputs: tuple[str, ...] = ()  # the DATA path and any other file that was read, except images
    exif: ExifMode | None = None  # the value of --exif; without it, each image's declared size decides
    scaling: Scaling = None  # for high-bit-depth images; set by `check_images`

    def __post_init__(self) -> None:
        lengths = len(self.image_ids), len(self.files), len(self.sizes), self.boxes.image_count
        if len(set(lengths)) > 1:
            raise ValueError(
                f"image_ids, files, sizes and boxes must have one entry per image, but have the lengths {lengths}"
            )

    def __len__(self) -> int:
        return len(self.files)

    def get_image_path(self, image_index: int) -> Path:
        return self.root / self.files[image_index]

    def get_label_file(self, image_index: int) -> Path | None:
        """Return the annotation file of an image, or None if it has none."""
        file = "" if self.label_files is None else self.label_files[image_index]
        return Path(file) if file else None

    def load_image(self, image_index: int, min_side: int | None = None) -> np.ndarray:
        """Decode an image as H × W × 3 uint8 RGB, in the orientation of its boxes. For `min_side`, see `read_image`."""
        size = tuple(self.sizes[image_index])
        return read_image(self.get_image_path(image_index), size, min_side, scaling=self.scaling, exif=self.exif)

    def has_normalized_boxes(self) -> bool:
        """Return whether these are YOLO labels without images, whose boxes cannot be scaled to pixels."""
        return self.format == "yolo" and not self.sizes.any()

    def get_image_keys(self) -> list[SourceId]:
        """Return a unique key for each image: its id, or its file if ids repeat across partitions."""
        ids = self.image_ids.tolist()
        return ids if len(set(ids)) == len(ids) else self.files.tolist()

    def get_objects(self) -> Instances:
        """Return the boxes that a detector must find, which are all but crowd and ignore regions."""
        return self.boxes[~self.boxes.crowd]

    def encode_masks(self, instances: Instances) -> Instances:
        """Rasterize any masks of `instances`, which are of these images, as mask IoU requires."""
        if instances.masks is not None:
            for image_index in np.flatnonzero((instances.counts_per_image > 0) & ~self.sizes.all(1))[:1]:
                raise UserError(
                    f"The annotations in {self.root} state no size for {self.files[image_index]}, which is required "
                    "to compare its masks. Add its width and height."
                )
        return instances.encode_masks(self.sizes)

    def build_count_matrix(self) -> csr_array:
        """Count the objects as an images × classes matrix, which is the input of `splits`."""
        from scipy.sparse import csr_array

        objects = self.get_objects()
        entries = np.ones(len(objects), np.int64), (objects.image_indices, objects.labels)
        return csr_array(entries, shape=(len(self), len(self.class_names)))

    def count_boxes_per_class(self) -> np.ndarray:
        """Count the boxes of each class, including crowd regions but not ignore regions."""
        return np.bincount(self.boxes.labels[~self.get_ignore_mask()], minlength=len(self.class_names))

    def get_ignore_mask(self) -> np.ndarray:
        """Return which rows of `boxes` belong to ignore regions, such as KITTI's DontCare.

        An ignore region has one row per class, each both crowd and difficult. So every metric, and a COCO export,
        applies it to all classes.
        """
        return self.boxes.crowd & self.boxes.difficult

    def count_ignore_regions(self) -> int:
        mask = self.get_ignore_mask()
        return len(np.unique(np.column_stack([self.boxes.image_indices[mask], self.boxes.xyxy[mask]]), axis=0))

    def filter_images(self, keep: np.ndarray) -> Self:
        """Return the images that the mask `keep` selects, each still in its partition."""
        new_indices = np.cumsum(keep) - 1
        partitions = {name: new_indices[indices[keep[indices]]] for name, indices in self.partitions.items()}
        filtered = self if keep.all() else self.select_images(np.flatnonzero(keep))
        return replace(filtered, partitions={name: indices for name, indices in partitions.items() if len(indices)})

    def select_images(self, image_indices: np.ndarray) -> Self:
        """Return the images at `image_indices`, in that order and without partitions.

        If all come from one COCO file, the result has that file's class ids, which may differ from another file's.
        """
        source_indices = None if self.source_indices is None else self.source_indices[image_indices]
        class_ids = self.class_ids
        if source_indices is not None and len(np.unique(source_indices)) == 1:
            class_ids = self._get_source_class_ids(source_indices[0])
        return replace(
            self,
            class_ids=class_ids,
            source_indices=source_indices,
            label_files=None if self.label_files is None else self.label_files[image_indices],
            image_ids=self.image_ids[image_indices],
            files=self.files[image_indices],
            sizes=self.sizes[image_indices],
            boxes=self.boxes.select_images(image_indices),
            partitions={},
        )

    def add_issues(self, issues: Iterable[DatasetIssue]) -> Self:
        """Return a copy with `issues` appended."""
        return replace(self, issues=(*self.issues, *issues))

    def add_notes(self, notes: Iterable[DatasetNote]) -> Self:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))

    def reorder_classes(self, names: Sequence[str], ids: Sequence[SourceId]) -> Self:
        """Renumber the labels to follow `names`, which must include all of `class_names`."""
        new_labels = {name: label for label, name in enumerate(names)}
        boxes = self.boxes.remap_labels([new_labels[name] for name in self.class_names])
        return replace(self, class_names=tuple(names), class_ids=tuple(ids), boxes=boxes)

    def _get_source_class_ids(self, source_index: int) -> tuple[SourceId, ...]:
        """Return each class's id in one COCO file. A class that the file lacks gets an unused id."""
        ids_by_key = self.source_class_ids[source_index]
        unused_ids = generate_unused_ids(ids_by_key.values())
        keys = map(get_class_key, self.class_names)
        return tuple(ids_by_key[key] if key in ids_by_key else next(unused_ids) for key in keys)


def sanitize_image_sizes(sizes: ArrayLike) -> np.ndarray:
    """Convert declared widths and heights to an N × 2 integer array, with 0 for each impossible value."""
    values = np.array(sizes, np.float64).reshape(-1, 2)
    return np.where((values > 0) & (values < 2**31), values, 0).round().astype(np.int64)


def concatenate_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Concatenate datasets that have the same root. Classes are matched by name, and keep their first id."""
    parts, spelling_issues = _merge_class_spellings(parts)
    class_ids = _assign_class_ids(parts)
    parts = [part.reorder_classes(list(class_ids), list(class_ids.values())) for part in parts]

    image_offsets = compute_offsets(np.array([len(part) for part in parts]))
    source_offsets = compute_offsets(np.array([len(part.sources) for part in parts]))
    partitions: dict[str, list[np.ndarray]] = {}
    source_indices = []
    for part, image_offset, source_offset in zip(parts, image_offsets, source_offsets, strict=False):
        for name, indices in part.partitions.items():
            partitions.setdefault(name, []).append(indices + image_offset)
        if part.source_indices is not None:
            source_indices.append(part.source_indices + source_offset)
    label_files = [part.label_files for part in parts if part.label_files is not None]
    return replace(
        parts[0],
        label_files=np.concatenate(label_files) if len(label_files) == len(parts) else None,
        merged_ids={class_id: name for part in parts for class_id, name in part.merged_ids.items()},
        source_indices=np.concatenate(source_indices) if len(source_indices) == len(parts) else None,
        source_class_ids=tuple(ids for part in parts for ids in part.source_class_ids),
        image_ids=np.concatenate([part.image_ids for part in parts]),
        files=np.concatenate([part.files for part in parts]),
        sizes=np.concatenate([part.sizes for part in parts]),
        boxes=Instances.concatenate([part.boxes for part in parts]),
        partitions={name: np.concatenate(indices) for name, indices in partitions.items()},
        inputs=tuple(file for part in parts for file in part.inputs),
        sources=tuple(source for part in parts for source in part.sources),
        issues=(*(issue for part in parts for issue in part.issues), *spelling_issues),
        notes=tuple(note for part in parts for note in part.notes),
        pixel_origin=min(part.pixel_origin for part in parts),
    )


def get_class_key(name: str) -> str:
    """Return the key that all spellings of a class share. Single letters keep their case, for character datasets."""
    name = _normalize_class_name(name)
    return name.casefold() if len(name) > 1 else name


def generate_unused_ids(used_ids: Iterable[SourceId]) -> Iterator[int]:
    """Count up from above `used_ids`. The new ids are integers even among strings, since COCO's tools need them."""
    return count(1 + max((used_id for used_id in used_ids if isinstance(used_id, int)), default=0))


def summarize_issues(issues: Sequence[DatasetIssue]) -> list[str]:
    """Return one line per kind and action, with its count and first file."""
    first_files = {(issue.kind, issue.action): issue.file for issue in reversed(issues)}
    totals = Counter((issue.kind, issue.action) for issue in issues)
    return [
        f"{total:,} × {kind}: {action} (first: {first_files[kind, action]})" for (kind, action), total in totals.items()
    ]


def summarize_notes(notes: Sequence[DatasetNote]) -> list[str]:
    """Return one line per action, with the total of each kind and the first file."""
    totals: dict[str, Counter[str]] = {}
    first_files: dict[str, str] = {}
    for note in notes:
        totals.setdefault(note.action, Counter())[note.kind] += note.total
        first_files.setdefault(note.action, note.file)
    lines = []
    for action, kind_totals in totals.items():
        kinds = ", ".join(f"{total:,} × {kind}" for kind, total in kind_totals.items())
        lines.append(f"{kinds}: {action} (first: {first_files[action]})")
    return lines


def log_issues(dataset: Dataset) -> None:
    for line in summarize_issues(dataset.issues):
        log.info(f"  {line}")


def _normalize_class_name(name: str) -> str:
    """Compose accents (NFC), and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _merge_class_spellings(parts: Sequence[Dataset]) -> tuple[list[Dataset], list[DatasetIssue]]:
    """Give each class the spelling that has the most boxes, and return an issue for each other spelling."""
    box_counts: Counter[str] = Counter()
    for part in parts:
        for name, box_count in zip(part.class_names, part.count_boxes_per_class().tolist(), strict=True):
            box_counts[name] += box_count
    spellings = {get_class_key(name): _normalize_class_name(name) for name, _ in reversed(box_counts.most_common())}

    unified_parts = []
    issues = []
    for part in parts:
        names = [spellings[get_class_key(name)] for name in part.class_names]
        for label, (old_name, name) in enumerate(zip(part.class_names, names, strict=True)):
            if _normalize_class_name(old_name) != name:
                files = part.files[part.boxes.image_indices[part.boxes.labels == label]]
                file = str(files[0]) if len(files) else "."
                issues.append(DatasetIssue(f"class spelled both {old_name!r} and {name!r}", file, "read as one class"))
        name_counts = Counter(names)
        merged_ids = {
            class_id: name for class_id, name in zip(part.class_ids, names, strict=True) if name_counts[name] > 1
        }
        unified_parts.append(replace(part, class_names=tuple(names), merged_ids=part.merged_ids | merged_ids))
    return unified_parts, issues


def _assign_class_ids(parts: Sequence[Dataset]) -> dict[str, SourceId]:
    """Map each class name to its first id, or to an unused id if an earlier class already has that one."""
    class_ids: dict[str, SourceId] = {}
    assigned_ids: set[SourceId] = set()
    unused_ids = generate_unused_ids(class_id for part in parts for class_id in part.class_ids)
    for part in parts:
        for name, class_id in zip(part.class_names, part.class_ids, strict=True):
            if name not in class_ids:
                class_ids[name] = next(unused_ids) if class_id in assigned_ids else class_id
                assigned_ids.add(class_ids[name])
    return class_ids
