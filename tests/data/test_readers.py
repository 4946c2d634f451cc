"""The VOC and COCO readers, on small files and on real datasets."""

import json

import numpy as np
import pytest

from detection.data import read_dataset
from detection.utils.errors import UserError

VOC_FILE = """<annotation><size><width>50</width><height>40</height></size>
<object>
  <part><name>hand</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>
  <bndbox><ymax>30</ymax><xmin>1</xmin><ymin>2.5</ymin><xmax>20</xmax></bndbox><name>person</name>
  <difficult>1</difficult>
</object>
<object><name>dog</name><bndbox><xmin>7</xmin><ymin>7</ymin><xmax>7</xmax><ymax>9</ymax></bndbox></object>
<object><name>dog</name><bndbox><xmin>9</xmin><ymin>7</ymin><xmax>3</xmax><ymax>9</ymax></bndbox></object>
</annotation>"""


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def build_coco_file(category_ids, annotations):
    images = [{"id": 0, "file_name": "a.jpg", "width": 9, "height": 8}, {"id": 7, "file_name": "b.jpg"}]
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


@pytest.mark.parametrize("subdirectory", ["", "VOCdevkit/VOC2012"])
def test_voc_boxes_flags_and_partitions(tmp_path, subdirectory):
    root = tmp_path / "VOC2012" / subdirectory
    write_file(root / "Annotations/a.xml", VOC_FILE)
    write_file(root / "Annotations/b.xml", "<annotation/>")
    write_file(root / "Annotations/unlisted.xml", VOC_FILE)
    write_file(root / "ImageSets/Main/train.txt", "a\n")
    write_file(root / "ImageSets/Main/val.txt", "b\n")
    dataset = read_dataset(tmp_path / "VOC2012")
    assert dataset.image_ids.tolist() == ["a", "b"]
    assert dataset.sizes.tolist() == [[50, 40], [0, 0]]
    assert dataset.boxes.xyxy.tolist() == [[0, 1.5, 20, 30], [6, 6, 7, 9]]
    assert [dataset.class_names[label] for label in dataset.boxes.labels] == ["person", "dog"]
    assert dataset.boxes.difficult.tolist() == [True, False]
    assert {name: images.tolist() for name, images in dataset.partitions.items()} == {"train": [0], "val": [1]}
    assert [issue.kind for issue in dataset.issues] == ["empty or inverted box"]
    assert [note.kind for note in dataset.notes] == ["annotation file in no list"]


def test_coco_files_are_merged_by_class_name(tmp_path):
    cat = {"image_id": 7, "category_id": 5, "bbox": [1, 2, 3, 4], "area": 6}
    crowd = {"image_id": 0, "category_id": 5, "bbox": [0, 0, 2, 2], "iscrowd": 1}
    write_file(tmp_path / "annotations/instances_train.json", build_coco_file({"cat": 5, "dog": 0}, [cat, crowd]))
    write_file(tmp_path / "annotations/instances_val.json", build_coco_file({"dog": 5, "cat": 9}, [cat]))
    for partition in ("train", "val"):
        (tmp_path / partition).mkdir()
    dataset = read_dataset(tmp_path)
    assert dict(zip(dataset.class_names, dataset.class_ids, strict=True)) == {"cat": 5, "dog": 0}
    assert dataset.boxes.xyxy.tolist() == [[0, 0, 2, 2], [1, 2, 4, 6], [1, 2, 4, 6]]
    assert dataset.boxes.area.tolist() == [4, 6, 6]
    assert dataset.build_count_matrix().toarray().tolist() == [[0, 0], [1, 0], [0, 0], [0, 1]]
    assert dataset.get_image_keys() == ["train/a.jpg", "train/b.jpg", "val/a.jpg", "val/b.jpg"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Annotations/a.xml", "<annotation><object>", r"a\.xml.*line 1"),
        ("Annotations/a.xml", "<annotation><object><name>x</name></object></annotation>", r"a\.xml.*xmin"),
        ("annotations/instances_train.json", "[]", r"instances_train\.json.*COCO"),
        (
            "annotations/instances_train.json",
            build_coco_file({"cat": 1}, [{"image_id": 99, "category_id": 1, "bbox": [0, 0, 1, 1]}]),
            r"instances_train\.json.*99",
        ),
    ],
)
def test_error_names_the_invalid_file(tmp_path, name, text, message):
    write_file(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path)


def test_voc2012_has_its_published_counts(real_data):
    dataset = read_dataset(real_data / "VOC2012")
    assert (len(dataset), len(dataset.boxes), (~dataset.boxes.difficult).sum()) == (11_540, 31_561, 27_450)


def test_coco_boxes_equal_those_of_pycocotools(real_data):
    from pycocotools.coco import COCO

    path = real_data / "coco-tiny/annotations/instances_val2017.json"
    dataset = read_dataset(path)
    reference = COCO(path)
    for image_index, image_id in enumerate(dataset.image_ids):
        expected = [row["bbox"] for row in reference.imgToAnns[image_id]]
        np.testing.assert_allclose(
            dataset.boxes.xywh[dataset.boxes.get_image_slice(image_index)], np.reshape(expected, (-1, 4))
        )
        assert dataset.get_image_path(image_index).is_file()
