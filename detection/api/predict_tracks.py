"""The tracking outputs of the `predict` command: counts, and text files in MOTChallenge's format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from numpy.typing import ArrayLike

from detection.api.predict_outputs import OutputPaths
from detection.inference.counting import ObjectCounter
from detection.inference.detections import Detections
from detection.inference.video import VideoReader, is_video
from detection.utils.errors import UserError
from detection.utils.files import open_atomic


def validate_tracking_options(track: bool, files: list[Path], value_by_flag: Mapping[str, object]) -> None:
    """Raise UserError if --track is passed with an image, or if a flag of `value_by_flag` is passed without it."""
    for flag, value in value_by_flag.items():
        if value and not track:
            raise UserError(f"{flag} needs track ids. Pass --track as well.")
    images = [file for file in files if not is_video(file)]
    if track and images:
        raise UserError(
            f"--track takes only videos, but {images[0]} is not one. To track a sequence of images, call "
            "model.stream(directory, track=True, frame_rate=...) in Python."
        )


def create_counters(
    videos: list[Path], lines: Sequence[ArrayLike], zones: Sequence[ArrayLike]
) -> dict[Path, ObjectCounter]:
    """Return a counter for each video. Raise UserError, before any is processed, if `lines` or `zones` miss one."""
    counters = {}
    for video in videos:
        counters[video] = ObjectCounter(lines, zones)
        try:
            frame_size = VideoReader(video).frame_size
        except UserError:
            continue  # reported with the other unreadable files
        if all(frame_size):
            counters[video].validate_image_size(frame_size, video)
    return counters


def describe_counts(counters: Mapping[Path, ObjectCounter]) -> list[dict[str, Any]]:
    """Return the counts of each video of which a frame was processed."""
    return [
        {"file_name": file.as_posix(), **counter.to_dict()} for file, counter in counters.items() if counter.frame_count
    ]


class MotWriter(ExitStack):
    """Writes NAME.txt for each video, with one row per tracked box. Frames and pixels count from 1, as in MOT15."""

    def __init__(self, directory: Path, files: list[Path]) -> None:
        super().__init__()
        output_paths = OutputPaths(directory, files)
        self.paths = {file: output_paths.get_path(file, ".txt", file.suffix) for file in files}
        # Videos whose names differ only in their suffix keep it.
        name_counts = Counter(self.paths.values())
        self.paths |= {
            file: output_paths.get_path(file, ".txt", ".txt") for file in files if name_counts[self.paths[file]] > 1
        }
        self.current_video: Path | None = None
        self.text_file: IO[bytes]

    def write_result(self, file: Path, detections: Detections) -> None:
        if file != self.current_video:
            self.close()
            self.current_video = file
            self.text_file = self.enter_context(open_atomic(self.paths[file]))
        self.text_file.write(format_mot_rows(detections).encode())


def format_mot_rows(detections: Detections) -> str:
    """Return a row of frame, id, left, top, width, height, score, -1, -1, -1 for each tracked detection."""
    assert detections.frame is not None
    return "".join(
        f"{detections.frame + 1},{track_id},{left + 1:.2f},{top + 1:.2f},{right - left:.2f},{bottom - top:.2f},"
        f"{score:.4f},-1,-1,-1\n"
        for (left, top, right, bottom), score, _, _, track_id in detections
    )
