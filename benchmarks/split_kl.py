"""Plot the KL divergence of the validation class distribution from the whole dataset's, by dataset size.

python -m benchmarks.split_kl [--seeds 5] [--out docs/images/split_kl.png]
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

import splits
from benchmarks.split_data import load_real_counts

SIZES = (200, 500, 1000, 2000, 5000, 20000, 50000)


def measure_validation_kl(counts: sparse.csr_array, size: int, method: str, seed: int) -> float | None:
    # A separate random stream, so that the sample is independent of the split's shuffle.
    sample = counts[np.random.default_rng([seed, size]).choice(counts.shape[0], size, replace=False)]
    return splits.balance(sample, splits.METHODS[method](sample, [0.8, 0.2], seed=seed).assignment).kl[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", default="docs/images/split_kl.png")
    arguments = parser.parse_args()
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("VOC2012", "COCO train"), strict=True):
        counts = load_real_counts(name)
        sizes = [size for size in SIZES if size < counts.shape[0]] + [counts.shape[0]]
        for method in splits.METHODS:
            kl = np.array(
                [
                    [measure_validation_kl(counts, size, method, seed) for size in sizes]
                    for seed in range(arguments.seeds)
                ]
            )
            axes.plot(sizes, kl.mean(axis=0), marker="o", label=method)
            axes.fill_between(sizes, kl.min(axis=0), kl.max(axis=0), alpha=0.2)
            cells = (f"{size}: {mean:.1e}" for size, mean in zip(sizes, kl.mean(axis=0), strict=True))
            print(name, method, *cells, sep=" | ", flush=True)
        axes.set(title=name, xscale="log", yscale="log", xlabel="images in the dataset")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("KL(validation ‖ whole dataset), nats")
    figure.axes[0].legend(title=f"mean and range of {arguments.seeds} seeds")
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
