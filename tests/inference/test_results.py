import io
import json
import pickle
import re
import shutil
import socket
import threading
from http.client import HTTPConnection
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import detection
from detection.utils.errors import UserError


@pytest.fixture(scope="module")
def model(trained_run):
    return detection.load(trained_run.folder)


@pytest.fixture(scope="module")
def image_path(shapes):
    return shapes / "JPEGImages/synthetic_00001.jpg"


@pytest.fixture(scope="module")
def pixels(image_path):
    return cv2.imread(str(image_path), cv2.IMREAD_COLOR_RGB)


def test_all_forms_of_an_image_give_the_same_detections(model, pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_file = io.BytesIO()
    Image.fromarray(np.rot90(pixels)).save(rotated_file, "PNG", exif=exif)
    rotated_file.seek(0)
    tensor = torch.from_numpy(pixels)
    rgba = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)
    expected = model.predict(pixels, 0.01).to_dicts()
    assert expected
    for image in (rotated_file.getvalue(), rotated_file, rgba, tensor, tensor.permute(2, 0, 1)):
        detections = model.predict(image, 0.01)
        assert (detections.to_dicts(), detections.source, detections.image_size) == (expected, None, (160, 128))
    gray = pixels[..., 0]
    assert model.predict(gray, 0.01).to_dicts() == model.predict(np.dstack([gray] * 3), 0.01).to_dicts()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "NoneType, but must be a path, the bytes"),
        (b"text", "4 bytes is corrupt or not an image"),
        (io.StringIO("text"), "mode 'rb'"),
        (np.zeros((8, 8, 2), np.uint8), r"shape \(8, 8, 2\)"),
        (np.zeros((0, 8, 3), np.uint8), r"shape \(0, 8, 3\)"),
        (torch.zeros(3, 8, 8), "torch.float32"),
        ("clip.mp4", "use stream"),
    ],
)
def test_an_invalid_image_is_reported(model, image, message):
    with pytest.raises(UserError, match=message):
        model.predict(image)


def test_stream_takes_a_directory_and_reports_invalid_images_in_order(model, image_path, pixels, tmp_path):
    files = [Path(shutil.copy(image_path, tmp_path / name)) for name in ("a.jpg", "b.jpg")]
    assert [detections.source for detections in model.stream(tmp_path)] == files
    errors = []
    results = model.stream([pixels, None, b"", pixels], errors=errors)
    assert [detections.image_size for detections in results] == [(160, 128), (0, 0), (0, 0), (160, 128)]
    assert len(errors) == 2
    with pytest.raises(UserError, match="use predict"):
        model.stream(pixels)


def test_detections_are_indexed_iterated_and_converted(model, image_path):
    detections = model.predict(image_path, 0.01)
    items = list(detections)
    assert len(items) > 2
    assert (detections.track_ids, detections.polygons, detections.masks) == (None, None, None)
    assert list(detections[-1]) == items[-1:]
    assert list(detections[[2, 0]]) == [items[2], items[0]]
    assert list(detections[1:]) == list(detections[detections.scores < items[0].score]) == items[1:]
    assert list(detections[[]]) == []
    for index in ("circle", None, detections.names == "circle", len(items)):
        with pytest.raises(IndexError, match="boolean mask"):
            detections[index]
    box, score, label, name, _ = items[0]
    assert json.loads(json.dumps(detections.to_dicts()))[0] == {
        "box": box,
        "score": score,
        "label": label,
        "name": name,
    }
    converted = detections.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, detections.boxes)
    assert converted["class_name"].tolist() == detections.names
    assert len(detections[:0].to_supervision()) == 0


def test_detections_are_drawn_cropped_and_displayed(model, image_path, pixels):
    detections = model.predict(image_path, 0.01)[0]
    left, top, right, bottom = detections.boxes[0]
    (crop,) = detections.crop(pixels)
    np.testing.assert_array_equal(crop, pixels[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))])
    assert detections.draw() == detections.draw(pixels) != detections[:0].draw() == Image.fromarray(pixels)
    with pytest.raises(UserError, match="the image that was predicted"):
        detections.draw(pixels[:64])
    in_memory = model.predict(pixels, 0.01)
    assert "<img" in in_memory._repr_html_()
    model.predict(image_path)  # releases the previous image
    assert "<img" not in in_memory._repr_html_()
    assert in_memory.names[0] in in_memory._repr_html_()


def test_a_pickled_model_does_not_need_its_checkpoint(trained_run, pixels, tmp_path):
    path = Path(shutil.copy(trained_run.folder / "last.pt", tmp_path))
    model = detection.load(path, max_detections=2)
    model.threshold = 0.01
    content = pickle.dumps((model, model.predict(pixels)))
    path.unlink()
    restored_model, restored_detections = pickle.loads(content)
    assert len(restored_detections) == 2
    assert restored_model.predict(pixels).to_dicts() == restored_detections.to_dicts()


def test_info_describes_a_checkpoint_outside_its_run(stratadet, trained_run, tmp_path):
    output = stratadet("info", shutil.copy(trained_run.folder / "best.pt", tmp_path / "model.pt"))
    for expected in ("circle, square, triangle", f"{100 * trained_run.scores['coco_ap']:.2f}%", "strata", "test 8"):
        assert expected in output


def test_the_documented_http_service_answers_requests(trained_run, model, image_path):
    import uvicorn

    page = (Path(__file__).parents[2] / "docs/prediction.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n# serve.py\n(.*?)```", page, re.DOTALL)
    assert len([line for line in code.splitlines() if line]) <= 10
    namespace = {}
    exec(code.replace('"model.onnx"', repr(str(trained_run.folder))), namespace)
    server = uvicorn.Server(uvicorn.Config(namespace["app"], log_config=None, loop="asyncio", ws="none"))
    responses = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = HTTPConnection(*listener.getsockname(), timeout=60)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        for body in (b"text", image_path.read_bytes()):
            connection.request("POST", "/predict", body)
            response = connection.getresponse()
            responses.append((response.status, json.load(response)))
        connection.close()
        server.should_exit = True
        thread.join()
    assert responses[0][0] == 400
    assert "not an image" in responses[0][1]["detail"]
    assert responses[1] == (200, model.predict(image_path).to_dicts())
