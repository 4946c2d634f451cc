import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from detection.config import make_config
from detection.models.backbones import build_backbone
from detection.utils.errors import UserError

# Darknet-19 as the paper lists it. Within a stage, 3×3 and 1×1 kernels alternate; max pooling separates the stages.
STAGES = [[32], [64], [128, 64, 128], [256, 128, 256], [512, 256, 512, 256, 512], [1024, 512, 1024, 512, 1024]]
OLD_HEADER = struct.pack("<4i", 0, 1, 0, 7)
NEW_HEADER = struct.pack("<3iq", 0, 2, 0, 7)
CLASSIFIER = bytes(4 * 1_025_000)

pytestmark = pytest.mark.slow


def make_random_layers():
    """Return each layer's biases, scales, means, variances and kernels. Small variances make the epsilon matter."""
    rng = np.random.default_rng(0)
    channels = 3
    layers = []
    for stage in STAGES:
        for index, filters in enumerate(stage):
            kernel_size = 1 if index % 2 else 3
            kernels = (
                rng.standard_normal((filters, channels, kernel_size, kernel_size), np.float32)
                * 0.014
                / (kernel_size * channels**0.5)
            )
            biases, scales, means, variances = rng.uniform(0.5, 1.5, (4, filters)) * [[0.1], [1], [1e-3], [1e-4]]
            layers.append([np.float32(part) for part in (biases, scales, means, variances, kernels)])
            channels = filters
    return layers


@pytest.fixture(scope="module")
def layers():
    return make_random_layers()


@pytest.fixture(scope="module")
def weight_bytes(layers):
    return b"".join(part.tobytes() for layer in layers for part in layer)


def load_backbone_from_bytes(path, content):
    path.write_bytes(content)
    try:
        return build_backbone("darknet19", make_config(None, {"backbone_weights": path}), True).eval()
    finally:
        path.unlink()


@pytest.mark.parametrize(("header", "tail"), [(OLD_HEADER, b""), (NEW_HEADER, CLASSIFIER)], ids=["conv.23", "weights"])
@torch.no_grad()
def test_features_match_darknet_after_a_state_dict_round_trip(header, tail, layers, weight_bytes, tmp_path):
    images = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = images / 255
    layer_iterator = iter(layers)
    for index, stage in enumerate(STAGES):
        expected = F.max_pool2d(expected, 2) if index else expected
        for _ in stage:
            *statistics, kernels = map(torch.from_numpy, next(layer_iterator))
            bias, scale, mean, variance = (values[:, None, None] for values in statistics)
            expected = (F.conv2d(expected, kernels, padding="same") - mean) / (variance + 1e-6).sqrt()
            expected = F.leaky_relu(expected * scale + bias, 0.1)
    restored = build_backbone("darknet19", make_config(None, {})).eval()
    restored.load_state_dict(load_backbone_from_bytes(tmp_path / "file", header + weight_bytes + tail).state_dict())
    assert expected.std() > 0.1
    torch.testing.assert_close(restored(images, (32,))[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (lambda weight_bytes: OLD_HEADER + weight_bytes[:-4], "has 79,327,116 bytes, but Darknet-19 has 79,327,120"),
        (lambda weight_bytes: NEW_HEADER + weight_bytes + bytes(4), "to another network"),
        (lambda weight_bytes: OLD_HEADER + weight_bytes[:-4] + struct.pack("<f", np.nan), "corrupt"),
        (lambda weight_bytes: b"<html>Not found</html>", "does not contain weights for darknet19"),
    ],
    ids=["short", "long", "corrupt", "html"],
)
def test_an_invalid_file_is_rejected_by_name(corrupt_weights, message, weight_bytes, tmp_path):
    with pytest.raises(UserError, match=rf"mine\.weights.*{message}"):
        load_backbone_from_bytes(tmp_path / "mine.weights", corrupt_weights(weight_bytes))
