"""The images that a model accepts: files, encoded bytes, PIL images, arrays and tensors. It does not import torch."""

from contextlib import suppress
from os import PathLike, fsdecode
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from detection.data.discovery.file_index import FileIndex
from detection.data.images import (
    MAX_FILE_BYTES,
    InMemoryFile,
    Size,
    convert_to_rgb,
    has_16_bit_color,
    read_header,
    read_image,
    verify_image,
)
from detection.data.intensity import IntensityWindow, Scaling, describe_ranges, is_low_contrast
from detection.inference.predictor import PLACEHOLDER_SIZE
from detection.inference.video import is_video
from detection.utils.errors import UserError
from detection.utils.log import log

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray | Tensor
# An input that the caller can no longer change: a file that is not yet decoded, or an RGB array.
type CapturedImage = Path | InMemoryFile | np.ndarray

# Directories are searched without files that have these suffixes, so a drawing never overwrites an input.
IMAGE_DRAWING_SUFFIX = ".boxes.jpg"
VIDEO_DRAWING_SUFFIX = ".boxes.mp4"
CHANNEL_COUNTS = (1, 3, 4)
ACCEPTED_IMAGES = (
    "a path, the bytes of an image file, a binary file object, a PIL image, or a grayscale, RGB or RGBA uint8 array or "
    "tensor"
)


def list_directory_images(directory: Path) -> list[Path]:
    """Return the images in `directory` and its subdirectories, sorted by path, without earlier outputs of --draw."""
    names = sorted(name for name in FileIndex(directory).images if not name.endswith(IMAGE_DRAWING_SUFFIX))
    if not names:
        raise UserError(
            f"The directory {directory} contains no images. Pass image files, directories of images, or video files."
        )
    return [directory / name for name in names]


def is_single_image(value: Any) -> bool:
    """Return whether `value` is one in-memory image, although it may be iterable. A 4-D array is a batch."""
    if isinstance(value, np.ndarray) or _is_tensor(value):
        return value.ndim in (2, 3)
    return isinstance(value, bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read")


def capture_image(image: Any, scaling: Scaling) -> CapturedImage:
    """Validate an `ImageInput`. Copy it if it is in memory, as the caller may reuse or close it."""
    if isinstance(image, ImageFile.ImageFile) and has_16_bit_color(image) and image.filename:
        image = fsdecode(image.filename)  # Pillow would discard the low 8 bits
    if isinstance(image, str) and image.startswith(("http://", "https://", "rtsp://")):
        raise UserError(f"image is the URL {image}, which is not downloaded. Pass {ACCEPTED_IMAGES}.")
    if isinstance(image, str | PathLike):
        if is_video(Path(image)) or Path(image).is_dir():
            raise UserError(f"{image} is a video or a directory, not one image. To read it, use stream(source).")
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return InMemoryFile(bytes(image))
    if isinstance(image, Image.Image):
        try:
            return _convert_array(convert_to_rgb(ImageOps.exif_transpose(image), scaling), scaling)
        except (OSError, ValueError) as error:
            raise UserError(f"The PIL image cannot be decoded ({error}). Pass an open, intact image.") from error
    if isinstance(image, np.ndarray):
        return _convert_array(image, scaling)
    if _is_tensor(image):
        return _convert_tensor(image, scaling)
    if hasattr(image, "read"):
        return _read_file_object(image)
    hint = " For several images, use stream." if hasattr(image, "__iter__") else ""
    raise UserError(f"image has the type {type(image).__name__}, but must be {ACCEPTED_IMAGES}.{hint}")


def get_image_size(image: CapturedImage) -> Size:
    """Return the upright width and height, or a placeholder for a file whose error `decode_image` will report."""
    if isinstance(image, np.ndarray):
        return image.shape[1], image.shape[0]
    with suppress(OSError, UserError):
        return read_header(image).upright_size
    return PLACEHOLDER_SIZE


def decode_image(image: CapturedImage, scaling: Scaling, min_side: int | None = None) -> np.ndarray:
    """Return upright RGB pixels, and warn about ignored content or an intensity range unlike that of training.

    With `min_side`, a file may be decoded at a reduced size, down to that shorter side.
    """
    if isinstance(image, np.ndarray):
        return image
    try:
        header = verify_image(image)
    except OSError as error:
        problem = "missing, corrupt" if isinstance(image, Path) else "corrupt"
        raise UserError(f"{image} is {problem} or not an image ({error}).") from error
    for ignored_content in header.ignored:
        log.warning(f"{image}: {ignored_content} ignored.")
    if header.value_range and isinstance(scaling, IntensityWindow) and is_low_contrast(header.value_range, scaling):
        log.warning(
            f"{image} is nearly blank after the model's intensity scaling "
            f"({describe_ranges(header.value_range, scaling)}). Convert it to the unit of the training images."
        )
    return read_image(image, header.upright_size, min_side, scaling=scaling)


def _is_tensor(value: object) -> bool:
    return any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in type(value).__mro__)


def _read_file_object(file: Any) -> InMemoryFile:
    hint = "Pass a file that is open in the mode 'rb'. For a camera or a video, pass its frames or its path to stream."
    try:
        content = file.read(MAX_FILE_BYTES + 1)
    except Exception as error:  # `read` belongs to the caller's object
        raise UserError(f"image is a {type(file).__name__} that cannot be read as bytes ({error}). {hint}") from error
    if not isinstance(content, bytes):
        raise UserError(f"image is a {type(file).__name__} whose read() returns {type(content).__name__}. {hint}")
    return InMemoryFile(content)


def _convert_tensor(tensor: Tensor, scaling: Scaling) -> np.ndarray:
    """Convert a channels-first tensor, as torchvision decodes it, or a channels-last one."""
    if str(tensor.dtype) != "torch.uint8":
        raise UserError(
            f"An image tensor must be uint8 with values from 0 to 255, but it has dtype {tensor.dtype}. Convert it "
            "with torchvision.transforms.v2.functional.to_dtype(image, torch.uint8, scale=True)."
        )
    is_channels_first = tensor.ndim == 3 and tensor.shape[0] in CHANNEL_COUNTS
    return _convert_array((tensor.movedim(0, -1) if is_channels_first else tensor).numpy(force=True), scaling)


def _convert_array(array: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return an RGB copy of a grayscale, RGB or RGBA array."""
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS)
    if array.dtype != np.uint8 or not has_image_shape or not array.size:
        hint = " For a batch, use stream." if array.ndim == 4 else ""
        raise UserError(
            "An image array must be grayscale, RGBA or RGB uint8, with shape (height, width) or (height, width, 1, 3 "
            f"or 4), but it has dtype {array.dtype} and shape {array.shape}.{hint}"
        )
    array = np.atleast_3d(array)
    if array.shape[2] == 4:
        return convert_to_rgb(Image.fromarray(array), scaling)
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array.copy()
