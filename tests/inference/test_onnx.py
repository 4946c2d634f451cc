import copy
import json
import os
import pickle
import subprocess
import sys
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision.ops import batched_nms

import detection
from detection.data import read_dataset
from detection.data.intensity import IntensityWindow, encode_scaling
from detection.exporting import onnx_top_k
from detection.exporting.onnx_export import export_graph, serialize_model
from detection.exporting.onnx_graph import GraphBuilder
from detection.exporting.onnx_int8 import quantize_model
from detection.exporting.onnx_nms import add_nms
from detection.exporting.onnx_top_k import split_large_top_k
from detection.inference.checkpoint import Checkpoint
from detection.inference.loading import load_onnx_model
from detection.models.nms import MIN_SCORE, NonMaxSuppression, select_candidates
from detection.utils import distributed
from detection.utils.errors import UserError
from tests.inference.tensorrt_limits import list_tensorrt_violations

pytestmark = pytest.mark.slow


def export_run(run, directory, **options):
    path = directory / "model.onnx"
    detection.export(run.folder, path, **options)
    return path


@pytest.fixture(scope="module")
def yolov2_export(yolov2_run, build_once):
    """Return the path of an export with NMS, whose inputs are stretched."""
    return build_once("yolov2_export", partial(export_run, yolov2_run))


@pytest.fixture(scope="module")
def tiled(shapes, build_once):
    """Return the run, ONNX graph and metadata of a default detector with non-square tiles and MobileNetV3's gates."""
    options = {"arch": "strata", "backbone": "mobilenetv3_small_050", "pretrained_backbone": False, "neck_width": 16}
    options |= {"img_size": 96, "aspect": 1.5, "min_scale": 0.8, "max_detections": 30}

    def train_and_export(directory):
        run = detection.train(shapes, None, directory / "run", **options, epochs=1, epoch_repeats=8, device="cpu")
        graph, metadata = export_graph(Checkpoint.load(run.folder), nms=False)
        return SimpleNamespace(run=run, graph=graph, metadata=metadata)

    return build_once("tiled", train_and_export)


@pytest.fixture(scope="module")
def strata_export(tiled, build_once):
    """Return the path of an export of `tiled` with NMS, a dynamic batch size and a higher max_detections."""
    return build_once("strata_export", partial(export_run, tiled.run, max_detections=120))


