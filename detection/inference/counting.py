"""Counting tracked objects: line crossings by direction, and zone occupancy and dwell time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from detection.data.images import Size
from detection.inference.detections import Detections, FramePosition
from detection.inference.tracking import INSTALL_COMMAND, count_lost_track_frames
from detection.structures.boxes import compute_box_centers, compute_box_sizes
from detection.utils.errors import UserError, import_extra

# A crossing counts once the box's center is past the line by this fraction of the box's size, so that the jitter of
# an object that stands on the line does not count.
HYSTERESIS_RATIO = 0.1
LINE_COLOR = "yellow"
ZONE_COLOR = "cyan"


class Crossing(NamedTuple):
    frame: int
    time: float
    track_id: int
    label: int
    direction: str  # "in" or "out"


@dataclass(slots=True)
class TrackState:
    """What is known of a track that has not ended."""

    score_sums: Counter[int] = field(default_factory=Counter)  # by label
    last_update_index: int = 0
    last_time: float = 0.0
    zone_indices: set[int] = field(default_factory=set)  # of the zones that it was in at `last_time`

    @property
    def label(self) -> int:
        """The label with the highest total score so far, which a few misclassified frames do not change."""
        return max(self.score_sums, key=self.score_sums.__getitem__)


@dataclass(slots=True)
class Dwell:
    """The time that one track spent in one zone, over all its visits."""

    label: int
    first_time: float
    last_time: float
    seconds: float = 0.0


@dataclass
class Line:
    points: np.ndarray  # (2, 2)
    crossings: list[Crossing] = field(default_factory=list)
    line_zone: Any = None  # a supervision.LineZone, from the first frame on


@dataclass
class Zone:
    points: np.ndarray  # (N, 2)
    occupancy: int = 0  # in the latest frame
    occupancy_sum: int = 0  # over all frames
    max_occupancy_by_second: list[int | None] = field(default_factory=list)  # None for a second without a frame
    dwell_by_track: dict[int, Dwell] = field(default_factory=dict)


class ObjectCounter:
    """Counts the tracks of one video or stream at lines and in zones. An object's position is its box's center.

    Args:
        lines: For each line segment, x1, y1, x2, y2 in pixels. The direction "in" is upward across a line that is
            given from left to right, and rightward across one that is given from top to bottom.
        zones: For each polygon, three or more x, y pairs in pixels.

    Example:
        counter = detection.ObjectCounter(lines=[(320, 0, 320, 480)])
        for detections in model.stream("clip.mp4", track=True):
            counter.update(detections)
        print(counter.to_dict()["lines"][0]["in"])
    """

    def __init__(self, lines: Iterable[ArrayLike] = (), zones: Iterable[ArrayLike] = ()) -> None:
        for name, shapes in (("lines", lines), ("zones", zones)):
            if isinstance(shapes, str) or not isinstance(shapes, Iterable):
                raise UserError(f"{name} must be a list of {name}, not {shapes!r}.")
        self.lines = [Line(parse_line(line)) for line in lines]
        self.zones = [Zone(parse_zone(zone)) for zone in zones]
        self.frame_count = 0
        self._track_counts: Counter[int] = Counter()  # of the tracks that have ended, by label
        self._tracks: dict[int, TrackState] = {}
        self._class_names: Sequence[str] = ()
        self._frame_number = -1
        self._image_size: Size | None = None

    def update(self, detections: Detections) -> None:
        """Count the next frame's result from `Model.stream(source, track=True)`, even if it is empty."""
        frame = detections.origin.frame
        if detections.track_ids is None or frame is None:
            raise UserError("Counting needs track ids. Pass the results of model.stream(source, track=True).")
        if frame.number <= self._frame_number:
            raise UserError(
                f"The frame {frame.number} does not follow the frame {self._frame_number}. Pass each frame once and "
                "in order, and use a new ObjectCounter for each video."
            )
        if self._image_size is None and all(detections.image_size):  # an unreadable image has no size
            self.validate_image_size(detections.image_size, detections.source)
            self._image_size = detections.image_size
        if not self.frame_count:
            self._start(detections, frame)
        self._frame_number = frame.number
        self.frame_count += 1
        track_ids = detections.track_ids.tolist()
        labels = detections.labels.tolist()
        for track_id, label, score in zip(track_ids, labels, detections.scores.tolist(), strict=True):
            if track_id not in self._tracks:
                self._tracks[track_id] = TrackState()
            self._tracks[track_id].score_sums[label] += score
        centers = compute_box_centers(detections.boxes)
        if self.lines:
            self._update_lines(detections, centers, frame)
        for zone_index in range(len(self.zones)):
            self._update_zone(zone_index, track_ids, centers.tolist(), frame)
        for track_id in track_ids:
            self._tracks[track_id].last_update_index = self.frame_count
            self._tracks[track_id].last_time = frame.time
        self._remove_ended_tracks(frame)

    def validate_image_size(self, image_size: Size, source: Path | None) -> None:
        """Raise UserError if a line or zone lies outside the frames of `source`, which have `image_size`."""
        for zone in self.zones:
            _require_in_image("zone", zone.points, image_size, source)
        for line in self.lines:
            _require_in_image("line", line.points, image_size, source)

    def to_dict(self) -> dict[str, Any]:
        """Return the counts so far, as JSON-serializable values. docs/tracking.md describes the keys."""
        track_counts = self._track_counts + Counter(track.label for track in self._tracks.values())
        return {
            "frames": self.frame_count,
            "tracks": {self._class_names[label]: count for label, count in sorted(track_counts.items())},
            "lines": [self._describe_line(line) for line in self.lines],
            "zones": [self._describe_zone(zone) for zone in self.zones],
        }

    def draw(self, canvas: Image.Image) -> Image.Image:
        """Draw the lines, zones and current counts on a result of `Detections.draw`, in place, and return it."""
        for line in self.lines:
            in_count = line.line_zone.in_count if line.line_zone else 0
            self._draw_shape(canvas, line.points, f"in {in_count}, out {len(line.crossings) - in_count}", LINE_COLOR)
        for zone in self.zones:
            caption = f"now {zone.occupancy}, total {len(zone.dwell_by_track)}"
            self._draw_shape(canvas, zone.points, caption, ZONE_COLOR)
        return canvas

    def _start(self, detections: Detections, frame: FramePosition) -> None:
        supervision = import_extra("supervision", "Counting", INSTALL_COMMAND)
        self._class_names = detections.class_names
        for line in self.lines:
            start, end = (supervision.Point(*point) for point in line.points.tolist())
            max_absent_frames = count_lost_track_frames(frame.interval) + 2
            line.line_zone = supervision.LineZone(start, end, max_absent_frames=max_absent_frames)

    def _update_lines(self, detections: Detections, centers: np.ndarray, frame: FramePosition) -> None:
        # LineZone counts a box once all four corners have crossed, so it gets a small box around each center.
        margins = HYSTERESIS_RATIO * compute_box_sizes(detections.boxes)
        central_boxes = import_extra("supervision", "Counting", INSTALL_COMMAND).Detections(
            np.hstack([centers - margins, centers + margins]), tracker_id=detections.track_ids
        )
        for line in self.lines:
            for direction, has_crossed in zip(("in", "out"), line.line_zone.trigger(central_boxes), strict=True):
                for track_id in central_boxes.tracker_id[has_crossed].tolist():
                    label = self._tracks[track_id].label
                    line.crossings.append(Crossing(frame.number, frame.time, track_id, label, direction))

    def _update_zone(
        self, zone_index: int, track_ids: list[int], centers: list[list[float]], frame: FramePosition
    ) -> None:
        zone = self.zones[zone_index]
        contour = zone.points.astype(np.float32)
        zone.occupancy = 0
        for track_id, center in zip(track_ids, centers, strict=True):
            track = self._tracks[track_id]
            if cv2.pointPolygonTest(contour, center, False) < 0:
                track.zone_indices.discard(zone_index)
                continue
            zone.occupancy += 1
            dwell = zone.dwell_by_track.setdefault(track_id, Dwell(0, frame.time, frame.time))
            dwell.label = track.label
            dwell.last_time = frame.time
            # Frames in which the object was not detected count, if it is in the zone both before and after them.
            dwell.seconds += frame.time - track.last_time if zone_index in track.zone_indices else frame.interval
            track.zone_indices.add(zone_index)
        zone.occupancy_sum += zone.occupancy
        maxima = zone.max_occupancy_by_second
        second = int(frame.time)
        maxima.extend([None] * (second + 1 - len(maxima)))
        maxima[second] = max(maxima[second] or 0, zone.occupancy)

    def _remove_ended_tracks(self, frame: FramePosition) -> None:
        oldest_index = self.frame_count - count_lost_track_frames(frame.interval) - 1
        for track_id in [key for key, track in self._tracks.items() if track.last_update_index < oldest_index]:
            self._track_counts[self._tracks.pop(track_id).label] += 1

    def _describe_line(self, line: Line) -> dict[str, Any]:
        crossings = [
            {
                "frame": crossing.frame,
                "time": crossing.time,
                "track_id": crossing.track_id,
                "category_name": self._class_names[crossing.label],
                "direction": crossing.direction,
            }
            for crossing in line.crossings
        ]
        by_class: dict[str, dict[str, int]] = {}
        for crossing in line.crossings:
            by_class.setdefault(self._class_names[crossing.label], {"in": 0, "out": 0})[crossing.direction] += 1
        return {
            "points": line.points.tolist(),
            "in": sum(counts["in"] for counts in by_class.values()),
            "out": sum(counts["out"] for counts in by_class.values()),
            "by_class": by_class,
            "crossings": crossings,
        }

    def _describe_zone(self, zone: Zone) -> dict[str, Any]:
        dwells = zone.dwell_by_track
        return {
            "points": zone.points.tolist(),
            "occupancy": zone.occupancy,
            "max_occupancy": max(filter(None, zone.max_occupancy_by_second), default=0),
            "mean_occupancy": zone.occupancy_sum / max(1, self.frame_count),
            "max_occupancy_by_second": list(zone.max_occupancy_by_second),
            "mean_dwell_seconds": round(sum(d.seconds for d in dwells.values()) / len(dwells), 6) if dwells else None,
            "tracks": [
                {
                    "track_id": track_id,
                    "category_name": self._class_names[dwell.label],
                    "first_time": dwell.first_time,
                    "last_time": dwell.last_time,
                    "dwell_seconds": round(dwell.seconds, 6),
                }
                for track_id, dwell in dwells.items()
            ],
        }

    def _draw_shape(self, canvas: Image.Image, points: np.ndarray, caption: str, color: str) -> None:
        from detection.reporting.image_grid import FONT_SIZE, REFERENCE_IMAGE_SIZE
        from detection.reporting.text_rendering import render_text

        scale = max(1, round(max(canvas.size) / REFERENCE_IMAGE_SIZE))
        points = points * canvas.size / (self._image_size or canvas.size)
        draw = ImageDraw.Draw(canvas)
        draw.line([*points.ravel().tolist(), *points[0].tolist()], color, 2 * scale)
        text_mask = render_text(caption, FONT_SIZE * scale)
        left, top = np.minimum(points[0], np.subtract(canvas.size, text_mask.size)).clip(0).astype(int).tolist()
        draw.rectangle((left, top, left + text_mask.width, top + text_mask.height), color)
        canvas.paste("black", (left, top), text_mask)


