"""The plan's rule for --rotate."""

from pathlib import Path

import numpy as np
import pytest

from detection.config.detectors import StrataConfig
from detection.data import Dataset, Instances
from detection.models.planning import Plan
from detection.structures.polygons import compute_polygon_bounds, convert_rotated_to_polygons
from detection.training.autoconfig.rotation import plan_rotation


@pytest.mark.parametrize(
    ("max_angle", "height", "flip", "expected"),
    [(np.pi, 10, 0.5, 180), (0.5, 10, 0.5, 0), (np.pi, 10, 0, 0), (np.pi, 30, 0.5, 0)],
)
def test_rotation_requires_elongated_objects_in_all_orientations(max_angle, height, flip, expected):
    polygons = convert_rotated_to_polygons([[50, 50, 30, height, angle] for angle in np.linspace(0, max_angle, 40)])
    polygons[::2] = np.roll(polygons[::2], 1, axis=1)  # which corner comes first must not matter
    objects = Instances.from_rows(1, [0] * 40, compute_polygon_bounds(polygons), 0, polygons=polygons)
    dataset = Dataset(Path(), "coco", ("bar",), (1,), np.zeros(1), np.array(["a"]), np.array([[99, 99]]), objects)
    plan = Plan(dataset, 1, StrataConfig(task="obb", flip=flip), set(), 1, 1)
    plan_rotation(plan)
    assert plan.chosen == ["rotate"]
    assert plan.config.rotate == expected
