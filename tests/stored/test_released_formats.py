"""Files written by each release still load and behave the same. Never modify the archives, which that release wrote.

shapes/         24 synthetic images
run/            a small detector trained on them (v1: YOLOv2, v2: strata), stopped by SIGTERM in one of its last epochs
finished/       the summary and the options of that run, once the release had finished it
search/         the folds of a cross-validation search
expected.json   the boxes that the release predicted with run/last.pt in fp32, and the finished run's losses

From version 2, the weights were rounded for compression before expected.json was computed, and these were added:

shapes16/       12 synthetic 16-bit images, grayscale and color
run16/          a stopped strata run on them, which predicts in tiles
run16.onnx      its ONNX export
threshold.json  a score threshold for each class of run/
sources.yaml    a description of shapes/
"""

import json
import tarfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

import detection
from detection.api.data import open_dataset
from detection.inference.checkpoint import FIELD_BY_KEY, FORMAT_VERSION, Checkpoint
from detection.structures.instances import Instances
from detection.utils.errors import UserError

SEARCH_ARGUMENTS = ("--config", "yolov2-demo", "--img-size", 64, "--epochs", 1, "--folds", 2)
RELEASE_DIRECTORIES = sorted(Path(__file__).parent.glob("v*"))
pytestmark = pytest.mark.slow
since_version_2 = pytest.mark.parametrize(
    "expected", RELEASE_DIRECTORIES[1:], ids=lambda path: path.name, indirect=True
)


@pytest.fixture(params=RELEASE_DIRECTORIES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """Unpack a release's files into the working directory, and return its expected.json.

    To keep the archives small, best.pt is derived from last.pt.
    """
    monkeypatch.chdir(tmp_path)
    for archive in request.param.glob("*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(filter="data")
    for path in Path().glob("*/last.pt"):
        torch.save(torch.load(path) | {"state": None}, path.with_name("best.pt"))
    return read_json("expected.json")


def read_json(name):
    return json.loads(Path(name).read_text())


def assert_same_boxes(checkpoint, dataset_directory, expected_rows):
    files = [Path(dataset_directory, "JPEGImages", name) for name in expected_rows]
    model = detection.load(checkpoint, "cpu")
    for detections, rows in zip(model.stream(files, 0.1), expected_rows.values(), strict=True):
        expected = Instances.from_detector_output(np.reshape(rows, (-1, 6)))
        np.testing.assert_allclose(detections.boxes, expected.xyxy, atol=0.01)
        np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-4)
        np.testing.assert_array_equal(detections.labels, expected.labels)
    assert sum(map(len, expected_rows.values())) > 20


def test_a_stored_checkpoint_gives_the_same_boxes(expected):
    assert_same_boxes("run", "shapes", expected["boxes"])


@since_version_2
@pytest.mark.parametrize("checkpoint", ["run16", "run16.onnx"])
def test_a_stored_tiled_16_bit_model_gives_the_same_boxes(expected, checkpoint):
    assert_same_boxes(checkpoint, "shapes16", expected[checkpoint]["boxes"])


def test_a_stopped_run_resumes_with_the_same_losses(expected, monkeypatch):
    monkeypatch.setattr(
        "detection.runtime.device._select_fastest_precision", lambda _: "fp32"
    )  # as on the machine that started the run
    run = detection.train("shapes", out="run", resume=True, device="cpu")
    assert [record["loss"] for record in run.history] == pytest.approx(expected["losses"], rel=1e-2)
    assert all(isinstance(value, int | float | None) for record in run.history for value in record.values())
    assert run.scores["data_digest"] == read_json("finished/summary.json")["data_digest"]


@since_version_2
def test_a_stopped_16_bit_run_resumes_with_its_own_scaling(expected):
    run = detection.train("shapes16", out="run16", resume=True, device="cpu")
    assert [record["loss"] for record in run.history] == pytest.approx(expected["run16"]["losses"], rel=1e-3)


@since_version_2
def test_a_migrated_checkpoint_gives_the_same_boxes_when_saved_again(expected):
    Checkpoint.load(Path("run16")).save(Path("migrated.pt"))
    assert torch.load("migrated.pt")["format_version"] == FORMAT_VERSION
    assert_same_boxes("migrated.pt", "shapes16", expected["run16"]["boxes"])


@since_version_2
def test_a_stored_threshold_file_keeps_the_same_boxes(expected):
    files = sorted(Path("shapes/JPEGImages").iterdir())
    box_counts = [len(detections) for detections in detection.load("run", "cpu").stream(files, "threshold.json")]
    # Each threshold is the exact score of one box, which rounding on another CPU may put on either side of it.
    differences = np.subtract(box_counts, expected["threshold.json"]["box_counts"])
    assert abs(differences).sum() <= len(read_json("threshold.json")["threshold"])


@since_version_2
def test_a_stored_sources_file_gives_the_same_dataset(expected):
    dataset = open_dataset("sources.yaml")
    assert expected["sources.yaml"] == {
        "partitions": {name: dataset.files[indices].tolist() for name, indices in dataset.partitions.items()},
        "boxes": dataset.boxes.xyxy.tolist(),
        "names": [dataset.class_names[label] for label in dataset.boxes.labels],
    }


def test_every_checkpoint_field_has_a_stored_key():
    assert sorted(FIELD_BY_KEY.values()) == sorted(field.name for field in fields(Checkpoint))


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_checkpoint_that_lacks_a_key_is_rejected(expected, is_saved_again):
    if is_saved_again:
        Checkpoint.load(Path("run")).save(Path("run/best.pt"))
    content = torch.load("run/best.pt") | {"weights": {}}
    # `metrics` and `kept_thresholds` are optional. From version 2, `anchors` is a copy of a value in `fitted`.
    for key in content.keys() - {"anchors", "metrics", "kept_thresholds"}:
        torch.save({name: value for name, value in content.items() if name != key}, "incomplete.pt")
        with pytest.raises(UserError, match=f"lacks the key '{key}'"):
            Checkpoint.load(Path("incomplete.pt"))


def test_stored_splits_options_and_summaries_load(expected, stratadet):
    summary = read_json("finished/summary.json")
    split = read_json("run/split.json")["partitions"]
    assert f"{100 * summary['det_err']:.2f}" in stratadet("leaderboard", "finished")
    for options in ({}, {"split": "run/split.json"}):
        metrics = detection.evaluate("shapes", checkpoint="run", partition="val", **options)
        assert (metrics["images"], metrics["images_trained_on"]) == (len(split["val"]), 0)
    new_run = detection.train("shapes", "finished/config.yaml", "new_run", init="run", epochs=1)
    width = new_run.config.head_width if new_run.config.arch == "yolov2" else new_run.config.neck_width
    assert (width, new_run.config.best_metric, new_run.scores["images_trained_on"]) == (16, "voc_map", 0)

    folds = read_json("search/split.json")["partitions"]
    stratadet("crossval", "shapes", *SEARCH_ARGUMENTS, "--task", 1, "--out", "search")
    assert set(read_json("search/candidate0-fold1/split.json")["partitions"]["val"]) == set(folds["fold1"])


def test_a_newer_format_version_is_rejected(expected, stratadet):
    torch.save(torch.load("run/best.pt") | {"format_version": 99}, "run/best.pt")
    for name in ("finished/summary.json", "run/split.json"):
        Path(name).write_text(json.dumps(read_json(name) | {"format_version": 99}))
    for command in (
        ("leaderboard", "finished"),
        ("predict", "run", "shapes"),
        ("check", "shapes", "--split", "run", "--json", "check.json"),
    ):
        assert "later stratadet" in stratadet(*command, status=1)
