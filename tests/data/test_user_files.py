"""Annotations as labeling tools and people write them."""

import contextlib
import json
import os
import unicodedata

import numpy as np
import pytest

from detection.data import read_dataset
from detection.data.checks import check_images
from detection.data.merging import merge_datasets
from detection.metrics.scoring import compute_metrics
from detection.partitions.partitions import Partitions
from detection.partitions.splitting import choose_split
from detection.utils.errors import UserError
from detection.utils.files import MAX_YAML_BYTES

IMAGE_SIZE = (100, 50)
BOX = [10, 10, 30, 20]
YOLO_ROW = "1 0.2 0.3 0.2 0.2\n"  # BOX in an image of IMAGE_SIZE
CLASS_LIST = "cat\ndog\n"


def make_voc_xml(*objects, size=IMAGE_SIZE):
    entries = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in objects or [("dog", BOX)]
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation><filename>wrong</filename>{size_element}{entries}</annotation>"


def make_coco_json(*names, categories=({"id": 3, "name": "dog"},), **changes):
    images = [{"id": index, "file_name": name, "width": 100, "height": 50} for index, name in enumerate(names)]
    rows = [{"id": 0, "image_id": index, "category_id": 3, "bbox": [10, 10, 20, 10]} for index in range(len(names))]
    return json.dumps({"images": images, "annotations": rows, "categories": categories} | changes, ensure_ascii=False)


def get_partition_files(dataset):
    return {name: dataset.files[images].tolist() for name, images in dataset.partitions.items()}


def list_issues(dataset):
    return [(issue.kind, issue.file) for issue in dataset.issues]


def list_box_classes(dataset):
    return [dataset.class_names[label] for label in dataset.boxes.labels]