@pytest.fixture
def mock_cuda(monkeypatch):
    """Make onnxruntime list a CUDA provider, whose sessions record their arguments and run on the CPU."""
    state = SimpleNamespace(providers=None, batch_sizes=[], failure=None)

    class MockSession(onnxruntime.InferenceSession):
        def __init__(self, content, options, providers, enable_fallback):
            assert not enable_fallback
            self.is_cuda = providers != ["CPUExecutionProvider"] and state.failure != "library"
            if self.is_cuda and state.failure == "driver":
                raise RuntimeError("CUDA failure 100")
            state.providers = providers
            super().__init__(content, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return ["CUDAExecutionProvider", "CPUExecutionProvider"] if self.is_cuda else ["CPUExecutionProvider"]

        def run(self, output_names, inputs):
            state.batch_sizes += [len(batch) for batch in inputs.values()]
            return super().run(output_names, inputs)

    available_providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available_providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", MockSession)
    return state


def load_graph(graph, metadata):
    return load_onnx_model(serialize_model(graph, metadata), Path())


def convert_to_rows(detections):
    return np.column_stack([detections.boxes, detections.scores, detections.labels])


def assert_same_rows(actual, expected, tolerance=1e-2):
    """Compare in any order, since rounding may reorder rows with nearly equal scores."""
    assert len(actual) == len(expected)
    distances = abs(actual - expected[:, None]).max(axis=2)
    assert distances.min(axis=1, initial=np.inf).max(initial=0) < tolerance


def assert_same_detections(actual, expected):
    assert_same_rows(convert_to_rows(actual), convert_to_rows(expected))


def run_stretching_client(onnx_model, image):
    """Run the example from the manual of version 0.2, which always stretches the image."""
    session = onnxruntime.InferenceSession(onnx_model)
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    side = session.get_inputs()[0].shape[1]
    (boxes,), (scores,), (labels,) = session.run(None, {"images": cv2.resize(image, (side, side))[None]})
    return np.column_stack([boxes * (image.shape[1::-1] * 2), scores, labels])[scores >= metadata["threshold"]]


def test_an_export_has_the_metrics_and_the_split_of_its_checkpoint(shapes, yolov2_run, yolov2_export):
    for partition in ("val", "all"):
        expected = detection.evaluate(shapes, checkpoint=yolov2_run.folder, partition=partition)
        actual = detection.evaluate(shapes, checkpoint=yolov2_export, partition=partition)
        assert 0.1 < actual["coco_ap"] == pytest.approx(expected["coco_ap"], abs=1e-3)
        for key in ("images", "images_trained_on", "threshold", "threshold_tuned_on"):
            assert actual[key] == expected[key]
        # The threshold is the exact score of one detection, which rounding may put on either side of it.
        assert actual["counts"] == pytest.approx(expected["counts"], abs=1)
    assert actual["images_trained_on"] == len(yolov2_run.model.checkpoint.split.partitions["train"])


def test_an_export_has_no_file_names_but_matches_its_split_in_a_moved_dataset(shapes, yolov2_run, yolov2_export):
    properties = {entry.key: entry.value for entry in onnx.load(yolov2_export).metadata_props}
    content = yolov2_export.read_bytes() + zlib.decompress(msgspec.json.decode(properties["provenance"], type=bytes))
    for private_text in ("synthetic_0", "JPEGImages", str(yolov2_run.folder), str(Path(detection.__file__).parent)):
        assert private_text.encode() not in content
    dataset = read_dataset(shapes)
    moved = replace(dataset, files=np.char.add("elsewhere/", dataset.files.astype(str)), image_ids=np.arange(40))

    def match_partitions(model):
        return {name: indices.tolist() for name, indices in model.checkpoint.split.find_remaining_images(moved).items()}

    partitions = match_partitions(detection.load(yolov2_export))
    assert partitions == match_partitions(yolov2_run.model)
    assert sum(map(len, partitions.values())) == 40


def test_nms_iou_applies_to_an_export_as_to_its_checkpoint(shapes, yolov2_run, yolov2_export):
    image_path = shapes / "JPEGImages/synthetic_00001.jpg"
    detection_counts = []
    for nms_iou in (0.1, 0.9):
        expected = detection.load(yolov2_run.folder, nms_iou=nms_iou).predict(image_path, 0.01)
        model = pickle.loads(pickle.dumps(detection.load(yolov2_export, nms_iou=nms_iou)))
        np.testing.assert_allclose(model.predict(image_path, 0.01).boxes, expected.boxes, atol=0.1)
        detection_counts.append(len(expected))
    assert detection_counts[0] < detection_counts[1]


def test_tiles_off_runs_one_input_per_image(stratadet, shapes, strata_export, mock_cuda):
    arguments = ("predict", strata_export, shapes / "JPEGImages/synthetic_00001.jpg")
    stratadet(*arguments, "--tiles", "off")
    assert sum(mock_cuda.batch_sizes) == 1
    stratadet(*arguments)
    assert sum(mock_cuda.batch_sizes) > 2


def test_info_describes_an_export_as_its_checkpoint(stratadet, yolov2_run, yolov2_export):
    description = json.loads(stratadet("info", yolov2_export, "--as-json"))
    assert description == json.loads(stratadet("info", yolov2_run.folder, "--as-json"))
    assert description["metrics"]["coco_ap"] == pytest.approx(yolov2_run.scores["coco_ap"])


def test_an_export_runs_without_torch(shapes, yolov2_export, tmp_path):
    program = """import sys; from detection.cli import main
model, data, out = sys.argv[1:]
assert main(["predict", model, data + "/JPEGImages", "--json", out]) == 0
assert main(["evaluate", data, "--checkpoint", model]) == 0
import detection
for detections in detection.load(model).stream(data + "/JPEGImages", track=True, every=20):
    detections.to_supervision(), detections.draw(), detections.crop()
assert main(["info", model]) == 0
assert not {"torch", "onnx"} & sys.modules.keys()
sys.modules["torch"] = None  # as if it were not installed
assert main(["predict", "best.pt", data + "/JPEGImages"]) == 1"""
    environment = os.environ | {"PYTHONPATH": str(Path(detection.__file__).parents[1])}
    command = [sys.executable, "-c", program, yolov2_export, shapes, tmp_path / "predictions.json"]
    subprocess.run(command, env=environment, check=True)


def test_a_stretching_client_is_correct_for_stretch_and_fails_for_letterbox(shapes, yolov2_run, yolov2_export, tiled):
    image = cv2.imread(str(shapes / "JPEGImages/synthetic_00001.jpg"), cv2.IMREAD_COLOR_RGB)[:, :128]
    expected = convert_to_rows(yolov2_run.model.predict(image))
    assert len(expected)
    assert_same_rows(run_stretching_client(yolov2_export, image), expected)
    letterbox_export = serialize_model(tiled.graph, msgspec.structs.replace(tiled.metadata, has_nms=True))
    with pytest.raises(ValueError, match="letterboxed"):
        run_stretching_client(letterbox_export, image)


@pytest.mark.parametrize("has_nms", [False, True])
def test_an_export_tiles_and_thresholds_like_its_checkpoint(shapes, tiled, has_nms):
    metadata = msgspec.structs.replace(tiled.metadata, has_nms=has_nms)
    image_path = shapes / "JPEGImages/synthetic_00002.jpg"
    assert len(metadata.resize_policy.list_transforms((160, 128))) > 2
    expected = tiled.run.model.predict(image_path, 0)
    assert_same_detections(load_graph(tiled.graph, metadata).predict(image_path, 0), expected)

    thresholds = dict.fromkeys(metadata.class_names, 1.0) | {expected.names[0]: float(expected.scores[4:6].mean())}
    thresholded_model = load_graph(tiled.graph, metadata.replace_threshold(thresholds))
    assert thresholded_model.threshold == thresholds
    assert not thresholded_model.checkpoint.is_tuned
    assert 0 < len(thresholded_model.predict(image_path, 0)) <= 5
    assert_same_detections(thresholded_model.predict(image_path), tiled.run.model.predict(image_path, thresholds))


def test_an_export_keeps_the_scale_search_and_the_intensity_window(tiled):
    window = IntensityWindow(-25.0, -2.5)
    metadata = msgspec.structs.replace(tiled.metadata, intensity_scaling=encode_scaling(window))
    model = load_graph(tiled.graph, metadata.replace_threshold(0.001))
    assert model.scaling == window
    assert model.predictor.scale_search == tiled.run.model.predictor.scale_search
    assert model.predictor.scale_search.image_sides == (160, 160, 160)


def test_opencv_runs_an_export_without_nms(shapes, tiled):
    content = serialize_model(tiled.graph, tiled.metadata)
    batch = cv2.imread(str(shapes / "JPEGImages/synthetic_00002.jpg"))[None, :64, :96].copy()
    network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
    network.setInput(batch)
    (expected,) = onnxruntime.InferenceSession(content).run(None, {"letterboxed": batch})
    assert_same_rows(network.forward()[0], expected[0])


def test_the_default_detector_exports_with_a_dynamic_batch_and_higher_max_detections(shapes, tiled, strata_export):
    images = [cv2.imread(str(shapes / f"JPEGImages/synthetic_0000{number}.jpg")) for number in (1, 2, 3)]
    batch = np.stack(images)[:, :64, :96].copy()
    expected_outputs = detection.load(tiled.run.folder, max_detections=120).predictor.network(batch, 0)
    outputs = onnxruntime.InferenceSession(strata_export).run(None, {"letterboxed": batch})
    for expected, boxes, scores, labels in zip(expected_outputs, *outputs, strict=True):
        assert len(expected) > 30
        actual = np.column_stack([boxes * (96, 64, 96, 64), scores, labels])[scores > 0]
        assert_same_rows(actual, expected.to_detector_output())


def test_exports_are_within_the_limits_of_tensorrt(yolov2_run, yolov2_export, tiled, strata_export):
    assert list_tensorrt_violations(yolov2_export.read_bytes()) == []
    assert list_tensorrt_violations(serialize_model(*export_graph(Checkpoint.load(yolov2_run.folder), nms=False))) == []
    assert list_tensorrt_violations(strata_export.read_bytes()) == []
    assert list_tensorrt_violations(serialize_model(tiled.graph, tiled.metadata)) == []


def test_nms_for_crowded_images_is_within_the_limits_of_tensorrt(tiled):
    metadata = msgspec.structs.replace(tiled.metadata, has_nms=True, max_candidates=8000, max_detections=3840)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[batch,3000,7] x) => (float[batch,3000,7] all_boxes)'
        "{ all_boxes = Identity(x) }"
    )
    unsplit_content = add_nms(model, metadata).SerializeToString()
    content = serialize_model(model, metadata)
    assert list_tensorrt_violations(unsplit_content) == ["TopK: K=8000", "TopK: K=3840"]
    assert list_tensorrt_violations(content) == []
    inputs = {"x": np.random.default_rng(0).random((2, 3000, 7), np.float32).round(2)}  # with many equal scores
    expected = onnxruntime.InferenceSession(unsplit_content).run(None, inputs)
    np.testing.assert_equal(onnxruntime.InferenceSession(content).run(None, inputs), expected)


