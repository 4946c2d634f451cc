"""The content of a predictions file before its numbers and ids are interpreted."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from detection.data.predictions.prediction_format import PredictionFormat
from detection.structures.masks import Mask


class NameKey(NamedTuple):
    """A file name or class name, as opposed to an id. No option of `PredictionFormat` changes its meaning."""

    text: str
    may_be_id: bool = False


class KeyColumn(NamedTuple):
    """The image or the class of each row, dictionary-encoded so that each distinct key is resolved only once."""

    keys: list  # the distinct ids and NameKeys
    key_indices: np.ndarray  # each row's index in `keys`

    @classmethod
    def from_values(cls, values: Sequence[Hashable]) -> Self:
        indices = {key: index for index, key in enumerate(dict.fromkeys(values))}
        return cls(list(indices), np.fromiter(map(indices.__getitem__, values), np.int64, len(values)))

    def has_ids(self) -> bool:
        return not all(isinstance(key, NameKey) for key in self.keys)


class PredictionRows(NamedTuple):
    """One row per prediction. Which of a row's numbers are the box and the score depends on the format."""

    path: Path
    images: KeyColumn
    classes: KeyColumn
    numbers: np.ndarray  # flat, in the file's order
    offsets: np.ndarray  # row i has numbers[offsets[i] : offsets[i + 1]], which are at least five
    default_format: PredictionFormat  # if it has no score_column, the score is last and --score-column is ignored
    describe_row: Callable[[int], str]  # returns the file and the line or entry of a row, for messages
    pixel_origin: int = 0  # the file type's first pixel coordinate, for boxes that are given as corners
    masks: Sequence[Mask] | None = None  # each row's `segmentation`, if the file type and the task have one
