"""Matching, error rates, average precision and confidence intervals. This package never imports torch."""

from detection.metrics.api import Accumulator, score_arrays

__all__ = ["Accumulator", "score_arrays"]
