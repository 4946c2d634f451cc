"""DeviceContext: a process's device, precision and number of loader workers."""

import os
import threading
from collections.abc import Generator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from detection.config.options import RunConfig
from detection.runtime.gpu_check import describe_missing_kernels, describe_undetected_gpu, get_default_device
from detection.utils import distributed
from detection.utils.errors import UserError, format_count

DTYPE_BY_PRECISION = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_DEFAULT_WORKERS = 16
# Nominal throughputs, as multiples of that of one AVX2 CPU core at fp32.
CUDA_THROUGHPUT = 80
OTHER_ACCELERATOR_THROUGHPUT = 10
_CUDNN_SETTINGS_LOCK = threading.RLock()  # the settings are global to the process


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    precision: str
    workers: int

    @classmethod
    def from_config(cls, config: RunConfig, for_training: bool = True) -> Self:
        """Resolve the `auto` settings. Inference defaults to fp32, so that metrics do not depend on the hardware."""
        device = select_device(config.device)
        if device.type == "cuda":
            device = _get_rank_gpu(device)
        precision: str = config.precision
        if precision == "auto":
            precision = _select_fastest_precision(device) if for_training else "fp32"
        return cls(device, precision, _select_worker_count(config.workers, device))

    @property
    def relative_throughput(self) -> float:
        """The nominal throughput of all ranks, in AVX2 cores at fp32. Unlike a measurement, it is reproducible."""
        if self.device.type == "cpu":
            per_rank = min(torch.get_num_threads(), 16) ** 0.8 * (2 if self.precision == "bf16" else 1)
        else:
            per_rank = CUDA_THROUGHPUT if self.device.type == "cuda" else OTHER_ACCELERATOR_THROUGHPUT
        return per_rank * distributed.get_world_size()

    @property
    def gpu_memory_bytes(self) -> int | None:
        return torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else None

    @contextmanager
    def activate(self) -> Generator[None]:
        """Make this the current device. On exit, restore the previous one and torch's random state."""
        device_type = self.device.type
        with (
            torch.random.fork_rng([] if device_type == "cpu" else [self.device], device_type=device_type),
            torch.cuda.device(self.device if device_type == "cuda" else -1),
        ):
            yield

    def set_seed(self, seed: int) -> None:
        """Seed the CPU and this device only. torch.manual_seed would seed devices that `activate` does not restore."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        is_mixed = self.precision != "fp32"
        dtype = DTYPE_BY_PRECISION[self.precision] if is_mixed else None
        return torch.autocast(self.device.type, dtype, enabled=is_mixed)

    @contextmanager
    def enable_inference(self) -> Generator[None]:
        """Apply the precision, and disable gradients and TF32."""
        tf32_context = _disable_tf32() if self.device.type == "cuda" else nullcontext()
        with torch.no_grad(), self.autocast(), tf32_context:
            yield

    def move_to_device[Network: nn.Module](self, network: Network, channels_last: bool = True) -> Network:
        """Move `network` to the device in place, in the channels-last format if the device supports it."""
        if self.device.type == "mps":
            # With channels-last inputs, BatchNorm's backward pass on MPS fails, or before macOS 15 is silently wrong.
            for layer in network.modules():
                if isinstance(layer, nn.BatchNorm2d | nn.MaxPool2d | nn.AvgPool2d):
                    layer.register_forward_pre_hook(_make_input_contiguous)
            channels_last = False
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        return network.to(self.device, memory_format=memory_format)  # type: ignore[call-overload]  # ty: ignore[no-matching-overload]

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        description = f"{name}, {self.precision}, {format_count(self.workers, 'loader worker')}"
        world_size = distributed.get_world_size()
        return f"{world_size} ranks, each with {description}" if world_size > 1 else description


def select_device(name: str) -> torch.device:
    """Return the device for the value of --device. Raise UserError if it cannot be used."""
    if name == "auto":
        return get_default_device()
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        hint = describe_undetected_gpu() if name.startswith("cuda") else None
        raise UserError(
            f"--device {name} is not available on this machine. {hint or 'Pass --device auto or --device cpu.'}"
        ) from error
    reason = describe_missing_kernels(device)
    if reason:
        raise UserError(f"--device {name} cannot be used. {reason}")
    return device


def _get_rank_gpu(requested_device: torch.device) -> torch.device:
    """Return this rank's GPU. A launcher exposes either all of the node's GPUs to a rank, or only its own."""
    if distributed.get_world_size() == 1:
        return torch.device("cuda", requested_device.index or 0)
    return torch.device("cuda", distributed.get_local_rank() % torch.cuda.device_count())


def _select_fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def _select_worker_count(requested_count: int | None, device: torch.device) -> int:
    """Return the number of loader workers, which is at most this rank's number of CPU cores."""
    core_count = os.process_cpu_count() or 1
    if core_count == os.cpu_count():  # no launcher has set the CPU affinity, so the node's ranks share all cores
        core_count = max(1, core_count // distributed.get_local_world_size())
    if requested_count is not None:
        return min(requested_count, core_count)
    return 0 if device.type == "cpu" else min(core_count - 1, MAX_DEFAULT_WORKERS)


@contextmanager
def _disable_tf32() -> Generator[None]:
    """Stop cuDNN from rounding fp32 mantissas to 10 bits, which makes a GPU's boxes differ from a CPU's."""
    cudnn: Any = torch.backends.cudnn
    with _CUDNN_SETTINGS_LOCK:
        was_allowed = cudnn.conv.fp32_precision == "tf32"
        cudnn.allow_tf32 = False
        try:
            yield
        finally:
            cudnn.allow_tf32 = was_allowed


def _make_input_contiguous(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()
