import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import detection
from detection.data import read_dataset

ROOT = Path(__file__).parents[2]


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def write_results(shapes, tmp_path):
    """Return a function that writes the test ground truth as results, with every n-th box a false positive."""
    dataset = read_dataset(shapes)
    test_set = dataset.select_images(dataset.partitions["test"])

    def write_file(name, corrupt_every=None):
        entries = []
        for row, (image, label, bbox) in enumerate(
            zip(test_set.boxes.image_indices, test_set.boxes.labels, test_set.boxes.xywh.tolist(), strict=True)
        ):
            entry = {
                "image_id": test_set.image_ids[image],
                "category_id": test_set.class_ids[label],
                "bbox": bbox,
                "score": 0.9,
            }
            is_corrupted = corrupt_every and row % corrupt_every == 0
            entries.append(entry | ({"bbox": [900, 900, 5, 5], "score": 0.2} if is_corrupted else {}))
        (tmp_path / name).write_text(json.dumps(entries))
        return tmp_path / name

    return write_file


@pytest.fixture
def evaluate(stratadet, shapes, tmp_path):
    def run_evaluate(*arguments):
        output = stratadet("evaluate", shapes, "--json", tmp_path / "scores.json", *arguments)
        return read_json(tmp_path / "scores.json"), output

    return run_evaluate


def test_score_threshold_options_and_curve_file(evaluate, write_results, tmp_path):
    file = write_results("a.json", 2)
    default, _ = evaluate("--predictions", file, "--curve", tmp_path / "curve.csv")
    best, output = evaluate("--predictions", file, "--score-threshold", "best")
    assert (default["threshold"], default["threshold_tuned_on"], default["best"]["threshold"]) == (0, None, 0.9)
    assert (best["threshold"], best["threshold_tuned_on"], best["det_err"]) == (0.9, "test", default["best"]["det_err"])
    assert "0.9 (tuned on test)" in output
    assert evaluate("--predictions", file, "--score-threshold", 0)[0] == default
    rows = csv.DictReader((tmp_path / "curve.csv").read_text().splitlines())
    assert [(float(row["threshold"]), float(row["det_err"])) for row in rows] == [
        (0.9, best["det_err"]),
        (0.2, default["det_err"]),
    ]


def test_several_sources_are_compared(evaluate, write_results, tmp_path):
    poor = write_results("poor.json", 2)
    perfect = write_results("perfect.json")
    metrics, output = evaluate("--predictions", poor, perfect, "--report", tmp_path / "report.html")
    assert metrics["results"][0] == evaluate("--predictions", poor, "--score-threshold", "best")[0]
    assert metrics["comparisons"][0]["differences"]["coco_ap"]["better"] == str(perfect)
    difference = metrics["comparisons"][0]["differences"]["det_err"]
    assert (difference["difference"], difference["better"]) == (-metrics["results"][0]["det_err"], str(perfect))
    for text in (output, (tmp_path / "report.html").read_text("utf-8")):
        assert "paired 95% confidence interval" in text


def test_empty_predictions_file(evaluate, tmp_path):
    (tmp_path / "none.json").write_text("[]")
    outputs = "--report", tmp_path / "report.html", "--curve", tmp_path / "curve.csv"
    metrics, _ = evaluate("--predictions", tmp_path / "none.json", *outputs)
    assert (metrics["det_err"], metrics["clf_err"], metrics["voc_map"], metrics["coco"]["AP"]) == (1, None, 0, 0)


@pytest.fixture(scope="module")
def run_directory(shapes, tmp_path_factory):
    from detection.cli import main

    directory = tmp_path_factory.mktemp("runs") / "run"
    assert main(["train", str(shapes), "--config", "demo", "--epochs", "1", "-j", "0", "--out", str(directory)]) == 0
    return directory


