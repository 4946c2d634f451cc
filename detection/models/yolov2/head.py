"""The YOLOv2 head, which maps backbone features to a row of logits per slot.

The attribute names of the submodules are `state_dict` keys, so checkpoints depend on them.
"""

import torch
from torch import Tensor, nn

from detection.config.detectors import YoloConfig
from detection.models.backbones import Backbone
from detection.models.ops import Residual

OBJECTNESS_PRIOR = -4.5  # a logit; nearly every slot is background, so a low initial score speeds up training


def build_conv_block(in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.1, inplace=True))


def build_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a 1×1 block that first normalizes its input: in ConvNeXt and ViT, a few channels are very large."""
    return nn.Sequential(nn.BatchNorm2d(in_channels, affine=False), *build_conv_block(in_channels, out_channels, 1))


class Passthrough(nn.Module):
    """Concatenates the projected stride-16 map with the stride-32 map by space-to-depth, as in the paper."""

    def __init__(self, projection: nn.Module, projection_width: int, width: int) -> None:
        super().__init__()
        self.finer = nn.Sequential(projection, nn.PixelUnshuffle(2))
        self.fuse = build_conv_block(width + 4 * projection_width, width, 3)

    def forward(self, coarse_features: Tensor, fine_features: Tensor) -> Tensor:
        return self.fuse(torch.cat([self.finer(fine_features), coarse_features], 1))


class Upsample(nn.Module):
    """Doubles the resolution by a transposed convolution, at half the width and so at the same cost."""

    def __init__(self, coarse_width: int, fine_channels: int) -> None:
        super().__init__()
        self.width = max(coarse_width // 2, min(coarse_width, 64))
        self.coarse = nn.ConvTranspose2d(coarse_width, self.width, 2, stride=2, bias=False)
        self.finer = build_projection(fine_channels, self.width)
        self.fuse = build_conv_block(self.width, self.width, 3)

    def forward(self, coarse_features: Tensor, fine_features: Tensor) -> Tensor:
        return self.fuse(self.coarse(coarse_features) + self.finer(fine_features))


class PredictionLayer(nn.Conv2d):
    def __init__(self, width: int, anchor_count: int, class_count: int) -> None:
        super().__init__(width, anchor_count * (5 + class_count), 1)
        self.anchor_count = anchor_count
        bias = torch.zeros(anchor_count, 5 + class_count)
        bias[:, 4] = OBJECTNESS_PRIOR
        self.bias = nn.Parameter(bias.flatten())

    def forward(self, features: Tensor) -> Tensor:
        """Map batch × width × H × W features to batch × (anchors · H · W) × (5 + classes)."""
        return super().forward(features).unflatten(1, (self.anchor_count, -1)).permute(0, 1, 3, 4, 2).flatten(1, 3)


class Head(nn.Module):
    def __init__(self, config: YoloConfig, backbone: Backbone, anchor_strides: list[int], class_count: int) -> None:
        super().__init__()
        width = config.head_width
        coarse_channels = backbone.get_channel_count(32)
        fine_channels = backbone.get_channel_count(16)
        if config.head == "paper":
            self.context = nn.Sequential(
                build_conv_block(coarse_channels, width, 3), build_conv_block(width, width, 3, config.dilation)
            )
            self.passthrough = Passthrough(build_conv_block(fine_channels, width // 16, 1), width // 16, width)
        else:
            # The order of construction determines the seeded initial weights.
            residual_blocks = [Residual(build_conv_block(width, width, 3, rate)) for rate in (1, config.dilation)]
            self.context = nn.Sequential(build_projection(coarse_channels, width), *residual_blocks)
            self.passthrough = Passthrough(build_projection(fine_channels, width // 8), width // 8, width)
        self.strides = (32, 16, 8) if 8 in anchor_strides else (32, 16)  # of the input feature maps
        self.upsamplers = nn.ModuleList()
        self.predictors = nn.ModuleDict()
        for stride in self.strides:
            if min(anchor_strides) <= stride < 32:
                upsampler = Upsample(width, backbone.get_channel_count(stride))
                self.upsamplers.append(upsampler)
                width = upsampler.width
            if stride in anchor_strides:
                self.predictors[str(stride)] = PredictionLayer(width, anchor_strides.count(stride), class_count)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        """Return fp32 batch × slots × (4 box logits, objectness logit, class logits), with the finest grid first."""
        levels = [self.passthrough(self.context(feature_maps[0]), feature_maps[1])]
        for upsampler, fine_features in zip(self.upsamplers, feature_maps[1:], strict=False):
            levels.append(upsampler(levels[-1], fine_features))
        outputs = [predictor(levels[self.strides.index(int(stride))]) for stride, predictor in self.predictors.items()]
        return torch.cat(outputs[::-1], 1).float()
