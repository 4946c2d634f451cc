import json
import os
import shutil
import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from torchvision.models.detection import FCOS_ResNet50_FPN_Weights
from torchvision.ops import box_convert

import detection
from detection.api.data import open_dataset
from detection.api.train import create_partitions
from detection.inference import hub_download
from detection.inference.checkpoint import Checkpoint
from detection.inference.predictor import ImageReader
from detection.inference.torch_network import build_predictor
from detection.models.detector import Batch
from detection.models.freezing import apply_freezing, set_training_mode
from detection.runtime.device import DeviceContext
from detection.training.optimizers import build_optimizer
from detection.training.start import ConfigRequest, create_initial_checkpoint
from detection.utils.errors import UserError

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

NAMES = ["N/A", "Circle", "dog", "box"]
FAMILIES = ["Detr", "RTDetr", "Yolos"]  # test_hub_families.py covers the others
PADDED = {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": {"height": 96, "width": 96}}


def save_tiny_model(directory, family, names=NAMES, **processor_options):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    resnet = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
    rt_detr_options = sizes | {
        "encoder_in_channels": [8] * 3,
        "encoder_hidden_dim": 32,
        "decoder_in_channels": [32] * 3,
    }
    rt_detr_options |= {"backbone_config": transformers.RTDetrResNetConfig(**resnet), "num_denoising": 4}
    vit = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    options = {
        "Detr": sizes | {"backbone_config": transformers.ResNetConfig(**resnet), "init_std": 0.1},
        "Yolos": vit | {"image_size": [64, 96], "num_detection_tokens": 10, "initializer_range": 0.3},
    }.get(family, rt_detr_options | {"initializer_range": 0.3})
    config = getattr(transformers, f"{family}Config")(id2label=dict(enumerate(names)), **options)
    torch.manual_seed(0)
    network = transformers.AutoModelForObjectDetection.from_config(config)
    if family == "Detr":
        network.class_labels_classifier.bias.data[0] = -9  # or N/A might win everywhere
    network.save_pretrained(directory)
    if family in ("Detr", "Yolos"):
        processor_class = getattr(transformers, f"{family}ImageProcessor")
        size = {"shortest_edge": 72, "longest_edge": 120}
    else:
        processor_class = transformers.RTDetrImageProcessor
        size = {"height": 64, "width": 96}
    processor_class(**{"size": size} | processor_options).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    return {family: save_tiny_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module")
def images(shapes):
    first, second = (Image.open(file).convert("RGB") for file in sorted(shapes.glob("JPEGImages/*"))[:2])
    return [first, second.resize((201, 397))]


def build_initial_model(data, map_classes=(), **options):
    request = ConfigRequest(None, {"map_classes": map_classes, "split": "random", "flip": 0} | options)
    return create_initial_checkpoint(
        create_partitions(open_dataset(data, map_classes=map_classes), request), request
    ).build_model()


def assert_matches_pipeline(model, model_name, images, threshold):
    pipeline = transformers.pipeline("object-detection", str(model_name), device="cpu")
    pipeline._get_bounding_box = torch.Tensor.numpy  # the original truncates the coordinates to integers
    for image, detections in zip(images, model.stream(images, threshold), strict=True):
        expected = [
            result | {"box": result["box"].clip(0, image.size * 2)} for result in pipeline(image, threshold=threshold)
        ]
        expected = [
            result for result in expected if result["label"] != "N/A" and (result["box"][2:] > result["box"][:2]).all()
        ]
        assert len(detections) == len(expected) > 0
        for result in expected:
            is_match = (abs(detections.boxes - result["box"]).max(1) < 0.05) & (
                abs(detections.scores - result["score"]) < 1e-3
            )
            assert result["label"] in np.array(detections.names)[is_match]


@pytest.mark.parametrize("family", FAMILIES)
def test_boxes_match_the_transformers_pipeline(family, model_directories, images):
    model = detection.load(model_directories[family], "cpu")
    assert (model.class_names, model.class_ids) == (("Circle", "dog", "box"), (1, 2, 3))
    assert_matches_pipeline(model, model_directories[family], images, 0.01)


@pytest.mark.network
@pytest.mark.data
def test_the_published_detr_equals_the_pipeline(real_data):
    image = Image.open(real_data / "VOC2007/JPEGImages/000001.jpg")
    model = detection.load("hf:facebook/detr-resnet-50", "cpu")
    assert (len(model.class_names), model.checkpoint.saw_coco) == (80, True)
    assert_matches_pipeline(model, "facebook/detr-resnet-50", [image], model.threshold)


def test_boxes_round_trip_through_a_padding_processor(tmp_path, images):
    detector = Checkpoint.load(save_tiny_model(tmp_path, "RTDetr", **PADDED)).build_model()
    annotations = {"image_id": 0, "annotations": [{"bbox": [20, 100, 150, 200], "category_id": 1, "area": 1}]}
    target = detector.processor(images[1], annotations=annotations, return_tensors="pt")["labels"][0]["boxes"]
    logits = torch.tensor([[[-9.0, 9, -9, -9]]])
    detector.network.forward = lambda **_: SimpleNamespace(logits=logits, pred_boxes=target[None])
    (detections,) = detector.detect(torch.from_numpy(np.array(images[1])).permute(2, 0, 1)[None])
    torch.testing.assert_close(detections[0, :4], torch.tensor([20.0, 100, 170, 300]))


@pytest.mark.parametrize(
    ("family", "processor_options", "expected_batch_sizes"),
    [("Detr", {}, [3, 1]), ("Yolos", {}, [3, 1]), ("RTDetr", {}, [4]), ("RTDetr", PADDED, [4])],
)
def test_batches_group_equal_input_sizes_and_keep_the_boxes_of_each_image(
    family, processor_options, expected_batch_sizes, images, tmp_path
):
    detector = Checkpoint.load(save_tiny_model(tmp_path, family, **processor_options)).build_model()
    batch_sizes = []
    detector.network.register_forward_hook(lambda _module, _inputs, output: batch_sizes.append(len(output.logits)))
    gpu_predictor = build_predictor(detector, DeviceContext(torch.device("cuda"), "fp32", 0))
    cpu_predictor = build_predictor(detector, DeviceContext(torch.device("cpu"), "fp32", 0))
    arrays = [np.array(image) for image in (*images, images[0].rotate(180), images[0].reduce(2))]
    readers = [ImageReader(array.shape[1::-1], array.copy) for array in arrays]
    expected = list(cpu_predictor.stream(readers))
    actual = list(replace(gpu_predictor, network=cpu_predictor.network).stream(readers))
    assert batch_sizes == [1, 1, 1, 1, *expected_batch_sizes]
    for actual_detections, expected_detections in zip(actual, expected, strict=True):
        actual_rows = actual_detections.to_detector_output()
        expected_rows = expected_detections.to_detector_output()
        assert len(actual_rows) == len(expected_rows) > 0
        # Rounding may reorder rows with nearly equal scores.
        assert abs(actual_rows - expected_rows[:, None]).max(axis=2).min(axis=1).max() < 1e-2


def test_one_pixel_high_and_unreadable_images_do_not_end_a_stream(model_directories, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"not an image")
    errors = []
    detections = detection.load(model_directories["Detr"]).stream(
        [np.zeros((1, 900, 3), np.uint8), tmp_path / "bad.jpg"], 0, errors
    )
    assert (len(list(detections)), len(errors)) == (2, 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning_starts_with_the_published_boxes_and_learns_new_classes(family, model_directories, shapes, images):
    image = torch.from_numpy(np.array(images[0])).permute(2, 0, 1)[None]
    published = Checkpoint.load(model_directories[family]).build_model()
    extended_model = build_initial_model(shapes, init=model_directories[family])
    remapped_model = build_initial_model(shapes, ("square=box", "triangle=dog"), init=model_directories[family])
    with torch.no_grad():
        expected = published.detect(image)[0]
        actual = remapped_model.detect(image)[0]
    assert torch.equal(actual[:, :5], expected[:, :5])
    assert actual[:, 5].tolist() == [[0, 2, 1][int(label)] for label in expected[:, 5]]
    for name, before in published.state_dict().items():
        after = extended_model.state_dict()[name]
        if after.ndim and len(after) != len(before):
            assert torch.equal(torch.cat([after[:4], after[6:]]), before)

    xyxy = torch.tensor([[[8.0, 8, 40, 56], [0, 0, 0, 0]], [[0.0] * 4] * 2])
    batch = Batch(image[:, :, :64, :96].repeat(2, 1, 1, 1), xyxy, torch.tensor([[2, -1], [-1, -1]]))
    targets = []
    extended_model.network.register_forward_pre_hook(
        lambda _, __, inputs: targets.extend(inputs["labels"]), with_kwargs=True
    )
    with torch.autocast("cpu"):
        loss = extended_model.train().loss(batch)["total"]
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(weights.grad.isfinite().all() for weights in extended_model.parameters() if weights.grad is not None)
    assert [target["class_labels"].tolist() for target in targets] == [[5], []]
    normalized_boxes = xyxy[0, :1] / torch.tensor([96, 64, 96, 64])
    torch.testing.assert_close(box_convert(targets[0]["boxes"], "cxcywh", "xyxy"), normalized_boxes)


@pytest.mark.parametrize("family", ["Detr", "Yolos"])
def test_new_classes_start_with_the_score_of_the_classes_that_the_data_lacks(family, model_directories, shapes):
    published = Checkpoint.load(model_directories[family]).build_model()
    model = build_initial_model(shapes, init=model_directories[family])
    for name, weights in model.state_dict().items():
        if weights.shape != published.state_dict()[name].shape:
            weights[4:6] = 0
    pixels = torch.randn(1, 3, 64, 96)
    before, after = (detector.network(pixels).logits.softmax(-1) for detector in (published, model))
    expected_new_scores = before[..., [0, 2, 3]].sum(-1, keepdim=True) / 2
    torch.testing.assert_close(after[..., 4:6], expected_new_scores.expand(-1, -1, 2))
    torch.testing.assert_close(after[..., [1, -1]], before[..., [1, -1]])  # the circle, and no object


def test_a_short_run_on_new_classes_freezes_the_backbone_and_the_transformer(shapes, tmp_path):
    source = save_tiny_model(tmp_path, "Detr", size={"shortest_edge": 800, "longest_edge": 1333})
    model = apply_freezing(build_initial_model(shapes, init=source, time_limit=60, device="cpu"))
    set_training_mode(model)
    groups = build_optimizer(model).param_groups
    base = model.network.model
    learning_rates = {weights: group["peak_lr"] for group in groups for weights in group["params"]}
    assert model.config.img_size < 400
    assert (
        learning_rates[base.input_projection.weight]
        == 10 * learning_rates[model.network.class_labels_classifier.weight]
    )
    for part in (base.backbone, base.encoder, base.decoder.layers):
        assert not part.training
        assert learning_rates.keys().isdisjoint(part.parameters())
    for options in ({"time_limit": 1e6}, {"time_limit": 60, "map_classes": ("square=box", "triangle=dog")}):
        config = build_initial_model(shapes, init=source, **options).config
        assert (config.img_size, config.freeze_backbone, config.lr) == (1056, False, 1e-4)


def test_a_fine_tuned_run_is_self_contained_and_stores_its_class_map(model_directories, shapes, tmp_path):
    source = shutil.copytree(model_directories["RTDetr"], tmp_path / "source")
    swap = {"square": "triangle", "triangle": "square", "circle": None}
    options = {"init": source, "epochs": 2, "img_size": 64, "lr": 3e-3, "map_classes": swap, "out": tmp_path / "run"}
    run = detection.train(shapes, **options)
    shutil.rmtree(source)
    assert run.model.class_names == ("triangle", "square")
    assert run.history[1]["loss"] < run.history[0]["loss"]
    assert detection.train(shapes, resume=True, **options).history == run.history
    for overrides in ({}, {"map_classes": swap}):
        scores = detection.evaluate(shapes, checkpoint=run.folder, partition="val", **overrides)
        assert (scores["counts"], scores["coco_ap"]) == (run.scores["counts"], run.scores["coco_ap"])
    merged = detection.evaluate(shapes, checkpoint=run.folder, partition="val", map_classes=["square=triangle"])
    assert (len(merged["per_class"]), merged["counts"]["truths"]) == (1, run.scores["counts"]["truths"])


def test_every_command_takes_a_hub_model(model_directories, shapes, stratadet, tmp_path):
    stratadet(
        "predict", model_directories["Yolos"], shapes / "JPEGImages/synthetic_00001.jpg", "--draw", tmp_path / "drawn"
    )
    assert len(list((tmp_path / "drawn").iterdir())) == 1
    flags = [
        "--init",
        model_directories["Yolos"],
        "--epochs",
        1,
        "--freeze-backbone",
        "--map-classes",
        "square=box",
        "triangle=",
    ]
    stratadet("crossval", shapes, "--folds", 1, "--out", tmp_path / "search", *flags)
    assert Checkpoint.load(tmp_path / "search/refit").class_names == ("circle", "box")
    assert "--map-classes square=box triangle=" in stratadet("leaderboard", tmp_path / "search/candidate0-fold0")
    assert "--init hf:OWNER/NAME" in stratadet("train", shapes, "--arch", "hub", "--out", tmp_path / "run", status=1)
    stratadet("export", model_directories["Yolos"], "--out", tmp_path / "model.onnx", status=1)


def test_evaluation_ignores_a_published_models_extra_classes(model_directories, shapes):
    scores = detection.evaluate(shapes, checkpoint=model_directories["RTDetr"], map_classes=["box=square"])
    assert (scores["classes_left_out"], scores["threshold"], scores["threshold_tuned_on"]) == (["dog"], 0.5, None)
    assert len(scores["per_class"]) == 3
    with pytest.raises(UserError, match="share no name.*--map-classes"):  # noqa: RUF043
        detection.evaluate(shapes, checkpoint=model_directories["RTDetr"], map_classes=["circle="])


def test_cocos_training_images_are_counted_as_seen(tmp_path, images):
    names = [name for name in FCOS_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:] if name != "N/A"]
    entries = [{"id": index, "file_name": f"{part}2017/{index:012}.jpg"} for index, part in enumerate(["train", "val"])]
    for entry, image in zip(entries, images, strict=True):
        (tmp_path / "data" / entry["file_name"]).parent.mkdir(parents=True)
        image.save(tmp_path / "data" / entry["file_name"])
    boxes = [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9]}]
    coco = {"images": entries, "annotations": boxes, "categories": [{"id": 1, "name": "sofa"}]}
    (tmp_path / "data/labels.json").write_text(json.dumps(coco))
    model = save_tiny_model(tmp_path / "model", "Yolos", names)
    assert detection.evaluate(tmp_path / "data", checkpoint=model, partition="all")["images_trained_on"] == 1


