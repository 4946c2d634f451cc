"""The options that define what the numbers and ids of a predictions file mean."""

import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal, Self


@dataclass(frozen=True)
class PredictionFormat:
    """Each field is the flag of `evaluate` with the same name. None selects the default of the file type."""

    box_format: Literal["xywh", "xyxy", "cxcywh", "yxyx", "xxyy", "polygon"] | None = None
    box_units: Literal["pixels", "normalised", "percent"] | None = None
    resized: str | None = None  # the text of a `Resize`, or "none"
    predictions_origin: Literal[0, 1] | None = None  # the coordinate of the leftmost and topmost pixel
    score_column: Literal["second", "last", "second-last"] | None = None  # for text files only
    score_type: Literal["confidence", "track-id"] | None = None
    image_ids: Literal["data", "stem"] | None = None  # the dataset's image ids, or the stems of its files
    image_offset: int | None = None  # added to each image id
    class_ids: Literal["data", "order"] | None = None  # the dataset's class ids, or its class indices from 0
    id_offset: int | None = None  # added to each class id
    class_names: tuple[str, ...] | None = None  # the model's classes, indexed from 0

    def __or__(self, other: PredictionFormat) -> Self:
        """Return a copy in which the options that `other` sets take precedence."""
        return replace(self, **other.get_explicit_options())

    def get_explicit_options(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def format_flags(self) -> str:
        """Format the explicit options as shell-quoted command-line flags."""
        arguments = []
        for name, value in self.get_explicit_options().items():
            arguments.append(f"--{name.replace('_', '-')}")
            arguments += value if isinstance(value, tuple) else [str(value)]
        return shlex.join(arguments)
