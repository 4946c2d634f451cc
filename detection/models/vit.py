"""Configuring a plain timm vision transformer (ViT) for any input size, and its layer-wise learning rates."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEATURE_DEPTH_COUNT = 4  # the number of evenly spaced blocks whose outputs are returned
TOKEN_STRIDE = 16


class PositionEmbedding(nn.Module):
    """Adds a learned position embedding to batch × rows × columns × width tokens, resized to their grid."""

    def __init__(self, weight: Tensor) -> None:
        """`weight` is 1 × width × rows × columns."""
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + F.interpolate(self.weight, tokens.shape[1:3], mode="bicubic").movedim(1, 3)


@torch.no_grad()
def replace_position_embedding(transformer: Any) -> None:
    """Move the position embedding of a timm ViT into its patch embedding, as a `PositionEmbedding`, in place.

    timm resizes it with antialiasing, which TensorRT does not support.
    """
    if transformer.pos_embed is None:  # rotary embeddings only
        return
    patch_embedding = transformer.patch_embed
    prefix_count = transformer.pos_embed.shape[1] - patch_embedding.num_patches
    if prefix_count:  # the positions of the class and register tokens are constant, so they are added once
        prefix_tokens = [token for token in (transformer.cls_token, transformer.reg_token) if token is not None]
        positions = transformer.pos_embed[:, :prefix_count].split([token.shape[1] for token in prefix_tokens], 1)
        for token, position in zip(prefix_tokens, positions, strict=True):
            token.add_(position)
    weight = transformer.pos_embed[:, prefix_count:].unflatten(1, patch_embedding.grid_size).movedim(3, 1)
    patch_embedding.norm = nn.Sequential(patch_embedding.norm, PositionEmbedding(weight.contiguous()))
    transformer.pos_embed = None


@cache
def get_vit_options(name: str) -> dict[str, Any] | None:
    """Return the `timm.create_model` options for --vit-adapter, or None if `name` is not a plain ViT."""
    import timm
    from timm.layers import PatchEmbed
    from timm.models import Eva, VisionTransformer

    if not timm.is_model(name):
        return None
    with torch.device("meta"):
        model: Any = timm.create_model(name)
    if type(model) not in (VisionTransformer, Eva) or type(model.patch_embed) is not PatchEmbed:
        return None
    depth = len(model.blocks)
    block_indices = {(depth * step - 1) // FEATURE_DEPTH_COUNT for step in range(1, FEATURE_DEPTH_COUNT + 1)}
    options: dict[str, Any] = {"dynamic_img_size": True, "out_indices": tuple(sorted(block_indices))}
    patch_size = model.patch_embed.patch_size[0]
    if patch_size not in (8, 16, 32):
        # The patches must tile the input. timm resamples the pretrained kernel, and the position grid keeps its size.
        options["patch_size"] = TOKEN_STRIDE
        options["img_size"] = tuple(TOKEN_STRIDE * side for side in model.patch_embed.grid_size)
    return options


def compute_layer_lr_scales(transformer: Any, layer_decay: float) -> dict[nn.Parameter, float]:
    """Return each parameter's learning-rate factor: 1 in the last block, times `layer_decay` per earlier layer."""
    depth = len(transformer.blocks)
    lr_scales = dict.fromkeys(transformer.parameters(), layer_decay**depth)  # the embeddings precede the first block
    for index, block in enumerate(transformer.blocks):
        lr_scales |= dict.fromkeys(block.parameters(), layer_decay ** (depth - 1 - index))
    return lr_scales