def test_opencv_and_onnxruntime_run_a_split_top_k(shapes, tiled, monkeypatch):
    batch = cv2.imread(str(shapes / "JPEGImages/synthetic_00002.jpg"))[None, :64, :96].copy()
    (expected,) = onnxruntime.InferenceSession(tiled.graph.SerializeToString()).run(None, {"letterboxed": batch})
    monkeypatch.setattr(onnx_top_k, "MAX_TOP_K", 12)
    model = copy.deepcopy(tiled.graph)
    split_large_top_k(model.graph)
    assert [node.op_type for node in model.graph.node].count("TopK") == 3
    onnx.checker.check_model(model)
    content = model.SerializeToString()
    np.testing.assert_equal(onnxruntime.InferenceSession(content).run(None, {"letterboxed": batch}), [expected])
    network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
    network.setInput(batch)
    assert_same_rows(network.forward()[0], expected[0])


@pytest.mark.parametrize(("device", "device_id"), [("auto", "0"), ("cuda", "0"), ("cuda:1", "1")])
def test_an_export_uses_the_cuda_provider_without_tf32(strata_export, mock_cuda, device, device_id):
    assert detection.load(strata_export, device).hardware == "cuda, onnxruntime"
    (provider, options), _ = mock_cuda.providers
    assert (provider, options["device_id"], options["use_tf32"]) == ("CUDAExecutionProvider", device_id, "0")


