"""Reading the frames of a video."""

import math
from array import array
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from detection.inference.mp4 import read_edit_duration
from detection.utils.errors import UserError

VIDEO_SUFFIXES = frozenset(".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split())  # noqa: SIM905
DURATION_TOLERANCE_SECONDS = 0.25  # a header may state the audio's duration, which can exceed the video's
EXACT_COUNT_SUFFIXES = (".avi",)  # formats whose header has the exact frame count, and that fill gaps with repeats
MIN_RETRIES = 100  # this many consecutive failed reads mean the end of the file, if the header has no more frames
MAX_RETRIES = 100_000  # this many mean the end of the file, regardless of the header
MAX_IRREGULAR_FRACTION = 0.05  # a video with at most this fraction of irregular intervals has a constant frame rate
MAX_BATCH_BYTES = 2**26  # of decoded frames; two batches are in memory at once


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds
    image: np.ndarray  # RGB, after the rotation in the video's metadata


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class VideoReader:
    """Decodes a video file, skipping corrupt packets."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.decode_error: str | None = None  # set by `iter_frames` if some frames could not be decoded
        with self._open_capture() as capture:
            self.frame_rate = max(0.0, capture.get(cv2.CAP_PROP_FPS))  # 0 if unknown
            # After the rotation in the video's metadata.
            self.frame_size = (int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)))
            self.frame_count = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # from the header; 0 if unknown

    def iter_batches(self, max_batch_size: int, stride: int = 1) -> Generator[list[Frame]]:
        """Yield the frames of `iter_frames` in batches. A thread decodes the next batch while one is in use."""
        batch_size = max(1, min(max_batch_size, MAX_BATCH_BYTES // max(1, 3 * math.prod(self.frame_size))))
        with closing(self.iter_frames(stride)) as frames, ThreadPoolExecutor(1) as decoder:

            def read_batch() -> list[Frame]:
                return list(islice(frames, batch_size))

            next_batch = decoder.submit(read_batch)
            while batch := next_batch.result():
                next_batch = decoder.submit(read_batch)
                yield batch

    def iter_frames(self, stride: int = 1) -> Generator[Frame]:
        """Yield the decodable frames whose number is a multiple of `stride`. At the end, set `decode_error`."""
        timestamps = array("d")
        consecutive_failures = 0  # OpenCV reports a corrupt packet in the same way as the end of the file
        last_number = -1
        time = 0.0
        with self._open_capture() as capture:
            for number in count():
                if not capture.grab():
                    consecutive_failures += 1
                    max_failures = MIN_RETRIES if number >= self.frame_count else MAX_RETRIES
                    if consecutive_failures > max_failures:
                        break
                    continue
                consecutive_failures = 0
                last_number = number
                time = max(time, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
                timestamps.append(time)
                image = None if number % stride else capture.retrieve()[1]
                if image is not None:
                    yield Frame(number, round(time, 6), cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image))
        if not timestamps:
            raise UserError(f"OpenCV cannot decode any frame of {self.path}. Convert it to H.264 in an MP4 file.")
        if len(timestamps) <= last_number or self._has_missing_frames(np.asarray(timestamps)):
            self.decode_error = (
                f"{self.path} is corrupt or truncated: only {len(timestamps):,} of its "
                f"{max(self.frame_count, last_number + 1):,} frames could be decoded, the last at {time:.2f} s. "
                "The other frames have no detections."
            )

    def _has_missing_frames(self, timestamps: np.ndarray) -> bool:
        """Return whether the header implies more frames than those decoded at `timestamps`, in seconds."""
        if len(timestamps) >= self.frame_count:
            return False
        duration = read_edit_duration(self.path)
        if duration:  # the header's count is exact, but includes any frames that the edit list trims
            is_trimmed = duration * self.frame_rate < self.frame_count - 0.5
            return bool(not is_trimmed or timestamps[-1] + 1 / self.frame_rate < duration - DURATION_TOLERANCE_SECONDS)
        # The header's count may be an estimate from the duration, and the frame rate may vary.
        missing_count = self.frame_count - max(len(timestamps), timestamps[-1] * self.frame_rate + 1)
        if self.path.suffix.lower() in EXACT_COUNT_SUFFIXES:
            return bool(missing_count > 0.5)
        if missing_count > DURATION_TOLERANCE_SECONDS * self.frame_rate:
            return True
        intervals = np.diff(timestamps) * self.frame_rate  # in frames
        irregular_count = np.count_nonzero(abs(intervals - 1) > 0.25)
        is_constant_rate = irregular_count <= max(1, MAX_IRREGULAR_FRACTION * len(intervals))
        return bool(is_constant_rate and np.any(intervals > 1.5))

    @contextmanager
    def _open_capture(self) -> Generator[cv2.VideoCapture]:
        try:
            # FFmpeg gets a file object, since it interprets some file names as URLs and crashes on others.
            with self.path.open("rb") as file:
                capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]  # ty: ignore[no-matching-overload]
                try:
                    if not capture.isOpened():
                        raise UserError(f"{self.path} is not a video, or is too corrupt to open. Replace the file.")
                    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
                    yield capture
                finally:
                    capture.release()
        except OSError as error:
            raise UserError(f"Could not read the video {self.path} ({error.strerror}).") from error
