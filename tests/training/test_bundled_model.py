"""strata-coco: as a checkpoint argument, as the default start of a run, and the rule that keeps it from leaking."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import detection
from detection.api.data import open_dataset
from detection.api.dry_run import run_preflight_checks
from detection.api.train import create_partitions
from detection.config import make_config
from detection.data import read_dataset
from detection.inference.checkpoint import Checkpoint
from detection.inference.checkpoint_paths import BUNDLED_PATH, resolve_checkpoint_path
from detection.models.backbones import build_backbone
from detection.partitions import fingerprint
from detection.partitions.hashes import compute_hashes
from detection.partitions.partitions import Partitions
from detection.partitions.thumbnails import load_thumbnails
from detection.runtime.device import DeviceContext
from detection.training.autoconfig import planner
from detection.training.configuration import ConfigRequest, resolve_config
from detection.training.crossval import build_search_request
from detection.training.start import build_initial_model, create_initial_checkpoint
from detection.utils.errors import UserError

OPTIONS = {"img_size": 64, "device": "cpu", "flip": 0.5}


@pytest.fixture(scope="module")
def bundled_model():
    return Checkpoint.load(BUNDLED_PATH).build_model()


@pytest.fixture(scope="module")
def partitions(shapes):
    return Partitions.from_dataset(read_dataset(shapes), "random")


@pytest.fixture(autouse=True)
def backbone_downloads(monkeypatch):
    """Build every backbone with random weights, and return the names of those that would have been downloaded."""
    names = []

    def build_random_backbone(name, config, pretrained):
        if pretrained:
            names.append(name)
        return build_backbone(name, config)

    monkeypatch.setattr("detection.models.strata.build_backbone", build_random_backbone)
    monkeypatch.setattr("detection.models.backbones.build_backbone", build_random_backbone)
    return names


def register_coco_image(monkeypatch, tmp_path, dataset, index):
    """Make a resized, re-encoded copy of one image of `dataset` the only COCO training image."""
    copy_directory = shutil.copytree(dataset.root, tmp_path / "copy")
    copies = read_dataset(copy_directory)
    copies = copies.select_images(np.flatnonzero(copies.files == dataset.files[index]))
    path = str(copies.get_image_path(0))
    cv2.imwrite(path, cv2.resize(cv2.imread(path), (256, 256)))
    np.save(tmp_path / "hashes.npy", compute_hashes(load_thumbnails(copies))[0])
    monkeypatch.setattr(fingerprint, "COCO_HASHES_PATH", tmp_path / "hashes.npy")


def test_the_bundled_files_are_within_their_limits():
    assert BUNDLED_PATH.stat().st_size <= 10_000_000
    assert np.load(fingerprint.COCO_HASHES_PATH).shape[0] > 115_000


def test_a_users_own_run_named_strata_coco_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "strata-coco").mkdir()
    assert resolve_checkpoint_path("strata-coco") == BUNDLED_PATH
    (tmp_path / "strata-coco/best.pt").touch()
    assert resolve_checkpoint_path("strata-coco").resolve() == tmp_path / "strata-coco/best.pt"


def test_strata_coco_finds_the_objects_of_real_photographs(real_data):
    dataset = read_dataset(real_data / "VOC2007")
    model = detection.load("strata-coco", "cpu")
    person_label = dataset.class_names.index("person")
    is_correct = []
    for index in dataset.partitions["test"][:16]:
        objects = dataset.boxes.select_images([index])
        has_person = "person" in model.predict(dataset.get_image_path(index)).names
        is_correct.append(has_person == (person_label in objects.labels))
    assert sum(is_correct) >= 13


def test_fast_starts_from_strata_coco_and_downloads_nothing(partitions, bundled_model, backbone_downloads):
    checkpoint = create_initial_checkpoint(partitions, ConfigRequest("fast", OPTIONS | {"finest_stride": 8}))
    assert checkpoint.config.pretrained and checkpoint.saw_coco
    assert not backbone_downloads
    for name, tensor in bundled_model.state_dict().items():
        if ".classes." not in name:
            torch.testing.assert_close(checkpoint.weights[name], tensor, rtol=0, atol=0)


@pytest.mark.parametrize(("options", "download_count"), [({}, 1), ({"pretrained": True}, 0)])
def test_download_only_includes_the_imagenet_fallback(shapes, backbone_downloads, options, download_count):
    run_preflight_checks(shapes, None, {"download_only"}, "fast", None, OPTIONS | {"split": "random"} | options)
    assert len(backbone_downloads) == download_count


def test_a_class_that_coco_has_keeps_its_outputs(shapes, bundled_model):
    dataset = open_dataset(shapes, map_classes=("circle=tvmonitor",))
    request = ConfigRequest("fast", OPTIONS | {"finest_stride": 8})
    model, _ = build_initial_model(Partitions.from_dataset(dataset, "random"), request)
    row = model.heads[1].classes.weight[model.class_names.index("tvmonitor")]
    torch.testing.assert_close(row, bundled_model.heads[1].classes.weight[bundled_model.class_names.index("tv")])


@pytest.mark.parametrize("options", [{}, {"init": "strata-coco"}])
def test_a_stride_4_level_leaves_the_boxes_of_the_trained_levels_unchanged(partitions, bundled_model, options):
    model, _ = build_initial_model(partitions, ConfigRequest("fast", OPTIONS | options | {"finest_stride": 4}))
    images = model.probe((64, 64))
    expected = bundled_model(images)[0][..., :48]
    torch.testing.assert_close(model.eval()(images)[0][:, 16 * 16 :, :48], expected)


@pytest.mark.parametrize("options", [{"pretrained": False}, {"neck_width": 32}])
def test_other_networks_and_no_pretrained_start_from_imagenet(partitions, options, backbone_downloads):
    checkpoint = create_initial_checkpoint(partitions, ConfigRequest("fast", OPTIONS | options))
    assert not checkpoint.saw_coco
    assert backbone_downloads == [checkpoint.config.backbone]


def test_init_overrides_pretrained_in_the_record_of_coco(partitions, tmp_path):
    request = ConfigRequest("fast", OPTIONS | {"pretrained": False})
    create_initial_checkpoint(partitions, request).save(tmp_path / "imagenet.pt")
    request = request.override_flags({"init": str(tmp_path / "imagenet.pt"), "pretrained": True})
    assert not create_initial_checkpoint(partitions, request).saw_coco


def test_a_failed_imagenet_download_logs_why_it_was_needed(partitions, monkeypatch, tmp_path, caplog):
    def fail_download(name, config, pretrained):
        if pretrained:
            raise UserError("Could not download")

    register_coco_image(monkeypatch, tmp_path, partitions.dataset, partitions.dataset.partitions["val"][0])
    monkeypatch.setattr("detection.models.strata.build_backbone", fail_download)
    with pytest.raises(UserError, match="Could not download"):
        build_initial_model(partitions, ConfigRequest("fast", OPTIONS))
    assert "strata-coco was trained on 1 image" in caplog.text


def test_pretrained_is_rejected_for_another_network(partitions):
    with pytest.raises(UserError, match="requires neck_width=64, but this run has neck_width=32"):
        build_initial_model(partitions, ConfigRequest("fast", OPTIONS | {"pretrained": True, "neck_width": 32}))


@pytest.mark.parametrize(("partition", "is_pretrained"), [("train", True), ("val", False), ("test", False)])
def test_a_coco_image_outside_training_selects_imagenet(partitions, monkeypatch, tmp_path, partition, is_pretrained):
    index = partitions.dataset.partitions[partition][0]
    register_coco_image(monkeypatch, tmp_path, partitions.dataset, index)
    model, plan = build_initial_model(partitions, ConfigRequest("fast", OPTIONS))
    assert model.config.pretrained == is_pretrained
    assert any(partitions.dataset.files[index] in reason for reason in plan.reasons) != is_pretrained
    if not is_pretrained:
        with pytest.raises(UserError, match="would inflate the metrics"):
            build_initial_model(partitions, ConfigRequest("fast", OPTIONS | {"pretrained": True}))


def test_init_strata_coco_keeps_a_coco_image_out_of_validation(shapes, partitions, monkeypatch, tmp_path):
    index = partitions.dataset.partitions["val"][0]
    register_coco_image(monkeypatch, tmp_path, partitions.dataset, index)
    request = ConfigRequest(None, OPTIONS | {"init": "strata-coco", "split": "random"})
    new_partitions = create_partitions(read_dataset(shapes), request)
    assert partitions.dataset.files[index] in new_partitions.train.files


@pytest.mark.parametrize(
    ("stored_line", "expected"),
    [
        ("", False),
        ("pretrained: false", False),
        ("pretrained: true", None),
        ("pretrained: false\nneck_width: 32", None),
    ],
)
def test_a_search_from_before_strata_coco_continues_from_imagenet(tmp_path, stored_line, expected):
    (tmp_path / "candidate0-fold0").mkdir()
    (tmp_path / "candidate0-fold0/config.yaml").write_text(f"arch: strata\nbest_metric: coco_ap\n{stored_line}")
    assert build_search_request(tmp_path, "fast", {}).options.get("pretrained") is expected


@pytest.mark.parametrize(("stored_values", "expected"), [([None], 0), ([0, 0], 0), ([0, 0.5], None)])
def test_a_resumed_search_does_not_start_to_balance_classes(tmp_path, stored_values, expected):
    for fold, value in enumerate(stored_values):
        stored_line = "" if value is None else f"balance_classes: {value}"
        (tmp_path / f"candidate0-fold{fold}").mkdir()
        (tmp_path / f"candidate0-fold{fold}/config.yaml").write_text(f"arch: strata\nbest_metric: last\n{stored_line}")
    assert build_search_request(tmp_path, "fast", {}).options.get("balance_classes") == expected


def test_a_resumed_search_with_init_does_not_start_to_balance_classes(tmp_path):
    (tmp_path / "candidate0-fold0").mkdir()
    (tmp_path / "candidate0-fold0/config.yaml").write_text("arch: strata\nbest_metric: last")
    request = build_search_request(tmp_path, None, {"init": "strata-coco"})
    assert "balance_classes" in resolve_config(request, ["widget"]).fixed_options


def test_a_resumed_search_continues_without_the_vit_adapter(tmp_path):
    (tmp_path / "candidate0-fold0").mkdir()
    stored_text = "arch: strata\nbest_metric: coco_ap\nbackbone: vit_tiny_patch16_224\nvit_adapter: false"
    (tmp_path / "candidate0-fold0/config.yaml").write_text(stored_text)
    assert build_search_request(tmp_path, "fast", {}).options["vit_adapter"] is False


@pytest.mark.parametrize(("stored_line", "expected"), [("", False), ("pretrained: true", True)])
def test_a_run_killed_before_its_first_save_keeps_its_initial_weights(tmp_path, stored_line, expected):
    (tmp_path / "config.yaml").write_text(f"arch: strata\n{stored_line}")
    assert ConfigRequest(None, {}).replace_recipe(tmp_path / "config.yaml").options["pretrained"] is expected


def test_a_new_shape_head_trains_at_the_full_rate_while_known_classes_are_fine_tuned(shapes):
    dataset = open_dataset(shapes, map_classes=("circle=clock", "square=book", "triangle=kite"))
    request = ConfigRequest("fast", OPTIONS | {"task": "obb", "rotate": 0})
    model, _ = build_initial_model(Partitions.from_dataset(dataset, "random"), request)
    lr_scales = {parameter: group.lr_scale for group in model.get_parameter_groups() for parameter in group.parameters}
    assert {lr_scales[parameter] for parameter in model.shape_head.parameters()} == {4}
    assert {lr_scales[parameter] for parameter in model.pyramid.parameters()} == {1}


@pytest.mark.parametrize(("last_name", "keeps_size"), [("kite", True), ("wedge", False)])
def test_a_short_run_on_known_classes_keeps_the_input_size_of_strata_coco(shapes, monkeypatch, last_name, keeps_size):
    monkeypatch.setattr(planner, "measure_speed", lambda device_context: 1.0)
    dataset = open_dataset(shapes, map_classes=("circle=clock", "square=book", f"triangle={last_name}"))
    partitions = Partitions.from_dataset(dataset, "random")
    boxes = dataset.boxes.replace_boxes(4 * dataset.boxes.xyxy)
    partitions = replace(partitions, dataset=replace(partitions.dataset, sizes=4 * dataset.sizes, boxes=boxes))
    config = make_config("fast", {"time_limit": 30, "device": "cpu"})
    plan = planner.create_plan(partitions, config, {"flip"}, None, DeviceContext.from_config(config))
    assert (plan.config.img_size >= Checkpoint.load(BUNDLED_PATH).config.img_size) == keeps_size


@pytest.mark.parametrize(
    ("class_name", "flags", "expected"),
    [
        ("person", {}, "stretch"),
        ("person", {"task": "obb"}, "letterbox"),
        ("person", {"min_scale": 1.0}, "letterbox"),
        ("person", {"task": "obb", "resize": "stretch"}, "stretch"),
        ("pothole", {}, "letterbox"),
        ("pothole", {"keep_classes": True}, "stretch"),
    ],
)
def test_init_inherits_stretching_only_for_known_classes_and_compatible_flags(class_name, flags, expected):
    config, _ = resolve_config(ConfigRequest(None, {"init": "strata-coco", **flags}), [class_name])
    assert config.resize == expected


@pytest.mark.parametrize("initial_resize", ["stretch", "letterbox"])
def test_init_with_new_classes_plans_stretching_only_if_its_model_stretches(partitions, initial_resize):
    checkpoint = Checkpoint.load(BUNDLED_PATH)
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, resize=initial_resize))
    sizes = partitions.dataset.sizes.copy()
    sizes[::2, 0] *= 2
    partitions = replace(partitions, dataset=replace(partitions.dataset, sizes=sizes))
    config = make_config("fast", {"init": "run", "device": "cpu"})
    plan = planner.create_plan(partitions, config, {"flip"}, checkpoint, DeviceContext.from_config(config))
    assert plan.config.resize == initial_resize


def test_an_inherited_input_is_planned_again_for_new_classes_unless_it_was_a_flag(shapes, tmp_path):
    dataset = open_dataset(shapes, map_classes=("circle=clock", "square=book", "triangle=kite"))
    request = ConfigRequest(None, {"init": "strata-coco", **OPTIONS})
    checkpoint = create_initial_checkpoint(Partitions.from_dataset(dataset, "random"), request)
    assert checkpoint.config.resize == "stretch"
    checkpoint.save(tmp_path / "known.pt")
    config, fixed_options = resolve_config(ConfigRequest(None, {"init": str(tmp_path / "known.pt")}), ["pothole"])
    assert (config.resize, config.img_size) == ("letterbox", OPTIONS["img_size"])
    assert fixed_options & {"resize", "aspect", "img_size"} == {"img_size"}
