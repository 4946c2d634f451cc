"""Measure the CPU seconds to read each labeling tool's format.

python benchmarks/tool_formats_speed.py [BOX_COUNT [FORMAT...]]

Each image has ten boxes, and is a hard link to one small image file.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from detection.data import read_dataset

LEFT_EDGES = [4.25 * index for index in range(10)]  # one per box of an image
LINKS_PER_FILE = 1000  # file systems limit the number of hard links


def build_cvat_files(images: list[str]) -> dict[str, str]:
    boxes = "".join(f'<box label="a" occluded="0" xtl="{x}" ytl="1.5" xbr="{x + 9}" ybr="20.5"/>\n' for x in LEFT_EDGES)
    elements = "".join(f'<image name="{image}">{boxes}</image>' for image in images)
    return {"a.xml": f"<annotations>{elements}</annotations>"}


def build_label_studio_files(images: list[str]) -> dict[str, str]:
    size = {"original_width": 100, "original_height": 100}
    values = [{"x": x, "y": 1, "width": 9, "height": 9, "labels": ["a"]} for x in LEFT_EDGES]
    regions = [size | {"id": str(value["x"]), "value": value} for value in values]
    tasks = [{"data": {"image": image}, "annotations": [{"result": regions}]} for image in images]
    return {"a.json": json.dumps(tasks)}


def build_labelme_files(images: list[str]) -> dict[str, str]:
    shapes = [{"label": "a", "points": [[x, 1], [x + 9, 20]], "shape_type": "rectangle"} for x in LEFT_EDGES]
    return dict.fromkeys((f"{Path(image).stem}.json" for image in images), json.dumps({"shapes": shapes}))


def build_createml_files(images: list[str]) -> dict[str, str]:
    boxes = [{"label": "a", "coordinates": {"x": x + 9, "y": 9, "width": 9, "height": 9}} for x in LEFT_EDGES]
    return {"a.json": json.dumps([{"image": image, "annotations": boxes} for image in images])}


def build_huggingface_files(images: list[str]) -> dict[str, str]:
    objects = {"bbox": [[x, 1, 9, 9] for x in LEFT_EDGES], "category": ["a"] * len(LEFT_EDGES)}
    return {"metadata.jsonl": "\n".join(json.dumps({"file_name": image, "objects": objects}) for image in images)}


def build_kitti_files(images: list[str]) -> dict[str, str]:
    rows = "".join(f"a 0 0 -1.5 {x} 1 {x + 9} 20 1 1 3 1 1 20 -1\n" for x in LEFT_EDGES)
    return dict.fromkeys((f"{Path(image).stem}.txt" for image in images), rows)


def build_csv_files(images: list[str]) -> dict[str, str]:
    rows = "".join(f"{image},a,{x},1,9,9\n" for image in images for x in LEFT_EDGES)
    return {"a.csv": f"image,class,x,y,w,h\n{rows}"}


FILE_BUILDERS = {
    "cvat": build_cvat_files,
    "labelstudio": build_label_studio_files,
    "labelme": build_labelme_files,
    "createml": build_createml_files,
    "huggingface": build_huggingface_files,
    "kitti": build_kitti_files,
    "csv": build_csv_files,
}


def write_images(root: Path, images: list[str]) -> None:
    for index, image in enumerate(images):
        if index % LINKS_PER_FILE == 0:
            link_target = root / image
            Image.new("RGB", (100, 100)).save(link_target)
        else:
            (root / image).hardlink_to(link_target)


def benchmark_format(root: Path, images: list[str], format: str) -> None:
    """Write the annotations of `images` in `format`, print the time to read them, and delete them."""
    files = FILE_BUILDERS[format](images)
    for name, text in files.items():
        (root / name).write_text(text)
    start_time = time.process_time()
    dataset = read_dataset(root)
    print(f"{dataset.format:12} {len(dataset.boxes):,} boxes in {time.process_time() - start_time:.2f} s")
    assert dataset.format == format
    for name in files:
        (root / name).unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("box_count", type=int, nargs="?", default=100_000)
    parser.add_argument("formats", nargs="*", choices=FILE_BUILDERS)
    options = parser.parse_args()
    images = [f"{index:07d}.png" for index in range(options.box_count // len(LEFT_EDGES))]
    with TemporaryDirectory() as directory:
        write_images(Path(directory), images)
        for format in options.formats or FILE_BUILDERS:
            benchmark_format(Path(directory), images, format)


if __name__ == "__main__":
    main()