def test_remote_code_is_never_run(model_directories, tmp_path):
    directory = shutil.copytree(model_directories["Yolos"], tmp_path / "model")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((directory / "config.json").read_text())
    config |= {"auto_map": {"AutoModelForObjectDetection": "own.Model"}, "attn_implementation": "own"}
    (directory / "config.json").write_text(json.dumps(config))
    saved = Checkpoint.load(directory)
    assert replace(saved, fitted=saved.fitted | {"network": config}).build_model().class_names == saved.class_names
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(UserError, match="own code is never run"):
        detection.load(directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["model.safetensors", "preprocessor_config.json"])
@pytest.mark.parametrize("defect", ["missing", "truncated", "unrelated"])
def test_an_incomplete_model_directory_is_rejected(model_directories, tmp_path, file, defect):
    directory = shutil.copytree(model_directories["Yolos"], tmp_path / "model")
    unrelated_content = (
        (model_directories["Detr"] / file).read_bytes()
        if "model" in file
        else b'{"image_processor_type": "ViTImageProcessor"}'
    )
    (directory / file).write_bytes(unrelated_content if defect == "unrelated" else (directory / file).read_bytes()[:99])
    if defect == "missing":
        (directory / file).unlink()
    with pytest.raises(UserError, match=r"model( is not a complete detector|: image_processor_type)"):
        detection.load(directory)


