"""Generate a dataset of shapes in VOC format, for the demo and the tests."""

from pathlib import Path

import cv2
import numpy as np

from detection.utils.errors import UserError

SHAPES = ("circle", "square", "triangle")
SHAPE_PROBABILITIES = (0.5, 0.3, 0.2)
WIDTH = 160
HEIGHT = 128
CELL_WIDTH = WIDTH // 2
CELL_HEIGHT = HEIGHT // 2


def write_shapes(root: Path, count: int, seed: int = 0) -> None:
    """Write `count` images with one to four shapes each. The last fifth is the test partition."""
    if root.exists():
        raise UserError(f"{root} exists. Pass a directory that does not exist yet.")
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / directory).mkdir(parents=True)
    rng = np.random.default_rng(seed)
    stems = [f"synthetic_{index:05}" for index in range(count)]
    for stem in stems:
        image = cv2.resize(rng.integers(0, 110, (4, 5, 3), np.uint8), (WIDTH, HEIGHT))
        cells = rng.permutation(4)[: rng.integers(1, 5)].tolist()
        objects = "".join(_draw_shape(image, cell, rng) for cell in cells)
        cv2.imencode(".jpg", image)[1].tofile(root / "JPEGImages" / f"{stem}.jpg")
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        (root / "Annotations" / f"{stem}.xml").write_text(f"<annotation>{size}{objects}</annotation>\n")
    test_start = count - count // 5
    for partition, partition_stems in (("trainval", stems[:test_start]), ("test", stems[test_start:])):
        (root / "ImageSets/Main" / f"{partition}.txt").write_text("\n".join(partition_stems) + "\n")
    (root / "README.txt").write_text("Synthetic data: generated shapes. Its metrics say nothing about real images.\n")


def _draw_shape(image: np.ndarray, cell: int, rng: np.random.Generator) -> str:
    """Draw a random shape inside quadrant `cell` of `image`, and return its VOC <object> element."""
    name = rng.choice(SHAPES, p=SHAPE_PROBABILITIES)
    radius = int(rng.integers(12, 30))
    x = int(cell % 2 * CELL_WIDTH + rng.integers(radius, CELL_WIDTH - radius))
    y = int(cell // 2 * CELL_HEIGHT + rng.integers(radius, CELL_HEIGHT - radius))
    left = x - radius
    top = y - radius
    right = x + radius
    bottom = y + radius
    color = rng.integers(130, 256, 3).tolist()
    if name == "circle":
        cv2.circle(image, (x, y), radius, color, cv2.FILLED)
    elif name == "square":
        cv2.rectangle(image, (left, top), (right, bottom), color, cv2.FILLED)
    else:
        cv2.fillConvexPoly(image, np.array([(left, bottom), (right, bottom), (x, top)]), color)
    box = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right + 1}</xmax><ymax>{bottom + 1}</ymax>"
    return f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
