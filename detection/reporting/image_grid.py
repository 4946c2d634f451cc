"""Images with their boxes drawn on them, singly or in a grid."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from detection.data import Dataset
from detection.reporting.shapes import draw_shapes
from detection.reporting.text_rendering import render_text
from detection.structures.instances import Instances
from detection.utils.files import open_atomic

GRID_COLUMNS = 4
MAX_GRID_CELLS = 16
MAX_CAPTIONED_BOXES = 12  # a cell with more boxes captions only the first box of each class
HUE_STEP = 0.618  # the golden ratio, which gives consecutive labels distant hues

# In pixels.
CELL_SIZE = 400
CAPTION_HEIGHT = 20
CELL_GAP = 6
FONT_SIZE = 12  # at REFERENCE_IMAGE_SIZE
REFERENCE_IMAGE_SIZE = 640  # the font size and the line width grow with each multiple of this
MIN_IMAGE_SIZE = 128  # a smaller image is upscaled, since one caption would cover it


class GridCell(NamedTuple):
    image: np.ndarray  # RGB
    normalized_boxes: np.ndarray  # xyxy, as fractions of the image size
    labels: np.ndarray
    caption: str
    normalized_instances: Instances | None = None  # for their oriented boxes or masks


def save_dataset_grid(dataset: Dataset, path: Path, seed: int) -> None:
    """Save a grid with one image per type of issue, then images of the rarest classes, then random images."""
    shuffled_indices = np.random.default_rng(seed).permutation(len(dataset))
    boxes = dataset.boxes.select_images(shuffled_indices)
    labels, first_rows = np.unique(boxes.labels, return_index=True)
    rarest_first = np.argsort(dataset.count_boxes_per_class()[labels], kind="stable")
    rare_class_indices = shuffled_indices[boxes.image_indices[first_rows[rarest_first]]]
    file_per_issue = {(issue.kind, issue.action): issue.file for issue in dataset.issues}
    issue_indices = np.flatnonzero(np.isin(dataset.files, list(file_per_issue.values())))
    candidates = [*issue_indices, *rare_class_indices[: MAX_GRID_CELLS // 2], *shuffled_indices[:MAX_GRID_CELLS]]

    cells = []
    for image_index in list(dict.fromkeys(map(int, candidates)))[:MAX_GRID_CELLS]:
        instances = dataset.boxes.select_images(np.array([image_index])).rescale(1 / dataset.sizes[image_index])
        image = dataset.load_image(image_index, CELL_SIZE)
        cells.append(GridCell(image, instances.xyxy, instances.labels, str(dataset.files[image_index]), instances))
    save_image_grid(cells, dataset.class_names, path)


def save_image_grid(cells: Sequence[GridCell], class_names: Sequence[str], path: Path) -> None:
    cell_width = CELL_SIZE + CELL_GAP
    cell_height = CELL_SIZE + CAPTION_HEIGHT + CELL_GAP
    row_count = math.ceil(len(cells) / GRID_COLUMNS)
    grid = Image.new("RGB", (cell_width * min(GRID_COLUMNS, len(cells)), cell_height * row_count), "white")
    for index, cell in enumerate(cells):
        row, column = divmod(index, GRID_COLUMNS)
        grid.paste(_render_cell(cell, class_names), (column * cell_width + CELL_GAP // 2, row * cell_height))
    _save_image(grid, path)


def save_annotated_image(
    image: np.ndarray,
    normalized_boxes: np.ndarray,
    labels: np.ndarray,
    captions: Sequence[str],
    path: Path,
    normalized_instances: Instances | None = None,
) -> None:
    _save_image(annotate_image(image, normalized_boxes, labels, captions, normalized_instances), path)


def annotate_image(
    image: np.ndarray,
    normalized_boxes: np.ndarray,
    labels: np.ndarray,
    captions: Sequence[str],
    normalized_instances: Instances | None = None,
) -> Image.Image:
    """Return a copy of the RGB `image` with the boxes (xyxy, as fractions of its size) and their captions drawn.

    The oriented boxes or masks of `normalized_instances`, if it has any, replace the rectangles.
    """
    canvas = Image.fromarray(image)
    upscale_factor = math.ceil(MIN_IMAGE_SIZE / max(canvas.size))
    if upscale_factor > 1:
        canvas = canvas.resize((canvas.width * upscale_factor, canvas.height * upscale_factor))
    scale = max(1, round(max(canvas.size) / REFERENCE_IMAGE_SIZE))
    _draw_boxes(canvas, normalized_boxes, labels, captions, scale, normalized_instances)
    return canvas


def _save_image(image: Image.Image, path: Path) -> None:
    """Save as PNG or JPEG, with the marker by which `check_outputs` allows the file to be overwritten later."""
    png_info = PngInfo()
    png_info.add_text("Software", "stratadet")
    image_format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with open_atomic(path) as file:
        image.save(file, image_format, quality=90, subsampling=0, comment="stratadet", pnginfo=png_info)


def _render_cell(cell: GridCell, class_names: Sequence[str]) -> Image.Image:
    image = Image.fromarray(cell.image)
    image = image.resize(tuple((np.array(image.size) * CELL_SIZE // max(image.size)).clip(1)))
    captions = [class_names[label] for label in cell.labels]
    if len(captions) > MAX_CAPTIONED_BOXES:
        _, first_rows = np.unique(cell.labels, return_index=True)
        captions = [caption if row in first_rows else "" for row, caption in enumerate(captions)]
    _draw_boxes(image, cell.normalized_boxes, cell.labels, captions, 1, cell.normalized_instances)

    canvas = Image.new("RGB", (CELL_SIZE, CELL_SIZE + CAPTION_HEIGHT), "white")
    canvas.paste(image, (0, CAPTION_HEIGHT))
    text_mask = render_text(cell.caption, FONT_SIZE)
    # A long caption loses its start, so that the file name stays visible.
    canvas.paste("black", (min(0, CELL_SIZE - text_mask.width), CAPTION_HEIGHT - text_mask.height), text_mask)
    return canvas


def _compute_colors(labels: np.ndarray) -> list[tuple[int, ...]]:
    hues = (labels * HUE_STEP % 1).tolist()
    return [tuple(int(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.6, 1)) for hue in hues]


def _draw_boxes(
    canvas: Image.Image,
    normalized_boxes: np.ndarray,
    labels: np.ndarray,
    captions: Sequence[str],
    scale: int,
    normalized_instances: Instances | None,
) -> None:
    """Draw on `canvas` in place. `scale` multiplies the line width and the font size."""
    draw = ImageDraw.Draw(canvas)
    boxes = (normalized_boxes.clip(0, 1) * np.tile(np.subtract(canvas.size, 1), 2)).tolist()
    colors = _compute_colors(labels)
    if normalized_instances is not None and normalized_instances.task != "box":
        pixels = np.array(canvas)
        draw_shapes(pixels, normalized_instances, colors, canvas.size, line_width=scale)
        canvas.paste(Image.fromarray(pixels))
    else:
        for box, color in zip(boxes, colors, strict=True):
            draw.rectangle(box, outline=color, width=2 * scale)
    for box, color, caption in zip(boxes, colors, captions, strict=True):
        if not caption:
            continue
        # Above the box, so that it does not hide a small object.
        text_mask = render_text(caption, FONT_SIZE * scale)
        left = max(0, min(int(box[0]), canvas.width - text_mask.width))
        top = max(0, int(box[1]) - text_mask.height)
        draw.rectangle((left, top, left + text_mask.width, top + text_mask.height), color)
        canvas.paste("black", (left, top), text_mask)