ROBOFLOW_YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: ['cat', 'dog']"
ROBOFLOW_CATEGORIES = [
    {"id": 0, "name": "pets", "supercategory": "none"},
    {"id": 3, "name": "dog", "supercategory": "pets"},
]
# The annotation files, and the images with the partition of each. Every image shows a dog in BOX.
LAYOUTS = {
    "LabelImg VOC": ({"a b.xml": make_voc_xml(), "c.1.xml": make_voc_xml()}, {"a b.JPG": None, "c.1.png": None}),
    "LabelImg YOLO": ({"classes.txt": CLASS_LIST, "a.txt": YOLO_ROW}, {"a.jpg": None}),
    "VOC in partition directories": (
        {"train/1.xml": make_voc_xml(), "test/1.xml": make_voc_xml()},
        {"train/1.jpg": "train", "test/1.jpg": "test"},
    ),
    "VOC in parallel directories": (
        {"annotations/x/1.xml": make_voc_xml(), "annotations/y/1.xml": make_voc_xml()},
        {"images/x/1.jpg": None, "images/y/1.jpg": None},
    ),
    "wrapped in a directory": (
        {"my test/x/1.xml": make_voc_xml(), "my test/val/2.xml": make_voc_xml()},
        {"my test/x/1.jpg": None, "my test/val/2.jpg": "val"},
    ),
    "CVAT VOC task": (
        {"Annotations/v/a.xml": make_voc_xml(), "ImageSets/Main/default.txt": "v/a\n", "labelmap.txt": "dog:1,2,3::\n"}
        | {"ImageSets/Main/dog_default.txt": "v/a  1\n", "ImageSets/Action/default.txt": "v/a\n"}
        | {"SegmentationClass/v/a.png": IMAGE_SIZE},
        {"JPEGImages/v/a.PNG": None},
    ),
    "CVAT VOC project": (
        {"Annotations/a b.xml": make_voc_xml(), "Annotations/b.xml": make_voc_xml()}
        | {"ImageSets/Main/Train.txt": '"a b"\n', "ImageSets/Main/Validation.txt": "b\n"},
        {"JPEGImages/a b.jpg": "train", "JPEGImages/b.jpg": "val"},
    ),
    "Roboflow VOC": (
        {
            "train/a_jpg.rf.1f.xml": make_voc_xml(),
            "valid/b_jpg.rf.2e.xml": make_voc_xml(),
            "README.roboflow.txt": "Pets v1",
        },
        {"train/a_jpg.rf.1f.jpg": "train", "valid/b_jpg.rf.2e.jpg": "val"},
    ),
    "CVAT COCO task": ({"annotations/instances_default.json": make_coco_json("a.jpg")}, {"images/default/a.jpg": None}),
    "CVAT COCO project": (
        {
            "annotations/instances_Train.json": make_coco_json("a.jpg"),
            "annotations/instances_Validation.json": make_coco_json("a.jpg"),
        },
        {"images/Train/a.jpg": "train", "images/Validation/a.jpg": "val"},
    ),
    "CVAT YOLO 1.1": (
        {"obj.data": "classes = 2\nnames = data/obj.names\n", "obj.names": CLASS_LIST}
        | {"train.txt": "data/obj_train_data/a.jpg\n", "valid.txt": "data/obj_valid_data/a.jpg\n"}
        | {"obj_train_data/a.txt": YOLO_ROW, "obj_valid_data/a.txt": YOLO_ROW},
        {"obj_train_data/a.jpg": "train", "obj_valid_data/a.jpg": "val"},
    ),
    "CVAT Ultralytics": (
        {"data.yaml": "path: .\nTrain: Train.txt\nValidation: Validation.txt\nnames:\n  0: cat\n  1: dog\n"}
        | {"Train.txt": "data/images/Train/a.png\n", "Validation.txt": "data/images/Validation/b.png\n"}
        | {"labels/Train/a.txt": YOLO_ROW, "labels/Validation/b.txt": YOLO_ROW},
        {"images/Train/a.png": "train", "images/Validation/b.png": "val"},
    ),
    "Label Studio VOC": ({"Annotations/1f-a.xml": make_voc_xml()}, {"images/1f-a.jpg": None}),
    "Label Studio COCO": (
        {"result.json": make_coco_json("..\\..\\media\\upload\\4\\a.png", "/data/upload/1/b.png", "images\\c%20d.png")},
        {"images/a.png": None, "images/b.png": None, "images/c d.png": None},
    ),
    "Label Studio YOLO": (
        {"classes.txt": CLASS_LIST, "notes.json": '{"categories": [], "info": {}}', "labels/a.txt": YOLO_ROW},
        {"images/a.jpg": None},
    ),
    "Roboflow COCO": (
        {
            f"{name}/_annotations.coco.json": make_coco_json("a.jpg", categories=ROBOFLOW_CATEGORIES)
            for name in ("train", "valid")
        },
        {"train/a.jpg": "train", "valid/a.jpg": "val"},
    ),
    "Roboflow Darknet": (
        {"README.roboflow.txt": "Pets v1", "train/_darknet.labels": CLASS_LIST, "valid/_darknet.labels": CLASS_LIST}
        | {"train/a_jpg.rf.1f.txt": YOLO_ROW, "valid/b_jpg.rf.2e.txt": YOLO_ROW},
        {"train/a_jpg.rf.1f.jpg": "train", "valid/b_jpg.rf.2e.jpg": "val"},
    ),
    "Roboflow YOLOv8": (
        {"data.yaml": ROBOFLOW_YAML, "train/labels/a.txt": YOLO_ROW, "valid/labels/a.txt": YOLO_ROW},
        {"train/images/a.jpg": "train", "valid/images/a.jpg": "val"},
    ),
    "Ultralytics with another machine's paths": (
        {"pets.yaml": "path: /x\ntrain: [C:\\x\\images\\day, images/night]\nval: /x/images/dusk\nnames: {1: dog}"}
        | {f"labels/{name}/a.txt": YOLO_ROW for name in ("day", "night", "dusk")},
        {"images/day/a.jpg": "train", "images/night/a.jpg": "train", "images/dusk/a.jpg": "val"},
    ),
    "COCO with its other tasks": (
        {
            "annotations/instances_val2017.json": make_coco_json("a.jpg"),
            "annotations/captions_val2017.json": '{"images": []}',
        }
        | {"annotations/person_keypoints_val2017.json": make_coco_json("a.jpg")},
        {"val2017/a.jpg": "val"},
    ),
}
TEXT_ENCODERS = {
    "clean": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", " \r\n") + "\r\n",
}


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tool_export_is_read_correctly(write_dataset, layout, encoding):
    annotations, images = LAYOUTS[layout]
    system_files = {".DS_Store": b"\0", "._a.jpg": b"\0", "._a.xml": b"\0", "__MACOSX/a.txt": b"\0"}
    encoded_files = {
        file: TEXT_ENCODERS[encoding](text) if isinstance(text, str) else text for file, text in annotations.items()
    }
    dataset = read_dataset(
        write_dataset(encoded_files | dict.fromkeys(images, IMAGE_SIZE) | system_files, "my dätä [1]")
    )
    partitions_by_file = {file: name for name, files in get_partition_files(dataset).items() for file in files}
    assert {file: partitions_by_file.get(file) for file in dataset.files.tolist()} == images
    np.testing.assert_allclose(dataset.boxes.xyxy, [BOX] * len(images))
    assert list_box_classes(dataset) == ["dog"] * len(images)
    assert "pets" not in dataset.class_names
    assert len(set(dataset.get_image_keys())) == len(images)
    assert list_issues(dataset) == list_issues(check_images(dataset)) == []


