"""Decode the TIFF files that Pillow reduces to 8 bits or cannot open: any sample type, band count and page count."""

from typing import IO, Any

import numpy as np

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_DECODED_BYTES = 2**32
MIN_IS_BLACK = 1
RGB = 2
ALPHA_SAMPLES = (1, 2)  # associated and unassociated


class Tiff:
    """The first page of an open TIFF file, with its orientation tag applied, as Pillow applies it."""

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        file.seek(0)
        self._pages: Any = tifffile.TiffFile(file).pages
        self._page = self._pages.first
        orientation = self._page.tags.valueof("Orientation", 1)
        self._orientation = int(orientation) if orientation in range(1, 9) else 1
        size = (int(self._page.imagewidth), int(self._page.imagelength))
        self.size = (size[1], size[0]) if self._orientation > 4 else size

    @property
    def is_high_bit_depth(self) -> bool:
        """Whether the samples are intensities of any type other than uint8 or bool."""
        is_8_bit = self._page.dtype in (np.uint8, np.bool_)
        return not is_8_bit and self._page.photometric <= RGB

    @property
    def is_multispectral(self) -> bool:
        """Whether the image has several bands, but no color model."""
        return self._page.photometric <= MIN_IS_BLACK and self._band_count > 1

    def describe_ignored(self) -> list[str]:
        """Describe what the file holds besides the first three bands of its first page."""
        ignored = []
        page_count = 1 + sum(not (page.is_reduced or page.is_mask) for page in self._pages[1:])
        if page_count > 1:
            ignored.append(f"{page_count - 1} of {page_count} pages")
        if self._page.imagedepth > 1:
            ignored.append(f"{self._page.imagedepth - 1} of {self._page.imagedepth} slices")
        if self._band_count > 3 and self._page.photometric <= RGB:
            ignored.append(f"{self._band_count - 3} of {self._band_count} bands")
        return ignored

    def read_values(self) -> np.ndarray:
        """Return at most three bands, as H × W × C in the file's sample type."""
        if self._page.nbytes > MAX_DECODED_BYTES:
            raise OSError(f"its {self._page.nbytes:,} decoded bytes exceed the limit of {MAX_DECODED_BYTES:,}")
        segments = zip(self._page.dataoffsets, self._page.databytecounts, strict=True)
        if any(offset + length > self._page.parent.filehandle.size for offset, length in segments):
            raise OSError("the file is truncated")
        # The axes are planes, slices, rows, columns and interleaved samples.
        values = self._page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1)[..., : min(3, self._band_count)]
        if values.dtype.kind == "c":
            values = np.abs(values)
        return apply_orientation(values, self._orientation)

    @property
    def _band_count(self) -> int:
        """The number of samples per pixel, excluding a trailing alpha sample."""
        has_alpha = any(sample in ALPHA_SAMPLES for sample in self._page.extrasamples[-1:])
        return int(self._page.samplesperpixel) - has_alpha


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip `image` according to a TIFF or EXIF `orientation` from 1 to 8."""
    if orientation > 4:
        image = image.swapaxes(0, 1)
    flipped_axes = {1: (), 2: (1,), 3: (0, 1), 0: (0,)}[orientation % 4]
    return np.flip(image, flipped_axes)
