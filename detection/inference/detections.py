"""`Detections`, the result of a prediction. It does not import torch."""

import base64
import html
import io
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from detection.data.formats.outlines import build_coco_segmentations
from detection.data.images import Size
from detection.data.intensity import Scaling
from detection.inference.inputs import CapturedImage, ImageInput, capture_image, decode_image
from detection.inference.video import VideoReader, is_video
from detection.structures.instances import Instances
from detection.utils.errors import UserError, import_extra

if TYPE_CHECKING:
    import supervision

MAX_DISPLAYED_ROWS = 20
MAX_DISPLAYED_SIDE = 960  # pixels


class Detection(NamedTuple):
    """One object, as iteration over `Detections` yields it."""

    box: list[float]  # x1, y1, x2, y2
    score: float
    label: int
    name: str
    track_id: int | None


class FramePosition(NamedTuple):
    number: int  # from 0
    time: float  # in seconds
    interval: float  # the nominal seconds between two processed frames


@dataclass(frozen=True, eq=False)
class ImageOrigin:
    """The image that detections refer to. It holds its pixels only weakly, so that a list of results stays small."""

    size: Size
    path: Path | None = None
    frame: FramePosition | None = None
    scaling: Scaling = None
    reference: weakref.ref[Any] | None = None  # to a `CapturedImage`

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageOrigin, (self.size, self.path, self.frame, self.scaling)  # a weak reference cannot be pickled

    def get_cached_image(self) -> CapturedImage | None:
        return self.reference() if self.reference else None

    def read_pixels(self) -> np.ndarray:
        """Return the RGB pixels of the source file or video frame."""
        if self.path is None:
            raise UserError("These detections are of an in-memory image, which they do not keep. Pass it as `image`.")
        if self.frame is None or not is_video(self.path):
            return decode_image(self.path, self.scaling)
        cached_image = self.get_cached_image()
        if isinstance(cached_image, np.ndarray):
            return cached_image
        with closing(VideoReader(self.path).iter_frames(max(1, self.frame.number))) as frames:
            for frame in frames:
                if frame.number == self.frame.number:
                    return frame.image
        raise UserError(f"{self.path} no longer has the frame {self.frame.number}. Pass that frame as `image`.")


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The N objects detected in one image, sorted by descending score.

    An integer, a slice, a list of indices or a boolean mask selects a `Detections`. Iteration yields named tuples of
    `box`, `score`, `label`, `name` and `track_id`.

    Example:
        for box, score, label, name, track_id in detections[detections.scores > 0.5]:
            print(name, score, box)
    """

    instances: Instances
    class_names: Sequence[str]
    origin: ImageOrigin
    track_ids: np.ndarray | None = None  # from 1; None without tracking

    @property
    def boxes(self) -> np.ndarray:
        """An (N, 4) array of x1, y1, x2, y2 in pixels of the original image, after any EXIF rotation."""
        return self.instances.xyxy

    @property
    def scores(self) -> np.ndarray:
        """The confidence of each detection, from 0 to 1."""
        return self.instances.scores

    @property
    def labels(self) -> np.ndarray:
        """Indices into `class_names`."""
        return self.instances.labels

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[label] for label in self.labels.tolist()]

    @property
    def polygons(self) -> np.ndarray | None:
        """The (N, 4, 2) corners of oriented boxes, or None if the model predicts none."""
        return self.instances.polygons

    @property
    def masks(self) -> np.ndarray | None:
        """An (N, height, width) boolean array, which each access decodes, or None if the model predicts no masks."""
        if self.instances.masks is None:
            return None
        masks = np.zeros((len(self), *self.image_size[::-1]), np.bool_)
        for pixels, mask in zip(masks, self.instances.masks, strict=True):
            pixels[:] = mask.to_array(self.image_size)
        return masks

    @property
    def source(self) -> Path | None:
        """The image or video file, or None for an in-memory image."""
        return self.origin.path

    @property
    def image_size(self) -> Size:
        """The width and height of the image, after any EXIF rotation. They are 0 for an unreadable image."""
        return self.origin.size

    @property
    def frame(self) -> int | None:
        """The frame's number from 0, in a video or a tracked stream."""
        return self.origin.frame.number if self.origin.frame else None

    @property
    def time(self) -> float | None:
        """The frame's time in seconds, in a video or a tracked stream."""
        return self.origin.frame.time if self.origin.frame else None

    def __len__(self) -> int:
        return len(self.instances)

    def __getitem__(self, index: int | slice | Sequence[int] | Sequence[bool] | np.ndarray) -> Detections:
        rows = None
        with suppress(IndexError):
            rows = np.atleast_1d(np.arange(len(self))[index])
        # NumPy adds an axis for None or a single bool, which is the value of `detections.names == name`.
        if rows is None or rows.ndim != 1:
            raise IndexError(
                f"{index!r} is not an index of {len(self)} detections. Pass an integer, a slice, a list of integers "
                "or a boolean mask, such as np.isin(detections.names, names)."
            )
        track_ids = None if self.track_ids is None else self.track_ids[rows]
        return replace(self, instances=self.instances[rows], track_ids=track_ids)

    def __iter__(self) -> Iterator[Detection]:
        track_ids = [None] * len(self) if self.track_ids is None else self.track_ids.tolist()
        columns = (self.boxes.tolist(), self.scores.tolist(), self.labels.tolist(), self.names, track_ids)
        return map(Detection._make, zip(*columns, strict=True))

    def __repr__(self) -> str:
        width, height = self.image_size
        source = f" of {self.source}" if self.source else ""
        frame = "" if self.frame is None else f", frame {self.frame}"
        return f"<Detections{source}{frame} ({width} × {height}): {self.format_class_counts()}>"

    def format_class_counts(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in Counter(self.names).items()) or "no detections"

    def format_captions(self) -> list[str]:
        """Return the text that a drawing shows for each detection."""
        return [
            f"{item.name} {item.score:.2f}" if item.track_id is None else f"{item.name} #{item.track_id}"
            for item in self
        ]

    def at_least(self, thresholds: np.ndarray) -> Detections:
        """Return the detections whose score is at least `thresholds[label]`."""
        return self[self.scores >= thresholds[self.labels]]

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return a JSON-serializable dict per detection: `box` (xyxy), `score`, `label`, `name` and any `track_id`.

        An oriented box or a mask adds `segmentation`, in COCO's form.
        """
        entries = [{key: value for key, value in item._asdict().items() if value is not None} for item in self]
        if self.instances.task != "box":
            for entry, segmentation in zip(entries, build_coco_segmentations(self.instances), strict=True):
                entry["segmentation"] = segmentation
        return entries

    def to_supervision(self) -> supervision.Detections:
        """Return a copy as `supervision.Detections`, with the names in `data["class_name"]`."""
        data = {"class_name": np.array(self.names, str)}
        if self.polygons is not None:
            data["xyxyxyxy"] = self.polygons.copy()  # supervision's key for oriented boxes
        return import_extra("supervision", "to_supervision", "pip install supervision").Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            mask=self.masks,
            data=data,
        )

    def draw(self, image: ImageInput | None = None) -> Image.Image:
        """Return a copy of `image` with the detections drawn. The default is the source file or video frame."""
        from detection.reporting.image_grid import annotate_image

        pixels = self._read_pixels(image)
        normalized = self.instances.rescale(1 / np.array(self.image_size))
        return annotate_image(pixels, normalized.xyxy, self.labels, self.format_captions(), normalized)

    def crop(self, image: ImageInput | None = None) -> list[np.ndarray]:
        """Return the RGB pixels of each box, rounded outward. `image` defaults to the source file or video frame."""
        pixels = self._read_pixels(image)
        top_left = np.floor(self.boxes[:, :2]).astype(int).tolist()
        bottom_right = np.ceil(self.boxes[:, 2:]).astype(int).tolist()
        return [
            pixels[top:bottom, left:right].copy()
            for (left, top), (right, bottom) in zip(top_left, bottom_right, strict=True)
        ]

    def _read_pixels(self, image: ImageInput | None) -> np.ndarray:
        if image is None:
            pixels = self.origin.read_pixels()
        else:
            pixels = decode_image(capture_image(image, self.origin.scaling), self.origin.scaling)
        height, width = pixels.shape[:2]
        if (width, height) != self.image_size:
            raise UserError(
                f"image has width and height {(width, height)}, but the detections are of an image with "
                f"{self.image_size}. Pass the image that was predicted."
            )
        return pixels

    def _repr_html_(self) -> str:
        """Return a notebook's view: the drawing, if the image is still available, and a table."""
        parts = [f"<p>{html.escape(repr(self)[1:-1])}</p>"]
        with suppress(UserError):
            cached_image = self.origin.get_cached_image()
            drawing = self.draw(None if cached_image is None else decode_image(cached_image, self.origin.scaling))
            drawing.thumbnail((MAX_DISPLAYED_SIDE, MAX_DISPLAYED_SIDE))
            buffer = io.BytesIO()
            drawing.save(buffer, "JPEG", quality=85)
            parts.append(f'<img src="data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}">')
        parts.append("<table><tr><th>detection</th><th>x1, y1, x2, y2</th></tr>")
        displayed = self[:MAX_DISPLAYED_ROWS]
        for caption, box in zip(displayed.format_captions(), displayed.boxes.round().astype(int), strict=True):
            parts.append(f"<tr><td>{html.escape(caption)}</td><td>{', '.join(map(str, box))}</td></tr>")
        return "".join([*parts, "</table>"])
