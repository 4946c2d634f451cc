"""Measure the time to a proved optimum on VOC2012 and COCO, and compare the objective with the baselines'.

python -m benchmarks.split_optima [--plain-model SECONDS]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from iterstrat.ml_stratifiers import IterativeStratification
from scipy import optimize, sparse

import splits
from benchmarks.split_data import REAL_DATASETS, load_real_counts

SEED_COUNT = 10


def run_iterative_stratification(counts: sparse.csr_array, ratios: list[float]) -> np.ndarray:
    return IterativeStratification(counts.toarray() > 0, np.array(ratios), np.random.RandomState(0))


def solve_reference_model(counts: sparse.csr_array, ratios: list[float], seconds: float) -> np.ndarray | None:
    """Solve the textbook formulation with SciPy's HiGHS. Return None if it finds no solution within `seconds`."""
    image_count = counts.shape[0]
    partition_count = len(ratios)
    columns = sparse.hstack([counts, np.ones((image_count, 1))])
    weights = np.tile(np.append(10 / np.maximum(1, counts.sum(axis=0)), 1), partition_count)
    slack = sparse.eye_array(len(weights))
    assignment_constraints = sparse.hstack([sparse.eye_array(image_count)] * partition_count)
    matrix = sparse.block_array(
        [[assignment_constraints, None, None], [sparse.block_diag([columns.T] * partition_count), -slack, slack]]
    )
    targets = np.append(np.ones(image_count), np.outer(ratios, columns.sum(axis=0)))
    costs = np.concatenate([np.zeros(image_count * partition_count), weights, weights])
    is_binary = np.arange(len(costs)) < image_count * partition_count
    options = {"time_limit": seconds}
    result = optimize.milp(costs, integrality=is_binary, constraints=(matrix, targets, targets), options=options)
    return None if result.x is None else result.x[is_binary].reshape(partition_count, image_count).argmax(axis=0)


def time_call(function: Callable, *args: object, **options: object) -> tuple:
    start_time = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plain-model", type=float, metavar="SECONDS", help="also solve the textbook MILP, with this time limit"
    )
    parser.add_argument("--data", nargs="+", choices=REAL_DATASETS, default=REAL_DATASETS)
    arguments = parser.parse_args()
    baselines = {
        "greedy": lambda *args: splits.greedy(*args).assignment,
        "random": lambda *args: splits.random(*args).assignment,
        "iterative-stratification": run_iterative_stratification,
    }
    if arguments.plain_model:
        baselines["plain model"] = partial(solve_reference_model, seconds=arguments.plain_model)
    print("data | partitions | worst objective | proved | median s | slowest s |", " | ".join(baselines))
    for name in arguments.data:
        counts = load_real_counts(name)
        for ratios in ([0.8, 0.2], [0.2] * 5):
            results, seconds = zip(
                *(time_call(splits.stratify, counts, ratios, seed=seed) for seed in range(SEED_COUNT)), strict=True
            )
            cells = [name, len(ratios), f"{max(split.objective for split in results):.5f}"]
            cells += [f"{sum(split.optimal for split in results)}/{SEED_COUNT}", f"{np.median(seconds):.3f}"]
            cells.append(f"{max(seconds):.3f}")
            for baseline in baselines.values():
                assignment, elapsed = time_call(baseline, counts, ratios)
                if assignment is None:
                    cells.append(f"no solution in {elapsed:.0f} s")
                else:
                    cells.append(f"{splits.random(counts, ratios, fixed=assignment).objective:.4g} in {elapsed:.2f} s")
            print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
