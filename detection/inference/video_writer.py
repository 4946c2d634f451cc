"""Writing frames to an MP4 file: as H.264 with PyAV, which browsers play, or else as MPEG-4 Part 2 with OpenCV."""

import errno
import os
from collections.abc import Callable, Generator
from contextlib import contextmanager
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np

from detection.utils.errors import DiskFullError, UserError
from detection.utils.files import create_staging_directory, rename_with_retry
from detection.utils.log import log

MAX_SIDE = 8191  # MPEG-4 Part 2 stores each side in 13 bits, and browsers decode little more in H.264
MIN_FRAME_RATE = 0.01  # OpenCV rounds a much lower rate to 0, and then writes nothing


class _H264Encoder:
    def __init__(self, path: Path, frame_rate: float, width: int, height: int) -> None:
        import av

        self.av = av
        # faststart puts the index first, so that playback starts before the download ends.
        self.container = av.open(str(path), "w", options={"movflags": "+faststart"})
        rate = Fraction(frame_rate).limit_denominator(10_000)
        self.stream = self.container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "20"})
        # Browsers need 4:2:0 chroma subsampling, which needs even sides.
        self.stream.cctx.pix_fmt = "yuv420p"
        self.stream.cctx.width = width + width % 2
        self.stream.cctx.height = height + height % 2
        # The matrix of PyAV's conversion from RGB is BT.601. Without this tag, players assume BT.709 for HD sizes.
        self.stream.cctx.colorspace = 6

    def write_frame(self, image: np.ndarray) -> None:
        height, width = image.shape[:2]
        padded = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        frame = self.av.VideoFrame.from_ndarray(np.asarray(padded, np.uint8), "rgb24")
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        with self.container:
            self.container.mux(self.stream.encode())


class _Mpeg4Encoder:
    def __init__(self, path: Path, frame_rate: float, width: int, height: int) -> None:
        if str(path).encode(errors="ignore") != os.fsencode(path):
            raise UserError(f"OpenCV cannot write {path}, whose path is not UTF-8. Pass another directory to --draw.")
        log.warning("Browsers cannot play the drawn video. To write it as H.264 instead, run: pip install av")
        self.path = path
        self.frame_count = 0
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self.writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, frame_rate, (width, height))

    def write_frame(self, image: np.ndarray) -> None:
        self.writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        self.frame_count += 1

    def close(self) -> None:
        self.writer.release()
        # OpenCV does not report failed writes, so count the frames in the file.
        if cv2.VideoCapture(str(self.path), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) < self.frame_count:
            raise OSError(errno.ENOSPC, "frames are missing")


@contextmanager
def open_video_writer(path: Path, frame_rate: float) -> Generator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB frame to an MP4 file. After an exception, the frames so far are kept."""
    encoder: _H264Encoder | _Mpeg4Encoder | None = None

    def write_frame(image: np.ndarray) -> None:
        nonlocal encoder
        height, width = image.shape[:2]
        if max(width, height) > MAX_SIDE:
            raise UserError(
                f"Could not write {path}: its frames have width {width} and height {height}, and the limit is "
                f"{MAX_SIDE} pixels. Downscale the video, or remove --draw."
            )
        with _report_write_errors(path):
            if encoder is None:
                encoder_class = _H264Encoder if find_spec("av") else _Mpeg4Encoder
                encoder = encoder_class(temporary_path, max(frame_rate, MIN_FRAME_RATE), width, height)
            encoder.write_frame(image)

    with create_staging_directory(path.parent.absolute()) as staging_directory:
        temporary_path = staging_directory / "video.mp4"
        try:
            yield write_frame
        finally:
            if encoder:
                with _report_write_errors(path):
                    encoder.close()
                rename_with_retry(temporary_path, path)


@contextmanager
def _report_write_errors(path: Path) -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise DiskFullError(
            f"Could not write the video {path} ({error.strerror}). Free some disk space, and try again."
        ) from error