@pytest.mark.slow
def test_compared_sources_are_tuned_on_the_same_partition(run_directory, shapes, tmp_path):
    def get_thresholds(file, **options):
        result = detection.evaluate(shapes, checkpoint=run_directory, predictions=tmp_path / file, **options)
        assert not any(entry["better"] for entry in result["comparisons"][0]["differences"].values())
        return [(metrics["threshold"], metrics["threshold_tuned_on"]) for metrics in result["results"]]

    on_test = detection.evaluate(shapes, checkpoint=run_directory, save_coco=tmp_path / "test.json")
    on_val = detection.evaluate(shapes, checkpoint=run_directory, partition="val", save_coco=tmp_path / "val.json")
    (tmp_path / "both.json").write_text(
        json.dumps(read_json(tmp_path / "test.json") + read_json(tmp_path / "val.json"))
    )
    assert get_thresholds("test.json") == [(on_test["best"]["threshold"], "test")] * 2
    assert get_thresholds("both.json") == [(on_test["threshold"], "val"), (on_val["best"]["threshold"], "val")]
    assert get_thresholds("val.json", partition="val") == [(on_val["best"]["threshold"], "val")] * 2


@pytest.mark.slow
def test_unreadable_images_are_counted_and_keep_the_run_split(run_directory, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    split = read_json(run_directory / "split.json")
    removed_id = split["partitions"]["train"][0]
    missing_id, corrupt_id = split["partitions"]["val"][:2]
    for file in (
        data / split["files"][removed_id],
        data / f"Annotations/{removed_id}.xml",
        data / split["files"][missing_id],
    ):
        file.unlink()
    (data / split["files"][corrupt_id]).write_bytes(b"no image")
    metrics = detection.evaluate(data, checkpoint=run_directory, partition="val", score_threshold=0, max_detections=11)
    images = len(split["partitions"]["val"]) - 2
    assert (metrics["images"], metrics["images_unreadable"], metrics["images_trained_on"]) == (images, 2, 0)
    assert 0 < metrics["counts"]["predictions"] <= 11 * images


@pytest.mark.slow
def test_outputs_cannot_overwrite_run_files(stratadet, run_directory, shapes, write_results):
    before = {file: file.read_bytes() for file in run_directory.iterdir() if file.is_file()}
    for flag in ("--json", "--report", "--curve", "--save-coco"):
        for name in ("summary.json", "last.pt", "report.html"):
            stratadet(
                "evaluate", shapes, "--predictions", write_results("a.json"), flag, run_directory / name, status=1
            )
    stratadet("leaderboard", run_directory, "--csv", run_directory / "summary.json", status=1)
    assert before == {file: file.read_bytes() for file in before}


def test_api_matches_the_command_and_outputs_can_be_overwritten(evaluate, shapes, write_results, tmp_path):
    file = write_results("a.json", 2)
    outputs = {name: tmp_path / name for name in ("json", "report", "curve", "save_coco", "save_voc")}
    for _ in range(2):
        assert detection.evaluate(shapes, predictions=file, **outputs) == evaluate("--predictions", file)[0]
    for message, options in {"mean 'iou_threshold'": {"iou_treshold": 1}, "box_format": {"box_format": "x"}}.items():
        with pytest.raises(detection.UserError, match=message):
            detection.evaluate(shapes, predictions=file, **options)


def test_predictions_of_an_unknown_class_count_as_wrong(shapes, write_results):
    file = write_results("a.json")
    entries = read_json(file)
    file.write_text(json.dumps([*entries, entries[0] | {"category_name": "washer", "score": 0.3}]))
    metrics = detection.evaluate(shapes, predictions=file)
    assert (metrics["voc_map"], metrics["per_class"]["washer"]["det_precision"]) == (1, 0)
    assert metrics["counts"]["predictions"] == metrics["counts"]["correct"] + 1


@pytest.mark.slow
def test_saved_predictions_reproduce_the_checkpoint_metrics(run_directory, evaluate, tmp_path):
    checkpoint = run_directory / "best.pt"
    saved = tmp_path / "saved.json", tmp_path / "voc"
    evaluate("--checkpoint", checkpoint, "-j", 0, "--save-coco", saved[0], "--save-voc", saved[1])
    metrics, _ = evaluate("--checkpoint", checkpoint, "-j", 0, "--predictions", *saved, "--score-threshold", 0)
    from_model, *from_files = metrics["results"]
    assert from_model["counts"]["predictions"]
    for from_file in from_files:
        assert (from_file["counts"], from_file["voc_map"]) == (from_model["counts"], from_model["voc_map"])
        assert from_file["coco"] == pytest.approx(from_model["coco"])


@pytest.mark.slow
def test_predictions_file_needs_no_images_or_torch_and_reports_the_detection_limit(tmp_path):
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [x, 0, 9, 9], "score": 1} for x in range(0, 1500, 10)]
    content = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "a"}], "annotations": boxes}
    (tmp_path / "truth.json").write_text(json.dumps(content))
    (tmp_path / "results.json").write_text(json.dumps(boxes))
    arguments = ["evaluate", str(tmp_path / "truth.json"), "--predictions", str(tmp_path / "results.json")]
    arguments += ["--report", str(tmp_path / "report.html"), "--max-detections", "100"]
    code = f"import sys; sys.modules['torch'] = None; from detection.cli import main; sys.exit(main({arguments}))"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "dropped 50" in process.stdout


