"""--task obb and --task mask from end to end: training, resuming, scoring, prediction, review and export."""

import json

import cv2
import numpy as np
import pytest

import detection
from detection.api.info import describe_model
from detection.structures.masks import PolygonMask, RleMask
from detection.structures.polygons import compute_polygon_bounds, convert_rotated_to_polygons
from detection.utils.errors import UserError

pytestmark = pytest.mark.slow
OPTIONS = {"config": "demo", "img_size": 64, "batch_size": 4, "device": "cpu", "split": "random", "max_detections": 12}
OPTIONS |= {"neck_width": 16, "mosaic": 0}


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """Return a COCO dataset of bright bars in all orientations, whose segmentations serve both tasks."""
    directory = tmp_path_factory.mktemp("bars")
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    for index in range(40):
        image = cv2.resize(rng.integers(0, 110, (4, 4, 3), np.uint8), (96, 96))
        (corners,) = convert_rotated_to_polygons(rng.uniform([34, 34, 44, 12, 0], [62, 62, 60, 18, np.pi]))
        cv2.fillConvexPoly(image, (corners - 0.5).round().astype(int), (255, 255, 255))
        cv2.imwrite(directory / f"{index}.png", image)
        left, top, right, bottom = compute_polygon_bounds(corners)
        geometry = {"bbox": [left, top, right - left, bottom - top], "segmentation": [corners.ravel().tolist()]}
        images.append({"id": index, "file_name": f"{index}.png", "width": 96, "height": 96})
        annotations.append({"id": index + 1, "image_id": index, "category_id": 1, **geometry})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "bar"}]}
    (directory / "annotations.json").write_text(json.dumps(content))
    return directory


@pytest.fixture(scope="module", params=["obb", "mask"])
def task_run(request, bars, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / request.param
    return detection.train(bars, out=output_directory, task=request.param, epochs=1, epoch_repeats=4, **OPTIONS)


def test_shapes_are_learned_and_score_the_same_from_a_file(task_run, bars, tmp_path):
    task = task_run.config.task
    results_path = tmp_path / "results.json"
    options = {"partition": "all", "score_threshold": 0.2, "iou_threshold": 0.9}
    metrics = detection.evaluate(
        bars, checkpoint=task_run.folder, save_coco=results_path, report=tmp_path / "report.html", **options
    )
    assert metrics["task"] == task
    assert metrics["voc_map"] > 0.7
    assert '<path d="M' in (tmp_path / "report.html").read_text().partition("most errors")[2]
    from_file = detection.evaluate(bars, predictions=results_path, task=task, **options)
    assert from_file["coco"] == pytest.approx(metrics["coco"])
    assert from_file["counts"] == metrics["counts"]

    box_metrics = detection.evaluate(bars, checkpoint=task_run.folder, task="box", **options)
    assert "task" not in box_metrics
    assert box_metrics["voc_map"] > 0.7


def test_review_finds_a_shape_that_is_wrong_inside_the_right_box(task_run, bars, tmp_path):
    results = json.loads((bars / "annotations.json").read_text())["annotations"]
    for entry in results:
        entry["score"] = 0.9
    # Mirroring the bar with the largest box turns it across the annotation.
    entry = max(results, key=lambda entry: np.prod(entry["bbox"][2:]))
    left, _, width, _ = entry["bbox"]
    entry["segmentation"][0][::2] = [2 * left + width - x for x in entry["segmentation"][0][::2]]
    (tmp_path / "results.json").write_text(json.dumps(results))
    options = {"predictions": tmp_path / "results.json"}
    issues = detection.review(bars, tmp_path / "shapes", task=task_run.config.task, **options)
    assert {issue["file_name"] for issue in issues} == {f"{entry['image_id']}.png"}
    assert '<path d="M' in (tmp_path / "shapes/report.html").read_text()
    assert detection.review(bars, tmp_path / "boxes", **options) == []


@pytest.mark.parametrize("task_run", ["obb"], indirect=True)  # one task only, since an export is slow
def test_export_scores_like_its_checkpoint(task_run, bars, tmp_path):
    detection.export(task_run.folder, tmp_path / "model.onnx")
    sources = [task_run.folder, tmp_path / "model.onnx"]
    expected, actual = detection.evaluate(bars, checkpoint=sources, partition="all")["results"]
    assert actual["task"] == task_run.config.task
    assert actual["coco_ap"] == pytest.approx(expected["coco_ap"], abs=0.001)
    assert describe_model(tmp_path / "model.onnx")["task"] == task_run.config.task
    assert len(detection.load(tmp_path / "model.onnx").predict(bars / "0.png", 1.0)) == 0
    with pytest.raises(UserError, match="Remove --no-nms"):
        detection.export(task_run.folder, tmp_path / "other.onnx", nms=False)


def test_results_hold_the_shapes_in_image_pixels(task_run, bars):
    image = cv2.resize(cv2.imread(bars / "0.png"), None, fx=2, fy=2)
    detections = task_run.model.predict(image, 0, agnostic_nms=True)[:1]
    (entry,) = json.loads(json.dumps(detections.to_dicts()))
    if task_run.config.task == "obb":
        assert detections.masks is None
        assert entry["segmentation"] == detections.polygons.reshape(1, 8).tolist()
        pixels = PolygonMask.from_points(detections.polygons).to_array((192, 192))
    else:
        assert detections.polygons is None
        (pixels,) = detections.masks
        assert (RleMask.from_coco(entry["segmentation"]["counts"], (192, 192)).to_array((192, 192)) == pixels).all()
    expected = image[..., 0] > 200
    assert (pixels & expected).sum() > 0.5 * (pixels | expected).sum()
    is_drawn = (np.asarray(detections.draw(image)) != image).any(axis=2)
    assert (is_drawn & pixels).any()


def test_crossval_takes_a_task_name_and_an_array_task(bars, stratadet, tmp_path):
    flags = ["--config", "demo", "--out", tmp_path, "--task", "mask"]
    output = stratadet("crossval", bars, *flags, "--task", 5, status=1)
    assert "40 masks" in output
    assert "--task 5 is out of range" in output


def test_a_run_with_mosaics_and_rotation_resumes_exactly(bars, tmp_path):
    options = OPTIONS | {"task": "mask", "epochs": 2, "batch_size": 20, "mosaic": 0.5, "rotate": 30}
    expected = detection.train(bars, out=tmp_path / "uninterrupted", **options).history
    with pytest.raises(ZeroDivisionError):
        detection.train(bars, out=tmp_path / "run", callbacks=[lambda _: 1 / 0], **options)
    assert detection.train(bars, out=tmp_path / "run", resume=True).history == expected


def test_a_transform_must_not_move_the_boxes(bars, tmp_path):
    def shift_boxes(image, boxes, labels, rng):
        return image, boxes + 3, labels

    with pytest.raises(UserError, match="transform moved or removed boxes"):
        detection.train(bars, out=tmp_path, task="mask", transform=shift_boxes, **OPTIONS)
