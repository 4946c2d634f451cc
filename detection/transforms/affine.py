"""Affine transforms of points, boxes and images. Sizes are (width, height)."""

from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

from detection.data.images import Size
from detection.structures.polygons import convert_boxes_to_polygons

PAD_VALUE = 114
PAD_COLOR = (PAD_VALUE, PAD_VALUE, PAD_VALUE)


class AffineTransform(NamedTuple):
    """A map from an image's coordinates to those of an output window: a stretch, a letterbox, a crop or a tile.

    An axis-aligned transform is computed elementwise, which is faster and avoids rounding the inverse matrix.
    """

    matrix: np.ndarray  # 2 × 3: output = matrix @ (x, y, 1)
    output_size: Size

    @classmethod
    def from_scale(cls, scale: ArrayLike, translation: ArrayLike, output_size: Size) -> Self:
        """Build the axis-aligned transform `point * scale + translation`. A negative scale flips its axis."""
        matrix = np.zeros((2, 3))
        matrix[0, 0], matrix[1, 1] = np.asarray(scale)
        matrix[:, 2] = translation
        return cls(matrix, output_size)

    @property
    def is_axis_aligned(self) -> bool:
        return not (self.matrix[0, 1] or self.matrix[1, 0])

    @property
    def scale(self) -> np.ndarray:
        """The x and y scale factors of an axis-aligned transform."""
        return self.matrix.diagonal()

    @property
    def translation(self) -> np.ndarray:
        """The output coordinates of the image's point (0, 0)."""
        return self.matrix[:, 2]

    @property
    def inverse_matrix(self) -> np.ndarray:
        return cv2.invertAffineTransform(self.matrix)

    def rotate_output(self, degrees: float) -> Self:
        """Return this transform followed by a rotation about the center of the output."""
        width, height = self.output_size
        rotation = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
        return self._replace(matrix=rotation @ np.vstack([self.matrix, [0, 0, 1]]))

    def apply_to_points(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from the image to the output."""
        if self.is_axis_aligned:
            return points * self.scale + self.translation
        return _multiply_points(self.matrix, points)

    def invert_points(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from the output back to the image."""
        if self.is_axis_aligned:
            return (points - self.translation) / self.scale
        return _multiply_points(self.inverse_matrix, points)

    def apply_to_boxes(self, xyxy: ArrayLike) -> np.ndarray:
        """Map boxes from the image to the output, and return their (N, 4) axis-aligned bounds."""
        return _compute_bounds(self.apply_to_points(self._get_corners(xyxy)))

    def invert_boxes(self, xyxy: ArrayLike) -> np.ndarray:
        """Map boxes from the output back to the image, and return their (N, 4) axis-aligned bounds."""
        return _compute_bounds(self.invert_points(self._get_corners(xyxy)))

    def warp_image(self, image: np.ndarray, image_size: ArrayLike) -> np.ndarray:
        """Render the output. `image` may have any resolution; it spans `image_size` in the transform's coordinates."""
        edges = self.matrix[:, :2] * image_size  # the columns are the image's top and left edges in the output
        image = downscale_image(image, *np.hypot(*edges))
        linear = edges / image.shape[1::-1]
        # OpenCV's coordinates refer to pixel centers, and ours to pixel edges.
        translation = self.translation + linear.sum(axis=1) / 2 - 0.5
        matrix = np.column_stack([linear, translation])
        return cv2.warpAffine(image, matrix, self.output_size, flags=cv2.INTER_LINEAR, borderValue=PAD_COLOR)

    def _get_corners(self, xyxy: ArrayLike) -> np.ndarray:
        """Return the (N, K, 2) corners that determine each box's bounds: two if axis-aligned, and otherwise four."""
        if self.is_axis_aligned:
            return np.reshape(xyxy, (-1, 2, 2))
        return convert_boxes_to_polygons(xyxy)


def downscale_image(image: np.ndarray, width: float, height: float) -> np.ndarray:
    """Halve `image` along each axis until bilinear sampling to `width` × `height` skips no pixels."""
    while True:
        current_height, current_width = image.shape[:2]
        next_width = current_width // 2 if current_width > 2 * max(width, 1) else current_width
        next_height = current_height // 2 if current_height > 2 * max(height, 1) else current_height
        if next_width == current_width and next_height == current_height:
            return image
        image = cv2.resize(image, (next_width, next_height), interpolation=cv2.INTER_LINEAR)


def _multiply_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def _compute_bounds(corners: np.ndarray) -> np.ndarray:
    """Return the (N, 4) xyxy bounds of (N, K, 2) points."""
    ordered = np.sort(corners, axis=1)
    return np.concatenate([ordered[:, 0], ordered[:, -1]], axis=1)
