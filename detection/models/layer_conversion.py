"""Layer replacements for training on particular hardware."""

from typing import Any

import torch
from torch import Tensor, nn

from detection.models.freezing import FusedConvBatchNorm, find_large_depthwise_layers
from detection.models.winograd import WinogradConvolution
from detection.utils.errors import UserError

# With fewer channels or pixels, Winograd's transforms cost more than they save.
MIN_WINOGRAD_CHANNELS = 48
MIN_WINOGRAD_PIXELS = 256  # of a batch


class WinogradConv2d(nn.Conv2d):
    """A 3 × 3 convolution that uses Winograd's algorithm if the input is large enough."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.ndim != 4 or input.numel() // self.in_channels < max(MIN_WINOGRAD_PIXELS, self.out_channels):
            return super()._conv_forward(input, weight, bias)
        output = WinogradConvolution.apply(input, weight)
        return output if bias is None else output + bias[:, None, None]


class Fp32Gradients(nn.Sequential):
    """Runs a large depthwise convolution in fp32 if it needs gradients, which a CPU computes 4-60 times slower in bf16.

    The exception is the input gradient at stride 1, which is fast in bf16.
    """

    def forward(self, features: Tensor) -> Tensor:
        layer: Any = self[0]
        is_strided = getattr(layer, "convolution", layer).stride != (1, 1)
        is_trainable = any(parameter.requires_grad for parameter in layer.parameters())
        if not is_trainable and not (features.requires_grad and is_strided):
            return layer(features)
        with torch.autocast(features.device.type, enabled=False):
            return layer(features.float()).to(features.dtype)


def convert_slow_kernels_to_fp32(network: nn.Module) -> None:
    """Wrap each large depthwise convolution in `Fp32Gradients`, in place."""
    for name in find_large_depthwise_layers(network):
        parent_name = name.rpartition(".")[0]
        wrapped_name = parent_name if isinstance(network.get_submodule(parent_name), FusedConvBatchNorm) else name
        network.set_submodule(wrapped_name, Fp32Gradients(network.get_submodule(wrapped_name)))


def convert_to_winograd(network: nn.Module) -> None:
    """Make each wide, trainable 3 × 3 convolution a `WinogradConv2d`, in place. It suits only fp32 on a CPU."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.weight.requires_grad
            and (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
            and (layer.padding, layer.padding_mode) == ((1, 1), "zeros")
            and min(layer.in_channels, layer.out_channels) >= MIN_WINOGRAD_CHANNELS
        ):
            layer.__class__ = WinogradConv2d  # this keeps the layer's parameters and hooks


def synchronize_batch_norm(network: nn.Module, device: torch.device) -> None:
    """Replace each training-mode BatchNorm with a SyncBatchNorm that shares its weights and statistics, in place."""
    from timm.layers import convert_sync_batchnorm

    if device.type != "cuda":
        raise UserError(f"--sync-bn needs CUDA, but the device is {device.type}. Remove --sync-bn.")
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.BatchNorm2d) and layer.training:
            network.set_submodule(name, convert_sync_batchnorm(layer))