@pytest.mark.parametrize(("visible_devices", "device_id"), [("4,5,6,7", "3"), ("7", "0"), ("", "3")])
def test_each_rank_runs_an_export_on_its_own_gpu(strata_export, mock_cuda, monkeypatch, visible_devices, device_id):
    monkeypatch.setattr(distributed, "_state", distributed._ProcessState(3, 4, local_rank=3, local_world_size=4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    detection.load(strata_export)
    assert mock_cuda.providers[0][1]["device_id"] == device_id


@pytest.mark.parametrize("has_dynamic_batch", [False, True])
def test_an_export_runs_batches_only_on_cuda(shapes, tiled, strata_export, mock_cuda, has_dynamic_batch):
    content = strata_export.read_bytes() if has_dynamic_batch else serialize_model(tiled.graph, tiled.metadata)
    image_paths = sorted(shapes.glob("JPEGImages/*"))[:2]
    expected = list(load_onnx_model(content, Path(), device="cpu").stream(image_paths, 0))
    assert (mock_cuda.providers, max(mock_cuda.batch_sizes)) == (["CPUExecutionProvider"], 1)
    actual = load_onnx_model(content, Path(), device="cuda").stream(image_paths, 0)
    for actual_detections, expected_detections in zip(actual, expected, strict=True):
        assert_same_detections(actual_detections, expected_detections)
    assert (max(mock_cuda.batch_sizes) > 1) == has_dynamic_batch


@pytest.mark.parametrize(("failure", "reason"), [("driver", "CUDA failure 100"), ("library", "could not be loaded")])
def test_an_unusable_cuda_provider_is_an_error_only_if_requested(strata_export, mock_cuda, caplog, failure, reason):
    mock_cuda.failure = failure
    with pytest.raises(UserError, match=f"--device cuda cannot run .*{reason}"):
        detection.load(strata_export, "cuda")
    assert detection.load(strata_export).hardware == "cpu, onnxruntime"
    assert reason in caplog.text
    with pytest.raises(UserError, match="corrupt or not an ONNX model"):
        load_onnx_model(b"invalid", Path(), device="cuda")


def test_requesting_cuda_without_the_provider_names_the_package(strata_export, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert detection.load(strata_export).hardware == "cpu, onnxruntime"
    with pytest.raises(UserError, match=r"no CUDAExecutionProvider.*onnxruntime-gpu"):
        detection.load(strata_export, "cuda")


def test_an_export_that_differs_from_pytorch_is_rejected(tiled, monkeypatch):
    checkpoint = Checkpoint.load(tiled.run.folder)
    model = copy.deepcopy(tiled.graph)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: SimpleNamespace(model_proto=model))
    assert export_graph(checkpoint, nms=False)[1] == tiled.metadata
    for node in model.graph.node:
        if node.op_type == "HardSwish":  # as if the exporter had translated an activation wrongly
            node.op_type = "Relu"
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_graph(checkpoint, nms=False)


def test_onnx_nms_and_numpy_nms_match_torchvision(tiled):
    rng = np.random.default_rng(0)
    top_lefts = rng.integers(-1, 3, (3, 200, 2)) * 20 + rng.normal(0, 3, (3, 200, 2))
    # The three images have many, few and no scores above MIN_SCORE.
    class_scores = (rng.random((3, 200, 3)) ** 8 * np.array([1, 0.003, 0])[:, None, None]).astype(np.float32)
    xyxy = np.dstack([top_lefts, top_lefts + rng.uniform(20, 30, top_lefts.shape)]).astype(np.float32)
    metadata = msgspec.structs.replace(tiled.metadata, max_candidates=250, max_detections=100)
    identity = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[n,200,7] x) => (float[n,200,7] all_boxes)'
        "{ all_boxes = Identity(x) }"
    )
    session = onnxruntime.InferenceSession(add_nms(identity, metadata).SerializeToString())
    outputs = session.run(None, {"x": np.dstack([xyxy, class_scores])})
    for index, (boxes, scores, labels) in enumerate(zip(*outputs, strict=True)):
        candidates = select_candidates(xyxy[index], class_scores[index], 250)
        # batched_nms separates the classes by an offset, which assumes non-negative coordinates.
        tensors = map(torch.from_numpy, (candidates.xyxy + 100, candidates.scores, candidates.labels))
        expected = candidates[batched_nms(*tensors, metadata.nms_iou)[:100].numpy()].to_detector_output()
        onnx_rows = np.column_stack([boxes * (metadata.input_size * 2), scores, labels])[scores >= MIN_SCORE]
        numpy_rows = NonMaxSuppression(metadata.nms_iou, 100)(candidates).to_detector_output()
        np.testing.assert_allclose(onnx_rows, expected, atol=1e-3)
        np.testing.assert_allclose(numpy_rows, expected, atol=1e-3)


