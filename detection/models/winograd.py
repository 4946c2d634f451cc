"""A 3 × 3 convolution by Winograd's algorithm F(4 × 4, 3 × 3) (Lavin and Gray, 2016), for fp32 training on a CPU.

PyTorch's direct convolution already runs near a core's peak rate, so only less arithmetic makes it faster. This one
needs a quarter of the multiplications, plus its transforms. Its relative error is about 2e-6.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

KERNEL_SIDE = 3
OUTPUT_SIDE = 4  # of a tile
OVERLAP = KERNEL_SIDE - 1  # of neighboring input tiles
INPUT_SIDE = OUTPUT_SIDE + OVERLAP
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)  # and infinity; small magnitudes keep the rounding error low


class WinogradConvolution(torch.autograd.Function):
    """`F.conv2d(features, weight, padding=1)`, with a channels-last result."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        input_transform, kernel_transform, output_transform = _build_transforms()
        batch_size, in_channels, height, width = features.shape
        padded = _pad_to_tiles(features, border=1)
        tiles = padded.unfold(1, INPUT_SIDE, OUTPUT_SIDE).unfold(2, INPUT_SIDE, OUTPUT_SIDE)
        row_count, column_count = tiles.shape[1:3]
        tiles = _apply_transform(input_transform, tiles.permute(4, 5, 0, 1, 2, 3), in_channels)
        kernels = _apply_transform(kernel_transform, weight.permute(2, 3, 0, 1), in_channels)
        ctx.save_for_backward(tiles, kernels)
        outputs = _apply_transform(output_transform, tiles @ kernels.mT, len(weight))
        outputs = outputs.view(OUTPUT_SIDE, OUTPUT_SIDE, batch_size, row_count, column_count, -1)
        # Autograd forbids in-place operations on a view that a custom function returns.
        return _crop_tiles(outputs.permute(2, 3, 0, 4, 1, 5), 0, height, width).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        input_transform, kernel_transform, output_transform = _build_transforms()
        tiles, kernels = ctx.saved_tensors
        out_channels, in_channels = kernels.shape[1:]
        batch_size, _, height, width = gradients[0].shape
        padded = _pad_to_tiles(gradients[0], border=0).unflatten(2, (-1, OUTPUT_SIDE)).unflatten(1, (-1, OUTPUT_SIDE))
        product_gradients = _apply_transform(output_transform.T, padded.permute(2, 4, 0, 1, 3, 5), out_channels)
        weight_gradients = _apply_transform(kernel_transform.T, product_gradients.mT @ tiles, in_channels)
        tile_gradients = _apply_transform(input_transform.T, product_gradients @ kernels, in_channels)
        tile_gradients = tile_gradients.view(INPUT_SIDE, INPUT_SIDE, batch_size, padded.shape[1], -1, in_channels)
        return (
            _crop_tiles(_add_overlaps(tile_gradients.permute(2, 3, 0, 4, 1, 5)), 1, height, width),
            weight_gradients.unflatten(0, (KERNEL_SIDE, KERNEL_SIDE)).permute(2, 3, 0, 1),
        )


def _pad_to_tiles(features: Tensor, border: int) -> Tensor:
    """Pad H and W with zeros to multiples of OUTPUT_SIDE, plus `border` all round. Return batch × H × W × channels."""
    height, width = features.shape[2:]
    padding = (0, 0, border, border + -width % OUTPUT_SIDE, border, border + -height % OUTPUT_SIDE)
    features = features.permute(0, 2, 3, 1)
    return F.pad(features, padding) if any(padding) else features


def _crop_tiles(tiles: Tensor, border: int, height: int, width: int) -> Tensor:
    """Undo `_pad_to_tiles` for `tiles` of batch × tile rows × side × tile columns × side × channels."""
    features = tiles.flatten(3, 4).flatten(1, 2)
    return features[:, border : border + height, border : border + width].contiguous().permute(0, 3, 1, 2)


def _add_overlaps(tiles: Tensor) -> Tensor:
    """Sum overlapping tiles of INPUT_SIDE into adjacent ones of OUTPUT_SIDE. Both have the layout of `_crop_tiles`."""
    batch_size, row_count, _, column_count, _, channel_count = tiles.shape
    sums = tiles.new_zeros(batch_size, row_count + 1, OUTPUT_SIDE, column_count + 1, OUTPUT_SIDE, channel_count)
    sums[:, :-1, :, :-1] = tiles[:, :, :OUTPUT_SIDE, :, :OUTPUT_SIDE]
    sums[:, 1:, :OVERLAP, :-1].add_(tiles[:, :, OUTPUT_SIDE:, :, :OUTPUT_SIDE])
    sums[:, :-1, :, 1:, :OVERLAP].add_(tiles[:, :, :OUTPUT_SIDE, :, OUTPUT_SIDE:])
    sums[:, 1:, :OVERLAP, 1:, :OVERLAP].add_(tiles[:, :, OUTPUT_SIDE:, :, OUTPUT_SIDE:])
    return sums


def _apply_transform(transform: Tensor, values: Tensor, channel_count: int) -> Tensor:
    """Transform the leading positions of `values`, and return positions × rest × `channel_count`."""
    return (transform @ values.reshape(transform.shape[1], -1)).view(len(transform), -1, channel_count)


@cache
def _build_transforms() -> tuple[Tensor, ...]:
    """Return the input, kernel and output transforms, each as one matrix that acts on a flattened tile."""
    transforms = (
        _build_vandermonde(INPUT_SIDE).inverse().T,
        _build_vandermonde(KERNEL_SIDE),
        _build_vandermonde(OUTPUT_SIDE).T,
    )
    return tuple(torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in transforms)


def _build_vandermonde(coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at the interpolation points."""
    points = torch.tensor(INTERPOLATION_POINTS, dtype=torch.float64)
    at_infinity = torch.eye(coefficient_count, dtype=torch.float64)[-1:]
    return torch.cat([torch.vander(points, coefficient_count, increasing=True), at_infinity])
