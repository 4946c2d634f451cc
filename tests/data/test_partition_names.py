"""Assignment of images to datasets and partitions when directory names are misleading."""

import json

import numpy as np
import pytest

from detection.data import read_dataset
from detection.data.merging import merge_datasets
from detection.partitions.splitting import choose_split
from detection.utils.errors import UserError

IMAGE_SIZE = (100, 50)
VOC_XML = "<annotation><object><name>dog</name><bndbox><xmin>11</xmin><ymin>11</ymin><xmax>30</xmax><ymax>20</ymax>"
VOC_XML += "</bndbox></object></annotation>"


def make_voc_files(*stems):
    return {
        f"{stem}.{suffix}": content for stem in stems for suffix, content in (("xml", VOC_XML), ("jpg", IMAGE_SIZE))
    }


def make_yolo_files(*stems):
    labels = {f"{stem.replace('images', 'labels')}.txt": "0 .2 .3 .2 .2" for stem in stems}
    return labels | {f"{stem}.jpg": IMAGE_SIZE for stem in stems}


def make_coco_json(*names):
    images = [{"id": name, "file_name": f"{name}.jpg"} for name in names]
    rows = [{"image_id": name, "category_id": 1, "bbox": [1, 1, 5, 5]} for name in names]
    return json.dumps({"images": images, "annotations": rows, "categories": [{"id": 1, "name": "dog"}]})


def get_partition_ids(dataset):
    assert sum(map(len, dataset.partitions.values())) == len(dataset)
    return {name: "".join(dataset.image_ids[images]) for name, images in dataset.partitions.items()}


EXPECTED_PARTITIONS = {"train": "a", "val": "b", "test": "c"}
PETS_FILES = make_yolo_files("pets/images/train/a", "pets/images/val/b", "pets/images/test/c")
UNRELATED_FILES = make_yolo_files("cars/images/train/x", "cars/images/test/y", "runs/detect/predict/z")


@pytest.mark.parametrize(
    ("files", "data_path"),
    [
        (make_voc_files("training/train/a", "training/val/b", "training/test/c") | {"README.txt": "Pets"}, ""),
        (make_voc_files("training/train/a", "training/val/b", "testing/c"), ""),
        (
            make_voc_files("traindata/x/train17/a", "traindata/x/val17/b", "traindata/x/test17/c") | {"README.txt": ""},
            "",
        ),
        (make_voc_files("train/a", "val/b", "test/images/c") | {"test/train/.keep": "", "test/val/.keep": ""}, ""),
        (
            make_yolo_files("train/images/cam1/a", "valid/images/cam2/b", "test/images/cam3/c")
            | {"data.yaml": "train: train/images\nval: valid/images"},
            "",
        ),
        (
            make_yolo_files("images/a", "holdout/images/b", "test/images/c")
            | {"data.yaml": "train: /c/TrainingData/images\nval: /c/TrainingData/holdout/images\ntest: gone"},
            "",
        ),
        (make_voc_files("trainset/a", "valset/b", "testdata/c"), ""),
        (make_voc_files("TrainImages/a", "ValImages/b", "TestImages/c"), ""),
        (
            PETS_FILES | UNRELATED_FILES | {"p.yaml": "path: ../datasets/pets\ntrain: images/train\nval: images/val"},
            "p.yaml",
        ),
        (PETS_FILES | UNRELATED_FILES | {"data.yaml": "train: pets/images/train\nval: pets/images/val"}, ""),
        (
            make_yolo_files("pets/images/x/a", "pets/images/y/b", "pets/images/z/c")
            | {"data.yaml": "path: pets\ntrain: images/x\nval: images/y\ntest: images/z"},
            "",
        ),
        (
            {"all.json": make_coco_json(*"abc"), "trainval.json": make_coco_json(*"ab")}
            | {f"{name}.json": make_coco_json(ids) for name, ids in EXPECTED_PARTITIONS.items()},
            "",
        ),
        (
            PETS_FILES
            | make_voc_files("out/train/x")
            | {"out/split.json": "{}", "out/balance.png": IMAGE_SIZE, "out/data.yaml": ""},
            "",
        ),
    ],
)
def test_partitions_are_found_without_unrelated_images(write_dataset, files, data_path):
    assert get_partition_ids(read_dataset(write_dataset(files) / data_path)) == EXPECTED_PARTITIONS


def test_merged_partition_directories_keep_their_names(write_dataset):
    root = write_dataset(make_voc_files("train/a", "valid/b", "test/c"))
    assert (
        get_partition_ids(merge_datasets([read_dataset(root / name) for name in ("train", "valid", "test")]))
        == EXPECTED_PARTITIONS
    )


def test_partition_word_in_one_dataset_name_is_not_a_partition(write_dataset):
    root = write_dataset(make_voc_files("pets/a", "crash_test_dummies/b"))
    assert get_partition_ids(
        merge_datasets([read_dataset(root / name) for name in ("pets", "crash_test_dummies")])
    ) == {"train": "ab"}