def build_depthwise_block(activation, rng):
    """Return a MobileNet-like block whose channel magnitudes span a factor of 300 before its depthwise layer."""
    graph = onnx.helper.make_graph([], "block", [], [])
    add_node = GraphBuilder(graph).add_node
    magnitudes = np.geomspace(0.01, 3, 256).reshape(-1, 1, 1, 1)
    expansion_weights = rng.normal(0, 0.1, (256, 128, 1, 1)) * magnitudes
    expanded = add_node("Conv", "x", expansion_weights, rng.normal(0, 1, 256) * magnitudes.ravel())
    depthwise_weights = rng.normal(0, 0.3, (256, 1, 3, 3)) / magnitudes
    filtered = add_node("Conv", add_node(activation, expanded), depthwise_weights, group=256, pads=[1] * 4)
    gated = add_node("Mul", filtered, add_node("Sigmoid", add_node("ReduceMean", filtered, [2, 3])))
    projected = add_node("MatMul", add_node("Transpose", gated, perm=[0, 2, 3, 1]), rng.normal(0, 0.1, (256, 128)))
    channels_first = add_node("Transpose", projected, perm=[0, 3, 1, 2])
    add_node("Conv", channels_first, rng.normal(0, 0.1, (8, 128, 1, 1)), output_name="y")
    graph.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 128, 12, 12]))
    graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    return onnx.compose.add_prefix(model, "block/", rename_inputs=False)