def test_missing_transformers_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install 'transformers"):
        detection.load("hf:owner/name")


@pytest.fixture
def set_hub_url(monkeypatch, tmp_path):
    """Return a function that points the hub client at a URL on loopback, with an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.fspath(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    path = "/{repo_id}/resolve/{revision}/{filename}"
    return lambda url: monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + path)


def test_a_model_is_downloaded_once_and_then_needs_no_network(model_directories, set_hub_url, unreachable_url):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            content = (model_directories["Yolos"] / name).read_bytes()
            is_known = self.path.startswith("/owner/tiny/")
            self.send_response(200 if is_known else 404)
            headers = {"ETag": name, "X-Repo-Commit": "0" * 40, "Content-Length": len(content)}
            for header in (headers if is_known else {"X-Error-Code": "RepoNotFound"}).items():
                self.send_header(*header)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_url(f"http://127.0.0.1:{hub.server_port}")
        first = detection.load("hf:owner/tiny")
        for name in ("hf:owner/other", "hf:", "hf:a/b/c"):
            with pytest.raises(UserError, match="Check the name"):
                detection.load(name)
        hub.shutdown()
    set_hub_url(unreachable_url)
    assert detection.load("hf:owner/tiny").class_names == first.class_names == ("Circle", "dog", "box")


def test_a_refused_or_timed_out_connection_suggests_a_manual_download(set_hub_url, unreachable_url, monkeypatch):
    monkeypatch.setattr(hub_download, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        for url in (unreachable_url, f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"):
            set_hub_url(url)
            with pytest.raises(UserError, match="hf download owner/tiny --local-dir"):
                detection.load("hf:owner/tiny")
