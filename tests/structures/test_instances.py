from dataclasses import dataclass, replace

import numpy as np
import pytest

from detection.structures.instances import Instances


@dataclass(frozen=True)
class TrackedInstances(Instances):
    track_ids: np.ndarray | None = None


@pytest.fixture
def instances():
    """Three images with 2, 0 and 2 objects. Each object's width and track id follow from its label."""
    labels = np.array([2, 0, 3, 1])
    xyxy = [[0, 0, label + 1, 1] for label in labels]
    return TrackedInstances.from_rows(3, [2, 0, 2, 0], xyxy, labels, track_ids=10 * labels)


def list_labels_by_image(instances):
    """Also assert that the other columns still correspond to the labels."""
    np.testing.assert_array_equal(instances.track_ids, 10 * instances.labels)
    np.testing.assert_array_equal(instances.area, instances.labels + 1)
    return [instances.labels[instances.get_image_slice(index)].tolist() for index in range(instances.image_count)]


def test_indexing_selects_all_columns_and_keeps_the_images(instances):
    assert list_labels_by_image(instances) == [[0, 1], [], [2, 3]]
    assert list_labels_by_image(instances[instances.labels > 0]) == [[1], [], [2, 3]]
    assert list_labels_by_image(instances[np.array([1, 0, 3])]) == [[1, 0], [], [3]]
    assert list_labels_by_image(instances[:1]) == [[0], [], []]


def test_indices_that_reorder_the_images_are_rejected(instances):
    with pytest.raises(ValueError, match="select_images"):
        instances[np.array([3, 0])]


def test_images_can_be_selected_regrouped_and_concatenated(instances):
    assert list_labels_by_image(instances.select_images(np.array([2, 0]))) == [[2, 3], [0, 1]]
    assert list_labels_by_image(instances.regroup(2, np.array([1, 0, 1, 1]))) == [[1], [0, 2, 3]]
    concatenated = TrackedInstances.concatenate([TrackedInstances.create_empty(), instances])
    assert list_labels_by_image(concatenated) == [[], [0, 1], [], [2, 3]]


def test_a_column_of_another_length_is_rejected(instances):
    with pytest.raises(ValueError, match="scores has 3 rows"):
        replace(instances, scores=np.ones(3))


def test_detector_output_round_trips_in_its_dtype():
    rows = np.array([[1, 2, 4, 6, 0.9, 3], [0, 0, 1, 1, 0.3, 0]], np.float32)
    detections = Instances.from_detector_output(rows)
    assert detections.labels.tolist() == [3, 0]
    assert detections.area.tolist() == [12, 1]
    np.testing.assert_array_equal(detections[np.array([1, 0])].to_detector_output(), rows[::-1], strict=True)
