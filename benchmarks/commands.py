"""Measure the wall time and peak memory of each command as a process, on a small and a large dataset.

    python benchmarks/commands.py SMALL LARGE RUN

SMALL and LARGE are datasets in VOC format, and RUN is the directory of a finished run on LARGE.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def benchmark_command(*arguments: object) -> str:
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "detection", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return f"{time.perf_counter() - start_time:.2f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def measure_throughput(checkpoint: Path, data: Path) -> tuple[float, ...]:
    """Return the images per second from files to boxes, and of the network alone, as medians of five runs."""
    # Imported last, since a child process inherits its parent's peak memory.
    import torch

    import detection
    from detection.cli.process import tune_process
    from detection.data import read_dataset
    from detection.models.freezing import fuse_conv_bn

    tune_process()
    model = detection.load(checkpoint, "cpu")
    dataset = read_dataset(data)
    files = [dataset.get_image_path(index) for index in range(480)]
    network = fuse_conv_bn(model.checkpoint.build_model().to(memory_format=torch.channels_last).requires_grad_(False))
    batch = network.probe(network.config.input_size).repeat(16, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    timings = []
    for _ in range(5):
        start_time = time.perf_counter()
        list(model.stream(files))
        split_time = time.perf_counter()
        with torch.no_grad():
            for _ in range(len(files) // len(batch)):
                network.predict_all_boxes(batch)
        timings.append((split_time - start_time, time.perf_counter() - split_time))
    return tuple(len(files) / statistics.median(seconds) for seconds in zip(*timings, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("small", "large", "run"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows: dict[str, list[str]] = {}
        for data in (options.small, options.large):
            out = Path(directory, data.name)
            run = options.run if data is options.large else out / "run"
            checkpoint = run / "best.pt"
            train_arguments = (data, "--config", "fast", "--epochs", 1)
            commands = {
                "train --help": ("train", "--help"),
                "check": ("check", data, "--json", out / "check.json"),
                "split": ("split", data, "--out", out / "split"),
                "train --epochs 1": ("train", *train_arguments, "--out", out / "run"),
                "evaluate --checkpoint": (
                    "evaluate",
                    data,
                    "--checkpoint",
                    checkpoint,
                    "--save-coco",
                    out / "test.json",
                ),
                "evaluate --predictions": (
                    "evaluate",
                    data,
                    "--predictions",
                    out / "test.json",
                    "--report",
                    out / "r.html",
                ),
                "predict": ("predict", checkpoint, data / "JPEGImages", "--json", out / "predictions.json"),
                "export": ("export", checkpoint, "--out", out / "model.onnx"),
                "crossval --folds 2 --epochs 1": ("crossval", *train_arguments, "--folds", 2, "--out", out / "search"),
                "leaderboard": ("leaderboard", run),
                "synthetic": ("synthetic", "--images", len(list(data.glob("JPEGImages/*"))), "--out", out / "shapes"),
            }
            for name, arguments in commands.items():
                rows.setdefault(name, []).append(benchmark_command(*arguments))
    for name, cells in rows.items():
        print(f"| `{name}` | {' | '.join(cells)} |")
    predict_speed, network_speed = measure_throughput(options.run / "best.pt", options.large)
    print(f"predict {predict_speed:.0f} images/s, network alone {network_speed:.0f} images/s")


if __name__ == "__main__":
    main()
