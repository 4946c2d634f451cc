import numpy as np
import pytest
from PIL import Image

from detection.data import read_dataset


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


@pytest.fixture
def draw_scene():
    """Return a function that draws a textured scene from a seed, with a white square at `position` if given."""

    def draw_image(seed, position=None, side=12):
        rng = np.random.default_rng(seed)
        layers = [
            rng.integers(max_value, size=(*shape, 3), dtype=np.uint8)
            for max_value, shape in ((160, (5, 6)), (50, (30, 40)))
        ]
        coarse, fine = (Image.fromarray(layer).resize((200, 150)) for layer in layers)
        image = Image.fromarray(np.asarray(coarse) + np.asarray(fine))
        if position:
            image.paste("white", (*position, position[0] + side, position[1] + side))
        return image

    return draw_image


@pytest.fixture
def write_dataset():
    """Return a function that saves images by file name as a VOC dataset with one box each, and reads it."""

    def write_voc_dataset(root, images, class_name="a", origin="", quality=90):
        box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
        content = f"<source><annotation>{origin}</annotation></source><object><name>{class_name}</name>{box}</object>"
        for file, image in images.items():
            path = root / file
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path, quality=quality, exif=image.getexif())
            path.with_suffix(".xml").write_text(f"<annotation>{content}</annotation>")
        return read_dataset(root)

    return write_voc_dataset
