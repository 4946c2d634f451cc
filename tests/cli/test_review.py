import json
from dataclasses import replace

import numpy as np
import pytest

import detection
from detection.config import read_recipe
from detection.data import Instances, read_dataset
from detection.data.predictions import write_coco_results
from detection.metrics.label_issues import find_label_issues

MINIMAL_ARGUMENTS = ["--config", "demo", "--img-size", "64", "-b", "4", "--folds", "2", "--device", "cpu"]


def make_case(rng, image_count=200, objects_per_image=5):
    """Return objects on a grid, and predictions: a jittered box for each, and low-scoring false positives."""
    image_indices, cells = np.divmod(np.arange(image_count * objects_per_image), objects_per_image)
    xyxy = np.array([0, 0, 40, 40]) + 100 * cells[:, None] * [1, 0, 1, 0]
    labels = rng.integers(3, size=len(cells))
    predicted_xyxy = np.vstack([xyxy + rng.normal(0, 2, xyxy.shape), xyxy + [0, 50, 0, 50]])  # noqa: RUF005
    scores = np.append(rng.beta(6, 3, len(cells)), rng.beta(1, 20, len(cells)))
    predictions = Instances.from_rows(
        image_count, np.tile(image_indices, 2), predicted_xyxy, np.tile(labels, 2), scores=scores
    )
    return Instances.from_rows(image_count, image_indices, xyxy, labels), predictions


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scale", [1, 0.3])
def test_injected_errors_rank_first_with_the_correct_type(seed, scale):
    ground_truth, predictions = make_case(np.random.default_rng(seed))
    wrong, missing, shifted, spurious, crowd = (ground_truth.offsets[image] for image in range(5))
    ground_truth.labels[wrong] = (ground_truth.labels[wrong] + 1) % 3
    ground_truth.xyxy[shifted] += [20, 0, 20, 0]
    ground_truth.xyxy[crowd] = [0, 0, 500, 100]
    ground_truth.crowd[crowd] = True
    ground_truth.xyxy[spurious] += [0, 300, 0, 300]
    predictions.scores[predictions.offsets[3]] = 0  # so that the box's old position is not reported as missing
    ground_truth = ground_truth[np.arange(len(ground_truth)) != missing]
    issues = find_label_issues(ground_truth, replace(predictions, scores=predictions.scores * scale))
    expected = [(0, "wrong_class"), (1, "missing"), (2, "misplaced"), (3, "spurious")]
    assert sorted((issue.image_index, issue.issue_type) for issue in issues[:4]) == expected
    assert [issue.score for issue in issues] == sorted((issue.score for issue in issues), reverse=True)


def test_predictions_file_replaces_training_and_unrelated_files_are_kept(shapes, tmp_path, stratadet):
    dataset = read_dataset(shapes)
    out = tmp_path / "review"
    predictions = replace(dataset.boxes, labels=dataset.boxes.labels.copy())
    predictions.labels[0] = (predictions.labels[0] + 1) % 3
    write_coco_results(
        tmp_path / "predictions.json",
        dataset,
        predictions[~np.isin(predictions.image_indices, dataset.partitions["test"])],
    )
    for _ in range(2):
        (issue,) = detection.review(shapes, out, predictions=tmp_path / "predictions.json")
    assert json.loads((out / "suspects.json").read_bytes()) == [issue]
    assert (issue["file_name"], issue["kind"]) == (dataset.files[0], "wrong_class")
    assert issue["label_file"] == f"Annotations/{dataset.image_ids[0]}.xml"
    assert (issue["bbox"], issue["predicted"]) == (
        predictions.xywh[0].tolist(),
        dataset.class_names[predictions.labels[0]],
    )
    assert (out / "report.html").read_text(encoding="utf-8").count("data:image/jpeg") == 1
    (out / "report.html").write_text("unrelated")
    stratadet("review", shapes, "--predictions", tmp_path / "predictions.json", "--out", out, status=1)
    assert (out / "report.html").read_text() == "unrelated"


@pytest.mark.slow
def test_folds_cover_every_partition_split_the_time_limit_and_resume(shapes, tmp_path, stratadet):
    command = "review", shapes, "--out", tmp_path, *MINIMAL_ARGUMENTS, "--epochs", 1, "--time-limit", 1000
    stratadet(*command)
    folds = json.loads((tmp_path / "split.json").read_bytes())["partitions"]
    assert {name: len(images) for name, images in folds.items()} == {"fold0": 20, "fold1": 20}
    assert sum(detection.load(run).checkpoint.config.time_limit for run in tmp_path.glob("candidate*")) <= 1000
    before = {file: file.read_bytes() for file in (tmp_path / "suspects.json", *tmp_path.glob("*/last.pt"))}
    stratadet(*command)
    assert {file: file.read_bytes() for file in before} == before


def test_perfect_or_empty_inputs_give_no_false_issues():
    ground_truth, predictions = make_case(np.random.default_rng(0), image_count=3)
    empty = ground_truth[np.zeros(len(ground_truth), bool)]
    assert find_label_issues(ground_truth, ground_truth) == find_label_issues(empty, empty) == []
    assert {
        issue.issue_type for issue in find_label_issues(ground_truth, empty) + find_label_issues(empty, predictions)
    } <= {"spurious"}


@pytest.mark.slow
def test_time_limited_fold_is_validated_once(shapes, tmp_path):
    recipe = {name: value for name, value in read_recipe("demo").items() if name not in ("epochs", "epoch_repeats")}
    detection.review(shapes, tmp_path, recipe, folds=2, time_limit=2, img_size=64, device="cpu")
    configs = [detection.load(run).checkpoint.config for run in tmp_path.glob("candidate*")]
    assert [(config.epochs, config.epoch_repeats) for config in configs] == [(1, 1000)] * 2
