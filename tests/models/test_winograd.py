"""The Winograd convolution, against PyTorch's direct one."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from detection.models.layer_conversion import WinogradConv2d, convert_to_winograd
from detection.models.winograd import WinogradConvolution


@pytest.mark.parametrize("seed", range(20))
def test_the_output_and_the_gradients_match_the_direct_convolution(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch_size, in_channels, out_channels = (rng.randint(1, 5) for _ in range(3))
    height, width = rng.randint(1, 13), rng.randint(1, 13)
    memory_format = rng.choice([torch.contiguous_format, torch.channels_last])
    features = torch.randn(batch_size, in_channels, height, width).to(memory_format=memory_format).requires_grad_()
    weight = torch.randn(out_channels, in_channels, 3, 3).to(memory_format=memory_format).requires_grad_()
    output_gradient = torch.randn(batch_size, out_channels, height, width)
    actual, expected = (
        (output, *torch.autograd.grad(output, (features, weight), output_gradient))
        for output in (WinogradConvolution.apply(features, weight), F.conv2d(features, weight, padding=1))
    )
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_only_suitable_layers_are_converted_and_the_network_trains_the_same():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 48, 3, padding=1),
        nn.Conv2d(48, 48, 3, padding=1),
        nn.SiLU(inplace=True),
        nn.Conv2d(48, 48, 3, padding=1, bias=False),
        nn.SiLU(inplace=True),
        nn.Conv2d(48, 48, 3, padding=2, dilation=2),
        nn.Conv2d(48, 48, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(48, 48, 3, padding=1, groups=2),
        nn.Conv2d(48, 48, 3, padding=1, stride=2),
    )
    converted = copy.deepcopy(network)
    convert_to_winograd(converted)
    assert [index for index, layer in enumerate(converted) if isinstance(layer, WinogradConv2d)] == [1, 3]
    images = torch.randn(2, 3, 16, 12)
    actual, expected = (
        torch.autograd.grad(model(images).square().sum(), list(model.parameters())) for model in (converted, network)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
