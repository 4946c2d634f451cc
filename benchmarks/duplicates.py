"""Recall, false positives and time of the search for re-encoded and resized copies.

python benchmarks/duplicates.py recall DATA...             100 validation images of each, copied into train
python benchmarks/duplicates.py untouched DATA... --sheet FILE.jpg     the copies in the data as it is
python benchmarks/duplicates.py speed DATA                 with an empty cache, and again
python benchmarks/duplicates.py hashes STORED DATA...      images that match the stored hashes of STORED
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from detection.data import Dataset, read_dataset
from detection.partitions.copies import find_copies
from detection.partitions.groups import find_groups, find_leaks
from detection.partitions.hashes import compute_stored_hashes, match_stored_hashes
from detection.partitions.thumbnails import load_thumbnails

COPY_COUNT = 100
INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_AREA, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4, cv2.INTER_NEAREST)
TILE_SIZE = (160, 120)
PAIRS_PER_ROW = 4


def measure_recall(dataset: Dataset) -> str:
    rng = np.random.default_rng(0)
    val = dataset.partitions["val"]
    originals = rng.choice(val, COPY_COUNT, replace=len(val) < COPY_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        files = [f"{directory}/{index}.jpg" for index in range(COPY_COUNT)]
        for index, (original, file) in enumerate(zip(originals, files, strict=True)):
            image = cv2.imread(str(dataset.get_image_path(original)))
            size = np.rint(np.multiply(image.shape[1::-1], 2 ** rng.uniform(-1, 1))).astype(int).tolist()
            image = cv2.resize(image, size, interpolation=INTERPOLATIONS[index % len(INTERPOLATIONS)])
            cv2.imwrite(file, image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])
        planted = dataset.select_images(np.concatenate([np.arange(len(dataset)), originals]))
        planted = replace(planted, files=np.concatenate([dataset.files, files]))
        group_ids = find_groups(planted, thumbnails=load_thumbnails(planted)).ids
    is_removed, _ = find_leaks({"train": len(dataset) + np.arange(COPY_COUNT), "val": val}, group_ids)
    return f"{is_removed.sum()} of {COPY_COUNT} copies removed"


def find_removed_pairs(dataset: Dataset) -> list[tuple[Path, Path]]:
    """Return each training image that only the search removes, with an evaluation image of its group."""
    was_removed, _ = find_leaks(dataset.partitions, find_groups(dataset).ids)
    groups = find_groups(dataset, thumbnails=load_thumbnails(dataset))
    is_removed, counterparts = find_leaks(dataset.partitions, groups.ids)
    return [
        (dataset.get_image_path(image_index), dataset.get_image_path(counterparts[image_index]))
        for image_index in np.flatnonzero(is_removed & ~was_removed)
    ]


def save_image_grid(pairs: list[tuple[Path, Path]], path: str) -> None:
    """Draw each pair with four times its absolute difference."""
    tiles = []
    for pair in pairs:
        first, second = (cv2.resize(cv2.imread(str(file)), TILE_SIZE, interpolation=cv2.INTER_AREA) for file in pair)
        tiles.append(np.hstack([first, second, cv2.convertScaleAbs(cv2.absdiff(first, second), alpha=4)]))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % PAIRS_PER_ROW)
    rows = [np.hstack(tiles[start : start + PAIRS_PER_ROW]) for start in range(0, len(tiles), PAIRS_PER_ROW)]
    cv2.imwrite(path, np.vstack(rows))


def measure_speed(dataset: Dataset) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        for name in ("empty cache", "cached"):
            wall_start = time.monotonic()
            cpu_start = time.process_time()
            pairs = find_copies(dataset)
            seconds = f"{time.monotonic() - wall_start:.1f} s, {time.process_time() - cpu_start:.1f} CPU s"
            print(f"{name}: {seconds} for {len(dataset):,} images, {len(pairs):,} copies", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=("recall", "untouched", "speed", "hashes"))
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--sheet")
    options = parser.parse_args()
    stored = compute_stored_hashes(read_dataset(options.data.pop(0))) if options.measurement == "hashes" else []
    all_pairs = []
    for path in options.data:
        dataset = read_dataset(path)
        if options.measurement == "recall":
            print(f"{path.name}: {measure_recall(dataset)}")
        elif options.measurement == "untouched":
            pairs = find_removed_pairs(dataset)
            all_pairs += pairs
            print(f"{path.name}: {len(pairs)} of {len(dataset.partitions['train']):,} training images removed")
        elif options.measurement == "speed":
            measure_speed(dataset)
        else:
            match_count = match_stored_hashes(dataset, stored).sum()
            print(f"{path.name}: {match_count:,} of {len(dataset):,} images match one of {len(stored):,} hashes")
    if options.sheet and all_pairs:
        save_image_grid(all_pairs, options.sheet)


if __name__ == "__main__":
    main()
