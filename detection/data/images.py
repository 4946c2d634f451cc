"""Read the headers and pixels of image files, and decide whether their EXIF orientation applies."""

import io
import os
import stat
import struct
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from detection.data import tiff
from detection.data.intensity import Scaling, WhiteLevel, compute_value_range, scale_values
from detection.data.tiff import Tiff, apply_orientation
from detection.utils.errors import UserError

COMMON_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif")
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
# These count as images, so that each such file is reported by name and not silently skipped.
UNSUPPORTED_SUFFIXES = (".jxl", ".jp2", ".ppm", ".pgm", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf")
IMAGE_SUFFIXES = COMMON_SUFFIXES + HEIF_SUFFIXES + UNSUPPORTED_SUFFIXES
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "GIF")
MAX_IMAGE_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30
EARLY_DOWNSCALE_PIXELS = 50_000_000  # a larger image is downscaled before it is copied into an array
EXIF_ORIENTATION = 0x0112
# What the decoders raise for a corrupt file.
DECODE_ERRORS = (
    SyntaxError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    RuntimeError,
    ArithmeticError,
    struct.error,
)

Size = tuple[int, int]  # width and height
ExifMode = Literal["apply", "ignore"]


@dataclass(frozen=True, repr=False)
class InMemoryFile:
    """The content of an image file. It has the methods of `Path` that the decoders call."""

    content: bytes

    def __repr__(self) -> str:
        return f"The image of {len(self.content):,} bytes"

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content


type ImageFile = Path | InMemoryFile


class ImageHeader(NamedTuple):
    """The metadata of an image file. Only `verify_image` sets `value_range` and `ignored`."""

    stored_size: Size
    orientation: int  # the EXIF value: 1 is upright, and 5 to 8 swap width and height
    value_range: tuple[float, float] | None = None  # minimum and maximum of a high-bit-depth image
    ignored: tuple[str, ...] = ()  # descriptions of the pages, frames or bands that are not read

    @property
    def upright_size(self) -> Size:
        """The size after the EXIF orientation is applied."""
        width, height = self.stored_size
        return (height, width) if self.orientation > 4 else (width, height)

    def is_labeled_as_stored(
        self, declared_size: Size = (0, 0), *, exif: ExifMode | None = None, box_extent: np.ndarray | None = None
    ) -> bool:
        """Return whether the boxes were drawn on the stored pixels, by a tool that ignored the EXIF orientation.

        This is the one EXIF decision for all readers, checks and writers. With no evidence, the answer is False.

        Args:
            declared_size: The width and height that the annotations state, or zeros.
            exif: The value of --exif, which overrides the other arguments.
            box_extent: The largest x and y of the boxes, in pixels. It decides if no size is declared.
        """
        if exif:
            return exif == "ignore"
        if box_extent is not None and not all(declared_size):
            return bool((box_extent > self.upright_size).any() and (box_extent <= self.stored_size).all())
        # Compare landscape against portrait, not exact sizes, since images are often resized after labeling.
        declared_width, declared_height = declared_size
        stored_width, stored_height = self.stored_size
        return self.orientation > 4 and (declared_width - declared_height) * (stored_width - stored_height) > 0

    def get_oriented_size(self, exif: ExifMode | None) -> Size:
        """Return the size that boxes refer to, for annotations that declare none."""
        return self.stored_size if self.is_labeled_as_stored(exif=exif) else self.upright_size


def drop_converted_originals(files: list[str]) -> list[str]:
    """Remove each HEIF or unsupported file that has a copy in a common format, such as a.heic beside a.jpg."""
    originals = {file for file in files if not file.lower().endswith(COMMON_SUFFIXES)}
    if not originals:
        return files
    converted_stems = {file.rpartition(".")[0] for file in files if file not in originals}
    return [file for file in files if file not in originals or file.rpartition(".")[0] not in converted_stems]


def read_header(path: ImageFile) -> ImageHeader:
    """Read an image's size and orientation without decoding it. Raise OSError if it cannot be opened."""
    with _open_image(path) as image:
        return _get_header(image)


def read_upright_size(path: Path, declared_size: Size) -> Size:
    """Return `declared_size`, with width and height swapped if it is the stored shape of an EXIF-rotated image."""
    with suppress(OSError):
        if read_header(path).is_labeled_as_stored(declared_size):
            return declared_size[1], declared_size[0]
    return declared_size


def verify_image(path: ImageFile) -> ImageHeader:
    """Return the complete header, or raise OSError if the file is missing, truncated or not an image.

    For speed, a JPEG that ends with its end-of-image marker is not decoded.
    """
    with _open_image(path) as image:
        header = _get_header(image)._replace(ignored=_describe_ignored(path, image))
        if isinstance(image, Tiff) or _is_high_bit_depth(image):
            values = _decode_values(path, image)
            return header if values.dtype == np.uint8 else header._replace(value_range=compute_value_range(values))
        if image.format == "PNG":
            image.verify()
        elif not _is_jpeg(image) or not _has_jpeg_end_marker(image):
            image.draft(None, (1, 1))
            image.load()
        return header


