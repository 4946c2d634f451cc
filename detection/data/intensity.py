"""Map the values of high-bit-depth images (16-bit, signed or floating-point) to 8 bits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

PERCENTILES = (0.1, 99.9)
HEADROOM_FRACTION = 0.25  # of the range between the percentiles, added at each end if values extend that far
MAX_SAMPLE_PIXELS = 2**15  # per image
MIN_LEVEL_COUNT = 8  # of 256, below which an image is reported as nearly blank
MIN_FILL_GAP = 4  # between a no-data value and the measurements, as a multiple of their range
MIN_DISTINCT_VALUES = 16  # below which an image is a drawing, all of whose values are content


@dataclass(frozen=True)
class IntensityWindow:
    """The values that map to 0 and 255, in every channel."""

    low: float
    high: float

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as uint8. NaN maps to 0."""
        scaled = values.astype(np.result_type(values.dtype, np.float32))
        np.clip(scaled, self.low, self.high, out=scaled)
        scaled -= self.low
        scaled *= 255 / (self.high - self.low)
        return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


@dataclass(frozen=True)
class WhiteLevel:
    """The scaling of models from checkpoint versions 1 and 2: grayscale from 0 to `value`, color by its high byte."""

    value: float | None  # None: the lowest of 1, 255, 4095 and 65535 that holds the image's maximum

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as uint8."""
        values = np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)
        white = self.value or _infer_white_level(values.max())
        return (values.clip(0, white) * (255 / white)).round().astype(np.uint8)


type Scaling = IntensityWindow | WhiteLevel | None  # None fits a window to each image


def scale_values(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return one image's `values` as uint8."""
    return (scaling or fit_window([values])).apply(values)


def encode_scaling(scaling: Scaling) -> dict[str, Any] | None:
    """Return `scaling` as checkpoints and exports store it."""
    if isinstance(scaling, IntensityWindow):
        return {"low": scaling.low, "high": scaling.high}
    return {"white_level": scaling.value} if scaling else None


def decode_scaling(stored: dict[str, Any] | None) -> Scaling:
    """Invert `encode_scaling`."""
    if stored is None:
        return None
    if "white_level" in stored:
        return WhiteLevel(stored["white_level"])
    return IntensityWindow(stored["low"], stored["high"])


def fit_window(images: Iterable[np.ndarray]) -> IntensityWindow:
    """Fit one window to arrays of H × W × C values. Hot pixels and no-data values do not widen it."""
    samples = [np.zeros(0)]
    extremes: list[float] = []
    for values in images:
        pixels = values.reshape(-1, values.shape[-1])
        sample = pixels
        if len(pixels) > MAX_SAMPLE_PIXELS:
            sample = pixels[np.random.default_rng(0).integers(len(pixels), size=MAX_SAMPLE_PIXELS)]
        samples.append(_drop_fill_values(sample[np.isfinite(sample)].astype(np.float64)))
        extremes.extend(compute_value_range(values) or ())
    pooled = np.concatenate(samples)
    if not len(pooled):
        return IntensityWindow(0.0, 1.0)
    low, high = np.percentile(pooled, PERCENTILES).tolist()
    if low < high:  # the headroom keeps small bright objects apart from the brightest background
        margin = HEADROOM_FRACTION * (high - low)
        return IntensityWindow(max(low - margin, float(pooled.min())), min(high + margin, float(pooled.max())))
    if min(extremes) < max(extremes):  # small objects on a uniform background
        return IntensityWindow(min(extremes), max(extremes))
    return IntensityWindow(min(low, 0.0), _infer_white_level(high))


def compute_value_range(values: np.ndarray) -> tuple[float, float] | None:
    """Return the minimum and maximum of the finite values, or None if there are none."""
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if values.size else None


def is_low_contrast(value_range: tuple[float, float], window: IntensityWindow) -> bool:
    """Return whether `window` maps a nonuniform image with this `value_range` to fewer than MIN_LEVEL_COUNT levels."""
    darkest, brightest = window.apply(np.array(value_range)).tolist()
    return value_range[0] < value_range[1] and brightest - darkest + 1 < MIN_LEVEL_COUNT


def describe_ranges(value_range: tuple[float, float], window: IntensityWindow) -> str:
    """Describe an image's `value_range` and the `window`, for a message."""
    return f"values from {value_range[0]:g} to {value_range[1]:g}, window from {window.low:g} to {window.high:g}"


def _infer_white_level(maximum: float) -> float:
    """Return the lowest common full-scale value that is at least `maximum`: 1 for floats, or 8, 12 or 16 bits."""
    return next(float(level) for level in (1, 255, 4095, 65535, maximum) if maximum <= level)


def _drop_fill_values(sample: np.ndarray) -> np.ndarray:
    """Remove the lowest and the highest value if it is far from all others, as a no-data value such as -9999 is."""
    distinct = np.unique(sample)
    if len(distinct) < MIN_DISTINCT_VALUES:
        return sample
    max_gap = MIN_FILL_GAP * (distinct[-2] - distinct[1])
    return sample[(sample >= distinct[1] - max_gap) & (sample <= distinct[-2] + max_gap)]
