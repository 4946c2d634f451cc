"""Training batches, their augmentation and their loader."""

import shutil

import numpy as np
import pytest
import torch

from detection.config import Config
from detection.data import read_dataset
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.loader import load_batches
from detection.utils.errors import UserError

NO_AUGMENTATION = {"flip": 0, "zoom": 1, "shift": 0, "colour": 0}


def load_first_batches(batches, batch_count, workers):
    device_context = DeviceContext(torch.device("cpu"), "fp32", workers)
    requests = ((index, 0.0) for index in range(batch_count))
    return [batch for batch, _ in load_batches(batches, requests, device_context)]


def shift_brightness(image, boxes, labels, rng):
    return image // 2 + rng.integers(100, dtype=np.uint8), boxes, labels


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("transform", [None, shift_brightness])
def test_a_sample_depends_on_its_position_alone(shapes, transform):
    def load_images(batch_size, workers, seed=0):
        config = Config(img_size=96, aspect=1.5, batch_size=batch_size, mosaic=0.5, seed=seed)
        batches = TrainingBatches(read_dataset(shapes), config, transform)
        return torch.cat(
            [batch.images for batch in load_first_batches(batches, 2 * batches.batches_per_epoch, workers)]
        )

    reference = load_images(8, 0)
    assert (reference.dtype, reference.shape) == (torch.uint8, (80, 3, 64, 96))
    assert torch.equal(reference, load_images(4, 2))
    assert not torch.equal(reference[:40], reference[40:])
    assert not torch.equal(reference, load_images(8, 0, seed=1))


def test_multi_scale_varies_a_crop_by_a_fraction_of_the_crop_size(shapes):
    batches = TrainingBatches(
        read_dataset(shapes), Config(img_size=1920, crop_size=128, multi_scale=0.25, batch_size=1)
    )
    assert {batches.load_batch(index)[0].images.shape[3] for index in range(20)} == {96, 128, 160}


def test_a_transform_receives_and_returns_boxes_in_pixels(shapes):
    dataset = read_dataset(shapes).select_images(np.arange(1))
    received = []

    def crop_left_half(image, boxes, labels, rng):
        received.append((image.shape, boxes))
        return image[:, :80], [[20, 32, 60, 96], [90, 0, 100, 10]], [2.0, 1.0]

    batch, _ = TrainingBatches(dataset, Config(img_size=64, **NO_AUGMENTATION), crop_left_half).load_batch(0)
    assert received[0][0] == (128, 160, 3)
    np.testing.assert_allclose(received[0][1], dataset.boxes.xyxy)
    is_object = batch.labels >= 0
    assert (batch.boxes[is_object].tolist(), batch.labels[is_object].tolist()) == ([[16, 16, 48, 48]], [2])


@pytest.mark.parametrize(
    "transform",
    [
        lambda image, boxes, labels, rng: image,
        lambda image, boxes, labels, rng: (image / 255, boxes, labels),
        lambda image, boxes, labels, rng: (image, boxes[1:], labels),
        lambda image, boxes, labels, rng: (image, boxes, labels + 3),
    ],
)
def test_a_transform_that_returns_an_invalid_result_is_rejected(shapes, transform):
    with pytest.raises(UserError, match=r"transform must return.*synthetic_"):
        TrainingBatches(read_dataset(shapes), Config(img_size=64), transform).load_batch(0)


def test_a_corrupt_image_is_skipped_and_reported_but_a_missing_dataset_stops_the_run(shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data")
    dataset = read_dataset(tmp_path / "data").select_images(np.arange(8))
    batches = TrainingBatches(dataset, Config(img_size=64, zoom=1, shift=0))
    dataset.get_image_path(3).write_bytes(b"\xff\xd8 no image \xff\xd9")
    batch, undecodable_paths = batches.load_batch(0)
    assert undecodable_paths == [str(dataset.get_image_path(3))]
    assert (batch.labels >= 0).sum() == len(dataset.boxes) - dataset.boxes.counts_per_image[3]
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UserError, match="still accessible"):
        load_first_batches(TrainingBatches(dataset, batches.config), 1, workers=1)


def test_crops_that_share_an_image_decode_it_once_at_any_batch_size(shapes, monkeypatch):
    dataset = read_dataset(shapes)
    decoded_indices = []
    load_image = type(dataset).load_image
    monkeypatch.setattr(
        type(dataset), "load_image", lambda *arguments: decoded_indices.append(arguments[1]) or load_image(*arguments)
    )
    options = {"img_size": 160, "crop_size": 96, "mosaic": 0.5, "crops_per_image": 4}
    (full_batch,) = load_first_batches(TrainingBatches(dataset, Config(**options, batch_size=12)), 1, 0)
    assert len(decoded_indices) == len(set(decoded_indices)) == 3
    halves = load_first_batches(TrainingBatches(dataset, Config(**options, batch_size=6)), 2, 0)
    assert torch.equal(full_batch.images, torch.cat([half.images for half in halves]))
    assert not torch.equal(full_batch.images[0], full_batch.images[1])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("cache_capacity", "expected_counts"), [(40, range(40, 41)), (10, range(10, 13)), (1, range(1))]
)
def test_workers_share_the_images_that_fit_in_memory_and_give_the_same_batches(
    shapes, monkeypatch, cache_capacity, expected_counts
):
    monkeypatch.setattr("detection.training.batches.CACHE_BYTES", cache_capacity * 160 * 128 * 3)
    dataset = read_dataset(shapes)
    config = Config(img_size=128, batch_size=8, mosaic=0.5)
    batches = TrainingBatches(dataset, config)
    batches.fill_cache(thread_count=2)
    actual = load_first_batches(batches, 5, workers=2)
    expected = load_first_batches(TrainingBatches(dataset, config), 5, workers=0)
    assert len(batches.image_cache) in expected_counts
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