def parse_line(coordinates: ArrayLike) -> np.ndarray:
    """Return the (2, 2) endpoints, from four numbers, two pairs, or text with commas."""
    points = _parse_points(coordinates)
    if len(points) != 2 or (points[0] == points[1]).all():
        raise UserError(f"The line {coordinates} must be X1,Y1,X2,Y2: two different points, in pixels.")
    return points


def parse_zone(coordinates: ArrayLike) -> np.ndarray:
    """Return the (N, 2) vertices, from 2N numbers, N pairs, or text with commas."""
    points = _parse_points(coordinates)
    if len(points) < 3 or not cv2.contourArea(cv2.convexHull(points.astype(np.float32))):
        raise UserError(
            f"The zone {coordinates} must be X1,Y1,X2,Y2,X3,Y3,...: three or more vertices of a polygon, in pixels. "
            "For a rectangle, pass its four corners."
        )
    if _has_crossing_edges(points):
        raise UserError(f"The zone {coordinates} has edges that cross. List its vertices in order around its outline.")
    return points


def _has_crossing_edges(vertices: np.ndarray) -> bool:
    """Return whether two edges of a polygon each have their endpoints strictly on opposite sides of the other."""
    edges = np.roll(vertices, -1, axis=0) - vertices
    offsets = vertices[None] - vertices[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]  # edge × vertex
    is_straddled = sides * np.roll(sides, -1, axis=1) < 0  # edge × edge
    return bool((is_straddled & is_straddled.T).any())


def _parse_points(coordinates: Any) -> np.ndarray:
    """Return (N, 2) points, or none if `coordinates` are not pairs of finite numbers."""
    try:
        values = np.array(coordinates.split(",") if isinstance(coordinates, str) else coordinates, float)
        points = values.reshape(-1, 2)
    except TypeError, ValueError:
        return np.zeros((0, 2))
    has_pairs = values.ndim == 1 or values.shape[-1] == 2
    return points if has_pairs and np.isfinite(points).all() else points[:0]


def _require_in_image(shape_name: str, points: np.ndarray, image_size: Size, source: Path | None) -> None:
    """Raise UserError for a shape that could count nothing, such as one in fractions of the image size."""
    if (points.min(axis=0) >= image_size).any() or (points.max(axis=0) <= 0).any() or points.max() <= 1:
        coordinates = ",".join(f"{value:g}" for value in points.ravel())
        raise UserError(
            f"The {shape_name} {coordinates} is not inside the frames of {source or 'the stream'}, which have width "
            f"{image_size[0]} and height {image_size[1]}. Pass its coordinates in pixels."
        )