@pytest.mark.parametrize("seed", range(8))
def test_voc_yolo_and_coco_give_equal_boxes_and_metrics(write_dataset, seed):
    rng = np.random.default_rng(seed)
    names = ["Äpfel", "dog", "猫"]
    voc_files = {}
    yolo_files = {"classes.txt": "\n".join(names)}
    images = []
    rows = []
    image_sizes = {f"{image}.png": tuple(rng.integers(40, 200, 2).tolist()) for image in range(6)}
    for image, size in enumerate(image_sizes.values()):
        corners = np.sort(rng.random((rng.integers(1, 6), 2, 2)) * size, axis=1).reshape(-1, 4)
        objects = list(zip(rng.integers(3, size=len(corners)).tolist(), corners.tolist(), strict=True))
        voc_files[f"{image}.xml"] = make_voc_xml(*((names[label], box) for label, box in objects), size=size)
        images.append({"id": image, "file_name": f"{image}.png", "width": size[0], "height": size[1]})
        yolo_files[f"{image}.txt"] = ""
        for label, (x0, y0, x1, y1) in objects:
            rows.append({"image_id": image, "category_id": label * 5, "bbox": [x0, y0, x1 - x0, y1 - y0]})
            normalized_box = np.divide([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], size * 2)
            yolo_files[f"{image}.txt"] += " ".join(map(str, [label, *normalized_box])) + "\n"
    categories = [{"id": label * 5, "name": name} for label, name in enumerate(names)]
    files_by_format = {
        "voc": voc_files,
        "yolo": yolo_files,
        "coco": {"a.json": make_coco_json(images=images, annotations=rows, categories=categories)},
    }
    datasets = [read_dataset(write_dataset(files | image_sizes, name)) for name, files in files_by_format.items()]
    assert [dataset.format for dataset in datasets] == list(files_by_format)
    datasets = [dataset.reorder_classes(names, range(3)) for dataset in datasets]
    ground_truth = datasets[0].boxes
    predictions = ground_truth.from_rows(
        6,
        ground_truth.image_indices,
        ground_truth.xyxy * rng.uniform(0.97, 1.03),
        ground_truth.labels,
        scores=rng.random(len(ground_truth)),
    )
    expected = compute_metrics(datasets[0], predictions, 0.2)
    for dataset in datasets[1:]:
        np.testing.assert_allclose(dataset.boxes.xyxy, ground_truth.xyxy, atol=1e-9)
        assert list_box_classes(dataset) == list_box_classes(datasets[0])
        metrics = compute_metrics(dataset, predictions, 0.2)
        assert metrics["coco"] == pytest.approx(expected["coco"])
        assert [metrics[key] for key in ("det_err", "voc_map")] == pytest.approx(
            [expected["det_err"], expected["voc_map"]]
        )


