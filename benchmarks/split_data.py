"""Count matrices for the split benchmarks: real ones from STRATADET_TEST_DATA, and seeded long-tailed ones."""

import lzma
import os
from pathlib import Path

import numpy as np
from scipy import sparse

REAL_DATASETS = ("VOC2012", "COCO val", "COCO train")


def load_real_counts(name: str, data_directory: Path | None = None) -> sparse.csr_array:
    if data_directory is None and "STRATADET_TEST_DATA" not in os.environ:
        raise SystemExit("Set STRATADET_TEST_DATA to the directory that contains VOC2012 and coco-boxes.")
    data_directory = data_directory or Path(os.environ["STRATADET_TEST_DATA"])
    if name == "VOC2012":
        from detection.data import read_dataset

        dataset = read_dataset(data_directory / name)
        return dataset.build_count_matrix()[
            np.sort(np.concatenate([dataset.partitions[partition] for partition in ("train", "val")]))
        ]
    with lzma.open(data_directory / "coco-boxes" / f"{name.removeprefix('COCO ')}2017.csv.xz", "rt") as file:
        image_ids, labels = np.loadtxt(file, np.int64, delimiter=",", skiprows=1, usecols=(0, 1), unpack=True)
    return sparse.csr_array((np.ones_like(labels), (np.unique(image_ids, return_inverse=True)[1], labels)))


def make_long_tailed_counts(
    image_count: int,
    class_count: int,
    *,
    seed: int,
    labels_per_image: float = 2.0,
    crowd_probability: float = 0.05,
    exponent: float = 1.3,
) -> sparse.csr_array:
    """Draw Zipf-distributed labels. With `crowd_probability`, a label has 12 to 60 objects in its image."""
    rng = np.random.default_rng(seed)
    image_indices = np.repeat(np.arange(image_count), 1 + rng.poisson(labels_per_image - 1, image_count))
    frequencies = 1 / np.arange(1, class_count + 1) ** exponent
    labels = rng.choice(class_count, len(image_indices), p=frequencies / frequencies.sum())
    is_crowd = rng.random(len(image_indices)) < crowd_probability
    object_counts = np.where(is_crowd, rng.integers(12, 61, len(image_indices)), rng.geometric(0.6, len(image_indices)))
    return sparse.csr_array((object_counts, (image_indices, labels)), shape=(image_count, class_count))
