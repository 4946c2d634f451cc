"""Sorting names that contain numbers."""

import re


def build_natural_sort_key(name: str) -> list[str]:
    """Return a key that sorts cam2 before cam10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
