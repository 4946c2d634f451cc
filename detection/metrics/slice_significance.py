"""A permutation test for slices that have a higher error rate than the other images.

Each permutation records the highest statistic over all slices and rates (Westfall and Young's max-T), so the p-values
are already adjusted for the number of slices.
"""

import numpy as np

from detection.structures.instances import compute_offsets

PERMUTATION_COUNT = 999
UNITS_PER_CHUNK = 1 << 14  # keeps the permuted terms in the CPU cache


def compute_slice_p_values(errors: np.ndarray, trials: np.ndarray, slice_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return the adjusted one-sided p-values of the rates sum(errors) / sum(trials), as slices × rates.

    Args:
        errors: The numerators, as units × rates. A unit is an image, or a group of images that is permuted as one.
        trials: The denominators, as units × rates.
        slice_ids: The slice of each unit, numbered from 0 without gaps.
        seed: The seed of the permutations.
    """
    terms = _compute_unit_terms(errors, trials)
    totals = terms.sum(0)
    slice_starts = compute_offsets(np.bincount(slice_ids))[:-1]

    def compute_statistics(orders: np.ndarray) -> np.ndarray:
        """Return Welch's statistic of each slice against the rest, as orders × slices × rates."""
        sums = np.add.reduceat(terms.take(orders, 0), slice_starts, axis=1)
        slice_excess, slice_variance = _estimate_excess_rate(sums)
        rest_excess, rest_variance = _estimate_excess_rate(totals - sums)
        with np.errstate(invalid="ignore", divide="ignore"):
            statistics = (slice_excess - rest_excess) / np.sqrt(slice_variance + rest_variance)
        return np.where(np.isfinite(statistics), statistics, -np.inf)

    observed = compute_statistics(np.argsort(slice_ids, kind="stable")[None])[0]
    rng = np.random.default_rng(seed)
    chunk_size = max(UNITS_PER_CHUNK // len(terms), 1)
    maxima = []
    for start in range(0, PERMUTATION_COUNT, chunk_size):
        orders = np.tile(np.arange(len(terms)), (min(chunk_size, PERMUTATION_COUNT - start), 1))
        maxima.append(compute_statistics(rng.permuted(orders, axis=1)).max((1, 2)))
    # The tolerance counts a permutation as a tie if only the order of summation differs.
    lower_counts = np.searchsorted(np.sort(np.concatenate(maxima)), observed - 1e-6)
    return 1 - lower_counts / (PERMUTATION_COUNT + 1)


def _compute_unit_terms(errors: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return the six terms whose sums `_estimate_excess_rate` takes, as units × rates × 6."""
    residuals = errors - trials * errors.sum(0) / trials.sum(0).clip(1)
    residuals[np.abs(residuals) < 1e-9] = 0  # rounding errors, if all units have the same rate
    residual_sum_of_squares = np.square(residuals).sum(0)
    # A few units cannot estimate their own variance. Its lower bound is the pooled variance, for independent trials or
    # for fully correlated trials within a unit, whichever is higher.
    min_variances = residual_sum_of_squares * np.maximum(
        trials / trials.sum(0).clip(1), trials**2 / np.square(trials).sum(0).clip(1)
    )
    return np.stack([residuals, trials, residuals**2, residuals * trials, trials**2, min_variances], -1)


def _estimate_excess_rate(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how far the rate of some units exceeds the pooled rate, and its variance. Both are NaN without trials."""
    residuals, trials, squared_residuals, products, squared_trials, min_variance = np.moveaxis(sums, -1, 0)
    trials = np.where(trials > 0, trials, np.nan)
    excess = residuals / trials
    variance = squared_residuals - 2 * excess * products + excess**2 * squared_trials
    return excess, np.maximum(variance, min_variance) / trials**2