def read_values(path: Path) -> np.ndarray:
    """Return the unscaled H × W × C values of an image whose header has a `value_range`."""
    with _open_image(path) as image:
        return _decode_values(path, image)


def read_image(
    path: ImageFile,
    size: Size,
    min_side: int | None = None,
    *,
    scaling: Scaling = None,
    exif: ExifMode | None = None,
) -> np.ndarray:
    """Decode an image as H × W × 3 uint8 RGB, in the orientation of its boxes.

    Args:
        path: The image file.
        size: The width and height that the boxes refer to. Without `exif`, it decides on EXIF rotation.
        min_side: Allows decoding at 1/2, 1/4 or 1/8 scale, as long as both sides keep this many pixels.
        scaling: How a high-bit-depth image is mapped to 8 bits.
        exif: The value of --exif.
    """
    has_white_level = isinstance(scaling, WhiteLevel)
    try:
        with _open_image(path, prefer_pillow=has_white_level) as image:
            header = _get_header(image)
            max_reduction = min(image.size) // min_side if min_side else 1
            if isinstance(image, Tiff) or (has_16_bit_color(image) and not has_white_level):
                rgb = _convert_values(_decode_values(path, image), scaling)
            elif _is_jpeg(image) and image.mode in ("RGB", "L"):
                rgb = _decode_jpeg(path, max_reduction)
            elif max_reduction > 1 and _should_downscale_early(image):
                rgb = convert_to_rgb(image.reduce(min(max_reduction, 8)), scaling)
            else:
                rgb = convert_to_rgb(image, scaling)
    except OSError as error:
        raise UserError(f"{path} cannot be decoded as an image ({error}). Replace or remove it.") from error
    if header.orientation == 1 or header.is_labeled_as_stored(size, exif=exif):
        return rgb
    return np.ascontiguousarray(apply_orientation(rgb, header.orientation))


def has_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is a PNG or TIFF file, not yet loaded, whose channels Pillow would reduce to 8 bits."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    return any(";16" in str(tile.args) for tile in getattr(image, "tile", [])[:1])


def convert_to_rgb(image: Image.Image, scaling: Scaling = None) -> np.ndarray:
    """Convert `image` to H × W × 3 uint8 RGB. `scaling` applies if it has more than 8 bits per channel."""
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these modes at 255
        return _convert_values(np.atleast_3d(np.asarray(image)), scaling)
    if not image.has_transparency_data:
        return np.array(image.convert("RGB"))
    rgba = np.array(image.convert("RGBA"))
    colors = rgba[..., :3]
    alpha = rgba[..., 3]
    if alpha.min() < alpha.max() and not isinstance(scaling, WhiteLevel):
        visible_colors = colors[alpha > 0]
        if (visible_colors == visible_colors[0]).all():  # the content is in the alpha channel alone
            background = 255 if visible_colors[0].mean() < 192 else 0
            ramp = np.linspace(background, visible_colors[0], 256).round().astype(np.uint8)
            return ramp[alpha]
    if alpha.any():
        colors[alpha == 0] = 255  # labeling tools show transparent pixels as white, whatever color they store
    return np.ascontiguousarray(colors)


@contextmanager
def _open_image(path: ImageFile, prefer_pillow: bool = False) -> Generator[Image.Image | Tiff]:
    """Open an image within the size limits. Decoder errors, also those in the `with` block, become OSError."""
    byte_count = len(path.content) if isinstance(path, InMemoryFile) else _get_supported_file_size(path)
    try:
        with path.open("rb") as file:
            image = _create_decoder(file, prefer_pillow)
            width, height = image.size
            if width * height > MAX_IMAGE_PIXELS or byte_count > MAX_FILE_BYTES:
                raise UserError(
                    f"{path} ({width} × {height}) exceeds the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels "
                    f"or {MAX_FILE_BYTES // 2**30} GiB per image. Split it into tiles, or remove it."
                )
            exceeds_pillow_limit = width * height > (Image.MAX_IMAGE_PIXELS or MAX_IMAGE_PIXELS)
            if not isinstance(image, Tiff) and image.format == "TIFF" and exceeds_pillow_limit:
                # Allocate the buffer here, since Pillow applies its own pixel limit when it does so.
                tags = image.getexif()
                image.im = Image.new(image.mode, (tags[Base.ImageWidth], tags[Base.ImageLength]), None).im
            yield image
    except (*DECODE_ERRORS, Image.DecompressionBombError) as error:
        raise OSError(error) from error


