"""The rules by which a run of the default detector chooses its options."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml

from detection.api.train import create_partitions
from detection.config import make_config
from detection.config.recipes import merge_options
from detection.data import Dataset, Instances, read_dataset
from detection.models.freezing import apply_freezing
from detection.models.planning import Plan, compute_object_sizes
from detection.partitions.partitions import Partitions
from detection.training.autoconfig.cost_model import LARGE_BACKBONE, SMALL_BACKBONE
from detection.training.autoconfig.object_counts import raise_max_detections
from detection.training.autoconfig.planner import plan_default_detector
from detection.training.configuration import ConfigRequest
from detection.training.schedule import MAX_EPOCHS, compute_epoch_count
from detection.training.start import build_initial_model
from detection.transforms.geometry import ResizePolicy


def make_dataset(image_size, object_size, image_count, objects_per_image):
    """Return a dataset of random boxes of about `object_size`. Its image files do not exist."""
    rng = np.random.default_rng(0)
    rows = np.arange(image_count * objects_per_image)
    box_sizes = np.minimum(rng.uniform(0.7, 1.3, (len(rows), 1)) * object_size, image_size)
    top_left = rng.random((len(rows), 2)) * (image_size - box_sizes)
    xyxy = np.hstack([top_left, top_left + box_sizes])
    boxes = Instances.from_rows(image_count, rows // objects_per_image, xyxy, rows % 2)
    files = np.array([f"{index}.png" for index in range(image_count)])
    sizes = np.tile(image_size, (image_count, 1))
    return Dataset(Path(), "coco", ("a", "b"), ("a", "b"), np.arange(image_count), files, sizes, boxes)


def make_plan(image_size, object_size, image_count=400, objects_per_image=5, recipe="fast", speed=1, **flags):
    dataset = make_dataset(image_size, object_size, image_count, objects_per_image)
    options = merge_options(recipe, {"time_limit": 450} | flags)
    plan = Plan(dataset, image_count // 4, make_config(options, {}), set(options), 1000 * image_count, speed)
    plan_default_detector(plan)
    raise_max_detections(plan)
    assert all(getattr(plan.config, name) == value for name, value in options.items())
    return plan


def plan_for_image_sizes(image_sizes, object_side, flags):
    dataset = make_dataset(np.min(image_sizes, 0), (object_side, object_side), 300, 5)
    dataset = replace(dataset, sizes=np.tile(image_sizes, (300 // len(image_sizes), 1)))
    options = merge_options("fast", {"time_limit": 450} | flags)
    plan = Plan(dataset, 75, make_config(options, {}), set(options), 300_000, 1)
    plan_default_detector(plan)
    return plan.config


def compute_median_object_size(plan):
    object_sizes, _ = compute_object_sizes(plan.training, plan.config)
    return np.median(object_sizes, 0)


def count_tiles(config, image_size):
    return len(ResizePolicy.from_config(config).list_transforms(image_size))


def test_tiny_objects_in_full_hd_keep_their_resolution_in_small_crops_with_a_fine_level():
    plan = make_plan((1920, 1080), (8, 8))
    config = plan.config
    assert compute_median_object_size(plan) == pytest.approx(8, abs=0.5)
    assert (config.input_size, config.finest_stride, config.start_scale) == ((1920, 1088), 4, 1)
    assert max(config.sample_size) <= 256
    assert count_tiles(config, (1920, 1080)) == 1


def test_the_step_estimate_counts_the_fixed_cost_of_small_crops():
    plan = make_plan((1920, 1080), (16, 16), time_limit=450, speed=1.41)
    assert max(plan.config.sample_size) <= 224
    assert plan.config.batch_size == 8  # by pixels alone, the run would seem long enough for 16


def test_the_img_size_line_states_the_rule_and_the_measured_object_size():
    plan = make_plan((1280, 960), (250, 250))
    (line,) = (reason for reason in plan.reasons if reason.startswith("--img-size"))
    assert "the compute budget allows about" in line
    assert f"{compute_median_object_size(plan)[0]:.0f} px (median)" in line


def test_a_huge_image_is_tiled_unless_its_objects_are_large():
    plan = make_plan((8000, 6000), (20, 20))
    assert compute_median_object_size(plan).min() >= 10
    assert np.prod(plan.config.input_size) < 2.3e6
    assert plan.config.crops_per_image == 4
    assert count_tiles(plan.config, (8000, 6000)) > 4
    config = make_plan((8000, 6000), (2000, 2000)).config
    assert (config.min_scale, count_tiles(config, (8000, 6000))) == (0, 1)


def test_a_tall_image_gets_a_tall_input_and_crops_that_contain_its_wide_objects():
    plan = make_plan((1000, 2800), (800, 30))
    width, height = plan.config.input_size
    assert height > 2 * width
    assert compute_median_object_size(plan)[0] <= plan.config.sample_size[0]


def test_a_larger_budget_raises_the_input_size_and_then_the_backbone_size():
    short, long = (make_plan((1280, 960), (250, 250), recipe="accurate", time_limit=limit) for limit in (100, 2000))
    assert short.config.img_size < long.config.img_size
    assert short.config.backbone == long.config.backbone == SMALL_BACKBONE
    for recipe, backbone in (("accurate", LARGE_BACKBONE), ("fast", SMALL_BACKBONE)):
        assert make_plan((1280, 960), (250, 250), recipe=recipe, speed=80).config.backbone == backbone


@pytest.mark.parametrize(
    ("image_sizes", "object_side", "flags", "expected"),
    [
        ([(600, 400), (600, 400), (400, 400)], 90, {}, ("stretch", 1.31)),
        ([(600, 400), (600, 400), (400, 600)], 90, {}, ("stretch", 1.14)),
        ([(600, 400)], 90, {}, ("letterbox", 1.5)),
        ([(1600, 400), (400, 400)], 90, {}, ("letterbox", 1)),
        ([(1800, 1200), (1200, 1200)], 14, {}, ("letterbox", 1)),
        ([(600, 400), (400, 400)], 90, {"pretrained": False}, ("letterbox", 1)),
        ([(600, 400), (400, 400)], 90, {"img_size": 640}, ("letterbox", 1)),
        ([(600, 400), (400, 400)], 90, {"img_size": 384}, ("stretch", 1.22)),
        ([(600, 400), (400, 400)], 90, {"resize": "letterbox"}, ("letterbox", 1)),
    ],
)
def test_only_images_of_mixed_aspect_ratios_are_stretched(image_sizes, object_side, flags, expected):
    config = plan_for_image_sizes(image_sizes, object_side, flags)
    assert (config.resize, config.aspect) == expected


def test_passing_the_planned_stretch_as_a_flag_gives_the_same_plan():
    planned, given = (
        plan_for_image_sizes([(600, 400), (400, 400)], 90, flags) for flags in ({}, {"resize": "stretch"})
    )
    assert planned == given
    assert planned.start_scale < 1


def test_stretch_upscales_small_images_no_more_than_letterbox():
    stretch, letterbox = (make_plan((96, 80), (30, 30), resize=resize).config for resize in ("stretch", "letterbox"))
    assert stretch.img_size == letterbox.img_size <= 1.5 * 96


@pytest.mark.parametrize(
    ("image_side", "objects_per_image", "expected"),
    [(2000, 20, 300), (2000, 1000, 1500), (300, 20, 100), (300, 60, 300)],
)
def test_max_detections_follows_the_object_count(image_side, objects_per_image, expected):
    assert make_plan((image_side, image_side), (30, 30), 8, objects_per_image).config.max_detections == expected


@pytest.mark.parametrize("seed", range(30))
def test_a_random_dataset_gets_a_valid_bounded_plan_that_flags_override(seed):
    rng = np.random.default_rng(seed)
    image_size = np.exp(rng.uniform(3, 9, 2)).astype(int)
    object_size = image_size * np.exp(rng.uniform(-5, 0, 2))
    flags = [{}, {"img_size": 640}, {"batch_size": 3, "lr": 0.1}, {"resize": "stretch"}, {"epochs": 2}][seed % 5]
    config = make_plan(image_size, object_size, int(rng.integers(4, 500)), **flags).config
    assert make_config(yaml.safe_load(yaml.safe_dump(vars(config))), {}) == config
    assert "img_size" in flags or np.prod(config.sample_size) < 700**2


@pytest.mark.slow
def test_epochs_and_epoch_repeats_give_the_same_plan(shapes, monkeypatch):
    monkeypatch.setattr("detection.training.autoconfig.planner.measure_speed", lambda _: 1.0)
    partitions = Partitions.from_dataset(read_dataset(shapes), "random")
    flags = {
        "backbone": "test_efficientnet",
        "pretrained_backbone": False,
        "device": "cpu",
        "flip": 0,
        "time_limit": 60,
    }
    _, by_epochs = build_initial_model(partitions, ConfigRequest("fast", flags | {"epochs": 50, "epoch_repeats": 1}))
    _, by_repeats = build_initial_model(partitions, ConfigRequest("fast", flags | {"epochs": 1, "epoch_repeats": 50}))
    assert by_epochs.reasons == by_repeats.reasons


@pytest.mark.parametrize(("options", "frozen_count"), [({}, 2), ({"freeze_until": 8}, 3)])
def test_a_transformer_is_frozen_by_block(shapes, tmp_path, options, frozen_count):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    request = ConfigRequest("fast", {"backbone": "test_vit", "backbone_weights": str(tmp_path / "vit.pt"), **options})
    model, plan = build_initial_model(create_partitions(read_dataset(shapes), request), request)
    transformer = apply_freezing(model).backbone.body.model
    is_trainable = [block.attn.qkv.weight.requires_grad for block in transformer.blocks]
    assert (model.config.vit_adapter, model.config.layer_decay) == (True, 0.8)
    assert is_trainable == [False] * frozen_count + [True] * (6 - frozen_count)
    assert not transformer.patch_embed.proj.weight.requires_grad
    assert any(reason.startswith(f"--freeze-blocks {frozen_count}:") for reason in plan.reasons)
    assert not any(reason.startswith("--freeze-until") for reason in plan.reasons)


def test_resolution_and_batch_size_follow_the_speed_of_the_device():
    slow, medium, fast = (make_plan((1280, 960), (250, 250), speed=speed).config for speed in (0.1, 1, 10))
    assert slow.img_size < medium.img_size < fast.img_size
    assert slow.batch_size < fast.batch_size
    assert slow.lr > fast.lr


@pytest.mark.parametrize(("image_count", "expected"), [(400, 64), (40, 16)])
def test_eight_ranks_get_eight_images_each_if_the_dataset_allows(monkeypatch, image_count, expected):
    monkeypatch.setattr("detection.utils.distributed.get_world_size", lambda: 8)
    assert make_plan((640, 480), (100, 100), image_count, speed=8 * 80, time_limit=60).config.batch_size == expected


@pytest.mark.parametrize("image_count", [40, 465])
def test_a_default_gpu_run_on_a_small_dataset_validates_seldom_and_keeps_its_length(image_count):
    dataset = make_dataset((640, 640), (100, 100), image_count, 5)
    plan = Plan(dataset, image_count // 4, make_config("accurate", {}), set(), MAX_EPOCHS * image_count, speed=80)
    plan_default_detector(plan)
    epoch_count = compute_epoch_count(plan.config, image_count)
    assert 10 <= epoch_count <= 20
    assert epoch_count * plan.config.epoch_repeats == pytest.approx(MAX_EPOCHS, rel=0.05)
