"""Label Studio's brush masks: a bit stream that run-length encodes the RGBA values of the whole image."""

from collections.abc import Sequence

import numpy as np

CHANNEL_COUNT = 4


def compute_brush_box(rle: Sequence[int], width: int, height: int) -> tuple[int, int, int, int]:
    """Return the xyxy box, in pixels, around the painted pixels. Raise ValueError if `rle` is invalid or empty."""
    alpha = decode_brush_mask(rle, width, height)
    columns = np.flatnonzero(alpha.any(0)).tolist()
    rows = np.flatnonzero(alpha.any(1)).tolist()
    if not rows:
        raise ValueError("the mask is empty")
    return columns[0], rows[0], columns[-1] + 1, rows[-1] + 1


def decode_brush_mask(rle: Sequence[int], width: int, height: int) -> np.ndarray:
    """Return which pixels are painted, as a boolean height × width array."""
    return _decode_rle(rle, width * height * CHANNEL_COUNT).reshape(height, width, CHANNEL_COUNT)[..., -1]


def _decode_rle(rle: Sequence[int], value_count: int) -> np.ndarray:
    """Return which values are nonzero.

    The header holds the value count (32 bits), the bits per value (5), and four sizes of a run's length field (4 each).
    A run holds a repeat flag (1), the index of its length field's size (2), its length, and its one or many values.
    All sizes and lengths are stored minus 1.
    """
    bits = "".join(f"{byte:08b}" for byte in bytes(rle))
    bit_offset = 0

    def read_bits(bit_count: int) -> int:
        nonlocal bit_offset
        bit_offset += bit_count
        if bit_offset > len(bits):
            raise ValueError("the run-length encoded mask is truncated")
        return int(bits[bit_offset - bit_count : bit_offset], 2)

    if read_bits(32) != value_count:
        raise ValueError("the mask's size differs from the image's size")
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    is_nonzero = np.zeros(value_count, bool)
    start = 0
    while start < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        values = [read_bits(value_bits) for _ in range(1 if is_repeated else length)]
        if any(values):
            is_nonzero[start : start + length] = values
        start += length
    return is_nonzero