YOLO_FILES = {"classes.txt": CLASS_LIST, "a.jpg": IMAGE_SIZE}
UNKNOWN_CLASS = [{"image_id": 0, "category_id": 8, "bbox": BOX}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": make_voc_xml(), "a.jpg": IMAGE_SIZE, "a.png": IMAGE_SIZE}, r"a\.jpg or a\.png"),
        ({"x/a.xml": make_voc_xml(), "y/a.xml": make_voc_xml(), "a.jpg": IMAGE_SIZE}, r"x/a\.xml and y/a\.xml"),
        ({"r.json": make_coco_json("a.jpg"), "x/a.jpg": IMAGE_SIZE, "y/a.jpg": IMAGE_SIZE}, r"x/a\.jpg or y/a\.jpg"),
        (
            {"v1.json": make_coco_json("a.jpg"), "v2.json": make_coco_json("a.jpg"), "a.jpg": IMAGE_SIZE},
            r"v1\.json and v2\.json",
        ),
        ({"a.json": make_coco_json("a.jpg", annotations=UNKNOWN_CLASS)}, r"annotations\[0\] has category_id 8"),
        ({"a.json": make_coco_json("a.jpg").replace("20, 10]", "20]")}, r"annotations\[0\] has the bbox"),
        ({"a.json": make_coco_json("a.jpg").replace("20, 10]", "20, null]")}, r"null.*annotations\[0\]\[3\]"),
        ({"train.json": make_coco_json("a.jpg")[:30], "val.json": make_coco_json("b.jpg")}, r"train\.json.*truncated"),
        (
            {"train.json": make_coco_json("a.jpg").encode("utf-16"), "val.json": make_coco_json("b.jpg")},
            r"train\.json.*UTF-8",
        ),
        ({"train.json": '{"info": ' + "[" * 100_000}, r"train\.json"),
        ({"annotations.xml": "<annotations><image/></annotations>"}, r"annotations\.xml"),
        (YOLO_FILES | {"a.txt": YOLO_ROW, "a.xml": make_voc_xml()}, "VOC .* YOLO .*--format voc or --format yolo"),
        (YOLO_FILES | {"a.txt": YOLO_ROW + "1 20 15 20 10"}, r"a\.txt, line 2: 20 is not a normalized coordinate"),
        (YOLO_FILES | {"a.txt": "dog .5 .5 .1 .1"}, r"a\.txt.*first row is 'dog .5 .5 .1 .1'"),
        (YOLO_FILES | {"a.txt": YOLO_ROW.encode("utf-16")}, r"a\.txt is not UTF-8"),
        (YOLO_FILES | {"a.txt": "2 .5 .5 .1 .1"}, r"a\.txt, line 1: class 2 is not among the 2"),
        (YOLO_FILES | {"a.txt": YOLO_ROW + "1 0.5 0.5 nan 0.1"}, "line 2"),
        (YOLO_FILES | {"a.txt": "1 0,5 0,5 0,1 0,1"}, "first row is '1 0,5"),
        (YOLO_FILES | {"a.txt": YOLO_ROW, "classes.txt": "cat\n\ndog"}, r"classes\.txt, line 2"),
        (YOLO_FILES | {"a.txt": YOLO_ROW, "b/classes.txt": "dog\ncat"}, "different classes"),
        (YOLO_FILES | {"a.txt": YOLO_ROW, "data.yaml": "nc: 3\nnames: [a, b]"}, "nc differs"),
        (YOLO_FILES | {"a.txt": YOLO_ROW, "data.yaml": "names: " + "[" * 5000}, r"data\.yaml"),
        (YOLO_FILES | {"a.txt": YOLO_ROW, "data.yaml": "#" * (MAX_YAML_BYTES + 1)}, "limit of 1 MiB"),
        ({"a/" * 33 + "a.xml": make_voc_xml()}, "32 levels"),
    ],
)
def test_error_names_the_cause(write_dataset, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_dataset(files))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["CVAT VOC project", "Roboflow COCO", "CVAT Ultralytics", "CVAT YOLO 1.1"])
def test_corrupt_file_raises_only_user_error(write_dataset, layout):
    annotations, images = LAYOUTS[layout]
    root = write_dataset(annotations | dict.fromkeys(images, (16, 8)))
    rng = np.random.default_rng(0)
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        original = path.read_bytes()
        for offset in rng.integers(len(original), size=12):
            for corrupted in (original[:offset], original[:offset] + rng.bytes(2) + original[offset + 1 :]):
                path.write_bytes(corrupted)
                with contextlib.suppress(UserError):
                    check_images(read_dataset(root))
        path.write_bytes(original)


