"""The sampling of training images, sample sizes and validation subsets."""

from dataclasses import replace

import numpy as np
import pytest

import detection
from detection.api.train import create_partitions
from detection.config import make_config
from detection.data import Instances, read_dataset
from detection.training.batches import TrainingBatches, compute_progressive_side
from detection.training.configuration import ConfigRequest
from detection.training.sampler import ImageSampler, compute_balancing_weights, select_stratified_subset
from detection.training.start import create_initial_checkpoint

SMALL_MODEL = {"backbone": "test_resnet", "pretrained_backbone": False, "neck_width": 16, "img_size": 64}


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_bounds_the_background_and_repeats_the_other_images_evenly(seed):
    rng = np.random.default_rng(seed)
    has_objects = np.append(rng.random(rng.integers(5, 300)) < rng.random(), True)
    max_background = rng.random()
    sampler = ImageSampler(has_objects, max_background, [seed])
    counts = np.bincount(sampler.get_order(3), minlength=len(has_objects))
    assert counts.sum() == len(has_objects)
    assert counts[~has_objects].sum() == min((~has_objects).sum(), int(max_background * len(has_objects)))
    assert counts[has_objects].min() >= max(1, counts[has_objects].max() - 1)
    assert np.array_equal(sampler.get_order(3), ImageSampler(has_objects, max_background, [seed]).get_order(3))


def test_the_plan_bounds_the_background_of_a_mostly_empty_dataset(shapes):
    dataset = read_dataset(shapes)
    dataset = replace(dataset, boxes=dataset.boxes[dataset.boxes.image_indices % 8 == 0])
    request = ConfigRequest("fast", SMALL_MODEL | {"mosaic": 0})
    partitions = create_partitions(dataset, request)
    batches = TrainingBatches(partitions.train, create_initial_checkpoint(partitions, request).config)
    has_targets = [(batches.load_batch(index)[0].labels >= 0).any(1).numpy() for index in range(9)]
    assert np.mean(has_targets) > 0.65


def test_a_validation_subset_keeps_a_rare_class_in_proportion(shapes):
    dataset = read_dataset(shapes)
    labels = np.isin(np.arange(40), [1, 2, 3, 5]).astype(int)
    dataset = replace(dataset, boxes=Instances.from_rows(40, np.arange(40), np.tile([0, 0, 9, 9], (40, 1)), labels))
    assert np.bincount(labels[select_stratified_subset(dataset, 10)]).tolist() == [9, 1]


@pytest.mark.parametrize(("foreground_count", "expected_count"), [(0, 0), (4, 4), (12, 6), (40, 8)])
def test_a_validation_subset_prefers_images_with_objects(shapes, foreground_count, expected_count):
    dataset = read_dataset(shapes)
    dataset = replace(dataset, boxes=dataset.boxes[dataset.boxes.image_indices < foreground_count])
    indices = select_stratified_subset(dataset, 8)
    assert (len(set(indices)), (indices < foreground_count).sum()) == (8, expected_count)


@pytest.mark.slow
def test_a_run_that_validates_epochs_on_a_subset_reports_on_all_images(shapes, minimal_options, tmp_path):
    run = detection.train(shapes, out=tmp_path / "run", **minimal_options | {"epochs": 2, "val_images": 2})
    metrics = detection.evaluate(shapes, checkpoint=run.folder, partition="val")
    assert run.scores["images"] == metrics["images"] > 2
    assert run.scores["coco_ap"] == pytest.approx(metrics["coco_ap"])


@pytest.mark.parametrize("full_side", [96, 352, 640, 1280])
def test_progressive_resizing_uses_at_most_four_sizes(full_side):
    sides = [compute_progressive_side(full_side, 0.55, progress) for progress in np.linspace(0, 1, 200)]
    assert len(set(sides)) <= 4
    assert sides == sorted(sides)
    assert (sides[0], sides[150]) == (pytest.approx(0.55 * full_side, abs=16), full_side)


def test_targets_are_padded_to_at_most_two_capacities(shapes):
    batches = TrainingBatches(read_dataset(shapes), make_config("fast", SMALL_MODEL | {"mosaic": 0.5, "batch_size": 2}))
    assert len({batches.load_batch(index)[0].labels.shape for index in range(60)}) <= 2


def test_a_planned_run_has_at_most_eight_step_shapes(shapes):
    request = ConfigRequest("fast", SMALL_MODEL | {"img_size": 320, "start_scale": 0.5, "batch_size": 2})
    partitions = create_partitions(read_dataset(shapes), request)
    batches = TrainingBatches(partitions.train, create_initial_checkpoint(partitions, request).config)
    loaded_batches = (batches.load_batch(index, progress=index / 60)[0] for index in range(60))
    assert 4 < len({tuple(tensor.shape for tensor in batch) for batch in loaded_batches}) <= 8


@pytest.mark.parametrize("seed", range(10))
def test_a_weighted_pass_holds_each_image_in_proportion_to_its_weight(seed):
    rng = np.random.default_rng(seed)
    has_objects = np.append(rng.random(200) < 0.8, True)
    weights = rng.uniform(0.1, 5, 201) * has_objects
    counts = np.bincount(ImageSampler(has_objects, 1.0, [seed], weights).get_order(2), minlength=201)
    expected_counts = np.where(has_objects, weights / weights.sum() * has_objects.sum(), 1)
    assert np.abs(counts - expected_counts).max() < 1


@pytest.mark.parametrize(("rare_count", "exponent", "expected_ratio"), [(30, 1, 9), (30, 0.5, 3), (1, 1, 30)])
def test_balancing_weights_follow_image_counts_up_to_a_bound(rare_count, exponent, expected_ratio):
    image_indices = np.append(np.zeros(50, int), np.arange(300))  # image 0 has 51 objects of the rare class
    labels = (image_indices < rare_count).astype(int)
    objects = Instances.from_rows(301, image_indices, np.tile([0, 0, 9, 9], (350, 1)), labels)
    weights = compute_balancing_weights(objects, exponent)
    assert weights[0] / weights[299] == pytest.approx(expected_ratio)
    assert weights[300] == 0


@pytest.mark.parametrize(("period", "expected_exponent"), [(2, 0), (10, 0.5)])
def test_the_plan_oversamples_only_a_rare_class(shapes, period, expected_exponent):
    dataset = read_dataset(shapes)
    labels = (np.arange(40) % period == 0).astype(int)
    dataset = replace(dataset, boxes=Instances.from_rows(40, np.arange(40), np.tile([4, 4, 30, 30], (40, 1)), labels))
    request = ConfigRequest("fast", SMALL_MODEL | {"mosaic": 0})
    partitions = create_partitions(dataset, request)
    config = create_initial_checkpoint(partitions, request).config
    assert config.balance_classes == expected_exponent
    batches = TrainingBatches(partitions.train, config)
    sampled_labels = np.concatenate([batches.load_batch(index)[0].labels[:, 0] for index in range(16)])
    expected_fraction = 0.25 if expected_exponent else 0.5  # a ninth as many images, at three times the weight
    assert sampled_labels[sampled_labels >= 0].mean() == pytest.approx(expected_fraction, abs=0.07)
