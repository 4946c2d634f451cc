"""The `train` command."""

import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import timm
import torch
from torchvision.models import get_model, get_model_weights

import detection
from detection.data import read_dataset
from detection.data.synthetic import write_shapes
from detection.models.pylocron import holocron
from tests.processes import run_script

pytestmark = pytest.mark.slow
PROJECT = Path(__file__).parents[2]
SHORT_RUN = ("--config", "demo", "--epochs", 1, "--img-size", 64)
YOLOV2_SHORT_RUN = (*SHORT_RUN, "--config", "yolov2-demo")
YOLOV2_COMMANDS = [
    "--arch yolov2 --lr 1e-5 -b 32 -j 16 --epochs 20 --opt radam --sched onecycle",
    "--arch yolov2 --img-size 416 --lr 5e-4 -b 64 -j 16 --epochs 40 --opt tadam --freeze-backbone --sched onecycle",
]
# Redirects the download URLs to the test's server, and then runs train.py unmodified.
REDIRECTED_TRAIN = """
import runpy, sys
from detection.models.pylocron import holocron
from torchvision.datasets.voc import DATASET_YEAR_DICT
_, url, md5, weights_url, *sys.argv = sys.argv
DATASET_YEAR_DICT["2012"].update(url=url, md5=md5)
holocron.models.Darknet19_Checkpoint.DEFAULT.value.meta.url = weights_url
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(("recipe", "epoch_count"), [("demo", 5), ("yolov2-demo", 12)])
def test_a_demo_recipe_learns_and_evaluate_agrees_with_the_run(stratadet, tmp_path, recipe, epoch_count):
    data = tmp_path / "data"
    run = tmp_path / "run"
    metrics = tmp_path / "scores.json"
    write_shapes(data, 250)
    stratadet("train", data, "--config", recipe, "--img-size", 64, "--fixed-threshold", 0.05, "--out", run)
    summary = read_json(run / "summary.json")
    assert (read_json(run / "split.json")["method"], summary["at_fixed_threshold"]["threshold"]) == ("milp", 0.05)
    epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [record["epoch"] for record in epochs] == list(range(1, epoch_count + 1))
    assert epochs[summary["best_epoch"] - 1]["coco_ap"] == max(record["coco_ap"] for record in epochs)
    saved = torch.load(run / "best.pt", weights_only=True)
    assert (saved["threshold"], saved["split"]) == (summary["threshold"], read_json(run / "split.json"))

    stratadet("evaluate", data, "--checkpoint", run / "best.pt", "--partition", "val", "--json", metrics)
    for key in ("images", "det_err", "voc_map", "threshold", "threshold_tuned_on", "coco"):
        assert read_json(metrics)[key] == pytest.approx(summary[key])

    test = detection.evaluate(data, checkpoint=run)
    assert (test["images"], test["threshold"], test["images_trained_on"]) == (50, summary["threshold"], 0)
    assert test["det_err"] < 0.15
    assert detection.evaluate(data, checkpoint=run, partition="all")["images_trained_on"] == 160


def test_a_runs_config_reproduces_it_exactly(stratadet, shapes, tmp_path):
    stratadet("train", shapes, *SHORT_RUN, "--device", "cpu", "--out", tmp_path / "a")
    stratadet("train", shapes, "--config", tmp_path / "a/config.yaml", "-j", 2, "--out", tmp_path / "b")
    first, second = (torch.load(tmp_path / name / "last.pt")["weights"] for name in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_voc2012_and_darknet_download_into_an_empty_directory(shapes, file_server, tmp_path):
    with tarfile.open(file_server.directory / "voc.tar", "w") as tar:
        tar.add(shapes, "VOCdevkit/VOC2012")
    md5 = hashlib.md5((file_server.directory / "voc.tar").read_bytes()).hexdigest()
    mock_weights = holocron.models.darknet19().state_dict()
    torch.save(mock_weights, file_server.directory / "weights")
    name = f"darknet19-{hashlib.sha256((file_server.directory / 'weights').read_bytes()).hexdigest()[:8]}.pth"
    (file_server.directory / "weights").rename(file_server.directory / name)
    (tmp_path / "empty").mkdir()
    (tmp_path / "redirect.py").write_text(REDIRECTED_TRAIN)
    redirect = [tmp_path / "redirect.py", f"{file_server.url}/voc.tar", md5, f"{file_server.url}/{name}"]
    command = [PROJECT / "train.py", "VOC2012", "--arch", "yolov2", "--epochs", "1", "--img-size", "64", "--lr", "1e-5"]
    environment = {"TORCH_HOME": str(tmp_path / "torch")}
    run_script(*redirect, *command, working_directory=tmp_path / "empty", environment=environment)
    assert (tmp_path / "empty/VOC2012/VOCdevkit/VOC2012/Annotations").is_dir()
    weights = torch.load(tmp_path / "empty/runs/VOC2012-1/best.pt")["weights"]
    first = "features.stem.0.weight"
    torch.testing.assert_close(weights[f"backbone.body.{first}"], mock_weights[first], atol=1e-3, rtol=0)


@pytest.mark.parametrize("flags", YOLOV2_COMMANDS)
def test_the_scripted_commands_run(stratadet, shapes, tmp_path, flags):
    source = timm.create_model("test_resnet").state_dict()
    torch.save(source, tmp_path / "weights.pt")
    short_run_flags = (
        "--epochs",
        1,
        "--img-size",
        64,
        "--backbone",
        "test_resnet",
        "--backbone-weights",
        tmp_path / "weights.pt",
    )
    stratadet("train", shapes, *flags.split(), *short_run_flags, "--out", tmp_path / "run")
    weights = torch.load(tmp_path / "run/last.pt")["weights"]
    unchanged = all(torch.equal(weights.get(f"backbone.body.{key}", value), value) for key, value in source.items())
    assert unchanged == ("--freeze-backbone" in flags)


def test_coco_with_crowds_and_empty_images_trains(stratadet, real_data, tmp_path):
    stratadet("train", real_data / "coco-tiny", *SHORT_RUN, "--out", tmp_path / "run")
    assert read_json(tmp_path / "run/summary.json")["images"] == 50


def test_weights_that_cannot_be_fetched_stop_the_run(stratadet, shapes, unreachable_url, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(
        holocron.models.Darknet19_Checkpoint.DEFAULT.value.meta, "url", f"{unreachable_url}/darknet-00000000.pth"
    )
    output = stratadet("train", shapes, "--arch", "yolov2", "--out", tmp_path / "run", status=1)
    assert "--backbone-weights FILE" in output
    assert "--no-pretrained-backbone" in output
    assert not (tmp_path / "run").exists()


def test_a_run_overwrites_neither_a_run_nor_data(stratadet, shapes, tmp_path):
    (tmp_path / "best.pt").write_text("user data")
    assert "never overwrites" in stratadet("train", shapes, *SHORT_RUN, "--out", tmp_path, status=1)
    assert "inside the dataset" in stratadet("train", shapes, *SHORT_RUN, "--out", shapes / "run", status=1)
    assert (tmp_path / "best.pt").read_text() == "user data"
    assert "is corrupt" in stratadet("evaluate", shapes, "--checkpoint", tmp_path / "best.pt", status=1)


def test_a_missing_image_is_named_and_the_run_continues(stratadet, shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data")
    (tmp_path / "data/JPEGImages/synthetic_00003.jpg").unlink()
    assert "synthetic_00003" in stratadet("train", tmp_path / "data", *SHORT_RUN, "--out", tmp_path / "run")


def test_splitting_and_scoring_a_file_need_no_torch(shapes, tmp_path):
    dataset = read_dataset(shapes)
    boxes = dataset.boxes
    perfect_results = [
        {"image_id": dataset.image_ids[image], "category_id": dataset.class_ids[label], "bbox": bbox, "score": 0.5}
        for image, label, bbox in zip(boxes.image_indices, boxes.labels, boxes.xywh.tolist(), strict=True)
    ]
    (tmp_path / "results.json").write_text(json.dumps(perfect_results))
    script = "import sys; from detection.cli import main; assert main() == 0; assert 'torch' not in sys.modules"
    for command in (
        ["split", shapes, "--out", tmp_path / "split"],
        ["evaluate", shapes, "--predictions", tmp_path / "results.json", "--json", tmp_path / "scores.json"],
    ):
        subprocess.run([sys.executable, "-c", script, *command], cwd=PROJECT, check=True)
    metrics = read_json(tmp_path / "scores.json")
    assert (metrics["images"], metrics["det_err"], metrics["voc_map"]) == (8, 0, 1)
    assert metrics["coco"]["AP"] == pytest.approx(1)
    assert read_json(tmp_path / "split/split.json")["optimal"]


def test_find_lr_suggests_a_rate_that_learns(stratadet, shapes, tmp_path):
    output = stratadet("train", shapes, *YOLOV2_SHORT_RUN, "-b", 8, "--find-lr", "--out", tmp_path)
    assert 3e-4 <= float(output.split("Try --lr ")[1].split(". ")[0]) <= 0.1
    assert [path.name for path in tmp_path.iterdir()] == ["lr.png"]


def test_cached_features_train_a_checkpoint_that_needs_no_other_file(stratadet, shapes, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    cache_flags = ("--backbone-weights", tmp_path / "weights.pt", "--freeze-backbone", "--cache-features")
    stratadet("train", shapes, *YOLOV2_SHORT_RUN, *cache_flags, "--epochs", 20, "--out", tmp_path / "run")
    (tmp_path / "weights.pt").unlink()
    metrics = tmp_path / "scores.json"
    stratadet("evaluate", shapes, "--checkpoint", tmp_path / "run/best.pt", "--partition", "val", "--json", metrics)
    assert (
        0
        < read_json(metrics)["voc_map"]
        == pytest.approx(read_json(tmp_path / "run/summary.json")["voc_map"], abs=0.03)
    )


def test_coco_weights_count_as_trained_on_cocos_training_images(shapes, tmp_path, monkeypatch):
    arch = "ssdlite320_mobilenet_v3_large"
    mock_weights = get_model(arch, weights_backbone=None).state_dict()
    monkeypatch.setattr(get_model_weights(arch), "get_state_dict", lambda *_, **__: mock_weights)
    for directory, suffix in (("JPEGImages", "jpg"), ("Annotations", "xml")):
        (tmp_path / "data/train2017").mkdir(parents=True, exist_ok=True)
        for index in range(5):
            shutil.copy(
                shapes / directory / f"synthetic_{index:05}.{suffix}", tmp_path / f"data/train2017/{index:012}.{suffix}"
            )
    run = detection.train(tmp_path / "data", out=tmp_path / "run", arch=arch, pretrained=True, epochs=1)
    assert run.scores["images_trained_on"] == 1
    assert detection.evaluate(tmp_path / "data", checkpoint=run.folder, partition="all")["images_trained_on"] == 5


def test_early_stopping_by_the_chosen_metric_with_tensorboard(stratadet, shapes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    choices = ("--best-metric", "det_err", "--patience", 1, "--tensorboard", "--precision", "fp32")
    stratadet("train", shapes, *YOLOV2_SHORT_RUN, "--epochs", 100, "--lr", 0.02, "-b", 8, *choices, "--out", tmp_path)
    errors = [json.loads(line)["det_err"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert errors[:-1] == sorted(errors[:-1], reverse=True)
    assert errors[-1] > errors[-2] == read_json(tmp_path / "summary.json")["det_err"]
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("det_err")
    assert [event.value for event in logged] == pytest.approx(errors)


def test_running_out_of_memory_names_the_flags(stratadet, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("detection.models.strata.Strata.loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Halve -b" in stratadet("train", shapes, *SHORT_RUN, "--out", tmp_path, status=1)
