import numpy as np
import pytest
import torch

from detection.metrics import Accumulator, score_arrays
from detection.utils.errors import UserError

BOX_A = [0.0, 0, 10, 10]
BOX_B = [20.0, 0, 30, 10]
GROUND_TRUTH = {"image_id": [7, 7], "boxes": [BOX_A, BOX_B], "labels": [1, 5]}
PREDICTIONS = {"image_id": [7, 7, 8], "boxes": [BOX_A, BOX_B, BOX_A], "labels": [1, 1, 5], "scores": [0.75, 0.5, 0.25]}


def test_score_arrays_computes_counts_and_class_metrics():
    metrics = score_arrays(PREDICTIONS, GROUND_TRUTH, class_names={1: "cat", 5: "dog"}, score_threshold=0.5)
    assert metrics["counts"] == {"truths": 2, "predictions": 2, "matched": 2, "correct": 1}
    assert (metrics["images"], metrics["best"]["threshold"], metrics["per_class"]["cat"]["voc_ap"]) == (2, 0.75, 1)


def test_accumulator_matches_score_arrays():
    def make_batch(image_id):
        def select_rows(columns):
            is_in_image = torch.tensor(columns["image_id"]) == image_id
            return {name: torch.tensor(values)[is_in_image] for name, values in columns.items()}

        predicted = select_rows(PREDICTIONS)
        predicted["scores"] = predicted["scores"].bfloat16().requires_grad_()
        return [predicted], [select_rows(GROUND_TRUTH) | {"image_id": torch.tensor([image_id])}]

    accumulator = Accumulator()
    for image_id in (9, 8, 7, 8):
        accumulator.update(*make_batch(image_id))
    assert accumulator.compute() == score_arrays(PREDICTIONS, GROUND_TRUTH, image_ids=[7, 8, 9])
    accumulator.reset()
    with pytest.raises(UserError, match="no images"):
        accumulator.compute()


def test_accumulator_copies_its_input_and_ignores_crowds():
    accumulator = Accumulator()
    boxes = np.array([BOX_A])
    for crowd in (0, 1):
        target = {"boxes": [BOX_A], "labels": [0], "iscrowd": [crowd]}
        accumulator.update([{"boxes": boxes, "labels": [0], "scores": [1]}], [target])
    boxes += 100
    assert list(accumulator.compute()["counts"].values()) == [1, 1, 1, 1]


def test_accumulator_accepts_images_without_boxes():
    accumulator = Accumulator()
    accumulator.update([{"boxes": [], "labels": [], "scores": []}], [{"boxes": [], "labels": []}])
    metrics = accumulator.compute()
    assert (metrics["images"], metrics["det_err"], metrics["voc_map"], metrics["coco"]["AP"]) == (1, None, None, None)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"boxes": [BOX_A, [0, 0, np.nan, 1], BOX_A]}, {}, "Row 1 of 'boxes' in predictions"),
        ({"scores": [1]}, {}, "'scores' in predictions has the shape"),
        ({"boxes": np.zeros((4, 3))}, {}, "'boxes' in predictions has the shape"),
        ({"scores": None}, {}, "no 'scores'"),
        ({}, {"image_ids": [7]}, "Row 2 of predictions has 8"),
        ({}, {"class_names": ["background", "cat"]}, "Row 1 of truth has 5"),
    ],
)
def test_invalid_columns_raise_user_error(overrides, options, message):
    predictions = {name: values for name, values in (PREDICTIONS | overrides).items() if values is not None}
    with pytest.raises(UserError, match=message):
        score_arrays(predictions, GROUND_TRUTH, **options)
