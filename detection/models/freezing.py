"""Freezing of backbone layers, and fusion of their BatchNorm layers into the preceding convolutions."""

import copy
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from detection.models.backbones import Backbone, count_transformer_blocks
from detection.models.detector import Detector
from detection.utils.errors import UserError

MAX_FUSION_ERROR = 1e-2  # relative to the variation of the unfused model's output


def apply_freezing[Network: Detector](model: Network) -> Network:
    """Disable the gradients of the parameters that the model's config freezes, in place."""
    config = model.config
    backbone = model.pretrained_part()
    if config.frozen_stride == 32:
        backbone.requires_grad_(False)
    elif config.frozen_stride:
        feature_extractor = getattr(model, "backbone", backbone)
        if not isinstance(feature_extractor, Backbone):
            raise UserError(
                f"--freeze-until {config.frozen_stride} is not supported for --arch {config.arch}. "
                "Pass --freeze-backbone to freeze the whole backbone."
            )
        (features,) = feature_extractor.eval()(model.probe(), (config.frozen_stride,))
        _freeze_upstream_parameters(backbone, features)
    elif config.freeze_blocks:
        _freeze_blocks(model, config.freeze_blocks)
    if config.freeze_depthwise:
        for layer in find_large_depthwise_layers(backbone).values():
            layer.requires_grad_(False)
    return model


def _freeze_blocks(model: Detector, block_count: int) -> None:
    """Freeze a transformer's embeddings and its first `block_count` blocks."""
    backbone = getattr(model, "backbone", None)
    depth = count_transformer_blocks(model.config.backbone) if isinstance(backbone, Backbone) else 0
    if block_count > depth:
        raise UserError(
            f"--freeze-blocks {block_count} exceeds the backbone's {depth} transformer blocks. "
            "Lower it, or pass --freeze-until for a convolutional backbone."
        )
    transformer = cast(Any, backbone).eval().body.model
    images = model.probe().float()
    (features,) = transformer.forward_intermediates(images, indices=[block_count - 1], intermediates_only=True)
    _freeze_upstream_parameters(transformer, features)


def _freeze_upstream_parameters(network: nn.Module, features: Tensor) -> None:
    """Freeze every parameter that `features` depends on. Autograd finds them, in any architecture."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is None)


def find_large_depthwise_layers(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Return the grouped convolutions larger than 3×3, by name. On a CPU, their gradient can take 40% of a step."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.kernel_size[0] > 3
    }


def set_training_mode(model: Detector) -> None:
    """Set training mode, except in fully frozen modules and in BatchNorm layers with frozen statistics."""
    for module in model.modules():
        requires_grad = [parameter.requires_grad for parameter in module.parameters()]
        module.training = not requires_grad or any(requires_grad)
    for norm in _find_frozen_norms(model):
        norm.training = False


class FusedConvBatchNorm(nn.Module):
    """A convolution and a BatchNorm with frozen statistics, computed as one convolution. Both stay trainable."""

    def __init__(self, convolution: nn.Conv2d, norm: Any) -> None:
        super().__init__()
        self.convolution = convolution
        self.norm = norm

    def forward(self, features: Tensor) -> Tensor:
        convolution = self.convolution
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if convolution.bias is None else norm.running_mean - convolution.bias
        weight = convolution.weight * scale[:, None, None, None]
        return convolution._conv_forward(features, weight, norm.bias - mean * scale)


@torch.no_grad()
def fuse_conv_bn[Network: Detector](model: Network) -> Network:
    """Return an eval-mode copy of `model` in which each BatchNorm with frozen statistics is fused into its convolution.

    The copy shares all other tensors, so training it trains `model`, and checkpoints keep the unfused layout.
    """
    fused_model = _copy_with_shared_tensors(model)
    if not model.FOLDS:
        return fused_model
    dummy_input = model.probe()
    norm_by_convolution, expected = _trace_conv_bn_pairs(fused_model, dummy_input)
    if not norm_by_convolution or not isinstance(expected, Tensor):
        return _copy_with_shared_tensors(model)
    for convolution_name, norm_name in norm_by_convolution.items():
        _fuse_pair(fused_model, convolution_name, norm_name)
    # Fusion is wrong where a shortcut also reads the convolution's output, as in pre-activation networks.
    error = (_get_first_output(fused_model(dummy_input)) - expected).norm()
    if error <= MAX_FUSION_ERROR * (expected - expected.mean(1, keepdim=True)).norm():
        return fused_model
    return _copy_with_shared_tensors(model)


def _copy_with_shared_tensors[Network: Detector](model: Network) -> Network:
    memo: dict[int, Any] = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model.eval(), memo)


def _fuse_pair(model: nn.Module, convolution_name: str, norm_name: str) -> None:
    convolution: Any = model.get_submodule(convolution_name)
    norm: Any = model.get_submodule(norm_name)
    if not convolution.weight.requires_grad:  # the norm after a frozen convolution is frozen too
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
    elif type(convolution) is nn.Conv2d and not find_large_depthwise_layers(convolution):  # Fp32Gradients wraps those
        model.set_submodule(convolution_name, FusedConvBatchNorm(convolution, norm))
    else:
        return
    model.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))  # timm keeps the activation in the norm


def _find_frozen_norms(model: Detector) -> list[nn.BatchNorm2d]:
    """Return the BatchNorm layers whose running statistics are not updated."""
    backbone_modules = set(model.pretrained_part().modules()) if model.config.freeze_norm else set()
    norms = (module for module in model.modules() if isinstance(module, nn.BatchNorm2d) and module.affine)
    return [norm for norm in norms if norm in backbone_modules or not norm.weight.requires_grad]


def _trace_conv_bn_pairs(model: Detector, dummy_input: Tensor) -> tuple[dict[str, str], Any]:
    """Return {convolution name: name of the frozen BatchNorm that it feeds}, and the model's output."""
    norms = [norm for norm in _find_frozen_norms(model) if norm.affine]
    if not norms:
        return {}, None
    module_names = {module: name for name, module in model.named_modules()}
    norm_by_convolution: dict[str, str] = {}
    last_convolution_name = ""
    last_convolution_output = None

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_convolution_name, last_convolution_output
        if isinstance(module, nn.Conv2d):
            last_convolution_name = module_names[module]
            last_convolution_output = output
        elif inputs[0] is last_convolution_output:
            norm_by_convolution[last_convolution_name] = module_names[module]

    convolutions = [module for module in module_names if isinstance(module, nn.Conv2d)]
    hooks = [layer.register_forward_hook(record_call) for layer in (*convolutions, *norms)]
    output = _get_first_output(model(dummy_input))
    for hook in hooks:
        hook.remove()
    return norm_by_convolution, output


def _get_first_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output
