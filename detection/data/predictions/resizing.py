"""The resize that a detector applied to its input, for predictions in the pixels of the resized image."""

import re
from typing import NamedTuple, Self

import numpy as np

from detection.utils.errors import UserError

NOT_RESIZED = "none"
RESIZE_MODES = ("scale", "stretch", "longer-side", "letterbox", "shorter-side")
NUMBER_PATTERN = r"(\d+\.?\d*|\.\d+)"
RESIZE_SYNTAX = "stretch:WxH, letterbox:WxH, longer-side:N, shorter-side:N, shorter-side:NxMAX, scale:FACTOR or none"


class Resize(NamedTuple):
    """The value of --resized."""

    mode: str
    size: tuple[float, ...]  # one or two numbers

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(rf"({'|'.join(RESIZE_MODES)}):{NUMBER_PATTERN}(?:x{NUMBER_PATTERN})?", text)
        if match:
            size = tuple(float(number) for number in match.groups()[1:] if number)
            if min(size) > 0 and (match[1] != "scale" or len(size) == 1):
                return cls(match[1], size)
        raise UserError(f"--resized {text!r} is not valid. Pass {RESIZE_SYNTAX}, with numbers above 0.")

    def __str__(self) -> str:
        return f"{self.mode}:{'x'.join(f'{number:g}' for number in self.size)}"

    @property
    def needs_image_sizes(self) -> bool:
        return self.mode != "scale"

    def apply_to_boxes(self, xyxy: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
        """Map boxes from original to resized pixels. `image_sizes` has a width and height for each box."""
        scale, padding = self.compute_transform(image_sizes)
        return xyxy * np.tile(scale, 2) + np.tile(padding, 2)

    def invert_boxes(self, xyxy: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
        """Map boxes from resized to original pixels."""
        scale, padding = self.compute_transform(image_sizes)
        return (xyxy - np.tile(padding, 2)) / np.tile(scale, 2)

    def compute_transform(self, image_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale of x and y, and the left and top padding, for each image."""
        target = np.array(self.size)
        if self.mode == "scale":
            scale = target
        elif self.mode == "stretch":
            scale = target / image_sizes
        elif self.mode == "shorter-side":
            max_longer_side = target[1] if len(target) > 1 else np.inf
            scale = np.minimum(target[0] / image_sizes.min(1), max_longer_side / image_sizes.max(1))[:, None]
        else:
            scale = (target / image_sizes).min(1, keepdims=True)
        scale = np.broadcast_to(scale, image_sizes.shape)
        padding = (target - scale * image_sizes) / 2 if self.mode == "letterbox" else np.zeros(image_sizes.shape)
        return scale, padding
