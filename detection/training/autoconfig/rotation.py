"""The rule for rotating the samples of --task obb: only if the objects already occur in every orientation."""

import numpy as np

from detection.models.planning import Plan, get_training_objects
from detection.structures.polygons import convert_polygons_to_rotated

MIN_ASPECT_RATIO = 1.3  # the long side of a squarer object has no reliable direction
MIN_OBJECTS = 20
MAX_ALIGNMENT = 0.4  # the length of the mean direction: 0 for uniform orientations, and 1 for parallel objects


def plan_rotation(plan: Plan) -> None:
    """Choose --rotate. It must follow the rule for flips, since a class that depends on direction rules out both."""
    objects, _ = get_training_objects(plan.training)
    if objects.polygons is None:
        return
    if not plan.config.flip:
        plan.choose("flips are disabled, so a rotation might change an object's class too", rotate=0.0)
        return
    _, _, widths, heights, angles = convert_polygons_to_rotated(objects.polygons).T
    directions = np.exp(2j * angles) * np.sign(widths - heights)  # the doubled angle of the long side
    is_elongated = np.maximum(widths, heights) > MIN_ASPECT_RATIO * np.minimum(widths, heights)
    labels = np.flatnonzero(np.bincount(objects.labels[is_elongated]) >= MIN_OBJECTS)
    alignments = [abs(directions[is_elongated & (objects.labels == label)].mean()) for label in labels]
    if not alignments:
        plan.choose(f"no class has {MIN_OBJECTS} elongated objects to show which orientations occur", rotate=0.0)
    elif max(alignments) > MAX_ALIGNMENT:
        name = plan.training.class_names[labels[np.argmax(alignments)]]
        plan.choose(f"the objects of {name!r} have a preferred orientation", rotate=0.0)
    else:
        plan.choose("no class has a preferred orientation", rotate=180.0)
