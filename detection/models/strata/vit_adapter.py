"""--vit-adapter: a multi-scale backbone made of a plain vision transformer (ViT) and a convolutional stem.

The attribute names of the submodules are `state_dict` keys, so checkpoints depend on them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detection.models.backbones import Backbone, Stage
from detection.models.ops import Residual
from detection.models.strata.network import build_conv_block
from detection.models.vit import TOKEN_STRIDE, replace_position_embedding

STEM_WIDTH = 48  # the stem's channel count at stride 4; it doubles at stride 8
UPSAMPLED_WIDTH = 128  # the channel count of the tokens after upsampling to stride 8


class VitBackbone(Backbone):
    """A backbone whose `body` is a pretrained ViT, and whose `adapter` is trained from random weights."""

    def __init__(self, source: Backbone) -> None:
        """Take over the transformer of `source`, which was built with `get_vit_options`."""
        adapter = VitAdapter(sum(stage.channels for stage in source.stages))
        preprocessing = source.body.pretrained_cfg
        super().__init__(source.body, adapter.stages, preprocessing["mean"], preprocessing["std"])
        replace_position_embedding(self.body.model)
        self.adapter = adapter

    def compute_stage_outputs(self, images: Tensor) -> list[Tensor]:
        return self.adapter(images, self.body(images))


class VitAdapter(nn.Module):
    """Builds feature maps at strides 4 to 32 from a ViT's tokens, and from a convolutional stem for fine detail."""

    def __init__(self, token_width: int) -> None:
        """`token_width` is the total channel count of the block outputs that `forward` receives."""
        super().__init__()
        self.stem = nn.Sequential(
            build_conv_block(3, STEM_WIDTH // 3, 3, stride=2),
            build_conv_block(STEM_WIDTH // 3, STEM_WIDTH, 3, stride=2),
            Residual(*build_conv_block(STEM_WIDTH, STEM_WIDTH, 3)),
        )
        self.downsample = build_conv_block(STEM_WIDTH, 2 * STEM_WIDTH, 3, stride=2)
        self.token_norm = nn.BatchNorm2d(token_width, affine=False)  # a few channels have very large activations
        self.upsample = nn.Sequential(*build_conv_block(token_width, 4 * UPSAMPLED_WIDTH), nn.PixelShuffle(2))
        fine_width = 2 * STEM_WIDTH + UPSAMPLED_WIDTH
        self.stages = [Stage(4, STEM_WIDTH), Stage(8, fine_width), Stage(16, token_width), Stage(32, token_width)]

    def forward(self, images: Tensor, block_outputs: list[Tensor]) -> list[Tensor]:
        """Map normalized images and batch × width × rows × columns block outputs to a feature map per stride."""
        # The scale of the residual stream grows with depth, so each block's output is normalized separately.
        normalized = [F.layer_norm(output.movedim(1, 3), [output.shape[1]]) for output in block_outputs]
        tokens = torch.cat(normalized, 3).movedim(3, 1)
        grid_size = (images.shape[2] // TOKEN_STRIDE, images.shape[3] // TOKEN_STRIDE)
        if tokens.shape[2:] != grid_size:  # a patch size of 8 or 32
            tokens = F.interpolate(tokens, grid_size, mode="bilinear")
        tokens = self.token_norm(tokens)
        detail_features = self.stem(images)
        fine_features = torch.cat([self.downsample(detail_features), self.upsample(tokens)], 1)
        return [detail_features, fine_features, tokens, F.avg_pool2d(tokens, 2)]
