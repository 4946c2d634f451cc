"""Short benchmarks of the device for the plan: training throughput, validation latency and memory capacity."""

import copy
import math
import statistics
import time

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from detection.config.options import STRIDE
from detection.data import Dataset
from detection.inference.torch_network import build_predictor
from detection.models.detector import Detector
from detection.models.freezing import apply_freezing, fuse_conv_bn, set_training_mode
from detection.runtime.device import DeviceContext
from detection.training.sampler import select_stratified_subset
from detection.utils import distributed

REFERENCE_PIXELS_PER_SECOND = 1.45e5  # of the benchmark block, on one AVX2 core in fp32
BENCHMARK_SECONDS = 0.7
BENCHMARK_MAP_SIDE = 40
BENCHMARK_CHANNELS = 48
BENCHMARK_BATCH_SIZES = {"cpu": 8, "cuda": 512}  # enough to saturate the device
GPU_BYTES_PER_BENCHMARK_SAMPLE = 2**25  # about four times what one needs in fp32
TIMED_PIXELS_PER_CORE = 5e5  # inference on these takes under half a second
GPU_TIMED_PIXELS_FACTOR = 4  # a GPU needs more pixels to outweigh its fixed costs
SCORING_SECONDS_PER_IMAGE = 0.002  # for the metrics and the report
MEMORY_HEADROOM = 1.25  # for the loss, the optimizer state and the EMA


def measure_speed(device_context: DeviceContext) -> float:
    """Return one rank's training speed in CPU cores, rounded to a power of √2 so that noise seldom changes a plan."""
    device = device_context.device
    batch_size = BENCHMARK_BATCH_SIZES.get(device.type, 64)
    if device_context.gpu_memory_bytes:
        batch_size = min(batch_size, device_context.gpu_memory_bytes // GPU_BYTES_PER_BENCHMARK_SAMPLE)
    with device_context.activate():
        block = device_context.move_to_device(_build_benchmark_block())
        shape = (batch_size, BENCHMARK_MAP_SIDE, BENCHMARK_MAP_SIDE, BENCHMARK_CHANNELS)
        features = torch.randn(shape, device=device).permute(0, 3, 1, 2)

    def time_step() -> float:
        start_time = time.perf_counter()
        with device_context.autocast():
            loss = block(features).mean()
        gradients = torch.autograd.grad(loss, list(block.parameters()))
        gradients[0].sum().item()  # waits for the device
        return time.perf_counter() - start_time

    time_step()  # loads the kernels
    durations = [time_step()]
    while sum(durations) < BENCHMARK_SECONDS:
        durations.append(time_step())
    speed = batch_size * BENCHMARK_MAP_SIDE**2 / statistics.median(durations) / REFERENCE_PIXELS_PER_SECOND
    return 2 ** (round(2 * math.log2(speed)) / 2)


def measure_validation_seconds(
    model: Detector, dataset: Dataset, device_context: DeviceContext, min_image_count: int = 1
) -> float:
    """Return the mean validation time per image of `dataset` with all ranks working, extrapolated from a subset."""
    predictor = build_predictor(model, device_context)
    image_pixels = predictor.geometry.count_input_pixels(dataset.sizes) / len(dataset)
    timed_pixels = TIMED_PIXELS_PER_CORE * device_context.relative_throughput
    if device_context.device.type != "cpu":
        timed_pixels *= GPU_TIMED_PIXELS_FACTOR
    image_count = min(len(dataset), max(1, min_image_count, int(timed_pixels / image_pixels)))
    subset = dataset.select_images(select_stratified_subset(dataset, image_count))
    durations = []
    for _ in range(2):  # the first pass loads kernels and maps memory, which can triple its time
        start_time = time.monotonic()
        for _ in predictor.stream(predictor.iter_readers(subset, range(image_count))):
            pass
        durations.append(time.monotonic() - start_time)
    inference_seconds = min(durations) * image_pixels / predictor.geometry.count_input_pixels(subset.sizes)
    return (inference_seconds + SCORING_SECONDS_PER_IMAGE) / distributed.get_world_size()


def can_fit_in_memory(model: Detector, device_context: DeviceContext, batch_size: int) -> bool:
    """Return whether the device can hold the forward and backward passes of `batch_size` of the largest samples."""
    with device_context.activate():
        try:
            _run_trial_step(model, device_context, math.ceil(MEMORY_HEADROOM * batch_size))
            can_fit = True
        except torch.OutOfMemoryError:
            can_fit = False
        # NCCL and the CUDA driver allocate outside torch's cache, which the trial may have grown to the whole device.
        torch.cuda.empty_cache()
    return can_fit


def _run_trial_step(model: Detector, device_context: DeviceContext, batch_size: int) -> None:
    """Run the network without its loss, whose all-reduce would wait for ranks that do not take part in planning."""
    network = fuse_conv_bn(device_context.move_to_device(apply_freezing(copy.deepcopy(model))))
    set_training_mode(network)
    config = model.config
    width, height = (STRIDE * round(side * (1 + config.multi_scale) / STRIDE) for side in config.sample_size)
    with device_context.autocast():
        outputs = network(network.probe((width, height)).expand(batch_size, -1, -1, -1))
    tree_leaves(outputs)[0].sum().backward()


def _build_benchmark_block() -> nn.Module:
    """Build an inverted residual and a 3 × 3 convolution: a detector's mix of arithmetic and memory traffic."""
    channels = BENCHMARK_CHANNELS
    expanded_channels = 4 * channels
    return nn.Sequential(
        nn.Conv2d(channels, expanded_channels, 1),
        nn.Hardswish(),
        nn.Conv2d(expanded_channels, expanded_channels, 3, padding=1, groups=expanded_channels),
        nn.Hardswish(),
        nn.Conv2d(expanded_channels, channels, 1),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.BatchNorm2d(channels),
        nn.SiLU(),
    )