def test_format_option_selects_among_formats(write_dataset):
    root = write_dataset(YOLO_FILES | {"a.txt": YOLO_ROW, "a.xml": make_voc_xml(("cat", BOX))})
    assert [list_box_classes(read_dataset(root, format)) for format in ("voc", "yolo")] == [["cat"], ["dog"]]


@pytest.mark.parametrize("size", [None, (0, 0)])
def test_missing_size_is_read_from_the_image(write_dataset, size):
    dataset = check_images(read_dataset(write_dataset({"a.xml": make_voc_xml(size=size), "a.png": IMAGE_SIZE})))
    assert (dataset.sizes.tolist(), list_issues(dataset)) == ([[100, 50]], [])


@pytest.mark.slow
def test_boxes_at_and_beyond_the_image_edge(write_dataset):
    from detection.models.planning import get_training_objects

    boxes = [[-2, -2, 30, 20], [90, 40, 102, 50], [120, 1, 130, 9], [30, 9, 20, 19]]
    unchecked = read_dataset(
        write_dataset({"a.xml": make_voc_xml(*(("dog", box) for box in boxes)), "a.png": IMAGE_SIZE})
    )
    assert list_issues(unchecked) == [("empty or inverted box", "a.png")]
    dataset = check_images(unchecked)
    assert [issue.action for issue in dataset.issues] == ["clipped for training"] * 2 + ["left out of training"]
    assert get_training_objects(dataset)[1].tolist() == [[0, 0, 0.3, 0.4], [0.9, 0.8, 1, 1]]


def test_spellings_of_a_class_are_merged(write_dataset):
    spellings = ["Thé vert", "thé\xa0vert ", "thé vert", "thé vert", unicodedata.normalize("NFD", "thé vert"), "a", "A"]
    dataset = read_dataset(
        write_dataset({"a.xml": make_voc_xml(*((name, [index, 0, 30, 20]) for index, name in enumerate(spellings)))})
    )
    assert (dataset.class_names, dataset.class_ids) == (("A", "a", "thé vert"), (1, 2, 3))
    assert dataset.count_boxes_per_class().tolist() == [1, 1, 5]
    assert list_issues(dataset) == [("class spelled both 'Thé vert' and 'thé vert'", "a.jpg")]


def test_file_names_match_in_either_unicode_form(write_dataset):
    decomposed = unicodedata.normalize("NFD", "été.jpg")
    assert read_dataset(
        write_dataset({"a.json": make_coco_json("été.jpg"), decomposed: IMAGE_SIZE})
    ).files.tolist() == [decomposed]


