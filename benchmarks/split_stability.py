"""Measure how much a model's metrics vary over validation sets, with stratified and with random splits.

    python benchmarks/split_stability.py DATA PREDICTIONS.json --score-threshold X

The predictions are for DATA's test partition, as `evaluate.py --save-coco` writes them. That partition serves as
the dataset, and a fifth of it is sampled repeatedly.
"""

import argparse
from pathlib import Path

import numpy as np

import splits
from detection.data import read_dataset
from detection.data.predictions.format_detection import read_predictions
from detection.metrics.scoring import compute_metrics

METRIC_NAMES = ("voc_map", "det_err")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("--score-threshold", type=float, required=True)
    parser.add_argument("--draws", type=int, default=300)
    options = parser.parse_args()
    dataset = read_dataset(options.data)
    test_indices = dataset.partitions["test"]
    test_data = dataset.select_images(test_indices)
    predictions = read_predictions(options.predictions, dataset, test_indices).boxes.select_images(test_indices)

    def evaluate_subset(image_indices: np.ndarray) -> list[float]:
        metrics = compute_metrics(
            test_data.select_images(image_indices),
            predictions.select_images(image_indices),
            options.score_threshold,
            with_coco=False,
        )
        return [100 * metrics[key] for key in METRIC_NAMES]

    print(
        f"all {len(test_data):,} images:",
        dict(zip(METRIC_NAMES, np.round(evaluate_subset(np.arange(len(test_data))), 2).tolist(), strict=True)),
    )
    for method in ("milp", "random"):
        draws = (
            splits.METHODS[method](test_data.build_count_matrix(), [0.8, 0.2], seed=seed)
            for seed in range(options.draws)
        )
        results = np.array([evaluate_subset(np.flatnonzero(draw.assignment == 1)) for draw in draws])
        columns = (
            f"{key} {values.mean():.2f} ± {values.std(ddof=1):.2f}"
            for key, values in zip(METRIC_NAMES, results.T, strict=True)
        )
        print(f"{method:<7}", *columns, sep="  ")


if __name__ == "__main__":
    main()