def _get_supported_file_size(path: Path) -> int:
    """Return the size in bytes, or raise OSError if `path` is not a regular file with a supported suffix."""
    file_status = path.stat()
    if not stat.S_ISREG(file_status.st_mode):
        raise OSError("not a regular file")
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise OSError(f"the format {path.suffix} is not supported; convert it to PNG, TIFF or JPEG")
    return file_status.st_size


def _create_decoder(file: IO[bytes], prefer_pillow: bool) -> Image.Image | Tiff:
    """Open `file` with a decoder that preserves its values. With `prefer_pillow`, use Pillow whenever it can."""
    signature = file.read(16)
    if signature.startswith(tiff.SIGNATURES):
        image = Tiff(file)
        if prefer_pillow or not (image.is_high_bit_depth or image.is_multispectral):
            with suppress(SyntaxError):  # a sample layout that Pillow has no mode for
                return _open_with_pillow(file, signature)
        return image
    return _open_with_pillow(file, signature)


def _open_with_pillow(file: IO[bytes], signature: bytes) -> Image.Image:
    """Open `file` as `Image.open` does, but without its pixel limit.

    That limit rejects 200-megapixel phone images, and it is a global setting that a library must not change.
    """
    file.seek(0)
    for format in PILLOW_FORMATS:
        if format not in Image.OPEN:
            load_plugins = Image.preinit if format in ("JPEG", "PNG") else Image.init
            load_plugins()
        factory, accept = Image.OPEN.get(format, (None, None))
        if factory and accept and accept(signature) is True:
            return factory(file, "")
    if signature[4:8] == b"ftyp":
        from pi_heif import HeifImageFile

        return HeifImageFile(file, "")
    raise OSError(f"not one of the formats {', '.join(PILLOW_FORMATS)}, HEIF")


def _get_header(image: Image.Image | Tiff) -> ImageHeader:
    # Both TIFF decoders apply the orientation themselves. Without "exif" in info, getexif would decode a whole PNG.
    if isinstance(image, Tiff) or image.format == "TIFF" or "exif" not in image.info:
        return ImageHeader(image.size, 1)
    orientation = image.getexif().get(EXIF_ORIENTATION, 1)
    return ImageHeader(image.size, int(orientation) if orientation in range(1, 9) else 1)


def _describe_ignored(path: ImageFile, image: Image.Image | Tiff) -> tuple[str, ...]:
    """Describe the pages, frames or bands of `image` that are not read."""
    if isinstance(image, Tiff):
        return tuple(image.describe_ignored())
    if image.format == "TIFF":
        with path.open("rb") as file:
            return tuple(Tiff(file).describe_ignored())
    frame_count = 1 if _is_jpeg(image) else getattr(image, "n_frames", 1)  # a JPEG's other frames are previews
    return (f"{frame_count - 1} of {frame_count} frames",) if frame_count > 1 else ()


def _is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or has_16_bit_color(image)


def _should_downscale_early(image: Image.Image) -> bool:
    return image.width * image.height > EARLY_DOWNSCALE_PIXELS and image.mode in ("RGB", "RGBA", "L")


def _has_jpeg_end_marker(image: Image.Image) -> bool:
    file = image.fp  # type: ignore[attr-defined]  # ty: ignore[missing-attribute]
    file.seek(-2, os.SEEK_END)
    return file.read() == b"\xff\xd9"


def _decode_jpeg(path: ImageFile, max_reduction: int) -> np.ndarray:
    """Decode a JPEG as RGB, downscaled by the largest of 1, 2, 4 and 8 that does not exceed `max_reduction`."""
    import cv2

    # The grayscale variants hold only the scale bit, so they combine with IMREAD_COLOR_RGB.
    flags = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
    scale_flag = next((flag for factor, flag in flags.items() if factor <= max_reduction), 0)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    rgb = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | scale_flag)
    if rgb is None:
        raise OSError("corrupt JPEG data")
    return rgb


def _decode_values(path: ImageFile, image: Image.Image | Tiff) -> np.ndarray:
    """Decode H × W × C values in the file's own sample type."""
    if isinstance(image, Tiff):
        return image.read_values()
    if not has_16_bit_color(image):
        return np.atleast_3d(np.asarray(image))
    import cv2

    bgr = cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None:
        raise OSError(f"corrupt {image.format} data")
    return bgr[..., 2::-1]


def _convert_values(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Convert H × W × C values with one to three bands to uint8 RGB. The last band fills any remaining channels."""
    if values.dtype != np.uint8:
        values = scale_values(values, scaling)
    return np.ascontiguousarray(values.take(range(3), axis=2, mode="clip"))
