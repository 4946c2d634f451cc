"""Compare the time of an fp32 training step on a CPU with and without Winograd convolutions.

    OMP_NUM_THREADS=1 python benchmarks/cpu_step.py DATA

The two variants alternate in one process, so that a change in the machine's load affects both.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from torch import nn

from detection.cli.process import tune_process
from detection.config import make_config
from detection.data import Dataset, read_dataset
from detection.models.detector import build_detector, get_registered_detector
from detection.models.freezing import apply_freezing
from detection.models.layer_conversion import WinogradConv2d
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.train_step import TrainStep

COMMON_OPTIONS = {"device": "cpu", "precision": "fp32", "img_size": 320, "batch_size": 8}
OPTIONS_BY_DETECTOR: dict[str, dict[str, Any]] = {
    "strata": {"arch": "strata", "freeze_until": 4, "freeze_depthwise": True, "freeze_norm": True, "opt": "muon"},
    "yolov2": {"arch": "yolov2", "grid_stride": 32},
}


def compare_steps(dataset: Dataset, options: dict[str, Any], step_count: int) -> tuple[float, float]:
    """Return the median CPU seconds of a step with direct convolutions, and with Winograd's."""
    config = make_config(None, COMMON_OPTIONS | options)
    fitted = get_registered_detector(config.arch).fit(dataset, config, None)
    device_context = DeviceContext.from_config(config)
    direct_step, winograd_step = (
        TrainStep(apply_freezing(build_detector(config, dataset.class_names, fitted)), device_context) for _ in range(2)
    )
    for layer in direct_step.fused_model.modules():
        if isinstance(layer, WinogradConv2d):
            layer.__class__ = nn.Conv2d
    batch, _ = TrainingBatches(dataset, config).load_batch(0)
    durations: dict[TrainStep, list[float]] = {direct_step: [], winograd_step: []}
    for _ in range(step_count):
        for train_step, seconds in durations.items():
            start_time = time.process_time()
            train_step.run(batch, 0.01)
            seconds.append(time.process_time() - start_time)
    return statistics.median(durations[direct_step]), statistics.median(durations[winograd_step])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=9)
    arguments = parser.parse_args()
    tune_process()
    dataset = read_dataset(arguments.data)
    for name, options in OPTIONS_BY_DETECTOR.items():
        direct, winograd = compare_steps(dataset, options, arguments.steps)
        print(f"{name}: direct {direct:.2f} s, Winograd {winograd:.2f} s, {direct / winograd:.2f} times as fast")


if __name__ == "__main__":
    main()
