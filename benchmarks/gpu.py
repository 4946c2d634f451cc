"""Check CUDA-graph replay against eager execution, and measure training speed on a GPU beside the peers.

    python -m benchmarks.gpu DATA [--runs fast accurate:170] [--ultralytics PYTHON] [--earlier CHECKOUT] [--short]

DATA is a dataset in YOLO form, with data.yaml, train/images and valid/images. With --short, everything is tiny, so
that it also runs on a CPU.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import detection
from benchmarks.cuda_graphs import ReplayedTrainStep
from detection.cli.process import tune_process
from detection.config import make_config
from detection.data import read_dataset
from detection.models.detector import build_detector
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.train_step import TrainStep

SHORT_OPTIONS = {"img_size": 64, "batch_size": 4, "pretrained_backbone": False, "neck_width": 16}
THROUGHPUT_EPOCHS = 6  # the first two are warm-up, and are not counted
# The loader prefetches up to 32 batches during validation, which would hide its cost in a short epoch.
MIN_EPOCH_BATCHES = 200


@contextmanager
def sample_utilization() -> Iterator[list[int]]:
    """Yield a list that holds the GPU's utilization in percent, sampled every 0.2 s, once the block has ended."""
    samples: list[int] = []
    if not torch.cuda.is_available():
        yield samples
        return
    gpu_id = f"GPU-{torch.cuda.get_device_properties(0).uuid}"  # nvidia-smi's indices ignore CUDA_VISIBLE_DEVICES
    command = [
        "nvidia-smi",
        "-i",
        gpu_id,
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "200",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield samples
        finally:
            monitor.terminate()
            lines = monitor.communicate()[0].splitlines()
            samples.extend(int(line) for line in lines if line.strip().isdecimal())  # MIG reports [N/A]


def compare_steps(data: Path, options: dict[str, Any], step_count: int) -> None:
    """Print the losses and the time of the same steps, run eagerly twice and then, on CUDA, replayed."""
    dataset = read_dataset(data)
    config = make_config("fast", options | {"lr": 0.002})
    device_context = DeviceContext.from_config(config)
    loader = TrainingBatches(dataset, config)
    batches = [loader.load_batch(index)[0].to(device_context.device) for index in range(step_count)]
    step_classes = {"eager": TrainStep, "eager again": TrainStep}
    if device_context.device.type == "cuda":
        step_classes["replayed"] = ReplayedTrainStep
    reference = None
    for name, step_class in step_classes.items():
        model = build_detector(config, dataset.class_names, {}, config.pretrained_backbone)
        train_step = step_class(model, device_context)
        losses = torch.stack([train_step.run(batch, 1.0)["loss"] for batch in batches]).cpu()
        reference = losses if reference is None else reference
        start_time = time.perf_counter()
        torch.stack([train_step.run(batch, 1.0)["loss"] for batch in batches]).cpu()
        step_seconds = (time.perf_counter() - start_time) / step_count
        difference = ((losses - reference).abs() / reference).mean()
        print(f"{name}: {1000 * step_seconds:.1f} ms per step, loss {losses[0]:.4f} to {losses[-1]:.4f}, ", end="")
        print(f"mean difference from eager {difference:.3%}", flush=True)


def measure_throughput(checkout: Path, data: Path, options: dict[str, Any], output_directory: Path) -> float:
    """Return the training images per second of `stratadet train` in `checkout`, with its loader."""
    recipe = output_directory.with_suffix(".yaml")
    sizes = {"aspect": 1, "crop_size": 0, "start_scale": 1, "mosaic": 1, "mosaic_until": 1, "freeze_until": 0}
    backbone = {"arch": "strata", "backbone": "mobilenetv3_large_100.ra_in1k"}
    recipe.write_text(json.dumps(backbone | sizes | options))
    command = [sys.executable, checkout / "train.py", data, "--config", recipe, "--out", output_directory]
    search_path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": search_path})
    timings = (output_directory / "timings.jsonl").read_text().splitlines()
    return statistics.median(json.loads(line)["images_per_second"] for line in timings[len(timings) // 3 :])


def measure_peer_throughput(python: str, data: Path, options: dict[str, Any], output_directory: Path) -> float:
    script = Path(__file__).with_name("ultralytics_peer.py")
    arguments = [data, output_directory, options["img_size"], options["batch_size"], options["epochs"]]
    output = subprocess.run([python, script, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
    return float(output.stdout.split()[-1])


def time_run(data: Path, run_name: str, options: dict[str, Any], output_directory: Path) -> None:
    """Train with default options, and print the time, AP and utilization. `run_name` is RECIPE or RECIPE:SECONDS."""
    recipe, _, seconds = run_name.partition(":")
    time_limit = {"time_limit": float(seconds)} if seconds else {}
    start_time = time.perf_counter()
    with sample_utilization() as samples:
        run = detection.train(data, recipe, output_directory, **options, **time_limit)
    utilization = f", GPU {statistics.mean(samples):.0f}% busy" if samples else ""
    metrics = f"mAP50-95 {100 * run.scores['coco_ap']:.1f}, mAP50 {100 * run.scores['voc_map']:.1f}"
    print(f"{run_name} on {data.name}: {time.perf_counter() - start_time:.0f} s, {metrics}{utilization}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="*", default=["fast"], help="whole runs, as RECIPE or RECIPE:SECONDS")
    parser.add_argument("--ultralytics", metavar="PYTHON", help="an interpreter that can import ultralytics")
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT", help="an earlier version of stratadet")
    parser.add_argument("--short", action="store_true", help="use a tiny model for a few steps")
    arguments = parser.parse_args()
    tune_process()
    data = arguments.data.resolve()
    options = SHORT_OPTIONS if arguments.short else {"img_size": 640, "batch_size": 16}
    options = options | {"epochs": 1 if arguments.short else THROUGHPUT_EPOCHS}
    epoch_images = 1 if arguments.short else MIN_EPOCH_BATCHES * options["batch_size"]
    image_count = sum(1 for _ in (data / "train/images").iterdir())
    throughput_options = options | {"epoch_repeats": math.ceil(epoch_images / image_count)}
    checkouts = {"stratadet": Path(__file__).resolve().parents[1], "earlier stratadet": arguments.earlier}
    with tempfile.TemporaryDirectory() as directory:
        for name, checkout in checkouts.items():
            if checkout:
                speed = measure_throughput(checkout.resolve(), data, throughput_options, Path(directory, name))
                print(f"{name}: {speed:,.0f} images/s", flush=True)
        if arguments.ultralytics:
            speed = measure_peer_throughput(arguments.ultralytics, data, options, Path(directory, "peer"))
            print(f"Ultralytics YOLO26n: {speed:,.0f} images/s", flush=True)
        for index, run_name in enumerate(arguments.runs):
            time_run(data, run_name, options if arguments.short else {}, Path(directory, f"run{index}"))
    # This runs last, since a failed capture can leave CUDA unusable in this process.
    compare_steps(data, options, step_count=4 if arguments.short else 30)


if __name__ == "__main__":
    main()
