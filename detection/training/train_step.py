"""One training step: the forward and backward passes, the optimizer update and the EMA update."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from detection.config import Config
from detection.models.dense import DenseDetector
from detection.models.detector import Batch, Detector
from detection.models.freezing import fuse_conv_bn, set_training_mode
from detection.models.layer_conversion import convert_slow_kernels_to_fp32, convert_to_winograd, synchronize_batch_norm
from detection.runtime.device import DeviceContext
from detection.training.optimizers import build_optimizer
from detection.utils import distributed
from detection.utils.errors import DivergenceError, UserError

MAX_CONSECUTIVE_SKIPS = 25  # the fp16 loss scale may take a dozen steps to settle


class LossModule(nn.Module):
    """Expose `Detector.loss` as `forward`, which is the method that DistributedDataParallel wraps."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, *batch: Tensor) -> dict[str, Tensor]:
        return self.model.loss(Batch(*batch))


class TrainStep:
    """Train `model` one batch at a time. A step with a NaN or infinite gradient is skipped.

    Attributes:
        model: the model whose parameters the optimizer updates.
        fused_model: the module that batches pass through. It shares the trainable tensors of `model`.
        ema: the exponential moving average of `model`, which is validated and saved.
    """

    def __init__(self, model: Detector, device_context: DeviceContext) -> None:
        config: Config = model.config
        self.config = config
        self.device_context = device_context
        # AdamP flattens weights with view(), which fails for channels-last tensors.
        self.model = device_context.move_to_device(model, channels_last=config.opt != "adamp")
        bn_statistics = {name: buffer for name, buffer in model.named_buffers() if ".running_" in name}
        # A detector may change its other buffers during training, so the EMA shares them instead of averaging them.
        shared_buffers = {id(buffer): buffer for name, buffer in model.named_buffers() if name not in bn_statistics}
        self.ema = copy.deepcopy(model, shared_buffers).requires_grad_(False).eval()
        self.fused_model = _build_fused_model(model, device_context)
        self.loss_module: nn.Module = LossModule(self.fused_model)
        if config.compile:
            _compile_loss(self.loss_module, self.fused_model)
        if distributed.get_world_size() > 1:
            # find_unused_parameters also fixes the buckets, and so the summation order is the same after a resume.
            self.loss_module = nn.parallel.DistributedDataParallel(self.loss_module, find_unused_parameters=True)

        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        ema_tensors = dict(chain(self.ema.named_parameters(), self.ema.named_buffers()))
        self.trainable_parameters = list[Tensor](trainable.values())
        self.bn_statistics = list(bn_statistics.values())
        self.ema_tensors = [ema_tensors[name] for name in (*trainable, *bn_statistics)]
        self.optimizer = build_optimizer(model)
        self.scaler = torch.GradScaler(device_context.device.type, enabled=device_context.precision == "fp16")
        self.batch_count = 0
        self.skip_counts = torch.zeros(2, dtype=torch.long, device=device_context.device)  # total, consecutive
        self.last_finite_bn_statistics = self._concatenate_bn_statistics()
        self.loss_names: list[str] = []

    @property
    def is_between_steps(self) -> bool:
        """Whether no accumulated gradients are pending."""
        return self.batch_count % self.config.accumulate == 0

    def run(self, batch: Batch, lr_factor: float) -> dict[str, Tensor]:
        """Train on `batch` at `lr_factor` times the peak learning rate.

        Return the loss and its terms, averaged over all ranks and still on the device.
        """
        # Seeding each batch (for dropout and the like) means that a checkpoint needs no random state.
        self.device_context.set_seed(hash((self.config.seed, self.batch_count, distributed.get_rank())))
        self.batch_count += 1
        losses = self._run_step(batch.to(self.device_context.device), lr_factor)
        if self.is_between_steps:
            self._update_ema()
        mean_losses = distributed.all_reduce_sum(losses) / distributed.get_world_size()
        terms = {f"loss_{name}": loss for name, loss in zip(self.loss_names, mean_losses, strict=True)}
        return {"loss": mean_losses.sum(), **terms}

    def _run_step(self, batch: Batch, lr_factor: float | Tensor) -> Tensor:
        """Run the forward and backward passes, and the optimizer if it is due. Return the loss terms.

        This is the part that a CUDA graph can capture. The EMA update, whose decay changes each step, is outside it.
        """
        with self.device_context.autocast():
            loss_dict = self.loss_module(*batch)
        if not (isinstance(loss_dict, dict) and loss_dict and all(map(torch.is_tensor, loss_dict.values()))):
            raise UserError(f"The loss of {self.config.arch} must be a dict of tensors, such as {{'box': box_loss}}.")
        self.loss_names = list(loss_dict)
        losses = torch.stack([term.float().sum() for term in loss_dict.values()])
        self.scaler.scale(losses.sum() / self.config.accumulate).backward()
        if self.is_between_steps:
            self._step_optimizer(lr_factor)
        return losses.detach()

    def count_skipped_steps(self) -> int:
        """Read the number of skipped steps from the device. Raise DivergenceError if too many were consecutive."""
        total_count, consecutive_count = self.skip_counts.tolist()
        if consecutive_count >= MAX_CONSECUTIVE_SKIPS:
            hint = format_divergence_hint(self.config, self.device_context)
            raise DivergenceError(
                f"The gradient norm was NaN or infinite for {consecutive_count} consecutive steps {hint}"
            )
        return total_count

    def broadcast_ema_statistics(self) -> None:
        """Copy the main rank's averaged BatchNorm statistics to all ranks, so that all validate the saved model."""
        if distributed.get_world_size() > 1:
            local_tensors = self.ema_tensors[len(self.trainable_parameters) :]
            main_tensors = distributed.run_on_main_process(lambda: [tensor.cpu() for tensor in local_tensors])
            for local_tensor, main_tensor in zip(local_tensors, main_tensors, strict=True):
                local_tensor.copy_(main_tensor)

    def state_dict(self) -> dict[str, Any]:
        optimizer_state = self.optimizer.state_dict()
        for group in optimizer_state["param_groups"]:
            group["lr"] = group["peak_lr"]  # each step sets it, and a replayed step leaves a CUDA tensor there
        return {
            "network": self.model.state_dict(),
            "optimiser": optimizer_state,
            "scaler": self.scaler.state_dict(),
            "batches": self.batch_count,
            "skipped": self.skip_counts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.batch_count = state["batches"]
        self.skip_counts.copy_(state["skipped"])
        self.last_finite_bn_statistics = self._concatenate_bn_statistics()

    @torch.no_grad()
    def _step_optimizer(self, lr_factor: float | Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.scaler.unscale_(self.optimizer)
        # The gradients are the same on every rank, so all ranks skip the same steps.
        gradient_norm = nn.utils.clip_grad_norm_(self.trainable_parameters, self.config.clip_grad or torch.inf)
        found_inf = ~gradient_norm.isfinite()
        if self.device_context.device.type == "mps" and found_inf:  # some fused MPS kernels ignore found_inf
            self.scaler.update()
        elif self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.optimizer.defaults.get("fused"):
            # A fused optimizer skips the step on the device, without synchronizing with the host.
            self.optimizer.found_inf = found_inf.float()  # type: ignore[attr-defined]  # ty: ignore[missing-attribute]
            self.optimizer.step()
        elif not found_inf:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.skip_counts += found_inf
        self.skip_counts[1] *= found_inf
        if self.bn_statistics:
            self._restore_invalid_bn_statistics(found_inf)

    def _restore_invalid_bn_statistics(self, found_inf: Tensor) -> None:
        """Undo the BatchNorm updates of a skipped step, and any that are not finite."""
        current = self._concatenate_bn_statistics()
        last_finite = self.last_finite_bn_statistics
        last_finite.copy_(torch.where(found_inf | ~current.isfinite(), last_finite, current))
        torch._foreach_copy_(self.bn_statistics, last_finite.split([len(buffer) for buffer in self.bn_statistics]))

    @torch.no_grad()
    def _update_ema(self) -> None:
        # The average spans about the last tenth of the steps, so it also suits a short run.
        step_index = self.batch_count // self.config.accumulate - 1
        decay = min(self.config.ema, step_index / (step_index + 10))
        torch._foreach_lerp_(self.ema_tensors, self.trainable_parameters + self.bn_statistics, 1 - decay)

    def _concatenate_bn_statistics(self) -> Tensor:
        return torch.cat(self.bn_statistics) if self.bn_statistics else torch.zeros(0)


def format_divergence_hint(config: Config, device_context: DeviceContext) -> str:
    """Return the end of a message about a non-finite loss or gradient: the relevant settings, and what to change."""
    hint = "Lower --lr" if device_context.precision == "fp32" else "Lower --lr or pass --precision fp32"
    return f"(lr={config.lr:g}, precision={device_context.precision}). {hint}."


def _build_fused_model(model: Detector, device_context: DeviceContext) -> Detector:
    """Return a weight-sharing copy of `model` in training mode, with its frozen BatchNorm layers fused."""
    fused_model = fuse_conv_bn(model)
    set_training_mode(fused_model)
    if device_context.device.type == "cpu":
        convert_slow_kernels_to_fp32(fused_model)
        # A user's detector may need what the custom function lacks, such as second derivatives or other dtypes.
        if device_context.precision == "fp32" and isinstance(model, DenseDetector) and not model.config.compile:
            convert_to_winograd(fused_model)
    if model.config.sync_bn and distributed.get_world_size() > 1:
        synchronize_batch_norm(fused_model, device_context.device)
    return fused_model


def _compile_loss(loss_module: nn.Module, model: Detector) -> None:
    """Compile the whole loss if its shapes are static, and otherwise only the network."""
    if isinstance(model, DenseDetector):
        loss_module.compile(dynamic=None if model.config.multi_scale else False)
    elif type(model).forward is nn.Module.forward:
        raise UserError(
            f"--compile acts on a detector's forward method, and {model.config.arch} has none. Remove --compile."
        )
    else:
        model.compile()