def test_invalid_arguments_are_rejected(stratadet, shapes, write_results, tmp_path):
    file = write_results("a.json")
    for message, arguments in {
        "passed twice": [file],
        "also an input": ["--json", file],
        "inside the dataset": ["--report", shapes / "report.html"],
        "one checkpoint or predictions file": [write_results("b.json"), "--save-voc", tmp_path / "voc"],
        "--iou-threshold must be": ["--iou-threshold", 50],
        "no predictions for the partition train": ["--partition", "train"],
    }.items():
        assert message in stratadet("evaluate", shapes, "--predictions", file, *arguments, status=1)
    assert "nothing to evaluate" in stratadet("evaluate", shapes, status=1)


def write_coco_dataset(path, image_count, categories=("cat", "dog")):
    """Write a dataset with one box per image, and return perfect results for it."""
    rows = [
        {"image_id": image, "category_id": image % len(categories), "bbox": [image, 0, 9, 9], "score": 1}
        for image in range(image_count)
    ]
    image_entries = [{"id": image, "file_name": f"{path.parent.name}{image}.jpg"} for image in range(image_count)]
    classes = [{"id": index, "name": name} for index, name in enumerate(categories)]
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"images": image_entries, "annotations": rows, "categories": classes}))
    return rows


def test_results_are_rejected_for_another_partition_with_the_same_ids(stratadet, tmp_path):
    write_coco_dataset(tmp_path / "data/test/_annotations.coco.json", 2)
    (tmp_path / "predictions.json").write_text(
        json.dumps(write_coco_dataset(tmp_path / "data/valid/_annotations.coco.json", 4))
    )
    command = "evaluate", tmp_path / "data", "--predictions", tmp_path / "predictions.json"
    assert "Pass --partition val." in stratadet(*command, status=1)
    assert "share image ids" in stratadet(*command, "--partition", "val", "--json", tmp_path / "scores.json")
    assert read_json(tmp_path / "scores.json")["det_err"] == 0


def test_class_with_two_spellings_accepts_both_ids(stratadet, tmp_path):
    rows = write_coco_dataset(tmp_path / "data/result.json", 6, ("cat", "Cat", "dog"))
    (tmp_path / "predictions.json").write_text(json.dumps(rows))
    stratadet(
        "evaluate", tmp_path / "data", "--predictions", tmp_path / "predictions.json", "--json", tmp_path / "s.json"
    )
    assert read_json(tmp_path / "s.json")["det_err"] == 0