def test_duplicate_annotation_ids_are_all_kept(write_dataset):
    dataset = read_dataset(write_dataset({"a.json": make_coco_json("a.jpg", "b.jpg")}))
    assert (len(dataset.boxes), compute_metrics(dataset, dataset.boxes, 0)["coco"]["AP"]) == (2, pytest.approx(1))


def test_coco_string_ids_and_null_values(write_dataset):
    rows = [{"image_id": "007", "category_id": "x", "bbox": box, "area": None, "iscrowd": None} for box in (BOX, None)]
    images = [{"id": "007", "file_name": "a.jpg", "width": None, "height": None}]
    text = make_coco_json(
        images=images, annotations=rows, categories=[{"id": "x", "name": "dog", "supercategory": None}]
    )
    dataset = read_dataset(write_dataset({"a.json": text}))
    assert (dataset.get_image_keys(), dataset.class_ids, dataset.boxes.area.tolist()) == (["007"], ("x",), [600])
    assert list_issues(dataset) == [("empty or inverted box", "a.jpg")]


def test_only_the_parent_category_is_dropped(write_dataset):
    children = [
        {"id": 3, "name": "pets", "supercategory": "pets"},
        {"id": 4, "name": "unseen", "supercategory": "pets"},
    ]
    dataset = read_dataset(
        write_dataset({"a.json": make_coco_json("a.jpg", categories=[ROBOFLOW_CATEGORIES[0], *children])})
    )
    assert (dataset.class_names, dataset.class_ids) == (("pets", "unseen"), (3, 4))


def test_each_coco_file_keeps_its_own_class_ids(write_dataset):
    train = make_coco_json("a.jpg", categories=[{"id": 3, "name": "dog"}, {"id": 4, "name": "cat"}])
    val = make_coco_json("b.jpg", categories=[{"id": 3, "name": "cat"}, {"id": 4, "name": "owl"}])
    dataset = read_dataset(write_dataset({"train.json": train, "val.json": val}))
    assert (dataset.class_names, dataset.class_ids) == (("dog", "cat", "owl"), (3, 4, 5))
    assert list_box_classes(dataset) == ["dog", "cat"]
    assert dataset.select_images(dataset.partitions["val"]).class_ids == (5, 3, 4)


def test_paths_cannot_escape_the_dataset_root(write_dataset):
    outside = write_dataset({"secret.jpg": IMAGE_SIZE, "secret.txt": YOLO_ROW}, "outside") / "secret.jpg"
    for number, name in enumerate(["../outside/secret.jpg", str(outside)]):
        assert not len(check_images(read_dataset(write_dataset({"a.json": make_coco_json(name)}, f"coco{number}"))))
    root = write_dataset(
        YOLO_FILES | {"a.txt": YOLO_ROW, "data.yaml": "train: ../outside\nnames: [a, b]", "val.txt": str(outside)}
    )
    assert read_dataset(root).files.tolist() == ["a.jpg"]


def test_directory_links_are_followed_except_in_cycles(write_dataset):
    root = write_dataset({"labels/a.txt": YOLO_ROW, "classes.txt": CLASS_LIST})
    (root / "images").symlink_to(write_dataset({"a.jpg": IMAGE_SIZE}, "elsewhere"))
    (root / "labels/again").symlink_to(root)
    assert read_dataset(root).files.tolist() == ["images/a.jpg"]


def test_yolo_boxes_and_polygons_mix_in_one_file(write_dataset):
    rows = YOLO_ROW + "0 0.1 0.2 0.3 0.25 0.2 0.4\n\n1.0\t0.5 0.5 1.0004 1\n"
    dataset = check_images(read_dataset(write_dataset(YOLO_FILES | {"a.txt": rows, "data.yaml": "names: [no, 010]"})))
    np.testing.assert_allclose(dataset.boxes.xyxy, [BOX, BOX, [-0.02, 0, 100.02, 50]])
    assert (list_box_classes(dataset), dataset.class_ids) == (["010", "no", "010"], (0, 1))
    assert list_issues(dataset) == [("box past the edge of its image", "a.jpg")]


