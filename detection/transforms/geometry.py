"""Resizing, tiling and padding whole images into network inputs. Sizes are (width, height)."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from detection.config.options import InputConfig
from detection.data.images import Size
from detection.transforms.affine import PAD_VALUE, AffineTransform, downscale_image

SCALE_TOLERANCE = 1.1  # an image up to this factor larger than the input is downscaled, as tiling costs far more
MIN_TILE_OVERLAP = 0.2  # between adjacent tiles, as a fraction of the input's shorter side
MAX_ASPECT_RATIO = 32  # IdentityResizePolicy pads a thinner image, which the network could resize to zero pixels

# An (N, height, width, 3) uint8 RGB array, or from IdentityResizePolicy a list of N images whose sizes may differ.
type InputBatch = np.ndarray | list[np.ndarray]


@dataclass(frozen=True)
class ResizePolicy:
    """How whole images become network inputs. It is stored with the model, so metrics do not depend on the machine."""

    size: Size  # of the network input
    letterbox: bool = False  # keep the aspect ratio and pad, instead of stretching
    min_scale: float = 0.0  # an image that does not fit the input at this scale is tiled

    @classmethod
    def from_config(cls, config: InputConfig) -> Self:
        return cls(config.input_size, config.resize == "letterbox", config.min_scale)

    @property
    def tile_overlap(self) -> int:
        """The minimum overlap of adjacent tiles, in input pixels."""
        return round(MIN_TILE_OVERLAP * min(self.size))

    def get_scaled_size(self, image_size: Size) -> Size:
        """Return the size to which an image is resized. It exceeds the input size if the image is tiled."""
        if not self.letterbox:
            return self.size
        letterbox_scale = self._get_letterbox_scale(image_size)
        is_tiled = self.min_scale > SCALE_TOLERANCE * letterbox_scale
        return _scale_size(image_size, self.min_scale if is_tiled else letterbox_scale)

    def get_scaled_sizes(self, image_sizes: np.ndarray) -> np.ndarray:
        """Apply `get_scaled_size` to each row of an (N, 2) array."""
        unique_sizes, inverse = np.unique(image_sizes, axis=0, return_inverse=True)
        return np.array([self.get_scaled_size(size) for size in unique_sizes.tolist()])[inverse]

    def count_input_pixels(self, image_sizes: np.ndarray) -> int:
        """Return the total number of input pixels that the network processes for images of these (N, 2) sizes."""
        unique_sizes, image_counts = np.unique(image_sizes, axis=0, return_counts=True)
        inputs_per_image = [len(self.list_transforms(size)) for size in unique_sizes.tolist()]
        return int(image_counts @ inputs_per_image) * math.prod(self.size)

    def get_min_decode_side(self, image_size: Size) -> int:
        """Return the shorter side to which an image may be reduced while it is decoded."""
        return min(self.get_scaled_size(image_size)) if self.letterbox else max(self.size)

    def list_transforms(self, image_size: Size) -> list[AffineTransform]:
        """Return one transform per network input.

        For a tiled image, the tiles are followed by the letterboxed whole image, for objects that fit in no tile.
        """
        scaled_size = self.get_scaled_size(image_size)
        scale = np.divide(scaled_size, image_size)
        lefts = self._list_tile_starts(scaled_size[0], self.size[0])
        tops = self._list_tile_starts(scaled_size[1], self.size[1])
        transforms = [AffineTransform.from_scale(scale, (-left, -top), self.size) for top in tops for left in lefts]
        if len(transforms) > 1:
            letterbox_size = _scale_size(image_size, self._get_letterbox_scale(image_size))
            transforms.append(AffineTransform.from_scale(np.divide(letterbox_size, image_size), (0, 0), self.size))
        return transforms

    def stack_crops(self, crops: list[np.ndarray]) -> np.ndarray:
        """Pad the results of `extract_crops` to the input size, and stack them into a batch."""
        return pad_and_stack(crops, self.size)

    def collate_crops(self, crops: list[np.ndarray]) -> InputBatch:
        """Return the results of `extract_crops` in the form that this policy's network takes."""
        return self.stack_crops(crops)

    def _get_letterbox_scale(self, image_size: Size) -> float:
        return min(self.size[0] / image_size[0], self.size[1] / image_size[1])

    def _list_tile_starts(self, image_length: int, tile_length: int) -> list[int]:
        """Return the evenly spaced offsets of the tiles along one axis of the scaled image."""
        last_start = image_length - tile_length
        if last_start <= 0:
            return [0]
        tile_count = math.ceil(last_start / (tile_length - self.tile_overlap)) + 1
        return np.linspace(0, last_start, tile_count).round().astype(int).tolist()


class IdentityResizePolicy(ResizePolicy):
    """The policy of a network that does its own resizing. It gets a list of whole images."""

    def get_scaled_size(self, image_size: Size) -> Size:
        return image_size

    def get_min_decode_side(self, image_size: Size) -> int:
        return max(image_size)

    def list_transforms(self, image_size: Size) -> list[AffineTransform]:
        return [AffineTransform.from_scale((1, 1), (0, 0), image_size)]

    def collate_crops(self, crops: list[np.ndarray]) -> InputBatch:
        images = []
        for crop in crops:
            min_side = 1 + max(crop.shape) // MAX_ASPECT_RATIO
            (image,) = pad_and_stack([crop], (max(crop.shape[1], min_side), max(crop.shape[0], min_side)))
            images.append(image)
        return images


def extract_crops(image: np.ndarray, image_size: Size, transforms: list[AffineTransform]) -> list[np.ndarray]:
    """Return the unpadded output of each of a ResizePolicy's `transforms`. The image is resized once per scale.

    `image` may have been decoded at a lower resolution than its original `image_size`.
    """
    resized_by_size: dict[Size, np.ndarray] = {}
    crops = []
    for transform in transforms:
        width, height = (transform.scale * image_size).round().astype(int).tolist()
        if (width, height) not in resized_by_size:
            resized_by_size[width, height] = resize_image(image, (width, height))
        left, top = (-transform.translation).astype(int).tolist()
        crop_width, crop_height = transform.output_size
        crops.append(resized_by_size[width, height][top : top + crop_height, left : left + crop_width])
    return crops


def pad_and_stack(images: list[np.ndarray], size: Size) -> np.ndarray:
    """Return an (N, height, width, 3) batch, with each image padded on the right and at the bottom."""
    batch = np.empty((len(images), size[1], size[0], 3), np.uint8)
    for padded, image in zip(batch, images, strict=True):
        height, width = image.shape[:2]
        padded[:height, :width] = image
        padded[height:] = PAD_VALUE
        padded[:height, width:] = PAD_VALUE
    return batch


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize bilinearly, after halving a much larger image to limit aliasing."""
    return cv2.resize(downscale_image(image, *size), size, interpolation=cv2.INTER_LINEAR)


def _scale_size(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
