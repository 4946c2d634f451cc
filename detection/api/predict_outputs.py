"""The outputs of the `predict` command: a COCO results file, drawings of the detections, or a log of class counts."""

import os
import posixpath
import re
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from detection.data.images import read_image
from detection.data.predictions import build_coco_results
from detection.inference.counting import ObjectCounter
from detection.inference.detections import Detections
from detection.inference.inputs import IMAGE_DRAWING_SUFFIX, VIDEO_DRAWING_SUFFIX
from detection.inference.model import Model
from detection.inference.video_writer import open_video_writer
from detection.reporting.image_grid import save_annotated_image
from detection.utils.errors import UserError
from detection.utils.files import encode_json, open_atomic
from detection.utils.log import log
from detection.utils.outputs import MAX_NAME_BYTES

MIN_DRAWING_SIDE = 1280  # a large image may be decoded at a reduced size, down to this shorter side
TRUNCATED_NAME_BYTES = 200
MAX_ID_DIGITS = 18  # a numeric file stem of up to this length fits in an int64 image id


type ResultWriter = Callable[[Path, Detections], None]  # takes the image or video file, and one image's result


def log_class_counts(file: Path, detections: Detections) -> None:
    source = str(file) if detections.frame is None else f"{file}, frame {detections.frame}"
    log.info(f"{source}: {detections.format_class_counts()}")


@contextmanager
def open_json_writer(path: Path, model: Model) -> Generator[ResultWriter]:
    """Yield a function that appends a result to a COCO results file, so that results need not stay in memory."""

    def write_result(file: Path, detections: Detections) -> None:
        if not len(detections):
            return
        image_id = int(file.stem) if file.stem.isdecimal() and len(file.stem) <= MAX_ID_DIGITS else file.stem
        entries: list[Any] = build_coco_results(
            [image_id], [file.as_posix()], model.class_ids, model.class_names, detections.instances
        )
        if detections.frame is not None:
            position = {"frame": detections.frame, "time": detections.time}
            entries = [entry | position for entry in msgspec.to_builtins(entries)]
        if detections.track_ids is not None:
            for entry, track_id in zip(entries, detections.track_ids.tolist(), strict=True):
                entry["track_id"] = track_id
        separator = b"," if json_file.tell() else b"["
        json_file.write(separator + encode_json(entries)[1:-1])  # without the list's own brackets

    with open_atomic(path) as json_file:
        yield write_result
        json_file.write(b"]" if json_file.tell() else b"[]")


class DrawingWriter:
    """Writes a copy of each image and video with its detections drawn. Call `close_video` after the last result.

    A file that cannot be drawn appends a message to `errors`, so that the other files and outputs are still written.
    """

    def __init__(
        self, directory: Path, files: list[Path], counters: Mapping[Path, ObjectCounter], errors: list[str]
    ) -> None:
        self.output_paths = OutputPaths(directory, files)
        self.counters = counters
        self.errors = errors
        self.failed_file: Path | None = None
        self.current_video: Path | None = None
        self.video_exit_stack = ExitStack()
        self.write_frame: Callable[[np.ndarray], None]

    def write_result(self, file: Path, detections: Detections) -> None:
        if file == self.failed_file:  # a later frame of a video that has already failed
            return
        try:
            if detections.origin.frame:
                self._draw_frame(file, detections, 1 / detections.origin.frame.interval)
            else:
                self._draw_image(file, detections)
        except (UserError, OSError) as error:
            self.failed_file = file
            self.errors.append(str(error))

    def close_video(self) -> None:
        """Finish the video that is being written, if there is one."""
        try:
            self.video_exit_stack.close()
        except (UserError, OSError) as error:
            self.errors.append(str(error))

    def _draw_frame(self, file: Path, detections: Detections, frame_rate: float) -> None:
        if file != self.current_video:
            self.close_video()
            self.current_video = file
            writer = open_video_writer(self.output_paths.get_path(file, VIDEO_DRAWING_SUFFIX), frame_rate)
            self.write_frame = self.video_exit_stack.enter_context(writer)
        drawing = detections.draw()
        if file in self.counters:
            self.counters[file].draw(drawing)
        self.write_frame(np.asarray(drawing))

    def _draw_image(self, file: Path, detections: Detections) -> None:
        if not all(detections.image_size):  # the prediction has reported that the file is unreadable
            return
        image = read_image(file, detections.image_size, MIN_DRAWING_SIDE, scaling=detections.origin.scaling)
        normalized = detections.instances.rescale(1 / np.array(detections.image_size))
        output_path = self.output_paths.get_path(file, IMAGE_DRAWING_SUFFIX)
        captions = detections.format_captions()
        save_annotated_image(image, normalized.xyxy, detections.labels, captions, output_path, normalized)


class OutputPaths:
    """Names an output in `directory` for each of `files`, mirroring their subdirectories."""

    def __init__(self, directory: Path, files: list[Path]) -> None:
        self.directory = directory
        absolute_paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100 (resolve() follows symlinks)
        self.relative_paths = dict(zip(files, strip_common_directory(absolute_paths), strict=True))

    def get_path(self, file: Path, suffix: str, replaced_suffix: str | None = None) -> Path:
        """Return the path of the output of `file`. A name that is too long is truncated, and gets a checksum.

        `suffix` replaces `replaced_suffix`, by default its own last part, and is otherwise appended.
        """
        path = self.directory / self.relative_paths[file]
        name = os.fsencode(path.name.removesuffix(replaced_suffix or Path(suffix).suffix))
        if len(name) + len(suffix) > MAX_NAME_BYTES:
            name = name[:TRUNCATED_NAME_BYTES].decode(errors="ignore").encode() + b"-%08x" % zlib.crc32(name)
        return path.with_name(os.fsdecode(name) + suffix)


def strip_common_directory(files: Sequence[PurePath]) -> list[str]:
    """Return absolute paths relative to their deepest common directory. A Windows drive counts as a directory."""
    paths = [PurePosixPath("/", *re.findall(r"\w[^\\:]*", file.drive), *file.parts[1:]) for file in files]
    common_directory = posixpath.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common_directory)) for path in paths]
