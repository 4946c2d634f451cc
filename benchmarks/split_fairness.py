"""Measure the sampling bias of the validation set: its fraction of multi-class and of crowded images.

python -m benchmarks.split_fairness

Measured percentages of validation images at 80/20, as mean ± standard deviation over 30 seeds:

    dataset      images with          whole set   milp         random
    VOC2012      several classes      39.5        39.7 ± 0.9   39.7 ± 0.9
    VOC2012      6 or more objects    11.1        11.2 ± 0.7   11.2 ± 0.7
    COCO val     several classes      79.3        79.3 ± 1.1   79.3 ± 1.1
    COCO val     17 or more objects   11.4        11.3 ± 0.8   11.4 ± 0.9
    COCO train   several classes      79.4        79.4 ± 0.3   79.4 ± 0.3
    COCO train   17 or more objects   10.9        10.9 ± 0.1   10.9 ± 0.2
    lumpy        several classes      58.5        59.2 ± 2.9   58.9 ± 2.4
    lumpy        10 or more objects   10.9        11.1 ± 1.3   11.3 ± 1.5
"""

import numpy as np

import splits
from benchmarks.split_data import REAL_DATASETS, load_real_counts, make_long_tailed_counts

SEED_COUNT = 30


def main() -> None:
    print("data | images | whole dataset | milp | random | images with the same partition in both")
    datasets = {name: load_real_counts(name) for name in REAL_DATASETS} | {
        "lumpy": make_long_tailed_counts(1500, 60, seed=0)
    }
    for name, counts in datasets.items():
        object_counts = counts.sum(axis=1)
        min_crowded_count = int(np.quantile(object_counts, 0.9))
        indicators = {
            "with several classes": (counts > 0).sum(axis=1) > 1,
            f"with {min_crowded_count}+ objects": object_counts >= min_crowded_count,
        }
        milp_masks, random_masks = (
            np.array([method(counts, [0.8, 0.2], seed=seed).assignment == 1 for seed in range(SEED_COUNT)])
            for method in (splits.stratify, splits.random)
        )
        for label, indicator in indicators.items():
            percentages = [
                100 * (masks & indicator).sum(axis=1) / masks.sum(axis=1) for masks in (milp_masks, random_masks)
            ]
            cells = [f"{values.mean():.1f} ± {values.std():.1f}%" for values in percentages]
            print(
                name,
                label,
                f"{indicator.mean():.1%}",
                *cells,
                f"{(milp_masks == random_masks).mean():.1%}",
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main()
