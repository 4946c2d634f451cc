"""The forms of a checkpoint argument: a file, a run directory, strata-coco or a hub model. It does not import torch."""

from os import PathLike
from pathlib import Path

HUB_PREFIX = "hf:"
BUNDLED_NAME = "strata-coco"
BUNDLED_PATH = Path(__file__).parents[1] / "models" / "weights" / f"{BUNDLED_NAME}.pt"


def is_hub_model(checkpoint: str | PathLike[str]) -> bool:
    """Return whether `checkpoint` is hf:OWNER/NAME, or a model directory saved by transformers."""
    is_saved_model = Path(checkpoint, "config.json").is_file() and not Path(checkpoint, "best.pt").exists()
    return is_saved_model or str(checkpoint).startswith(HUB_PREFIX)


def resolve_checkpoint_path(checkpoint: str | PathLike[str]) -> Path:
    """Return the best.pt of a run directory, the file of strata-coco, and any other `checkpoint` unchanged.

    A user's own checkpoint or run directory with the name strata-coco takes precedence.
    """
    path = Path(checkpoint)
    if path == Path(BUNDLED_NAME) and not path.is_file() and not (path / "best.pt").exists():
        return BUNDLED_PATH
    return path / "best.pt" if path.is_dir() and not is_hub_model(checkpoint) else path
