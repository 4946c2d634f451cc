"""Inputs in which annotations could be paired with the wrong image, or be lost."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from detection.api.data import open_dataset
from detection.data import read_dataset
from detection.data.checks import check_images
from detection.data.issue_actions import SKIPPED_ACTION
from detection.utils.errors import UserError

IMAGE_SIZE = (100, 50)
BOX = [10, 10, 30, 20]
YOLO_ROW = "0 0.2 0.3 0.2 0.2\n"  # BOX in an image of IMAGE_SIZE
YOLO_FILES = {"classes.txt": "dog", "a.jpg": IMAGE_SIZE}


def make_bndbox(*corners):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)


def make_voc_xml(geometry=None, head=""):
    return f"<annotation>{head}<object><name>dog</name>{geometry or make_bndbox(11, 11, 30, 20)}</object></annotation>"


def make_coco_json(*names, row=(), **changes):
    images = [{"id": index, "file_name": name, "width": 100, "height": 50} for index, name in enumerate(names)]
    rows = [{"image_id": index, "category_id": 1, "bbox": [10, 10, 20, 10]} | dict(row) for index in range(len(names))]
    return json.dumps({"images": images, "annotations": rows, "categories": [{"id": 1, "name": "dog"}]} | changes)


def list_existing_images(dataset):
    return [file for file in dataset.files.tolist() if (dataset.root / file).exists()]


def get_issue_files_by_kind(dataset):
    return {issue.kind: issue.file for issue in dataset.issues}


def get_partition_ids(dataset):
    return {name: "".join(dataset.image_ids[images]) for name, images in dataset.partitions.items()}


def encode_rotated_image():
    """Return a PNG of IMAGE_SIZE in which BOX is white, with an EXIF rotation of 90 degrees clockwise."""
    image = Image.new("RGB", IMAGE_SIZE)
    image.paste("white", BOX)
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    image.save(file, "PNG", exif=exif)
    return file.getvalue()


def is_box_on_white_region(dataset):
    left, top, right, bottom = dataset.boxes.xyxy[0].round().astype(int)
    image = dataset.load_image(0)
    return image[top:bottom, left:right].sum() == image.sum() == 200 * 3 * 255


@pytest.mark.parametrize(
    ("names", "images", "expected_images"),
    [
        (["x/1.jpg", "y/1.jpg", "y/2.jpg"], ["other/1.jpg", "other/2.jpg"], []),
        (["x/1.jpg", "x/2.jpg"], ["x/1.jpg", "other/2.jpg"], ["x/1.jpg"]),
        (["1.jpg", "2.jpg"], ["images/1.jpg", "other/1.jpg", "other/2.jpg"], ["images/1.jpg"]),
        (["C:\\old\\x\\1.jpg", "C:\\old\\y\\1.jpg"], ["new/x/1.jpg", "new/y/1.jpg"], ["new/x/1.jpg", "new/y/1.jpg"]),
        (["a.jpg"], ["masks/a.png", "photos/2024/a.jpg"], ["photos/2024/a.jpg"]),
        (["a.jpg"], ["masks/a.png"], []),
        (["a.png", "b.png"], ["photos/a.png", "seg_masks/a.png", "seg_masks/b.png"], ["photos/a.png"]),
        (["a.jpg", "b.jpg"], ["images/a.jpg", "labels/b.png"], ["images/a.jpg"]),
        (["a.jpg"], ["annotations/a.png", "photos/a.jpg"], ["photos/a.jpg"]),
        (["a.jpg", "b.png"], ["with_mask/a.jpg", "with_mask/b.png"], ["with_mask/a.jpg", "with_mask/b.png"]),
        (["x/1.jpg", "x/2.jpg", "x/3.jpg"], ["other/1.jpg", "other/8.jpg", "other/9.jpg"], []),
        (["a.jpg", "b.jpg"], ["a.png", "b.png", "b.jpg"], ["b.jpg"]),
        (["a.jpg", "b"], ["images/a.png", "images/b.png"], ["images/a.png", "images/b.png"]),
    ],
)
def test_coco_file_name_resolves_to_its_own_image_or_none(write_dataset, names, images, expected_images):
    dataset = read_dataset(write_dataset({"labels.json": make_coco_json(*names)} | dict.fromkeys(images, IMAGE_SIZE)))
    assert (len(dataset), len(dataset.boxes), list_existing_images(dataset)) == (
        len(names),
        len(names),
        expected_images,
    )


@pytest.mark.parametrize(
    ("labels", "expected_images", "other_images"),
    [
        (["annotations/a"], ["images/a.jpg"], ["annotations/a.png"]),
        (["annotations/a", "annotations/b"], ["images/a.jpg"], ["labels/a.png", "labels/b.png"]),
        (["with_mask/a", "with_mask/b"], ["with_mask/a.jpg", "with_mask/b.png"], []),
        (["annotations/a", "annotations/b"], ["images/a.jpg", "images/later/b.jpg"], []),
        (["annotations/a", "more_boxes/b"], ["images/a.jpg", "images/b.jpg"], []),
        (["annotations/a"], ["images/with_mask/a.png"], []),
        (["x/labels/a", "y/labels/b"], ["x/images/a.jpg"], ["x/images/b.jpg"]),
        (["x/boxes/a", "y/boxes/a"], ["x/frames/a.jpg", "y/frames/a.jpg"], []),
        (["x/Annotations/a"], [], ["x/JPEGImages/z.jpg", "y/JPEGImages/a.jpg"]),
        (["boxes/1", "boxes/2", "boxes/3"], [], ["other/1.jpg", "other/8.jpg", "other/9.jpg"]),
        (["a.jpg", "a.png"], ["a.jpg", "a.png"], []),
    ],
)
def test_label_file_pairs_with_its_own_image_or_none(write_dataset, labels, expected_images, other_images):
    dataset = read_dataset(
        write_dataset(
            {f"{label}.xml": make_voc_xml() for label in labels}
            | dict.fromkeys(expected_images + other_images, IMAGE_SIZE)
        )
    )
    assert (len(dataset.boxes), list_existing_images(dataset)) == (len(labels), expected_images)


def test_partition_list_decides_between_image_suffixes(write_dataset):
    files = {"train.txt": "data/obj/a.png", "obj/a.txt": YOLO_ROW, "obj/a.png": IMAGE_SIZE, "obj/a.jpg": IMAGE_SIZE}
    assert read_dataset(write_dataset(files)).files.tolist() == ["obj/a.png"]


def test_partition_list_refers_to_images_in_its_own_directory(write_dataset):
    task = {
        "obj.data": "train = data/train.txt",
        "train.txt": "data/obj/a.jpg",
        "obj/a.txt": YOLO_ROW,
        "obj/a.jpg": IMAGE_SIZE,
    }
    dataset = read_dataset(write_dataset({f"{name}/{file}": task[file] for name in "xy" for file in task}))
    assert (dataset.files.tolist(), get_partition_ids(dataset)) == (["x/obj/a.jpg", "y/obj/a.jpg"], {"train": "aa"})


@pytest.mark.parametrize("settings_file", ["obj.data", "cfg/pets.data"])
def test_darknet_data_file_defines_partitions_and_classes(write_dataset, settings_file):
    files = {
        f"data/obj/{stem}.{suffix}": content
        for stem in "ab"
        for suffix, content in (("txt", YOLO_ROW), ("jpg", IMAGE_SIZE))
    }
    files |= {"data/train.txt": "data/obj/a.jpg", "data/test.txt": "data/obj/b.jpg"}
    files |= {"data/obj.names": "dog", "data/coco.names": "person"}
    files["cfg/coco.data"] = "train = /data/coco/trainvalno5k.txt\nnames = data/coco.names"
    files[settings_file] = "train = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"
    dataset = read_dataset(write_dataset(files))
    assert (get_partition_ids(dataset), dataset.class_names) == ({"train": "a", "val": "b"}, ("dog",))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/0a1b2c3d-a.txt": YOLO_ROW, "images/a.jpg": IMAGE_SIZE}, r"labels/0a1b2c3d-a\.txt.*images/a\.jpg"),
        (YOLO_FILES | {"a.txt": YOLO_ROW.strip() + " .15 .25 .25 .25 .25 .35"}, "kpt_shape"),
        (YOLO_FILES | {"a.txt": YOLO_ROW.strip() + " .15 .25 2 0 0 0"}, "kpt_shape"),
        (YOLO_FILES | {"a.txt": YOLO_ROW.strip() + " .15 .25 1 .25 .25 1"}, "kpt_shape"),
        (YOLO_FILES | {"a.txt": "0 .8 .8 .1 .1 .78 .78 .79 .79"}, "kpt_shape"),
        ({"a.json": make_coco_json("a.jpg", row={"bbox": [0.1, 0.2, 0.2, 0.2]})}, r"a\.json.*normalized"),
        (
            {"train.json": make_coco_json("a.jpg"), "val.json": make_coco_json("b.jpg", row={"bbox": [0.5] * 4})},
            r"val\.json.*normalized",
        ),
        ({"a.xml": make_voc_xml(make_bndbox(0.1, 0.2, 0.3, 0.4))}, "normalized"),
        ({"a.json": make_coco_json("a.jpg").replace("file_name", "filename")}, "'filename'.*'file_name'"),
        ({"a.json": make_coco_json("a.jpg").replace("annotations", "annotation")}, "'annotation'.*'annotations'"),
        ({"b.csv": "xmin,ymin,xmax,ymax", "x/a.png": IMAGE_SIZE, "y/b.png": IMAGE_SIZE}, r"b\.csv.*for the image"),
        ({"gt.txt": "x/a.png 1,1,9,9,0", "x/a.png": IMAGE_SIZE, "y/b.png": IMAGE_SIZE}, "gt.txt is delimited text"),
        ({"images/a.png": IMAGE_SIZE, "masks/a.png": IMAGE_SIZE}, "no annotations"),
        ({"a.json": make_coco_json("a.jpg").replace("bbox", "box")}, "key 'bbox'"),
        ({"a.json": make_coco_json("a.jpg").replace("images", "image")}, "field `images`"),
        ({"training_images/a.png": IMAGE_SIZE, "testing_images/b.png": IMAGE_SIZE}, "no annotations"),
        (
            YOLO_FILES | {"a.txt": "x", "b.txt": YOLO_ROW + "1", "b.jpg": IMAGE_SIZE},
            r"(?s)2 annotation files.*a\.txt.*b\.txt",
        ),
        ({"a.xml": make_voc_xml()[:40], "b.xml": make_voc_xml("<bndbox/>")}, r"(?s)a\.xml.*b\.xml"),
        (
            {
                "train.json": make_coco_json("1.jpg"),
                "test.json": make_coco_json("1.jpg", row={"bbox": BOX}),
                "train/1.jpg": IMAGE_SIZE,
            },
            r"train\.json and test\.json both annotate train/1\.jpg",
        ),
        (YOLO_FILES | {"a.txt": YOLO_ROW + "0 .8 .8 .1 .1 .78 .78 .79 .79"}, "kpt_shape"),
        ({"train.json": "{", "val.json": "["}, r"(?s)train\.json.*val\.json"),
    ],
)
def test_error_names_the_cause_with_counts_only(write_dataset, files, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write_dataset(files), counts_only=True)


@pytest.mark.parametrize("corners", [3, 4, 8])
def test_equal_length_polygons_are_not_read_as_keypoints(write_dataset, corners):
    rng = np.random.default_rng(corners)
    angles = rng.uniform(0, 7, (40, 1)) + np.linspace(0, 2 * np.pi, corners, endpoint=False)
    points = rng.uniform(0.35, 0.6, (40, 1, 2)) + 0.05 * np.stack([np.cos(angles), np.sin(angles)], 2)
    rows = "\n".join(" ".join(map(str, [0, *polygon.ravel()])) for polygon in points)
    expected = np.hstack([points.min(1), points.max(1)]) * (IMAGE_SIZE * 2)
    np.testing.assert_allclose(read_dataset(write_dataset(YOLO_FILES | {"a.txt": rows})).boxes.xyxy, expected)


@pytest.mark.parametrize(
    ("files", "boxes", "kind"),
    [
        (YOLO_FILES | {"a.txt": YOLO_ROW * 3}, 1, "box given twice"),
        (YOLO_FILES | {"a.txt": YOLO_ROW.strip() + " 90"}, 1, "sixth column, as of a score, a track or an angle"),
        ({"a.xml": make_voc_xml(), "b.xml": ""}, 1, "XML file that is empty or not VOC"),
        ({"a.json": make_coco_json("a.jpg", row={"bbox": [10, 10, 0.5, 9]})}, 1, "box under a pixel wide or high"),
        ({"a.xml": make_voc_xml(make_bndbox(1, 1, 5, 5) + make_bndbox(9, 9, 20, 20))}, 2, None),
        (
            {"a.xml": make_voc_xml().replace("<object>", "<all><object>").replace("</object>", "</object></all>")},
            1,
            None,
        ),
        ({"a.json": make_coco_json("a.jpg"), "coco_eval.json": '{"AP": 0.5}'}, 1, None),
        ({"a.json": make_coco_json("a.jpg", row={"score": float("nan")})}, 1, None),
    ],
)
def test_irregular_annotations_are_kept_or_reported(write_dataset, files, boxes, kind):
    dataset = read_dataset(write_dataset(files))
    assert (len(dataset), len(dataset.boxes), list(get_issue_files_by_kind(dataset))) == (
        1,
        boxes,
        [kind] if kind else [],
    )


def test_two_classes_may_share_a_box(write_dataset):
    assert (
        len(
            read_dataset(
                write_dataset(YOLO_FILES | {"classes.txt": "dog\npet", "a.txt": YOLO_ROW + "1" + YOLO_ROW[1:]})
            ).boxes
        )
        == 2
    )


@pytest.mark.parametrize(
    ("row", "crowd", "area"),
    [
        ({"iscrowd": 1, "attributes": {"occluded": False}}, False, 200),
        ({"iscrowd": 1, "area": 90}, True, 90),
        ({"ignore": 1}, True, 200),
        ({"ignore": 0, "area": 0}, False, 200),
    ],
)
def test_coco_crowd_flags_and_areas(write_dataset, row, crowd, area):
    boxes = read_dataset(write_dataset({"a.json": make_coco_json("a.jpg", row=row)})).boxes
    assert (boxes.crowd.tolist(), boxes.area.tolist()) == ([crowd], [area])


@pytest.mark.parametrize(
    ("head", "corners"),
    [
        ("<source><database>Unknown</database></source>", (11, 11, 30, 20)),
        ("<source><annotation>Unknown</annotation><image>Unknown</image></source>", BOX),
        ("<owner><name>Label Studio</name></owner>", BOX),
        ("<source><database>roboflow.com</database></source>", (11, 11, 31, 21)),
    ],
    ids=["LabelImg", "CVAT", "Label Studio", "Roboflow"],
)
def test_voc_pixel_origin_depends_on_the_tool(write_dataset, head, corners):
    assert read_dataset(write_dataset({"a.xml": make_voc_xml(make_bndbox(*corners), head)})).boxes.xyxy.tolist() == [
        BOX
    ]


def test_label_studio_boxes_refer_to_the_upright_image(write_dataset):
    text = make_coco_json("a.png", row={"bbox": [30, 10, 10, 20]}, info={"contributor": "Label Studio"})
    assert is_box_on_white_region(
        check_images(read_dataset(write_dataset({"result.json": text, "a.png": encode_rotated_image()})))
    )


@pytest.mark.parametrize(
    ("files", "exif"),
    [
        ({"a.txt": YOLO_ROW}, "ignore"),
        ({"a.xml": make_voc_xml()}, "ignore"),
        ({"a.json": make_coco_json("a.png", row={"bbox": [30, 10, 10, 20]})}, "apply"),
    ],
)
def test_exif_option_overrides_the_inferred_orientation(write_dataset, files, exif):
    root = write_dataset(files | {"a.png": encode_rotated_image()})
    assert [is_box_on_white_region(check_images(read_dataset(root, exif=mode))) for mode in (None, exif)] == [
        False,
        True,
    ]


def test_exif_issue_of_yolo_labels_suggests_the_option(write_dataset):
    [issue] = check_images(read_dataset(write_dataset({"a.txt": YOLO_ROW, "a.png": encode_rotated_image()}))).issues
    assert "--exif ignore" in issue.action
    assert "declared" not in issue.detail


@pytest.mark.parametrize(
    "other_labels",
    [
        {"b.xml": make_voc_xml()},
        {"result.json": make_coco_json("b.jpg")},
        {"json/b.json": "{}"},
        {"more.csv": "filename,class,xmin,ymin,xmax,ymax\nb.jpg,dog,1,1,9,9"},
        {"0a1b2c3d-b.txt": YOLO_ROW},
    ],
)
def test_image_labeled_in_another_format_is_not_background(write_dataset, other_labels):
    dataset = read_dataset(
        write_dataset(YOLO_FILES | {"a.txt": YOLO_ROW, "b.jpg": IMAGE_SIZE, "c.jpg": IMAGE_SIZE} | other_labels), "yolo"
    )
    assert dataset.get_image_keys() == ["a", "c"]
    assert [issue.action for issue in dataset.issues if issue.file == "b.jpg"] == [SKIPPED_ACTION]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_never_opened(write_dataset):
    root = write_dataset(YOLO_FILES | {"a.txt": YOLO_ROW, "b.jpg": IMAGE_SIZE})
    for name in ("b.txt", "c.json", "d.jpg"):
        os.mkfifo(root / name)
    assert read_dataset(root).get_image_keys() == ["a"]
    with pytest.raises(UserError, match="not a regular file"):
        read_dataset(root / "c.json")


def test_high_bit_depth_images_share_one_window(write_dataset):
    root = write_dataset({"a.xml": make_voc_xml(), "b.xml": make_voc_xml()})
    for stem, brightest in (("a", 4000), ("b", 60_000)):
        Image.fromarray(np.array([[2000, brightest]], np.uint16)).save(root / f"{stem}.png")
    dataset = check_images(read_dataset(root))
    assert [dataset.load_image(index)[0, :, 0].tolist() for index in (0, 1)] == [[0, 9], [0, 255]]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (("beaker", "flask", "test_tube"), {}),
        (("train_station", "bus_stop", "test_track"), {}),
        (("day_train", "dusk_val", "night_test"), {"train": "a", "val": "b", "test": "c"}),
        (("train", "valid", "test_hard"), {"train": "a", "val": "b", "test": "c"}),
    ],
)
def test_class_directory_with_a_partition_word_is_not_a_partition(write_dataset, directories, expected):
    files = {f"{name}/{stem}.xml": make_voc_xml() for name, stem in zip(directories, "abc", strict=True)}
    assert get_partition_ids(read_dataset(write_dataset(files))) == expected


def test_directory_used_for_val_and_test_becomes_val(write_dataset):
    files = {"data.yaml": "train: x\nval: y\ntest: y", "x/a.txt": YOLO_ROW, "y/b.txt": YOLO_ROW}
    assert get_partition_ids(read_dataset(write_dataset(files | {"x/a.jpg": IMAGE_SIZE, "y/b.jpg": IMAGE_SIZE}))) == {
        "train": "a",
        "val": "b",
    }


@pytest.mark.slow
def test_pillow_limit_and_warning_filters_are_unchanged(write_dataset):
    script = """if True:
        import sys, warnings, numpy
        from PIL import Image
        before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
        from detection.data import images
        assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before
        Image.MAX_IMAGE_PIXELS = 10
        for path in map(images.Path, sys.argv[1:]):
            assert images.read_image(path, images.verify_image(path).upright_size).shape == (50, 100, 3)
        assert Image.MAX_IMAGE_PIXELS == 10
    """
    root = write_dataset({"a.jpg": IMAGE_SIZE, "a.png": IMAGE_SIZE})
    Image.open(root / "a.png").save(root / "a.tif", compression="tiff_lzw")
    subprocess.run([sys.executable, "-c", script, *root.iterdir()], check=True)
