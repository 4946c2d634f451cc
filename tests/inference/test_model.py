import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import detection
from detection.inference.checkpoint import Checkpoint
from detection.utils.errors import UserError


@pytest.fixture
def checkpoint(trained_run):
    return trained_run.folder / "best.pt"


@pytest.fixture
def image_path(shapes):
    return shapes / "JPEGImages/synthetic_00001.jpg"


def read_json(path):
    return json.loads(path.read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_predict_returns_the_detections_that_evaluate_scores(stratadet, shapes, checkpoint, tmp_path):
    evaluated_path = tmp_path / "evaluated.json"
    predicted_path = tmp_path / "predicted.json"
    stratadet("evaluate", shapes, "--checkpoint", checkpoint, "--partition", "all", "--save-coco", evaluated_path)
    stratadet("predict", checkpoint, shapes / "JPEGImages", "--json", predicted_path)
    threshold = torch.load(checkpoint)["threshold"]
    expected = [
        entry | {"file_name": (shapes / entry["file_name"]).as_posix()}
        for entry in read_json(evaluated_path)
        if entry["score"] >= threshold
    ]
    assert read_json(predicted_path) == expected != []
    stratadet("predict", checkpoint, shapes, "--score-threshold", 1, "--json", predicted_path)
    assert read_json(predicted_path) == []


def test_paths_pil_images_and_arrays_agree_with_exif_rotation(checkpoint, image_path, tmp_path):
    model = detection.load(checkpoint, precision="fp32")
    upright = Image.open(image_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_path = tmp_path / "rotated.png"
    upright.rotate(90, expand=True).save(rotated_path, exif=exif)
    expected = model.predict(np.array(upright))
    assert expected.names == [model.class_names[label] for label in expected.labels] != []
    for detections in model.stream([rotated_path, Image.open(rotated_path), upright.convert("RGBA")]):
        np.testing.assert_allclose(detections.boxes, expected.boxes, atol=1e-2)
    with pytest.raises(UserError, match="RGB uint8"):
        model.predict(np.zeros((3, 8, 8), np.float32))


def test_stream_accepts_a_source_that_reuses_one_array(shapes, checkpoint):
    model = detection.load(checkpoint.parent)
    files = sorted(shapes.glob("JPEGImages/*"))
    frame_buffer = np.zeros((128, 160, 3), np.uint8)

    def iter_frames():
        for file in files:
            frame_buffer[:] = Image.open(file)
            yield frame_buffer

    for actual, expected in zip(model.stream(iter_frames()), model.stream(map(Image.open, files)), strict=True):
        assert len(actual) == len(expected.boxes)
        np.testing.assert_array_equal(actual.boxes, expected.boxes)


def test_invalid_arguments_raise_user_errors(shapes, checkpoint, image_path):
    model = detection.load(checkpoint)
    with pytest.raises(UserError, match="use stream"):
        model.predict([image_path])
    with pytest.raises(UserError, match="from 0 to 1"):
        model.predict(image_path, threshold=50)
    with pytest.raises(UserError, match="not an existing file or directory"):
        model.stream(shapes / "missing")
    with pytest.raises(UserError, match=r"best\.pt does not exist"):
        detection.load(shapes)
    with pytest.raises(UserError, match="half"):
        detection.load(checkpoint, precision="half")


def test_drawing_overwrites_no_input_and_continues_after_a_corrupt_file(stratadet, checkpoint, image_path, tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        shutil.copy(image_path, tmp_path / directory / "x.jpg")
    (tmp_path / "a/corrupt.jpg").write_text("not an image")
    for _ in range(2):
        assert "corrupt.jpg" in stratadet("predict", checkpoint, tmp_path, "--draw", tmp_path, status=1)
    names = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.jpg"))
    assert names == ["a/corrupt.jpg", "a/x.boxes.jpg", "a/x.jpg", "b/x.boxes.jpg", "b/x.jpg"]
    assert (tmp_path / "a/x.jpg").read_bytes() == image_path.read_bytes()


def test_outputs_do_not_overwrite_the_checkpoint_of_a_run_directory(stratadet, shapes, checkpoint):
    original_content = checkpoint.read_bytes()
    for command in (("predict", checkpoint.parent, shapes), ("evaluate", shapes, "--checkpoint", checkpoint.parent)):
        stratadet(*command, "--json", checkpoint, status=1)
    assert checkpoint.read_bytes() == original_content


def test_outputs_do_not_overwrite_an_image_or_annotations(stratadet, checkpoint, image_path, tmp_path):
    first_image = shutil.copy(image_path, tmp_path / "a.jpg")
    second_image = shutil.copy(image_path, tmp_path / "b.jpg")
    (tmp_path / "labels.json").write_text('{"images": [], "annotations": []}')
    original_files = read_files(tmp_path)
    stratadet("predict", checkpoint, "--json", first_image, second_image, status=1)
    stratadet("predict", checkpoint, tmp_path, "--json", tmp_path / "labels.json", status=1)
    assert read_files(tmp_path) == original_files


def test_latin_1_and_maximum_length_file_names_get_all_outputs(stratadet, checkpoint, image_path, tmp_path):
    names = {
        os.fsdecode(b"caf\xe9.jpg"),
        "a" * 240 + ".jpg",
        "b" * 250 + "1.png",
        "b" * 250 + "2.png",
        "é" * 125 + ".jpg",
    }
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for name in names:
        shutil.copy(image_path, image_directory / name)
    json_path = tmp_path / "predictions.json"
    stratadet("predict", checkpoint, image_directory, "--json", json_path, "--draw", tmp_path / "drawings")
    assert {entry["file_name"].rpartition("/")[2] for entry in read_json(json_path)} == names
    assert len(list(tmp_path.glob("drawings/*.boxes.jpg"))) == len(names)


def test_a_large_png_is_downscaled_while_decoding(stratadet, checkpoint, image_path, tmp_path, monkeypatch):
    large_path = tmp_path / "large.png"
    json_path = tmp_path / "predictions.json"
    Image.open(image_path).resize((3200, 2560), Image.Resampling.NEAREST).save(large_path, compress_level=1)
    expected = detection.load(checkpoint).predict(large_path)
    monkeypatch.setattr("detection.data.images.EARLY_DOWNSCALE_PIXELS", 10**6)
    stratadet("predict", checkpoint, large_path, "--json", json_path, "--draw", tmp_path)
    np.testing.assert_allclose(read_json(json_path)[0]["bbox"][:2], expected.boxes[0, :2], atol=10)
    assert Image.open(tmp_path / "large.png.boxes.jpg").size == (1600, 1280)


@pytest.mark.parametrize(
    ("max_detections", "threshold", "warning_count"), [(100, 0.0, 1), (100, 1.0, 0), (60, 0.0, 0), (9000, 0.0, 0)]
)
def test_reaching_max_detections_warns_once(yolov2_run, tmp_path, capsys, max_detections, threshold, warning_count):
    """YOLOv2 is used because it returns hundreds of boxes for noise."""
    original = Checkpoint.load(yolov2_run.folder)
    config = replace(original.config, img_size=320, nms_iou=1)
    replace(original, config=config, threshold=threshold).save(tmp_path / "large.pt")
    model = detection.load(tmp_path / "large.pt", max_detections=max_detections)
    noise = np.random.default_rng(0).integers(256, size=(320, 320, 3), dtype=np.uint8)
    assert min(len(model.predict(noise, 0)) for _ in range(2)) > 50
    assert capsys.readouterr().err.count("--max-detections") == warning_count
