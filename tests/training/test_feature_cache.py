"""--cache-features gives the batches and the predictions of the backbone itself."""

from dataclasses import replace

import pytest
import timm
import torch

from detection.data import read_dataset
from detection.inference.torch_network import build_predictor
from detection.partitions.partitions import Partitions
from detection.runtime.device import DeviceContext
from detection.training import feature_cache
from detection.training.batches import TrainingBatches
from detection.training.configuration import ConfigRequest
from detection.training.feature_cache import FeatureCache
from detection.training.start import build_initial_model
from detection.utils.errors import UserError


@pytest.fixture
def frozen_setup(shapes, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    options = {"backbone_weights": str(tmp_path / "weights.pt"), "freeze_backbone": True, "device": "cpu"}
    dataset = read_dataset(shapes)
    no_augmentation = {"zoom": 1, "shift": 0, "colour": 0, "aspect": 1.5, "precision": "fp32"}
    model, _ = build_initial_model(
        Partitions.from_dataset(dataset, "random"), ConfigRequest("yolov2-demo", options | no_augmentation)
    )
    return dataset, model.eval(), model.config, DeviceContext.from_config(model.config)


@pytest.mark.parametrize("flip", [0, 1])
def test_cached_batches_equal_uncached_ones(frozen_setup, flip):
    dataset, model, config, device_context = frozen_setup
    batches = TrainingBatches(dataset, replace(config, flip=flip))
    cache = FeatureCache(model, dataset, device_context, with_flips=True)
    cached, _ = list(cache.iter_batches(batches, range(4)))[3]
    uncached, _ = batches.load_batch(3)
    torch.testing.assert_close(cached[1:3], uncached[1:3])
    for actual, expected in zip(cache(cached.images, ()), model.backbone(uncached.images, (32, 16)), strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


def test_cached_predictions_equal_uncached_ones(frozen_setup):
    dataset, model, _, device_context = frozen_setup
    cached = (
        FeatureCache(model, dataset, device_context)
        .build_predictor(model, device_context)
        .predict_dataset(dataset)
        .boxes
    )
    uncached = build_predictor(model, device_context).predict_dataset(dataset).boxes
    assert cached.scores[cached.offsets[:-1]] == pytest.approx(uncached.scores[uncached.offsets[:-1]], rel=1e-3)


def test_a_cache_above_the_size_limit_is_rejected(frozen_setup, monkeypatch):
    dataset, model, _, device_context = frozen_setup
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 1000)
    with pytest.raises(UserError, match="remove --cache-features"):
        FeatureCache(model, dataset, device_context)
