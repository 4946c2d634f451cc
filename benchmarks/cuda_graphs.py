"""Replay of a training step as a CUDA graph, so that the GPU does not wait for the host to launch 2,000 kernels.

The capture has never run on a GPU. It stays out of the package until gpu.py has shown there that it matches the eager
losses. It supports one rank, a fused optimizer and no gradient accumulation.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from detection.models.detector import Batch, Detector
from detection.runtime.device import DeviceContext
from detection.training.train_step import TrainStep

type StepShape = tuple[int, ...]


class CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    losses: Tensor


class GraphedStep:
    """Run `step(batch, lr_factor)` through one CUDA graph for each batch shape.

    `step` must update all of its state in place, and read nothing back to the host. The first batch of a shape runs
    eagerly, which creates lazy state and selects kernels. The second is captured.
    """

    def __init__(
        self, step: Callable[[Batch, Tensor], Tensor], optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self.step = step
        self.optimizer = optimizer
        self.stream = torch.cuda.Stream(device)
        self.lr_factor = torch.zeros((), device=device)
        self.warm_shapes: set[StepShape] = set()
        self.captured: dict[StepShape, CapturedStep] = {}

    def __call__(self, batch: Batch, lr_factor: float | Tensor) -> Tensor:
        shape = (*batch.images.shape, *batch.labels.shape)
        self.lr_factor.fill_(lr_factor)
        if shape not in self.warm_shapes:
            self.warm_shapes.add(shape)
            return self._warm_up(batch)
        if shape not in self.captured:
            self.captured[shape] = self._capture(batch)
        graph, inputs, losses = self.captured[shape]
        for static_input, tensor in zip(inputs, batch, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return losses.clone()

    def _warm_up(self, batch: Batch) -> Tensor:
        # An eager step cannot use the graphs' memory pool. Releasing it keeps the peak memory at that of one step.
        torch.cuda.synchronize()
        self.captured.clear()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream):
            losses = self.step(batch, self.lr_factor)
        torch.cuda.synchronize()
        return losses

    def _capture(self, batch: Batch) -> CapturedStep:
        graph = torch.cuda.CUDAGraph()
        inputs = Batch(*(tensor.clone() for tensor in batch))
        pool = next((step.graph.pool() for step in self.captured.values()), None)
        self._set_capturable(True)
        try:
            # thread_local, because the DataLoader's pin-memory thread calls CUDA during the capture.
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                losses = self.step(inputs, self.lr_factor)
        finally:
            self._set_capturable(False)  # a checkpoint with this flag could not resume on a CPU
        return CapturedStep(graph, inputs, losses)

    def _set_capturable(self, is_capturable: bool) -> None:
        for group in self.optimizer.param_groups:
            group["capturable"] = is_capturable


class ReplayedTrainStep(TrainStep):
    def __init__(self, model: Detector, device_context: DeviceContext) -> None:
        super().__init__(model, device_context)
        self.graphed_step = GraphedStep(super()._run_step, self.optimizer, device_context.device)

    def _run_step(self, batch: Batch, lr_factor: float | Tensor) -> Tensor:
        return self.graphed_step(batch, lr_factor)
