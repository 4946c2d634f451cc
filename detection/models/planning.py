"""The `Plan` through which a detector chooses options for a run, and the object statistics that it can use.

The built-in rules are in `detection.training.autoconfig`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detection.config import Config, validate_options
from detection.config.options import ResizeMode
from detection.config.recipes import format_flag
from detection.data import Dataset, Instances
from detection.transforms.geometry import ResizePolicy

REFERENCE_MEMORY_BYTES = 8 * 2**30


@dataclass
class Plan:
    """The inputs from which a run's options are chosen, and the choices so far.

    Attributes:
        training: the training partition.
        validation_images: the number of validation images.
        config: the options, including every choice so far.
        given: the names of the options that the flags or the recipe set. `choose` never overrides them.
        samples: the number of training samples in all epochs. With a time limit, this is an upper bound.
        speed: the training throughput of all ranks, relative to one AVX2 CPU core in fp32.
        is_fine_tuning: whether the initial model already has all the classes of the dataset.
        min_img_size: the input size that the initial model needs to keep its accuracy on those classes, or 0.
        initial_resize: the resize mode that the initial detector was trained with, or None without one.
        memory_bytes: the memory of one rank's device.
        evaluation_datasets: the images that the initial weights must not have been trained on.
        chosen: the names of the options that `choose` has set.
        reasons: one line per choice, for the log and the report.
    """

    training: Dataset
    validation_images: int
    config: Any
    given: set[str]
    samples: int
    speed: float
    is_fine_tuning: bool = False
    min_img_size: int = 0
    initial_resize: ResizeMode | None = None
    memory_bytes: int = REFERENCE_MEMORY_BYTES
    evaluation_datasets: list[Dataset] = field(default_factory=list)
    chosen: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    def choose(self, reason: str, **values: Any) -> None:
        """Set the options in `values` that are not in `given`, and record the line `--flag value: reason.`"""
        values = {name: value for name, value in values.items() if name not in self.given}
        if not values:
            return
        self.config = replace(self.config, **validate_options(values, "the plan", self.config.arch))
        self.chosen.extend(values)
        flags = " ".join(format_flag(name, value) for name, value in values.items())
        self.reasons.append(f"{flags}: {reason}.")


def get_training_objects(dataset: Dataset) -> tuple[Instances, np.ndarray]:
    """Return the objects that overlap their image, and their xyxy boxes (N × 4) normalized and clipped to [0, 1]."""
    objects = dataset.get_objects()
    normalized_boxes = (objects.xyxy / np.tile(dataset.sizes[objects.image_indices], 2)).clip(0, 1)
    has_area = (normalized_boxes[:, 2:] > normalized_boxes[:, :2]).all(1)
    return objects[has_area], normalized_boxes[has_area]


def compute_object_sizes(dataset: Dataset, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return the objects' widths and heights (N × 2) in network input pixels, and their labels."""
    objects, normalized_boxes = get_training_objects(dataset)
    scaled_sizes = ResizePolicy.from_config(config).get_scaled_sizes(dataset.sizes)
    normalized_sizes = normalized_boxes[:, 2:] - normalized_boxes[:, :2]
    return normalized_sizes * scaled_sizes[objects.image_indices], objects.labels
