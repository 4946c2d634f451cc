"""The registry of annotation formats.

To add a format, write a module with a `SIGNATURE` and a `read_annotations`, and list it in `tool_formats.py`.
"""

from typing import Protocol

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import FileIndex
from detection.data.discovery.sources import Layout
from detection.data.formats import coco, voc, yolo
from detection.data.formats.delimited_text import TEXT_PRESETS
from detection.data.formats.tool_formats import TOOL_FORMATS


class AnnotationFormat(Protocol):
    """The interface of a format, implemented by a module or an object. Paths are relative to `file_index.root`."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The suffixes of the files that can be passed as DATA."""

    @property
    def HAS_FILE_PER_IMAGE(self) -> bool:
        """Whether a source is a directory with one label file per image, rather than one annotation file."""

    def find_files(self, file_index: FileIndex) -> list[str]:
        """Return the annotation files in this format."""

    def detect_layout(self, file_index: FileIndex, files: list[str]) -> Layout:
        """Group `files` into sources. Raise UnknownLayoutError if the layout is ambiguous."""

    def read(self, file_index: FileIndex, layout: Layout) -> Dataset:
        """Read exactly the sources in `layout`, with boxes as 0-based xyxy pixels."""


# A labeling tool's own files often lie beside their conversion into one of these formats, which takes precedence.
PRIMARY_FORMATS: dict[str, AnnotationFormat] = {"voc": voc, "coco": coco, "yolo": yolo}
FORMATS: dict[str, AnnotationFormat] = {**PRIMARY_FORMATS, **TOOL_FORMATS, **TEXT_PRESETS}
# The files of these formats do not state whether pixel coordinates start at 0 or at 1.
AMBIGUOUS_ORIGIN_FORMATS = ("voc", "text", *TEXT_PRESETS)


def parse_format(value: str) -> tuple[str, int | None]:
    """Split a value such as "voc-0-based" into the format's name and the pixel origin, which is None if unstated."""
    for origin in (0, 1):
        name = value.removesuffix(f"-{origin}-based")
        if name != value and name in AMBIGUOUS_ORIGIN_FORMATS:
            return name, origin
    if value in TEXT_PRESETS:
        return value, 0
    return value, None
