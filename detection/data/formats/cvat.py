"""CVAT XML, as exported by 'CVAT for images' and 'CVAT for video'.

Layout: one annotations.xml, with the shapes inside one <image> per image, or inside one <track> per video object.
Coordinates: 0-based pixels. A <box> has xtl, ytl, xbr and ybr, and a `rotation` in degrees about its center.
A <mask> has a window, and an `rle` of its rows that starts with a run of background.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

import numpy as np

from detection.data.discovery.file_index import FileIndex, get_stem, parse_partition
from detection.data.formats.cvat_frames import match_frame_files
from detection.data.formats.outlines import (
    Outline,
    build_ellipse_mask,
    build_polygon_mask,
    build_rotated_corners,
    build_window_mask,
)
from detection.data.formats.reader import ImageAnnotation
from detection.data.formats.records import BoxFlag, LabeledBox, describe_parse_error
from detection.data.formats.shapes import Shape, compute_ellipse_bounds, compute_point_bounds
from detection.structures.boxes import compute_rotated_bounds, parse_degrees
from detection.utils.errors import UserError
from detection.utils.files import MAX_JSON_BYTES, read_bytes

SIGNATURE = re.compile(rb"<annotations\b")
FRAME_NAME = re.compile(r"frame_([0-9]{1,9})")
BOXLESS_TAGS = ("points", "polyline", "skeleton")
MAX_FRAME_COUNT = 10_000_000
MAX_MASK_PIXELS = 2**30
BOX_KEYS = ("xtl", "ytl", "xbr", "ybr")
WINDOW_KEYS = ("left", "top", "width", "height")

# Each shape, with the element that has its `label`: the shape itself, or its <track>.
type LabeledShapes = list[tuple[Element, Element]]


def read_annotations(file_index: FileIndex, path: Path) -> Iterator[ImageAnnotation]:
    location = ""
    try:
        root = fromstring(read_bytes(path, MAX_JSON_BYTES).lstrip())
        read_elements = _read_images if root.find("track") is None else _read_tracks
        for image, shapes in read_elements(file_index, path, root):
            location = f", image {image.get('name')}"
            yield _build_annotation(image, shapes)
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(
            f"{path}{location}: {describe_parse_error(error, 'attribute')}. "
            "Correct the file, or export it from CVAT again as 'CVAT for images'."
        ) from error


def _read_images(file_index: FileIndex, path: Path, root: Element) -> list[tuple[Element, LabeledShapes]]:
    """Return each <image> with its shapes. The frames of a video task are renamed to their extracted files."""
    images = root.findall("image")
    names = [image.get("name", "") for image in images]
    if root.findtext("meta//mode") == "interpolation":  # a video task
        names = list(map(get_stem, names))
    frames = [int(match[1]) for match in map(FRAME_NAME.fullmatch, names) if match]
    is_single_task = len({image.get("task_id") for image in images}) == 1
    if is_single_task and len(set(frames)) == len(images):
        stems = match_frame_files(file_index, path, frames)
        for image, frame in zip(images, frames, strict=True):
            image.set("name", stems.get(frame, image.attrib["name"]))
    return [(image, [(shape, shape) for shape in image]) for image in images]


def _read_tracks(file_index: FileIndex, path: Path, root: Element) -> list[tuple[Element, LabeledShapes]]:
    """Return each frame as an <image> with its shapes. CVAT writes every frame of a track, so others are background."""
    tracks = root.findall("track")
    if root.find("image") is not None or len({track.get("task_id") for track in tracks}) > 1:
        raise ValueError("it has tracks from several tasks, so a frame number does not identify an image")
    shapes_by_frame: dict[int, LabeledShapes] = defaultdict(list)
    for track in tracks:
        for shape in track:
            if shape.get("outside") != "1":
                shapes_by_frame[int(shape.attrib["frame"])].append((shape, track))
    task_frames = _parse_task_frames(root)
    for frame in shapes_by_frame:
        if (frame - task_frames.start) % task_frames.step:
            raise ValueError(f"frame {frame} has a shape, but the task's frame step of {task_frames.step} skips it")
    frames = sorted({*task_frames, *shapes_by_frame})
    stems = match_frame_files(file_index, path, frames) if frames else {}
    size = {name: root.findtext(f"meta//original_size/{name}", "") for name in ("width", "height")}
    return [
        (Element("image", size, name=stems.get(frame, f"frame_{frame:06d}")), shapes_by_frame[frame])
        for frame in frames
        if frame in stems or shapes_by_frame[frame]
    ]


def _parse_task_frames(root: Element) -> range:
    """Return the frames that CVAT showed to the annotator."""
    step = re.search(r"step\s*=\s*([0-9]+)", root.findtext("meta//frame_filter") or "")
    start = int(root.findtext("meta//start_frame") or 0)
    stop = int(root.findtext("meta//stop_frame") or -1)
    if stop - start > MAX_FRAME_COUNT:
        raise ValueError(f"stop_frame {stop} exceeds the limit of {MAX_FRAME_COUNT:,} frames")
    return range(start, stop + 1, int(step[1]) if step else 1)


def _build_annotation(image: Element, labeled_shapes: LabeledShapes) -> ImageAnnotation:
    subset = image.get("subset", "")
    name = f"{subset}/{image.attrib['name']}".removeprefix("/")
    objects: list[LabeledBox[str]] = []
    shapes: list[Shape] = []
    object_elements = []
    skipped_items = []
    boxless_types = []
    for element, label_element in labeled_shapes:
        if element.tag == "tag":  # a label for the whole image
            skipped_items.append("<tag>, which has no box")
            continue
        if element.tag in BOXLESS_TAGS:
            boxless_types.append(f"<{element.tag}>")
            continue
        bounds = _compute_bounds(element)
        if bounds is None:
            return ImageAnnotation(name, [], unreadable_type=f"<{element.tag}>")
        xyxy, shape = bounds
        object_elements.append(element)
        objects.append((label_element.attrib["label"], xyxy, BoxFlag.NONE))
        if shape:
            shapes.append(shape)
    return ImageAnnotation(
        name,
        objects,
        size=(float(image.get("width") or 0), float(image.get("height") or 0)),
        partition=parse_partition(subset),
        skipped_items=skipped_items,
        shapes=shapes,
        boxless_types=boxless_types,
        outlines=map(_build_outline, object_elements),
    )


def _compute_bounds(element: Element) -> tuple[Sequence[float], Shape | None] | None:
    """Return the xyxy box of a shape, and its type unless that is a plain box. Return None for an unknown tag."""
    attributes = element.attrib
    match element.tag:
        case "box":
            xyxy = [float(attributes[key]) for key in BOX_KEYS]
            rotated_xyxy = compute_rotated_bounds(xyxy, attributes.get("rotation"))
            return rotated_xyxy, None if rotated_xyxy == xyxy else "rotated box"
        case "polygon":
            return compute_point_bounds(_parse_points(attributes)), "polygon"
        case "cuboid":
            vertices = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in "12"]
            points = [[float(attributes[f"x{vertex}"]), float(attributes[f"y{vertex}"])] for vertex in vertices]
            return compute_point_bounds(points), "polygon"
        case "mask":
            left, top, width, height = (float(attributes[key]) for key in WINDOW_KEYS)
            return (left, top, left + width, top + height), "mask"
        case "ellipse":
            return compute_ellipse_bounds(*_parse_ellipse(attributes)), "ellipse"
    return None


def _build_outline(element: Element) -> Outline:
    attributes = element.attrib
    match element.tag:
        case "box" if "rotation" in attributes:
            xyxy = [float(attributes[key]) for key in BOX_KEYS]
            return build_rotated_corners(xyxy, parse_degrees(attributes["rotation"]))
        case "polygon":
            return build_polygon_mask(_parse_points(attributes))
        case "ellipse":
            return build_ellipse_mask(*_parse_ellipse(attributes))
        case "mask":
            left, top, width, height = (int(float(attributes[key])) for key in WINDOW_KEYS)
            runs = [int(run) for run in attributes.get("rle", "0").split(",")]
            if not 0 < sum(runs) == width * height <= MAX_MASK_PIXELS:
                raise ValueError(f"the rle of a <mask> has {sum(runs)} pixels, but its window is {width} × {height}")
            pixels = (np.arange(len(runs)) % 2 == 1).repeat(runs)
            return build_window_mask(pixels.reshape(height, width), left, top)
    return None


def _parse_points(attributes: dict[str, str]) -> list[list[float]]:
    return [[float(value) for value in point.split(",")] for point in attributes["points"].split(";")]


def _parse_ellipse(attributes: dict[str, str]) -> list[float]:
    """Return the center, the two radii and the rotation in degrees."""
    return [*(float(attributes[key]) for key in ("cx", "cy", "rx", "ry")), float(attributes.get("rotation", 0))]
