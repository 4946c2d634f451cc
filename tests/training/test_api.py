"""`detection.train`, called from Python as in a notebook."""

import json
import multiprocessing
import random
import resource
import shutil
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
import tqdm
from PIL import Image

import detection
from detection import UserError
from detection.data import read_dataset
from detection.training.interruptions import StopRequest
from detection.utils.errors import Stopped

pytestmark = pytest.mark.slow


def get_process_state():
    """Return the global state that a library call must not change."""
    threads = {thread for thread in threading.enumerate() if not isinstance(thread, tqdm.TMonitor)}
    return {
        "signal_handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "limits": (Image.MAX_IMAGE_PIXELS, resource.getrlimit(resource.RLIMIT_NOFILE)),
        "settings": (cv2.getNumThreads(), torch.get_num_threads(), torch.is_grad_enabled()),
        "warning_filters": list(warnings.filters),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),  # noqa: NPY002
        "threads": {thread for thread in threads if "QueueFeeder" not in thread.name},
        "processes": multiprocessing.active_children(),
    }


def train_one_epoch_and_stop(*arguments, **options):
    stop = StopRequest()
    with pytest.raises(Stopped):
        detection.train(*arguments, **options, stop=stop, callbacks=[lambda _: setattr(stop, "signal", signal.SIGINT)])


def add_noise(image, boxes, labels, rng):
    return image | rng.integers(32, size=image.shape, dtype=np.uint8), boxes, labels