@pytest.mark.parametrize("activation", ["HardSwish", "Relu"])
def test_int8_preserves_a_small_channel_that_a_depthwise_layer_amplifies(activation, tmp_path):
    rng = np.random.default_rng(0)
    float_model = build_depthwise_block(activation, rng)
    test_batch, *calibration_batches = rng.normal(size=(9, 1, 128, 12, 12)).astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.log_severity_level = 3

    def run_model(model):
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": test_batch})[0]

    expected = run_model(float_model)
    actual = run_model(quantize_model(float_model, calibration_batches))
    assert np.linalg.norm(actual - expected) < 0.06 * np.linalg.norm(expected)
    operators = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert operators.count("QLinearConv") == (2 if activation == "HardSwish" else 0)
    assert any(name.startswith("MatMulInteger") for name in operators)


def test_an_int8_export_at_another_size_is_small_and_reports_its_actual_ap(shapes, yolov2_run, yolov2_export, tmp_path):
    int8_path = tmp_path / "int8.onnx"
    resized_path = tmp_path / "resized.pt"
    results = detection.export(yolov2_run.folder, int8_path, img_size=96, int8=shapes, nms=False)
    checkpoint = Checkpoint.load(yolov2_run.folder)
    replace(checkpoint, config=replace(checkpoint.config, img_size=96)).save(resized_path)
    assert detection.load(int8_path).predictor.geometry.size == (96, 96)
    for precision, path in (("fp32", resized_path), ("int8", int8_path)):
        metrics = detection.evaluate(shapes, checkpoint=path, partition="val")
        assert 0.05 < results[precision]["coco_ap"] == pytest.approx(metrics["coco_ap"], abs=1e-3)
    assert results["int8"]["coco_ap"] == pytest.approx(results["fp32"]["coco_ap"], abs=0.05)
    assert int8_path.stat().st_size == results["int8"]["bytes"] < yolov2_export.stat().st_size / 3


def test_invalid_files_and_arguments_raise_user_errors(yolov2_run, yolov2_export, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(yolov2_export.read_bytes()[:1000])
    model = onnx.load(yolov2_export)
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "no_metadata.onnx")
    for path, options, message in [
        (tmp_path / "truncated.onnx", {}, "corrupt or not an ONNX model"),
        (tmp_path / "no_metadata.onnx", {}, "missing or invalid stratadet metadata"),
        (tmp_path / "missing.onnx", {}, "does not exist"),
        (yolov2_export, {"device": "mps"}, "cannot run on --device mps"),
        (yolov2_export, {"device": "cuda:x"}, "cannot run on --device cuda:x"),
        (yolov2_export, {"precision": "fp16"}, "not with precision=fp16"),
        (yolov2_export, {"max_detections": 1000}, "at most 300"),
    ]:
        with pytest.raises(UserError, match=message):
            detection.load(path, **options)
    output_path = tmp_path / "output.onnx"
    with pytest.raises(UserError, match="requires a PyTorch checkpoint"):
        detection.export(yolov2_export, output_path)
    with pytest.raises(UserError, match="from 0 to 1"):
        detection.export(yolov2_run.folder, output_path, score_threshold=50)
    with pytest.raises(UserError, match="multiple of 32"):
        detection.export(yolov2_run.folder, output_path, img_size=100)
