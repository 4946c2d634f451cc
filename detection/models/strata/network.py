"""The layers after the backbone: a feature pyramid, and a head that predicts at each of its points.

The attribute names of the submodules are `state_dict` keys, so checkpoints depend on them.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detection.models.ops import Residual

# The weight average also averages the running statistics. A lower momentum makes them lag the weights in short runs.
BN_MOMENTUM = 0.5
WIDTH_GROWTH = 1.5  # from one level to the next coarser one, which has a quarter of the points
CLASS_PRIOR = 0.01  # nearly every point is background, so a low initial score speeds up training


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels, momentum=BN_MOMENTUM), nn.SiLU(inplace=True))


class FeaturePyramid(nn.Module):
    """A top-down path and then a bottom-up path, as in PANet. Feature maps are ordered from fine to coarse.

    `narrow` holds the lateral convolutions, `down` and `fuse` the top-down path, and `up` the bottom-up path.
    """

    def __init__(self, in_channels: list[int], widths: list[int], normalize_inputs: bool) -> None:
        """`normalize_inputs` is for backbones without BatchNorm, where a few channels have very large activations."""
        super().__init__()
        self.narrow = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels, affine=False) if normalize_inputs else nn.Identity(),
                *build_conv_block(channels, width),
            )
            for channels, width in zip(in_channels, widths, strict=True)
        )
        top_width = widths[-1]
        self.context = nn.Sequential(
            Residual(*build_conv_block(top_width, top_width, 3)),
            Residual(*build_conv_block(top_width, top_width, 3, dilation=2)),
        )
        width_pairs = list(pairwise(widths))
        self.down = nn.ModuleList(build_conv_block(coarse, fine) for fine, coarse in width_pairs)
        self.fuse = nn.ModuleList(Residual(*build_conv_block(fine, fine, 3)) for fine, _ in width_pairs)
        self.up = nn.ModuleList(build_conv_block(fine, coarse, 3, stride=2) for fine, coarse in width_pairs)

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Map each level's batch × in_channels × H × W tensor to batch × width × H × W."""
        levels = [lateral_conv(features) for lateral_conv, features in zip(self.narrow, feature_maps, strict=True)]
        levels[-1] = self.context(levels[-1])
        for index in reversed(range(len(levels) - 1)):
            upsampled = F.interpolate(self.down[index](levels[index + 1]), scale_factor=2.0)
            levels[index] = self.fuse[index](levels[index] + upsampled)
        for index, downsample in enumerate(self.up):
            levels[index + 1] = levels[index + 1] + downsample(levels[index])
        return levels


class Head(nn.Module):
    """A decoupled head for one pyramid level: box regression and classification have separate branches."""

    def __init__(
        self, width: int, box_width: int, initial_box_logits: Tensor, class_count: int, class_kernel_size: int
    ) -> None:
        super().__init__()
        self.box_branch = build_conv_block(width, box_width, 3)
        self.class_branch = build_conv_block(width, width, class_kernel_size)
        self.boxes = nn.Conv2d(box_width, len(initial_box_logits), 1)
        self.classes = nn.Conv2d(width, class_count, 1)
        for output_layer in (self.boxes, self.classes):
            nn.init.normal_(output_layer.weight, std=0.01)
        self.boxes.bias = nn.Parameter(initial_box_logits.clone())
        self.classes.bias = nn.Parameter(torch.full((class_count,), math.log(CLASS_PRIOR / math.sqrt(class_count))))

    def forward(self, features: Tensor) -> Tensor:
        """Map batch × width × H × W features to batch × (H · W) × (box logits, class logits)."""
        box_logits = self.boxes(self.box_branch(features))
        class_logits = self.classes(self.class_branch(features))
        return torch.cat([logits.permute(0, 2, 3, 1).flatten(1, 2) for logits in (box_logits, class_logits)], -1)


def compute_level_widths(base_width: int, strides: tuple[int, ...]) -> list[int]:
    """Return each level's channel count, rounded to a multiple of 16. `base_width` is the width at stride 8."""
    return [16 * max(1, int(base_width * WIDTH_GROWTH ** math.log2(stride / 8) / 16 + 0.5)) for stride in strides]
