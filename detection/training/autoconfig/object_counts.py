"""Rules that follow from object counts: the detection limit, the background fraction and class balancing."""

import math

import numpy as np

from detection.models.planning import Plan, get_training_objects
from detection.training.sampler import MAX_BACKGROUND_FRACTION, find_image_classes

DETECTIONS_PER_OBJECT = 1.5  # in the most crowded training image
SMALL_INPUT_PIXELS = 640 * 640
MAX_SPARSE_OBJECTS = 50  # per image
MAX_BALANCED_RATIO = 3  # of the image counts of the most frequent and the rarest class


def lower_max_detections(plan: Plan) -> None:
    """Lower the default detector's limit for small inputs with few objects, since it refines every candidate box."""
    object_count = _count_max_objects(plan)
    if math.prod(plan.config.input_size) < SMALL_INPUT_PIXELS and object_count <= MAX_SPARSE_OBJECTS:
        reason = (
            f"the maximum object count per training image is {object_count}; "
            f"up to {MAX_SPARSE_OBJECTS}, a lower limit reduces latency"
        )
        plan.choose(reason, max_detections=100)


def raise_max_detections(plan: Plan) -> None:
    """Raise the limit if the most crowded training image needs more detections."""
    object_count = _count_max_objects(plan)
    required_count = DETECTIONS_PER_OBJECT * object_count
    if required_count > plan.config.max_detections:
        reason = (
            f"the most crowded training image has {object_count:,} objects, "
            f"and the limit is at least {DETECTIONS_PER_OBJECT} times that"
        )
        plan.choose(reason, max_detections=100 * math.ceil(required_count / 100))


def plan_background(plan: Plan) -> None:
    """Undersample the images with no objects if they are the majority."""
    objects, _ = get_training_objects(plan.training)
    background_fraction = (objects.counts_per_image == 0).mean()
    if background_fraction > 0.5:
        reason = f"{background_fraction:.0%} of the training images have no objects; above 50%, they are undersampled"
        plan.choose(reason, max_background=MAX_BACKGROUND_FRACTION)


def plan_class_balance(plan: Plan) -> None:
    """Oversample rare classes, unless the initial model already detects them."""
    objects, _ = get_training_objects(plan.training)
    _, labels = find_image_classes(objects)
    _, image_counts = np.unique(labels, return_counts=True)
    if image_counts.max() > MAX_BALANCED_RATIO * image_counts.min() and not plan.is_fine_tuning:
        reason = (
            f"the classes occur in {image_counts.min():,} to {image_counts.max():,} training images; "
            f"above a ratio of {MAX_BALANCED_RATIO}, the images of rare classes are oversampled"
        )
        plan.choose(reason, balance_classes=0.5)


def _count_max_objects(plan: Plan) -> int:
    return int(plan.training.get_objects().counts_per_image.max())
