from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detection.data import Dataset, Instances
from detection.metrics.scoring import Evaluation
from detection.reporting.advice import generate_advice
from detection.reporting.tables import describe_weakest_groups

GROUND_TRUTH = Instances.from_rows(120, range(120), [[100, 100, 140, 140]] * 120, np.arange(120) % 2)
IMAGE_IDS = np.arange(120)
DATASET = Dataset(
    Path(),
    "coco",
    ("cat", "dog"),
    (1, 2),
    IMAGE_IDS,
    IMAGE_IDS.astype(str),
    np.tile([1280, 720], (120, 1)),
    GROUND_TRUTH,
)
CONVERGED_AP = [0.2, 0.4, 0.5, 0.5, 0.505, 0.5]


def get_advice(predictions=GROUND_TRUTH, ap=CONVERGED_AP, train_dataset=DATASET, scale=1):
    history = [{"epoch": epoch, "loss": 1 / epoch, "coco_ap": value} for epoch, value in enumerate(ap, 1)]
    return generate_advice(Evaluation(DATASET, predictions, 0).metrics, history, train_dataset, scale)


def test_a_good_model_gets_no_advice():
    assert get_advice() == []


@pytest.mark.parametrize(
    ("overrides", "title", "text"),
    [
        ({"scale": 0.25}, "too small", "--img-size 480"),
        ({"scale": np.tile([0.25, 0.25], (120, 1))}, "too small", "100% of"),
        ({"ap": [0.1, 0.2]}, "very short", "--epochs 10"),
        ({"ap": [0.1, 0.2, 0.3, 0.35, 0.4, 0.45]}, "still improving", "10.0 points"),
        ({"ap": [0.2, 0.4, 0.5, 0.45, 0.42, 0.4]}, "overfitting", "--epochs 3"),
        ({"predictions": GROUND_TRUTH.remap_labels([0, 0])}, "confused", "dog as cat 60 times"),
        ({"predictions": replace(GROUND_TRUTH, xyxy=GROUND_TRUTH.xyxy + 4)}, "poorly localized", "0.0% at IoU 0.75"),
        ({"predictions": GROUND_TRUTH[:60]}, "missed", "60 of 120 objects"),
        ({"predictions": GROUND_TRUTH[np.repeat(IMAGE_IDS, 2)]}, "twice", "120 predictions"),
    ],
)
def test_each_problem_is_reported_alone_with_its_evidence(overrides, title, text):
    (advice,) = get_advice(**overrides)
    assert title in advice.title
    assert text in advice.evidence + advice.recommendation


def test_a_rare_class_is_reported_after_the_errors_that_it_causes():
    missed, rare = get_advice(
        GROUND_TRUTH[GROUND_TRUTH.labels == 0], train_dataset=DATASET.select_images(IMAGE_IDS[:20])
    )
    assert (missed.title, missed.gain) == ("Objects are missed", 0.5)
    assert "too few" in rare.title
    assert "dog has 10" in rare.evidence


@pytest.mark.parametrize(("background_count", "first_title"), [(10, "Objects are missed"), (80, "Background is")])
def test_advice_is_ranked_by_gain(background_count, first_title):
    image_indices = [*range(100), *range(background_count)]
    predictions = Instances.from_rows(
        120,
        image_indices,
        [[100, 100, 140, 140]] * 100 + [[500, 500, 540, 540]] * background_count,
        np.array(image_indices) % 2,
        scores=[0.5] * 100 + [0.9] * background_count,
    )
    first, second = get_advice(predictions)
    assert first.title.startswith(first_title)
    assert first.gain > second.gain > 0


def test_missed_small_objects_are_named_with_the_worst_size_and_class():
    is_small = IMAGE_IDS % 4 == 1
    ground_truth = GROUND_TRUTH.replace_boxes(GROUND_TRUTH.xyxy / np.where(is_small, 2, 1)[:, None])
    metrics = Evaluation(replace(DATASET, boxes=ground_truth), ground_truth[~is_small], 0).metrics
    advice = generate_advice(metrics, [], DATASET)[0]
    assert "100% of them are small" in advice.evidence
    assert "--img-size" in advice.recommendation
    size_sentence, class_sentence = describe_weakest_groups(metrics)
    assert "size is small: its recall is 0.0% on 30 objects" in size_sentence
    assert "class is dog: its AP50 is 50.0%" in class_sentence


def test_objects_missed_only_at_the_score_threshold_are_reported_without_a_gain():
    predictions = replace(GROUND_TRUTH, scores=np.where(IMAGE_IDS < 60, 0.9, 0.1))
    advice = generate_advice(Evaluation(DATASET, predictions, 0.5).metrics, [], DATASET)[0]
    assert "60 of 120 objects are missed" in advice.evidence
    assert advice.gain is None