def test_keypoints_are_not_read_as_a_polygon(write_dataset):
    files = YOLO_FILES | {"a.txt": YOLO_ROW.strip() + " 0.9 0.9", "data.yaml": "kpt_shape: [1, 2]\nnames: [a, b]"}
    np.testing.assert_allclose(read_dataset(write_dataset(files)).boxes.xyxy, [BOX])


def test_unpaired_yolo_files_are_reported_but_empty_ones_are_not(write_dataset):
    labels = {"labels/a.txt": YOLO_ROW, "labels/empty.txt": "", "labels/lost.txt": YOLO_ROW, "classes.txt": CLASS_LIST}
    images = dict.fromkeys(["images/a.jpg", "images/empty.jpg", "images/bare.jpg", "later/b.jpg"], IMAGE_SIZE)
    dataset = read_dataset(write_dataset(labels | images))
    assert dict(zip(dataset.get_image_keys(), dataset.boxes.counts_per_image, strict=True)) == {
        "a": 1,
        "bare": 0,
        "empty": 0,
    }
    assert [(issue.kind, issue.file, issue.action) for issue in dataset.issues] == [
        ("image with no label file", "images/bare.jpg", "kept as background"),
        ("label file with no image", "labels/lost.txt", "left out"),
        ("image with no label file", "later/b.jpg", "left out"),
    ]


def test_label_is_not_paired_with_an_image_of_another_partition(write_dataset):
    files = {
        "train/1.xml": make_voc_xml(),
        "train/2.xml": make_voc_xml(),
        "train/2.jpg": IMAGE_SIZE,
        "val/1.jpg": IMAGE_SIZE,
    }
    dataset = read_dataset(write_dataset(files))
    assert list_issues(dataset) == [("image with no label file", "val/1.jpg")]
    assert list_issues(check_images(dataset)) == [("annotation with no image", "train/1.jpg")]


