"""Measure the optimality gap where the rounding bound is unattainable, and the time and memory on large problems.

python -m benchmarks.split_hard CASE... [--seeds 5]

Measured on one AMD EPYC core, as runs proved optimal and median gap:

    case          80/20      70/20/10    5 folds
    lumpy         10/10, 0   10/10, 0    10/10, 0
    lumpier       4/5, 0     0/5, 1.3%   0/5, 0.09%
    flat-lumpy    4/5, 0     0/5, 12%    1/5, 0.17%
    coco-200      2/3, 0                 0/3, 1.5%
    voc-groups    0/3, 500%              0/3, 508%
"""

import argparse
import resource
import time

import numpy as np

import splits
from benchmarks.split_data import load_real_counts, make_long_tailed_counts

RATIOS = {"80/20": [0.8, 0.2], "70/20/10": [0.7, 0.2, 0.1], "5 folds": [0.2] * 5}
CASES = {
    "lumpy": lambda seed: (make_long_tailed_counts(1500, 60, seed=seed), None),
    "lumpier": lambda seed: (
        make_long_tailed_counts(1500, 60, seed=seed, labels_per_image=3, crowd_probability=0.2),
        None,
    ),
    "flat-lumpy": lambda seed: (
        make_long_tailed_counts(1500, 60, seed=seed, labels_per_image=3, crowd_probability=0.1, exponent=1),
        None,
    ),
    "million": lambda seed: (
        make_long_tailed_counts(1_000_000, 1200, seed=seed, labels_per_image=3, crowd_probability=0),
        None,
    ),
    "lumpy-million": lambda seed: (make_long_tailed_counts(1_000_000, 1200, seed=seed, labels_per_image=3), None),
    "coco-200": lambda seed: (load_real_counts("COCO val")[200 * seed : 200 * (seed + 1)], None),
    "voc-groups": lambda seed: (load_real_counts("VOC2012"), np.random.default_rng(seed).integers(300, size=11540)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--ratios", nargs="+", choices=RATIOS, default=list(RATIOS))
    arguments = parser.parse_args()
    print("case | ratios | proved | median gap | worst gap | median s | slowest s | mean objective | peak MB so far")
    for case in arguments.cases:
        for name in arguments.ratios:
            results = []
            seconds = []
            for seed in range(arguments.seeds):
                counts, groups = CASES[case](seed)
                start_time = time.perf_counter()
                results.append(splits.stratify(counts, RATIOS[name], seed=seed, groups=groups))
                seconds.append(time.perf_counter() - start_time)
            gaps = [split.objective / split.lower_bound - 1 for split in results]
            print(
                f"{case} | {name} | {sum(split.optimal for split in results)}/{len(results)} | {np.median(gaps):.2%} | "
                f"{max(gaps):.2%} | {np.median(seconds):.1f} | {max(seconds):.1f} | "
                f"{np.mean([split.objective for split in results]):.4g} | "
                f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
