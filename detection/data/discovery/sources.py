"""The result of discovery. Each format's `detect_layout` builds a `Layout`, and its `read` takes that as its input."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from detection.config.options import TaskName
from detection.data.dataset import DatasetIssue, DatasetNote
from detection.data.images import ExifMode
from detection.data.issue_actions import SKIPPED_ACTION
from detection.utils.errors import UserError


class UnknownLayoutError(UserError):
    """The layout is ambiguous, so the user must state the sources in a sources.yaml."""


class LabelImagePair(NamedTuple):
    """A label file and its image. If one of them is missing, it is an empty string."""

    label: str
    image: str


class AnnotationSource(NamedTuple):
    """Annotations with their images and partition. Paths are relative to the dataset's root."""

    annotations: str  # a file, or a directory with one file per image
    images: str  # a directory
    partition: str | None
    pairs: Sequence[LabelImagePair] = ()  # only if `annotations` is a directory


@dataclass
class Layout:
    """The annotation sources of one format, and the settings for reading them."""

    sources: list[AnnotationSource]
    issues: list[DatasetIssue] = field(default_factory=list)
    classes: str | None = None  # the file of class names, for formats whose annotations have none
    covers_all_images: bool = True  # if so, an image that is in no source is reported as an issue
    exif: ExifMode | None = None
    pixel_origin: int | None = None  # the coordinate of the first pixel, if the user has stated it
    notes: list[DatasetNote] = field(default_factory=list)
    task: TaskName = "box"  # the geometry to read for each object

    def skip_sources(self, sources: list[AnnotationSource], kind: str) -> None:
        """Add an issue of this `kind` for each pair in `sources`, which are not part of the layout."""
        pairs = [pair for source in sources for pair in source.pairs]
        self.issues += [DatasetIssue(kind, pair.image or pair.label, SKIPPED_ACTION) for pair in pairs]

    def get_pair_partitions(self) -> dict[LabelImagePair, tuple[str | None, ...]]:
        """Map each pair to the partitions of the sources that contain it."""
        partitions: dict[LabelImagePair, tuple[str | None, ...]] = defaultdict(tuple)
        for source in self.sources:
            for pair in source.pairs:
                partitions[pair] += (source.partition,)
        return partitions