@pytest.fixture
def shapes_copy(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


def test_a_run_restores_the_process_state_and_is_reproducible_in_a_thread(shapes, minimal_options, tmp_path):
    with ThreadPoolExecutor(1) as executor:  # the first run also imports modules, which changes state permanently
        first = executor.submit(detection.train, shapes, out=tmp_path / "a", **minimal_options).result()
    state_before = get_process_state()
    second = detection.train(shapes, out=tmp_path / "b", **minimal_options, workers=1)
    second.model.predict(shapes / "JPEGImages/synthetic_00001.jpg")
    detection.evaluate(shapes, checkpoint=second.folder)
    assert get_process_state() == state_before
    assert (second.history, second.scores) == (first.history, first.scores)


def test_callbacks_get_flat_records_with_each_loss_term(shapes, yolov2_options, tmp_path):
    records = []
    options = yolov2_options | {"epochs": 2}
    run = detection.train(shapes, out=tmp_path, callbacks=[dict.clear, records.append], **options)
    assert records == run.history
    for record in records:
        assert record["loss"] == pytest.approx(record["loss_box"] + record["loss_objectness"] + record["loss_class"])
        assert all(isinstance(value, int | float | None) for value in record.values())
    assert run.scores == json.loads((run.folder / "summary.json").read_text())
    assert run.model.threshold == run.scores["threshold"]


def test_a_run_that_a_callback_aborts_resumes_in_the_same_process(shapes, minimal_options, tmp_path):
    with pytest.raises(ZeroDivisionError):
        detection.train(shapes, out=tmp_path, callbacks=[lambda _: 1 / 0], **minimal_options | {"epochs": 2})
    records = []
    detection.train(shapes, out=tmp_path, resume=True, callbacks=[records.append])
    assert [record["epoch"] for record in records] == [2]


def test_a_run_with_a_transform_resumes_exactly_and_only_with_one(shapes, yolov2_options, tmp_path):
    options = yolov2_options | {"epochs": 2, "aspect": 1.5, "img_size": 96, "resize": "letterbox"}
    expected = detection.train(shapes, out=tmp_path / "uninterrupted", transform=add_noise, **options).history
    train_one_epoch_and_stop(shapes, out=tmp_path / "run", transform=add_noise, **options)
    with pytest.raises(UserError, match="started with a transform"):
        detection.train(shapes, out=tmp_path / "run", resume=True)
    assert detection.train(shapes, out=tmp_path / "run", resume=True, transform=add_noise).history == expected
    assert detection.train(shapes, out=tmp_path / "no-transform", **options).history != expected
    cache_options = {"pretrained_backbone": True, "freeze_backbone": True, "cache_features": True}
    with pytest.raises(UserError, match="transform would not be used"):
        detection.train(shapes, out=tmp_path / "cached", transform=add_noise, **yolov2_options, **cache_options)


def test_a_worker_error_is_not_reported_as_out_of_memory(shapes, minimal_options, tmp_path):
    def raise_error(*_):
        raise RuntimeError("cannot open /dev/shm/out of memory/a.jpg")

    with pytest.raises(RuntimeError, match="cannot open /dev/shm"):
        detection.train(shapes, out=tmp_path, transform=raise_error, workers=1, **minimal_options)


def test_max_detections_follows_crowded_images(shapes_copy, yolov2_options, tmp_path):
    positions = [(1 + 4 * x, 1 + 5 * y) for x in range(40) for y in range(25)]
    coordinates = "".join(f"<{tag}>{{}}</{tag}>" for tag in ("xmin", "ymin", "xmax", "ymax"))
    object_template = f"<object><name>circle</name><bndbox>{coordinates}</bndbox></object>"
    objects = "".join(object_template.format(x, y, x + 3, y + 3) for x, y in positions)
    for path in sorted(shapes_copy.glob("Annotations/*"))[:8]:
        path.write_text(f"<annotation><size><width>160</width><height>128</height></size>{objects}</annotation>")
    options = yolov2_options | {"img_size": 192, "grid_stride": 8, "nms_iou": 1, "split": "random", "batch_size": 16}
    run = detection.train(shapes_copy, out=tmp_path / "run", **options)
    image_path = shapes_copy / "JPEGImages/synthetic_00001.jpg"
    assert 1000 < len(run.model.predict(image_path, 0)) <= run.config.max_detections
    assert len(detection.load(run.folder, max_detections=7).predict(image_path, 0)) == 7


def test_metrics_are_fp32_on_a_cpu_that_trains_in_bf16(shapes, yolov2_run, yolov2_options, tmp_path, monkeypatch):
    monkeypatch.setattr("detection.runtime.device._select_fastest_precision", lambda _: "bf16")
    # The first epoch is the best, and was selected in bf16.
    monkeypatch.setattr("detection.training.history.History.get_best_epoch", lambda _: 1)
    options = yolov2_options | {"epochs": 2, "batch_size": 16}
    run = detection.train(shapes, out=tmp_path, init=yolov2_run.folder, **options)
    assert "bf16" in json.loads((tmp_path / "jobs.jsonl").read_text())["hardware"]
    assert run.history[0]["threshold"] != run.scores["threshold"] == run.model.threshold
    for precision in ("auto", "fp32"):
        metrics = detection.evaluate(shapes, checkpoint=tmp_path, partition="val", precision=precision)
        assert (metrics["coco"], metrics["det_err"]) == (run.scores["coco"], run.scores["det_err"])


@pytest.mark.parametrize(
    "corrupt_file", [lambda path: path.unlink(), lambda path: path.write_bytes(b"\xff\xd8 no \xff\xd9")]
)
def test_a_validation_image_that_becomes_unreadable_is_counted(shapes_copy, minimal_options, tmp_path, corrupt_file):
    def corrupt_validation_image(record):
        if record["epoch"] == 1:
            image_id = json.loads((tmp_path / "a/split.json").read_text())["partitions"]["val"][0]
            corrupt_file(shapes_copy / f"JPEGImages/{image_id}.jpg")

    options = minimal_options | {"epochs": 2, "best_metric": "last"}
    run = detection.train(shapes_copy, out=tmp_path / "a", callbacks=[corrupt_validation_image], **options)
    assert [record["images_unreadable"] for record in (*run.history, run.scores)] == [0, 1, 1]
    later_run = detection.train(shapes_copy, out=tmp_path / "b", split=run.folder, **minimal_options)
    assert (later_run.scores["images"], later_run.scores["images_unreadable"]) == (run.scores["images"] - 1, 1)


def test_the_intensity_scaling_of_16_bit_images_is_kept_for_prediction(shapes_copy, minimal_options, tmp_path):
    for path in sorted(shapes_copy.glob("JPEGImages/*")):
        Image.fromarray(np.array(Image.open(path).convert("L"), np.uint16) * 257).save(path.with_suffix(".png"))
        path.unlink()
    model = detection.train(shapes_copy, out=tmp_path / "run", **minimal_options).model
    window = torch.load(tmp_path / "run/best.pt")["intensity_scaling"]
    levels = np.random.default_rng(0).integers(15, size=(64, 64), dtype=np.uint8)  # its own window would stretch these
    values = window["low"] + levels / 255 * (window["high"] - window["low"])
    Image.fromarray(values.round().astype(np.uint16)).save(tmp_path / "dark.png")
    expected = model.predict(np.dstack([levels] * 3), 0)
    for image in (tmp_path / "dark.png", Image.open(tmp_path / "dark.png")):
        assert model.predict(image, 0).scores.tolist() == expected.scores.tolist() != []


def test_resuming_without_last_pt_overwrites_no_result(shapes, shapes_copy, minimal_options, tmp_path):
    options = minimal_options | {"epochs": 2, "out": tmp_path / "run", "resume": True}
    train_one_epoch_and_stop(shapes, **options)
    (tmp_path / "run/last.pt").unlink()
    best_content = (tmp_path / "run/best.pt").read_bytes()
    (shapes_copy / "JPEGImages/synthetic_00003.jpg").unlink()
    with pytest.raises(UserError, match="never overwrites"):
        detection.train(shapes_copy, **options)
    assert (tmp_path / "run/best.pt").read_bytes() == best_content
    # With the same dataset, this is the same run, killed before its first last.pt was complete.
    assert len(detection.train(shapes, **options).history) == 2


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named_in_the_error(trained_run, tmp_path, fraction):
    content = (trained_run.folder / "best.pt").read_bytes()
    (tmp_path / "best.pt").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=r"best\.pt is corrupt"):
        detection.load(tmp_path)


def test_a_run_that_starts_during_another_gets_its_own_directory(shapes, minimal_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inner_runs = []

    def start_inner_run(record):
        inner_runs.append(detection.train(shapes, **minimal_options))

    outer_run = detection.train(shapes, callbacks=[start_inner_run], **minimal_options)
    assert [run.folder.name for run in (outer_run, *inner_runs)] == ["shapes-1", "shapes-2"]


def test_a_duplicate_of_a_test_image_is_never_trained_on(shapes_copy, stratadet, minimal_options, tmp_path):
    test_image = shapes_copy / "JPEGImages/synthetic_00039.jpg"
    shutil.copy(test_image, shapes_copy / "JPEGImages/synthetic_00000.jpg")  # an image of trainval
    run_directories = [detection.train(shapes_copy, out=tmp_path / "run", **minimal_options).folder]
    flags = ("--config", "demo", "--img-size", 64, "--epochs", 1, "--folds", 2)
    stratadet("crossval", shapes_copy, *flags, "--out", tmp_path / "search")
    run_directories += [path.parent for path in tmp_path.glob("search/*/best.pt")]
    assert len(run_directories) == 4
    for directory in run_directories:
        is_trained_on = detection.load(directory).checkpoint.training_image_hashes.match_images(
            read_dataset(shapes_copy)
        )
        assert not is_trained_on[[0, 39]].any()