def test_image_in_two_lists_is_not_trained_on(write_dataset):
    files = {f"Annotations/{stem}.xml": make_voc_xml() for stem in "abc"}
    dataset = read_dataset(
        write_dataset(files | {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/test.txt": "b\nc"})
    )
    assert get_partition_files(dataset) == {
        "train": ["JPEGImages/a.jpg"],
        "test": ["JPEGImages/b.jpg", "JPEGImages/c.jpg"],
    }
    assert list_issues(dataset) == [("image in both train and test", "JPEGImages/b.jpg")]


def test_image_in_two_coco_files_or_copied_is_not_trained_on(write_dataset):
    files = {"train.json": make_coco_json("a.jpg", "b.jpg", "copy.jpg"), "val.json": make_coco_json("b.jpg")}
    root = write_dataset(files | {"a.jpg": IMAGE_SIZE, "b.jpg": IMAGE_SIZE})
    (root / "copy.jpg").write_bytes((root / "b.jpg").read_bytes())
    assert get_partition_files(Partitions.from_dataset(read_dataset(root)).dataset) == {
        "train": ["a.jpg"],
        "val": ["b.jpg"],
    }


def test_val_partition_equal_to_train_is_dropped(write_dataset):
    files = {
        "data.yaml": "train: images\nval: images\nnames: [a, b]",
        "labels/a.txt": YOLO_ROW,
        "images/a.jpg": IMAGE_SIZE,
    }
    assert get_partition_files(read_dataset(write_dataset(files))) == {"train": ["images/a.jpg"]}


def test_test_partition_without_annotations_is_skipped(write_dataset):
    dataset = read_dataset(
        write_dataset({"train.json": make_coco_json("a.jpg"), "test.json": make_coco_json("b.jpg", annotations=None)})
    )
    assert get_partition_files(dataset) == {"train": ["train/a.jpg"]}
    assert list_issues(dataset) == [("test partition has no boxes", "test/b.jpg")]


@pytest.mark.slow
def test_crowded_image_keeps_all_boxes_in_training(write_dataset):
    from detection.config import Config
    from detection.training.batches import TrainingBatches

    dataset = read_dataset(
        write_dataset(YOLO_FILES | {"a.txt": "".join(f"1 {0.2 + index / 1000} 0.3 0.2 0.2\n" for index in range(350))})
    )
    batch, _ = TrainingBatches(dataset, Config(zoom=1, shift=0, img_size=64)).load_batch(0)
    assert (batch.labels == 1).sum() == 350


def test_edit_with_equal_size_and_mtime_is_detected(write_dataset):
    root = write_dataset(YOLO_FILES | {"a.txt": YOLO_ROW})
    before = read_dataset(root)
    file_status = (root / "a.txt").stat()
    (root / "a.txt").write_text("0" + YOLO_ROW[1:])
    os.utime(root / "a.txt", ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    assert (list_box_classes(before), list_box_classes(read_dataset(root))) == (["dog"], ["cat"])


def test_datasets_merge_by_class_name_and_keep_their_test_images(write_dataset):
    voc_files = {f"{name}/{stem}.xml": make_voc_xml() for name in ("train", "test") for stem in "abcde"}
    yolo_files = {"classes.txt": "Dog\ncat", "a.txt": YOLO_ROW + "0" + YOLO_ROW[1:], "a.jpg": IMAGE_SIZE}
    dataset = merge_datasets(
        [read_dataset(write_dataset(voc_files, "one")), read_dataset(write_dataset(yolo_files, "two"))]
    )
    assert dict(zip(dataset.class_names, dataset.count_boxes_per_class(), strict=True)) == {"dog": 11, "cat": 1}
    assert len(set(dataset.get_image_keys())) == 11
    assert len(set(dataset.class_ids)) == 2
    assert dataset.get_image_path(10).is_file()
    partitions = choose_split(dataset, None, 0).partitions
    assert partitions["test"] == [f"test/{stem}.jpg" for stem in "abcde"]
    assert len(partitions["train"] + partitions["val"]) == 6


@pytest.mark.parametrize(
    ("name", "images", "boxes"),
    [("BCCD", 364, 4888), ("coco128-yolo", 128, 929), ("coco-tiny", 100, 852), ("cocoapi-eval", 100, 839)],
)
def test_public_datasets_have_their_known_counts(real_data, name, images, boxes):
    dataset = read_dataset(real_data / name)
    assert (len(dataset), len(dataset.boxes), dataset.issues) == (images, boxes, ())


def test_voc2007_and_voc2012_merge(real_data):
    voc2007 = read_dataset(real_data / "VOC2007")
    trainval = voc2007.select_images(np.concatenate([voc2007.partitions["train"], voc2007.partitions["val"]]))
    assert (len(trainval), (~trainval.boxes.difficult).sum(), len(voc2007.partitions["test"])) == (5011, 12_608, 1651)
    merged = merge_datasets([voc2007, read_dataset(real_data / "VOC2012")])
    assert (len(merged), merged.class_ids, len(merged.partitions["test"])) == (6662 + 11_540, tuple(range(1, 21)), 1651)


@pytest.mark.parametrize(
    ("degrees", "expected"), [(0.0, BOX), (90.0, [15, 5, 25, 25]), ("90", [15, 5, 25, 25]), (180, BOX), ("n/a", BOX)]
)
def test_cvat_rotated_boxes_become_their_bounding_boxes(write_dataset, degrees, expected):
    attribute = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    row = {"image_id": 0, "category_id": 3, "bbox": [10, 10, 20, 10], "attributes": {"rotation": degrees}}
    for name, content in {
        "a.xml": make_voc_xml().replace("</object>", attribute + "</object>"),
        "result.json": make_coco_json("a.jpg", annotations=[row]),
    }.items():
        np.testing.assert_allclose(read_dataset(write_dataset({name: content}, name[-3:])).boxes.xyxy, [expected])
