"""The private memory of loader workers over one epoch of a large dataset. Linux only.

Every image is replaced by one small file, so only the annotations are needed.

python benchmarks/loader_memory.py ANNOTATIONS.json
"""

import multiprocessing
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from detection.config import Config
from detection.data import read_dataset
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.loader import load_batches

WORKER_COUNT = 2
MEASUREMENT_COUNT = 5


def read_private_mebibytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) // 1024


def main(annotations: str) -> None:
    dataset = read_dataset(annotations)
    with tempfile.TemporaryDirectory() as directory:
        Image.new("RGB", (64, 48)).save(Path(directory, "a.jpg"))
        dataset = replace(dataset, root=Path(directory), files=np.full_like(dataset.files, "a.jpg"))
        batches = TrainingBatches(dataset, Config(img_size=64, batch_size=64, colour=0))
        measured_indices = np.linspace(20, batches.batches_per_epoch - 1, MEASUREMENT_COUNT).astype(int)
        requests = ((batch_index, 0.0) for batch_index in range(batches.batches_per_epoch))
        device_context = DeviceContext(torch.device("cpu"), "fp32", WORKER_COUNT)
        for batch_index, _ in enumerate(load_batches(batches, requests, device_context)):
            if batch_index in measured_indices:
                memory = [read_private_mebibytes(worker.pid) for worker in multiprocessing.active_children()]
                print(f"{(batch_index + 1) * batches.batch_size:>8,} images: {memory} MiB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
