"""Building the optimizer, with a learning rate and a weight decay for each parameter group."""

from typing import Any

import torch

from detection.config import Config
from detection.models.detector import Detector
from detection.training.muon import Muon

# Holocron's optimizers default to 0: they add the decay to the gradient, where Adam's scaling makes it far too strong.
DEFAULT_WEIGHT_DECAY = {"adamw": 0.05, "muon": 0.05, "radam": 0.05, "sgd": 5e-4}
HOLOCRON_OPTIMIZERS = {"tadam": "TAdam", "adamp": "AdamP", "adabelief": "AdaBelief"}
BETAS = (0.9, 0.99)


def build_optimizer(model: Detector) -> torch.optim.Optimizer:
    """Build the optimizer `model.config.opt`. Each parameter group has a `peak_lr`, which the schedule scales."""
    config: Config = model.config
    groups = _build_optimizer_groups(model)
    if config.opt == "muon":
        return Muon(groups, config.lr, BETAS, fused=True)
    if config.opt == "sgd":
        return torch.optim.SGD(groups, config.lr, momentum=0.9, nesterov=True)
    if config.opt == "adamw":
        return torch.optim.AdamW(groups, config.lr, BETAS, fused=True)
    if config.opt == "radam":
        return torch.optim.RAdam(groups, config.lr, BETAS, decoupled_weight_decay=True)
    from detection.models.pylocron import holocron

    return getattr(holocron.optim, HOLOCRON_OPTIMIZERS[config.opt])(groups, config.lr, BETAS)


def _build_optimizer_groups(model: Detector) -> list[dict[str, Any]]:
    """Split each of the detector's groups by weight decay and update rule. Stored runs depend on the order."""
    config: Config = model.config
    weight_decay = DEFAULT_WEIGHT_DECAY.get(config.opt, 0.0) if config.weight_decay is None else config.weight_decay
    hidden_weights = _find_hidden_weights(model) if config.opt == "muon" else set()
    optimizer_groups = []
    for group in model.get_parameter_groups():
        decayed, undecayed, orthogonal = [], [], []
        for parameter in group.parameters:
            if not parameter.requires_grad:
                continue
            if parameter in hidden_weights and not group.is_pretrained:
                orthogonal.append(parameter)
            elif parameter.ndim > 1:
                decayed.append(parameter)
            else:  # biases and normalization layers
                undecayed.append(parameter)
        peak_lr = config.lr * group.lr_scale
        optimizer_groups += [
            {"params": decayed, "peak_lr": peak_lr, "weight_decay": weight_decay, "orthogonal": False},
            {"params": undecayed, "peak_lr": peak_lr, "weight_decay": 0.0, "orthogonal": False},
            {"params": orthogonal, "peak_lr": peak_lr, "weight_decay": weight_decay, "orthogonal": True},
        ]
    return [group for group in optimizer_groups if group["params"]]


def _find_hidden_weights(model: Detector) -> set[torch.Tensor]:
    """Return the weights for Muon: those of ungrouped convolutions without a bias, which excludes output layers."""
    convolutions = (layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    return {layer.weight for layer in convolutions if layer.bias is None and layer.groups == 1}
