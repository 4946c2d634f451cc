"""Loading of Darknet-19 from Darknet's binary weights format."""

import struct
from pathlib import Path

import numpy as np
import torch
from torch import nn

from detection.utils.errors import UserError

DARKNET_BN_EPSILON = 1e-6
CLASSIFIER_PARAMETER_COUNT = 1000 * (1 + 1024)  # at the end of darknet19_448.weights; .conv.23 omits them
WEIGHTS_HINT = "Pass darknet19_448.weights, darknet19_448.conv.23, or a PyTorch state_dict of Holocron's Darknet-19."


def read_header_length(path: Path) -> int | None:
    """Return the header length in bytes, or None if `path` is not in Darknet's format.

    The header has three version numbers and an image count, which is 64-bit from version 0.2 on.
    """
    with path.open("rb") as file:
        major, minor, revision = struct.unpack("<3I", file.read(12).ljust(12, b"\xff"))
    if max(major, minor, revision) >= 1000:
        return None
    return 20 if 10 * major + minor >= 2 else 16


@torch.no_grad()
def load_darknet_file(path: Path, header_length: int, features: nn.Module) -> None:
    """Copy the file's weights into `features`. The format has no names, so only its length identifies the network."""
    convolutions = [layer for layer in features.modules() if isinstance(layer, nn.Conv2d)]
    norms: list = [layer for layer in features.modules() if isinstance(layer, nn.BatchNorm2d)]
    tensors = [
        tensor
        for convolution, norm in zip(convolutions, norms, strict=True)
        for tensor in (norm.bias, norm.weight, norm.running_mean, norm.running_var, convolution.weight)
    ]
    element_counts = [tensor.numel() for tensor in tensors]
    expected_length = header_length + 4 * sum(element_counts)
    length_with_classifier = expected_length + 4 * CLASSIFIER_PARAMETER_COUNT
    file_length = path.stat().st_size
    if file_length not in (expected_length, length_with_classifier):
        raise UserError(
            f"{path} has {file_length:,} bytes, but Darknet-19 has {expected_length:,}, or {length_with_classifier:,} "
            f"with its classifier. The file is truncated, or belongs to another network. {WEIGHTS_HINT}"
        )
    values = torch.from_numpy(np.fromfile(path, "<f4", sum(element_counts), offset=header_length))
    for tensor, tensor_values in zip(tensors, values.split(element_counts), strict=True):
        tensor.copy_(tensor_values.view_as(tensor))
    if not np.isfinite(values.numpy()).all() or any((norm.running_var < 0).any() for norm in norms):
        raise UserError(f"{path} is corrupt: it contains non-finite weights or negative variances. {WEIGHTS_HINT}")
    for norm in norms:  # adjusts the variance and not `eps`, since a checkpoint stores only tensors
        norm.running_var += DARKNET_BN_EPSILON - norm.eps
