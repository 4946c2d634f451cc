"""A faster form of ByteTrack's Kalman filter. Importing this module requires the `trackers` package."""

from typing import Any

import numpy as np
from trackers.utils.state_representations import XYXYStateEstimator

# ByteTrack's variances. Only their ratios matter.
INITIAL_VARIANCE = 1.0
PROCESS_VARIANCE = 0.01
MEASUREMENT_VARIANCE = 0.1


class ScalarBoxFilter(XYXYStateEstimator):
    """The constant-velocity filter of `XYXYStateEstimator`, in scalar arithmetic.

    The four coordinates are independent and have the same noise, so they share one 2 × 2 covariance. That replaces
    the 8 × 8 matrix products and the matrix inverse, which are most of the tracker's time.
    """

    def __init__(self, bbox: np.ndarray, process_variance: float = PROCESS_VARIANCE) -> None:
        super().__init__(bbox)
        self.process_variance = process_variance
        self.positions = bbox.tolist()
        self.velocities = [0.0] * 4
        self.position_variance = INITIAL_VARIANCE
        self.velocity_variance = INITIAL_VARIANCE
        self.covariance = 0.0

    def predict(self, frame_step: float = 1.0, frame_rate: float | None = None) -> None:
        pairs = zip(self.positions, self.velocities, strict=True)
        self.positions = [position + frame_step * velocity for position, velocity in pairs]
        self.position_variance += frame_step * (
            2 * self.covariance + frame_step * self.velocity_variance + self.process_variance
        )
        self.covariance += frame_step * self.velocity_variance
        self.velocity_variance += frame_step * self.process_variance

    def update(self, bbox: np.ndarray | None) -> None:
        if bbox is None:
            return
        residual_variance = self.position_variance + MEASUREMENT_VARIANCE
        position_gain = self.position_variance / residual_variance
        velocity_gain = self.covariance / residual_variance
        for index, measurement in enumerate(bbox.tolist()):
            residual = measurement - self.positions[index]
            self.positions[index] += position_gain * residual
            self.velocities[index] += velocity_gain * residual
        self.velocity_variance -= velocity_gain * self.covariance
        self.covariance *= 1 - position_gain
        self.position_variance *= 1 - position_gain

    def state_to_bbox(self) -> Any:
        return self.positions  # the tracker stacks these into one array
