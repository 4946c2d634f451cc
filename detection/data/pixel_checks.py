"""Fit a dataset's intensity window, and report the images that lose content when they are converted to 8-bit RGB."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from detection.data.dataset import Dataset, DatasetIssue
from detection.data.images import ImageHeader, read_values
from detection.data.intensity import MIN_LEVEL_COUNT, describe_ranges, fit_window, is_low_contrast

MAX_WINDOW_IMAGES = 128


def check_pixels(dataset: Dataset, headers: Mapping[int, ImageHeader]) -> Dataset:
    """Set `dataset.scaling` from the training images, and add an issue for each image that loses content.

    `headers` maps image indices to verified headers. It may omit those with no `value_range` and nothing `ignored`.
    """
    issues = [
        DatasetIssue("image with more pages, frames or bands than are read", dataset.files[index], f"{part} ignored")
        for index, header in headers.items()
        for part in header.ignored
    ]
    value_ranges = {index: header.value_range for index, header in headers.items() if header.value_range}
    held_out_indices = [index for name in ("val", "test") for index in dataset.partitions.get(name, [])]
    train_indices = np.setdiff1d(list(value_ranges), held_out_indices).astype(int)
    if not len(train_indices):
        return dataset.add_issues(issues)
    window = fit_window(_read_sample_images(dataset, train_indices))
    for index, value_range in value_ranges.items():
        if is_low_contrast(value_range, window):
            action = f"kept, with under {MIN_LEVEL_COUNT} of 256 levels; convert all images to one unit"
            detail = describe_ranges(value_range, window)
            issues.append(DatasetIssue("low contrast in the intensity window", dataset.files[index], action, detail))
    return replace(dataset, scaling=window).add_issues(issues)


def _read_sample_images(dataset: Dataset, image_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the unscaled values of a seeded random sample of `image_indices`."""
    for index in np.random.default_rng(0).permutation(image_indices)[:MAX_WINDOW_IMAGES].tolist():
        with suppress(OSError):  # the file changed after it was verified, which training reports
            yield read_values(dataset.get_image_path(index))
