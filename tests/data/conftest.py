import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_dataset(tmp_path):
    """Return a function that writes {path: content} into `tmp_path / name`, and returns that directory.

    A content is text, bytes, or a (width, height) tuple for an image of random noise.
    """
    rng = np.random.default_rng(0)

    def encode_random_image(size, format):
        width, height = size
        stream = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(stream, format)
        return stream.getvalue()

    def write_files(files, name="data"):
        root = tmp_path / name
        for file, content in files.items():
            path = Path(root, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, tuple):
                content = encode_random_image(content, "PNG" if file.lower().endswith("png") else "JPEG")
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    return write_files
