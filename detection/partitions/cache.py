"""Arrays that are slow to compute from a dataset's images, stored in the user's cache directory."""

import hashlib
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from detection.utils.errors import UserError
from detection.utils.files import open_atomic

VERSION = 3  # increment it whenever a thumbnail or a comparison would give another result
MAX_FILE_COUNT = 200
MIN_SECONDS = 0.2  # a result that took less time to compute is not stored


def get_cache_directory() -> Path:
    base_directory = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path("~/.cache").expanduser()
    return Path(base_directory, "stratadet", "images")


def read_arrays(root: Path, name: str) -> dict[str, np.ndarray]:
    """Return the entry `name` of the dataset at `root`, or an empty dict if it is missing or corrupt."""
    try:
        with _get_entry_path(root, name).open("rb") as file, np.load(file) as archive:
            return dict(archive)
    except OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile:
        return {}


def write_arrays(root: Path, name: str, arrays: dict[str, np.ndarray], elapsed_seconds: float) -> None:
    """Store an entry, and evict the oldest. A cache that is read-only, full or inside the dataset is not written."""
    if elapsed_seconds < MIN_SECONDS:
        return
    with suppress(OSError, RuntimeError, UserError):
        path = _get_entry_path(root, name)
        if path.resolve().is_relative_to(root.resolve()):
            return
        with open_atomic(path) as file:
            np.savez(file, allow_pickle=False, **arrays)
        for old_path in sorted(path.parent.glob("*.npz"), key=os.path.getmtime)[:-MAX_FILE_COUNT]:
            old_path.unlink()


def _get_entry_path(root: Path, name: str) -> Path:
    digest = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]
    return get_cache_directory() / f"{digest}-{name}-v{VERSION}.npz"
