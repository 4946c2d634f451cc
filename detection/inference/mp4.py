"""Reading the edit list of an MP4 or QuickTime file (ISO/IEC 14496-12), which OpenCV applies but does not report."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

type Span = tuple[int, int]  # the start and end offsets of a box's content


def read_edit_duration(path: Path) -> float | None:
    """Return the duration in seconds of the first video track's edit list, or None if it has none."""
    with (
        suppress(OSError, ValueError, ZeroDivisionError, StopIteration, struct.error),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        movie = _find_box(content, (0, len(content)), b"moov")
        start = _find_box(content, movie, b"mvhd")[0]
        # The first byte of a box is its version. Version 1 has 64-bit times, and version 0 has 32-bit times.
        (time_scale,) = struct.unpack_from(">I", content, start + (20 if content[start] else 12))
        for track in _iter_boxes(content, movie, b"trak"):
            start = _find_box(content, track, b"mdia", b"hdlr")[0]
            if content[start + 8 : start + 12] != b"vide":
                continue
            start, end = _find_box(content, track, b"edts", b"elst")
            edits = struct.iter_unpack(">Qqi" if content[start] else ">Iii", content[start + 8 : end])
            total_duration = sum(duration for duration, media_time, _ in edits if media_time >= 0)
            return total_duration / time_scale or None
    return None


def _find_box(content: mmap.mmap, span: Span, *box_types: bytes) -> Span:
    """Descend through the first box of each of `box_types`. Raise StopIteration if one is absent."""
    for box_type in box_types:
        span = next(_iter_boxes(content, span, box_type))
    return span


def _iter_boxes(content: mmap.mmap, span: Span, box_type: bytes) -> Iterator[Span]:
    """Yield the content of each ISO container box of `box_type` directly inside `span`."""
    offset, end = span
    while offset + 8 <= end:
        size, actual_type = struct.unpack_from(">I4s", content, offset)
        header_size = 8
        if size == 1:
            (size,) = struct.unpack_from(">Q", content, offset + 8)
            header_size = 16
        size = size or end - offset
        if size < header_size:
            return
        if actual_type == box_type:
            yield offset + header_size, offset + size
        offset += size