def test_missing_images_with_equal_stems_in_two_partitions_are_distinct(write_dataset):
    root = write_dataset(
        {"trainval.json": make_coco_json("trainval/1"), "test.json": make_coco_json("test/1", "test/2")}
    )
    assert len(read_dataset(root)) == 3


@pytest.mark.parametrize("unrelated_image", ["notes/plot.jpg", "masks/a.png"])
def test_unrelated_image_beside_the_labels_does_not_break_pairing(write_dataset, unrelated_image):
    files = {"notes/a.xml": VOC_XML, "notes/b.xml": VOC_XML} | dict.fromkeys(
        ("photos/a.jpg", "photos/b.jpg", unrelated_image), IMAGE_SIZE
    )
    assert read_dataset(write_dataset(files)).files.tolist() == ["photos/a.jpg", "photos/b.jpg"]


def test_darknet_data_file_names_the_lists_and_the_classes(write_dataset):
    lists = {"train.txt": "data/obj/a.jpg", "test.txt": "data/obj/b.jpg", "obj.names": "dog", "coco.names": "person"}
    settings = "classes = 1\r\ntrain  = data/train.txt\rvalid = data/test.txt\r\nnames = data/obj.names\r\n"
    dataset = read_dataset(
        write_dataset(make_yolo_files("obj/a", "obj/b") | lists | {"obj.data": settings}) / "obj.data"
    )
    assert (get_partition_ids(dataset), dataset.class_names) == ({"train": "a", "val": "b"}, ("dog",))


def test_missing_partition_is_reported_and_not_trained_on(write_dataset):
    lists = {"train.txt": "images/a.jpg", "val.txt": "images/b.jpg", "classes.txt": "dog"}
    settings = {"data.yaml": "train: train.txt\nval: val.txt\ntest: holdout.txt"}
    dataset = read_dataset(write_dataset(make_yolo_files("images/a", "images/b", "images/c") | lists | settings))
    assert get_partition_ids(dataset) == {"train": "a", "val": "b"}
    assert [issue.file for issue in dataset.issues] == ["images/c.jpg", "holdout.txt"]


def test_dataset_with_only_a_test_partition_is_split(write_dataset):
    dataset = read_dataset(write_dataset({"blood_test.json": make_coco_json(*"abcde")}))
    assert {name: len(ids) for name, ids in choose_split(dataset, None, 0).partitions.items()} == {"train": 4, "val": 1}


@pytest.mark.parametrize(
    "files",
    [
        {"labels/one/a.txt": "0 .2 .3 .2 .2", "labels/two/a.txt": "", "labels/two/b.txt": "0 .2 .3 .2 .2"},
        {"result.json": make_coco_json("one/a", "two/b")},
    ],
)
def test_boxes_of_a_missing_image_do_not_move_to_an_equal_stem_elsewhere(write_dataset, files):
    dataset = read_dataset(
        write_dataset(files | {f"images/{stem}.jpg": IMAGE_SIZE for stem in ("one/a", "one/b", "two/a")})
    )
    labeled_files = dataset.files[np.flatnonzero(dataset.boxes.counts_per_image)].tolist()
    assert [file for file in labeled_files if (dataset.root / file).exists()] == ["images/one/a.jpg"]


@pytest.mark.parametrize(("val", "test"), [("eval", "holdout"), ("dev", "held-out"), ("Evaluation", "test-dev")])
def test_synonyms_of_val_and_test_are_held_out(write_dataset, val, test):
    assert (
        get_partition_ids(read_dataset(write_dataset(make_voc_files("train/a", f"{val}/b", f"{test}/c"))))
        == EXPECTED_PARTITIONS
    )


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (make_voc_files("train/a", "unseen/b"), "unseen/"),
        (make_yolo_files("images/train/a", "images/val/b", "images/pruefung/c"), "images/pruefung/"),
        ({"train.json": make_coco_json("a"), "unseen.json": make_coco_json("b")}, "unseen.json"),
        (
            make_yolo_files("images/a", "images/b") | {"train.txt": "images/a.jpg", "unseen.txt": "images/b.jpg"},
            "unseen.txt",
        ),
        (make_voc_files("a", "b") | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/unseen.txt": "b"}, "unseen.txt"),
    ],
)
def test_unknown_partition_name_is_rejected(write_dataset, files, name):
    with pytest.raises(UserError, match=f"{name}, whose name is not a known partition"):
        read_dataset(write_dataset(files))


def test_list_keeps_whitespace_and_quotes_that_belong_to_a_stem(write_dataset):
    lists = {"ImageSets/Main/train.txt": ' a\nb "x"\n', "ImageSets/Main/val.txt": ' "c" \n'}
    dataset = read_dataset(write_dataset(make_voc_files(" a", 'b "x"', "c") | lists))
    assert get_partition_ids(dataset) == {"train": ' ab "x"', "val": "c"}
