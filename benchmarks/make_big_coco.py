"""Write a COCO file the size of train2017: its real boxes, each with a generated polygon.

python benchmarks/make_big_coco.py DATA/coco-boxes OUT/annotations/instances_train2017.json
"""

import lzma
import sys
from pathlib import Path

import msgspec
import numpy as np

IMAGE_SIZE = (640, 480)
VERTEX_COUNT = 30  # makes the file as large as the real one: 450 MB
ROWS_PER_CHUNK = 20_000


def build_annotations(rows: np.ndarray, first_id: int) -> list[dict]:
    """Convert `rows` of (image id, label, normalized cxcywh) to COCO annotations, each with an elliptical polygon."""
    image_ids, labels, centers, sizes = np.split(rows, [1, 2, 4], axis=1)
    centers = centers * IMAGE_SIZE
    sizes = sizes * IMAGE_SIZE
    angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT, endpoint=False)
    polygons = centers[:, None] + sizes[:, None] / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
    columns = {
        "segmentation": polygons.reshape(len(rows), 1, -1).round(2).tolist(),
        "area": (sizes.prod(1) * np.pi / 4).round(4).tolist(),
        "iscrowd": [0] * len(rows),
        "image_id": image_ids.ravel().astype(int).tolist(),
        "bbox": np.hstack([centers - sizes / 2, sizes]).round(2).tolist(),
        "category_id": (labels.ravel().astype(int) + 1).tolist(),
        "id": range(first_id, first_id + len(rows)),
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def main(source_directory: Path, output_path: Path) -> None:
    with lzma.open(source_directory / "train2017.csv.xz", "rt") as boxes:
        rows = np.loadtxt(boxes, delimiter=",", skiprows=1)
    class_names = (source_directory / "classes.txt").read_text().splitlines()
    image_ids = np.unique(rows[:, 0]).astype(int).tolist()
    width, height = IMAGE_SIZE
    header = {
        "images": [
            {"file_name": f"{image_id:012}.jpg", "height": height, "width": width, "id": image_id}
            for image_id in image_ids
        ],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(class_names, 1)],
    }
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with output_path.open("wb") as file:
        file.write(msgspec.json.encode(header)[:-1] + b',"annotations":[')
        for start in range(0, len(rows), ROWS_PER_CHUNK):
            encoded = msgspec.json.encode(build_annotations(rows[start : start + ROWS_PER_CHUNK], start + 1))
            file.write((b"," if start else b"") + encoded[1:-1])
        file.write(b"]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
