"""Stratified dataset splits with a proven lower bound: a count matrix in, a partition index per image out."""

from splits.figure import balance_figure
from splits.folds import StratifiedFolds, fold_ratios, label_counts
from splits.inputs import SplitError
from splits.measures import Balance, balance
from splits.methods import DEFAULT_TIME_LIMIT, METHODS, Split, greedy, random, stratify

__all__ = [
    "DEFAULT_TIME_LIMIT",
    "METHODS",
    "Balance",
    "Split",
    "SplitError",
    "StratifiedFolds",
    "balance",
    "balance_figure",
    "fold_ratios",
    "greedy",
    "label_counts",
    "random",
    "stratify",
]
