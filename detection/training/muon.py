"""The Muon optimizer (Jordan et al., 2024): Nesterov momentum with an orthogonalized update.

At four times AdamW's learning rate, it changed the mAP50-95 of two-minute runs from 53.4 to 61.1 on road-signs, and
from 26.4 to 26.1 on pothole.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
ADAMW_UPDATE_RMS = 0.2  # Muon's update is scaled to this, so that one learning rate suits both update rules
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of a polynomial that moves singular values toward 1
NEWTON_SCHULZ_ITERATIONS = 5


class Muon(torch.optim.AdamW):
    """Apply Muon to the parameter groups marked `orthogonal`, and AdamW to the others.

    torch.optim.Muon is not used because it does not support convolution weights.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        all_groups = self.param_groups
        for group in all_groups:
            if group["orthogonal"]:
                parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
                if parameters:
                    self._apply_muon_update(parameters, group["lr"], group["weight_decay"])
        self.param_groups = [group for group in all_groups if not group["orthogonal"]]
        try:
            return super().step(closure)
        finally:
            self.param_groups = all_groups

    def _apply_muon_update(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        """Update all `parameters` with batched operations, since per-layer kernel launches would dominate on a GPU."""
        # Multiplying by this tensor skips a non-finite step without synchronizing with the host.
        is_finite = 1 - getattr(self, "found_inf", parameters[0].new_zeros(())).squeeze()
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        gradients = [parameter.grad.nan_to_num(0, 0, 0) for parameter in parameters if parameter.grad is not None]
        momentum_changes = torch._foreach_sub(gradients, momenta)
        torch._foreach_mul_(momentum_changes, (1 - MOMENTUM) * is_finite)
        torch._foreach_add_(momenta, momentum_changes)

        # The channels are moved last to match the memory layout, so that flattening makes no copy.
        directions = [direction.movedim(1, -1) for direction in torch._foreach_lerp(gradients, momenta, MOMENTUM)]
        matrices = orthogonalize([direction.flatten(1) for direction in directions])
        updates = [
            matrix.view(direction.shape).movedim(-1, 1) for matrix, direction in zip(matrices, directions, strict=True)
        ]
        torch._foreach_mul_(updates, [ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5 for matrix in matrices])
        torch._foreach_add_(updates, parameters, alpha=weight_decay)
        torch._foreach_mul_(updates, lr * is_finite)
        torch._foreach_sub_(parameters, updates)


def orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Approximate U·Vᵀ of each matrix's SVD. The iteration runs on the smaller Gram matrices, batched by size."""
    grams_by_size = defaultdict[int, dict[int, Tensor]](dict)
    for index, matrix in enumerate(matrices):
        wide_matrix = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
        grams_by_size[len(wide_matrix)][index] = wide_matrix @ wide_matrix.T
    results = {}
    for grams in grams_by_size.values():
        inverse_roots = _compute_inverse_square_roots(torch.stack(list(grams.values())))
        for index, root in zip(grams, inverse_roots, strict=True):
            matrix = matrices[index]
            results[index] = root @ matrix if len(root) == len(matrix) else matrix @ root.T
    return [results[index] for index in range(len(matrices))]


def _compute_inverse_square_roots(grams: Tensor) -> Tensor:
    """Approximate the inverse square roots of Gram matrices (B × N × N) by Newton-Schulz iteration."""
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    scale = 1 / (grams.diagonal(0, 1, 2).sum(1).sqrt()[:, None, None] + 1e-7)
    grams = grams * scale.square()
    product = torch.eye(grams.shape[1], device=grams.device) * scale
    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        factor = torch.baddbmm(grams, grams, grams, beta=linear, alpha=quadratic)
        factor.diagonal(0, 1, 2).add_(constant)
        product = factor @ product
        if iteration < NEWTON_SCHULZ_ITERATIONS - 1:
            grams = factor @ grams @ factor
    return product
