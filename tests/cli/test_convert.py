"""The convert command: round trips, splits, EXIF orientation, and what a format cannot store."""

import json
from itertools import permutations

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import detection
from detection.data import read_dataset

CLASS_NAMES = ["<b>x</b> & y", "=1+1", "no", "猫 a"]
FILES = ["train/a.jpg", "train/b c.PNG", "train/images/é.v2.jpg", "val/a.jpg", "val/classes.jpg", "test/A.jpg"]


def write_coco(root, files, sizes, annotations):
    images = [
        {"id": image_id, "file_name": file, "width": width, "height": height}
        for image_id, (file, (width, height)) in enumerate(zip(files, sizes, strict=True))
    ]
    categories = [{"id": 10 * label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "boxes.json").write_text(json.dumps(content))
    return root


def write_random_dataset(root, seed):
    """Write FILES as a COCO dataset with random sizes and boxes. The second image is background."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(30, 90, (len(FILES), 2)).tolist()
    annotations = []
    for image_id, (file, size) in enumerate(zip(FILES, sizes, strict=True)):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)).save(root / file)
        box_count = rng.integers(1, 5)
        for _ in range(0 if image_id == 1 else box_count):
            bbox = (rng.uniform(0.04, 0.5, 4) * (size * 2)).tolist()
            annotations.append({"image_id": image_id, "category_id": 10 * int(rng.integers(4)), "bbox": bbox})
    return write_coco(root, FILES, sizes, annotations)


def get_labels_by_image_content(dataset):
    """Map the bytes of file_name image file to its partition, class names and boxes."""
    boxes = dataset.boxes
    labels = {}
    for partition, image_indices in dataset.partitions.items():
        for image_index in image_indices:
            rows = boxes.get_image_slice(image_index)
            class_names = [dataset.class_names[label] for label in boxes.labels[rows]]
            labels[dataset.get_image_path(image_index).read_bytes()] = (partition, class_names, boxes.xyxy[rows])
    return labels


@pytest.mark.parametrize(("seed", "formats"), list(enumerate(permutations(["coco", "voc", "yolo"]))))
def test_labels_are_preserved_by_every_sequence_of_formats(tmp_path, seed, formats):
    source = write_random_dataset(tmp_path / "source", seed)
    expected = get_labels_by_image_content(read_dataset(source))
    for output_format in formats:
        output_directory = tmp_path / output_format
        detection.convert(source, output_directory, to=output_format, link=seed % 2)
        dataset = read_dataset(output_directory)
        actual = get_labels_by_image_content(dataset)
        assert (dataset.format, dataset.issues, actual.keys()) == (output_format, (), expected.keys())
        for content, (partition, class_names, xyxy) in expected.items():
            assert actual[content][:2] == (partition, class_names)
            np.testing.assert_allclose(actual[content][2], xyxy, atol=1e-3)
        source = output_directory


def test_split_is_readable_by_pycocotools(shapes, tmp_path, stratadet):
    split = detection.split(shapes, tmp_path / "split")
    stratadet("convert", shapes, "--to", "coco", "--split", tmp_path / "split", "--out", tmp_path / "out")
    files = {name: COCO(tmp_path / f"out/annotations/instances_{name}.json") for name in split.partitions}
    assert sum(len(file.anns) for file in files.values()) == len(read_dataset(shapes).boxes)
    for name, file in files.items():
        names = [image["file_name"] for image in file.imgs.values()]
        assert [f"JPEGImages/{file_name}" for file_name in names] == split.partitions[name]
        assert all((tmp_path / "out/images" / name / file_name).is_file() for file_name in names)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_drawn_without_exif_and_at_another_size_map_to_the_upright_image(tmp_path, orientation):
    root = tmp_path / "data"
    root.mkdir()
    pixels = np.zeros((40, 80, 3), np.uint8)
    pixels[4:12, 8:32] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(root / "a.png", exif=exif)
    write_coco(root, ["a.png"], [(160, 80)], [{"image_id": 0, "category_id": 0, "bbox": [16, 8, 48, 16]}])
    detection.convert(root, tmp_path / "out", to="yolo", exif="ignore")
    written = read_dataset(tmp_path / "out")
    assert written.boxes.xyxy[0] == pytest.approx(Image.fromarray(written.load_image(0)).getbbox(), abs=1e-4)


def test_information_that_the_format_cannot_store_is_reported(tmp_path):
    rows = [{"image_id": 0, "category_id": 0, "bbox": [5, 5, 20, 20 + crowd], "iscrowd": crowd} for crowd in (0, 1)]
    root = tmp_path / "data"
    root.mkdir()
    write_coco(root, ["a.jpg"], [(20, 20)], rows)
    messages = {to: detection.convert(root, tmp_path / to, to=to) for to in ("coco", "yolo")}
    assert messages["coco"] == []
    assert messages["yolo"] == [
        "Skipped 1 crowd region, which YOLO cannot store.",
        "Clipped 1 object to the image, since YOLO coordinates are from 0 to 1.",
    ]
    with pytest.raises(detection.UserError, match="not empty"):
        detection.convert(root, tmp_path / "coco", to="voc")


def test_split_writes_a_tool_format_as_coco(tmp_path):
    root = tmp_path / "data"
    root.mkdir()
    (root / "a.csv").write_text("image,x1,y1,x2,y2\n" + "".join(f"{number}.jpg,1,2,4,8\n" for number in range(5)))
    detection.split(root, tmp_path / "split")
    annotations = COCO(tmp_path / "split/annotations/instances_val.json").anns.values()
    assert [annotation["bbox"] for annotation in annotations] == [[1, 2, 3, 6]]
