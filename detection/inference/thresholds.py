"""Score thresholds: one number, one number per class, or a file written by the `threshold` command."""

from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path

import msgspec
import numpy as np

from detection.utils.errors import UserError, suggest_closest
from detection.utils.files import read_json

Threshold = float | dict[str, float]  # validated; a dict has an entry for every class name
ThresholdInput = float | Mapping[str, float] | str | PathLike[str]


class _ThresholdFile(msgspec.Struct):
    threshold: Threshold


def resolve_threshold(threshold: ThresholdInput, class_names: Sequence[str]) -> Threshold:
    """Read `threshold` if it is a path, and validate it against the model's `class_names`."""
    if isinstance(threshold, str | PathLike):
        if not Path(threshold).exists():
            raise UserError(
                f"The score threshold {threshold} is neither a number nor an existing file. Pass a number from 0 to 1, "
                "or a file written by `stratadet threshold --json`."
            )
        threshold = read_json(Path(threshold), _ThresholdFile, "an output of the threshold command").threshold
    if not isinstance(threshold, Mapping):
        return _validate_score(threshold)
    threshold_by_name = {name: _validate_score(value) for name, value in threshold.items()}
    for name in threshold_by_name:
        if name not in class_names:
            raise UserError(
                f"The per-class score thresholds include {name!r}, which is not a class of the model."
                f"{suggest_closest(name, class_names)}"
            )
    for name in class_names:
        if name not in threshold_by_name:
            raise UserError(f"The per-class score thresholds lack the model's class {name!r}. Pass one for each class.")
    return {name: threshold_by_name[name] for name in class_names}


def get_class_thresholds(threshold: Threshold, class_names: Sequence[str]) -> np.ndarray:
    """Return an array of thresholds that is indexed by label."""
    return np.array([threshold[name] if isinstance(threshold, dict) else threshold for name in class_names])


def _validate_score(value: object) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise UserError(f"The score threshold must be from 0 to 1, not {value}.")
    return float(value)
