"""Feature extractors: Holocron's Darknet-19 and any timm model."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detection.config import Config
from detection.config.detectors import DARKNET
from detection.data.download import set_network_timeout
from detection.models.darknet_file import load_darknet_file, read_header_length
from detection.models.vit import get_vit_options
from detection.utils.errors import UserError, suggest_closest
from detection.utils.log import log, suppress_logger


class Stage(NamedTuple):
    stride: int
    channels: int


class Backbone(nn.Module):
    """Normalizes uint8 images, and returns a feature map for each requested stride."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: Any, stages: list[Stage], mean: Any, std: Any) -> None:
        """`stages` describes the feature maps that `body` returns. `mean` and `std` are for pixels from 0 to 1."""
        super().__init__()
        self.body = body
        self.stages = stages
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def get_channel_count(self, stride: int) -> int:
        return self.stages[self._get_stage_index(stride)].channels

    def forward(self, images: Tensor, strides: tuple[int, ...]) -> list[Tensor]:
        """Map batch × 3 × H × W images to a batch × channels × H/stride × W/stride tensor per stride."""
        # A CPU normalizes whole pixel rows over twice as fast as three channels at a time.
        mean = self.mean.flatten().repeat(images.shape[3])
        std = self.std.flatten().repeat(images.shape[3])
        pixel_rows = images.movedim(1, 3).flatten(2).to(torch.float32, copy=True).sub_(mean).div_(std)
        stage_outputs = self.compute_stage_outputs(pixel_rows.unflatten(2, (-1, 3)).movedim(3, 1))
        feature_maps = []
        for stride in strides:
            features = stage_outputs[self._get_stage_index(stride)]
            if getattr(self.body, "output_fmt", None) == "NHWC":
                features = features.permute(0, 3, 1, 2)
            size = (images.shape[2] // stride, images.shape[3] // stride)
            # Transformers have one resolution throughout, and unpadded networks lose a border.
            if features.shape[2:] != size:
                features = F.interpolate(features, size, mode="bilinear")
            feature_maps.append(features)
        return feature_maps

    def compute_stage_outputs(self, images: Tensor) -> list[Tensor]:
        """Map normalized images to a feature map for each of `stages`."""
        return self.body(images)

    def _get_stage_index(self, stride: int) -> int:
        """Return the deepest stage whose stride is at most `stride`, or the first stage if there is none."""
        return max([0, *(index for index, stage in enumerate(self.stages) if stage.stride <= stride)])


class DarknetStages(nn.Module):
    """Returns the output of each stage of Holocron's Darknet-19."""

    def __init__(self, features: Any) -> None:
        super().__init__()
        self.features = features

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [self.features.stem(images)]
        for stage in self.features.layers:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


def build_backbone(name: str, config: Config, pretrained: bool = False) -> Backbone:
    """Build Darknet-19 or a timm model. With `pretrained`, load --backbone-weights or else the published weights."""
    weights_path = config.backbone_weights if pretrained else None
    if weights_path and not Path(weights_path).is_file():
        raise UserError(f"--backbone-weights {weights_path} is not a file. Pass the path of a weights file.")
    _validate_vit_options(name, config)
    try:
        if name == DARKNET:
            return _build_darknet(pretrained, weights_path)
        return _build_timm_backbone(name, config, pretrained, weights_path)
    except Exception as error:  # the hub clients and the file loaders share no base class
        if isinstance(error, UserError) or not pretrained:
            raise
        reason = summarize_exception(error)
        if weights_path:
            raise UserError(
                f"--backbone-weights {weights_path} does not contain weights for {name} ({reason}). "
                "Pass a weights file of this --backbone."
            ) from error
        raise UserError(
            f"Could not download the weights of the backbone {name} ({reason}). "
            "Pass --backbone-weights FILE, or pass --no-pretrained-backbone to train from random weights."
        ) from error


def summarize_exception(error: Exception) -> str:
    """Return the type and the first line of a third-party exception, for use in a UserError."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def has_fixed_input_size(name: str) -> bool:
    """Return whether `name` is a timm model that accepts only the input size that it was built with."""
    import timm

    return timm.is_model(name) and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)


def has_vit_adapter(config: Config) -> bool:
    """Return whether `config`, which may be of any detector, sets --vit-adapter."""
    return getattr(config, "vit_adapter", False)


def requires_fixed_input_size(config: Config) -> bool:
    """Return whether the backbone of `config`, if it has one, accepts only `config.input_size`."""
    return not has_vit_adapter(config) and has_fixed_input_size(getattr(config, "backbone", ""))


@cache
def count_transformer_blocks(name: str) -> int:
    """Return the depth of a timm model that has one resolution throughout, such as a ViT, and 0 for any other."""
    import timm

    if not timm.is_model(name):
        return 0
    with torch.device("meta"):
        stages = getattr(timm.create_model(name), "feature_info", [])
    return len(stages) if len({stage["reduction"] for stage in stages}) == 1 else 0


def _validate_vit_options(name: str, config: Config) -> None:
    """Raise UserError if --vit-adapter or --layer-decay does not apply to the backbone `name`."""
    if has_vit_adapter(config) and get_vit_options(name) is None:
        raise UserError(
            f"--vit-adapter requires a plain vision transformer, but backbone={name}. "
            "Remove --vit-adapter, or pass a backbone such as --backbone vit_small_patch14_dinov2.lvd142m."
        )
    layer_decay = getattr(config, "layer_decay", 1)
    if layer_decay < 1 and not has_vit_adapter(config):
        raise UserError(
            f"--layer-decay {layer_decay:g} requires a plain vision transformer with --vit-adapter, but this run has "
            f"backbone={name} without it. Remove --layer-decay."
        )


def _build_darknet(pretrained: bool, weights_path: str | None) -> Backbone:
    from detection.models.pylocron import holocron

    published_checkpoint = holocron.models.Darknet19_Checkpoint.DEFAULT.value
    body = DarknetStages(holocron.models.darknet19().features)
    stages = [Stage(2, 64), Stage(4, 128), Stage(8, 256), Stage(16, 512), Stage(32, 1024)]
    header_length = read_header_length(Path(weights_path)) if weights_path else None
    if weights_path and header_length:
        load_darknet_file(Path(weights_path), header_length, body)
        return Backbone(body, stages, (0.0,) * 3, (1.0,) * 3)  # Darknet's input is pixels / 255
    if pretrained:
        if weights_path:
            weights = torch.load(weights_path, "cpu", weights_only=True)
        else:
            log.info(
                "Holocron's Darknet-19 was pretrained on only 10 classes. For ImageNet-1k weights, as in the YOLOv2 "
                "paper, download darknet19_448.conv.23 from Darknet's site and pass it as --backbone-weights."
            )
            with set_network_timeout():
                weights = torch.hub.load_state_dict_from_url(
                    published_checkpoint.meta.url, map_location="cpu", check_hash=True, weights_only=True
                )
        body.load_state_dict({key: value for key, value in weights.items() if key.startswith("features.")})
    preprocessing = published_checkpoint.pre_processing
    return Backbone(body, stages, preprocessing.mean, preprocessing.std)


def _build_timm_backbone(name: str, config: Config, pretrained: bool, weights_path: str | None) -> Backbone:
    import timm

    if not timm.is_model(name):
        raise UserError(
            f"--backbone {name} is neither {DARKNET} nor a timm model.{suggest_closest(name, timm.list_models())}"
        )
    options: dict[str, Any] = {"features_only": True}
    if has_vit_adapter(config):
        options |= get_vit_options(name) or {}
    elif has_fixed_input_size(name):
        if config.multi_scale or config.start_scale < 1 or config.sample_size != config.input_size:
            raise UserError(
                f"--backbone {name} accepts only one input size, but training would vary it. "
                "Pass --multi-scale 0 --start-scale 1 --crop-size 0."
            )
        options["img_size"] = config.input_size[::-1]

    def create_model(pretrained: bool) -> Any:
        overlay = {"file": weights_path, "custom_load": False} if weights_path else None
        with torch.random.fork_rng(devices=[]), suppress_logger("timm"):  # it warns about the omitted classifier
            return timm.create_model(name, pretrained, pretrained_cfg_overlay=overlay, **options)

    try:
        body = create_model(pretrained=False)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(
            f"timm cannot extract feature maps from --backbone {name} ({error}). Choose another --backbone."
        ) from error
    if pretrained:
        random_body = body
        body = create_model(pretrained=True)
        # timm loads some families non-strictly, so a file for another network would leave random weights.
        for (key, initial), loaded in zip(random_body.named_parameters(), body.parameters(), strict=True):
            if initial.ndim > 1 and initial.any() and torch.equal(initial, loaded):
                raise ValueError(f"no weights for {key}")
    stages = list(map(Stage, body.feature_info.reduction(), body.feature_info.channels(), strict=True))
    return Backbone(body, stages, body.pretrained_cfg["mean"], body.pretrained_cfg["std"])
