"""Package a COCO pretraining run as strata-coco: its weights in fp16, and the hashes of its training images.

python -m benchmarks.bundle_coco RUN DATA
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from detection.config.detectors import StrataConfig
from detection.data import read_dataset
from detection.inference.checkpoint import Checkpoint
from detection.inference.checkpoint_paths import BUNDLED_PATH
from detection.partitions.fingerprint import COCO_HASHES_PATH
from detection.partitions.hashes import compute_hashes
from detection.partitions.manifest import Manifest
from detection.partitions.thumbnails import load_thumbnails

# The geometry that scores best on real photographs. All training options are reset, so that --init plans them again.
INFERENCE_CONFIG = StrataConfig(resize="stretch", img_size=352, aspect=1.22, max_detections=100)


def bundle_checkpoint(checkpoint: Checkpoint) -> None:
    weights = {
        name: tensor.half() if name.endswith("weight") and tensor.ndim > 1 else tensor
        for name, tensor in checkpoint.weights.items()
    }
    bundled = Checkpoint(
        config=INFERENCE_CONFIG,
        class_names=checkpoint.class_names,
        class_ids=checkpoint.class_ids,
        weights=weights,
        threshold=checkpoint.threshold,
        metrics=checkpoint.metrics,
        split=Manifest(partitions={}),
        trained_on=torch.zeros(0, dtype=torch.int64),
        data={},
        saw_coco=True,
    )
    bundled.save(BUNDLED_PATH)


def bundle_hashes(data: Path) -> None:
    dataset = read_dataset(data)
    hashes, is_valid = compute_hashes(load_thumbnails(dataset.select_images(dataset.partitions["train"])))
    np.save(COCO_HASHES_PATH, np.unique(hashes[is_valid], axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    bundle_checkpoint(Checkpoint.load(arguments.run))
    bundle_hashes(arguments.data)


if __name__ == "__main__":
    main()
