"""Delimited text: the presets, `columns` in a sources.yaml, and CSV columns that could change a box or its class."""

import math
import random

import numpy as np
import pytest

from detection.data import read_dataset
from detection.data.dataset import summarize_notes
from detection.reporting.dataset_statistics import compute_dataset_statistics
from detection.utils.errors import UserError

IMAGE_SIZE = (100, 50)
XYXY = [[10, 5, 40, 25], [50, 20, 90, 45]]


def list_boxes(dataset):
    boxes = dataset.get_objects()
    names = [dataset.class_names[label] for label in boxes.labels]
    return list(zip(names, boxes.xyxy.round(3).tolist(), strict=True))


def get_error(path):
    with pytest.raises(UserError) as error:
        read_dataset(path)
    return str(error.value)


def save_draft(directory, message, column_names):
    """Save the sources.yaml in `message`, with its placeholders replaced by `column_names`."""
    draft = message.partition("\n\n")[2]
    for name in column_names:
        draft = draft.replace("'?'", name, 1)
    path = directory / "sources.yaml"
    path.write_text(draft)
    return path


@pytest.mark.parametrize(
    ("format", "file", "text", "class_names"),
    [
        ("visdrone", "annotations/000001.txt", "10,5,30,20,1,4,0,1,\r\n50,20,40,25,1,9,1,2\r\n", ["car", "bus"]),
        ("mot", "gt/gt.txt", "1,7,10,5,30,20,1,3,0.5\n1,8,50,20,40,25,1,1,1\n", ["car", "pedestrian"]),
        ("mot", "gt/gt.txt", "1,7,10,5,30,20,1,-1,-1,-1\n1,8,50,20,40,25,1,-1,-1,-1\n", ["pedestrian"] * 2),
        (
            "dota",
            "labelTxt/000001.txt",
            "imagesource:x\ngsd:null\n15 5 40 10 35 25 10 20 small-vehicle 0\n50 20 90 20 90 45 50 45 ship 1\n",
            ["small-vehicle", "ship"],
        ),
        ("retinanet", "rows.csv", "img1/000001.png,10,5,40,25,cat\nimg1/000001.png,50,20,90,45,a b\n", ["cat", "a b"]),
        ("retinanet", "rows.csv", "000001.png;10;5;40;25;cat;\n000001.png;50;20;90;45;dog;\n", ["cat", "dog"]),
        ("corners", "truth/000001.txt", "stop sign 10 5 40 25\ncat 50 20 90 45 difficult\n", ["stop sign", "cat"]),
    ],
)
def test_preset_is_detected_and_read(write_dataset, format, file, text, class_names):
    dataset = read_dataset(write_dataset({file: text, "img1/000001.png": IMAGE_SIZE}))
    assert (dataset.format, dataset.files.tolist(), dataset.issues) == (format, ["img1/000001.png"], ())
    assert list_boxes(dataset) == list(zip(class_names, XYXY, strict=True))
    assert dataset.boxes.difficult.tolist() == [False, format in ("dota", "corners")]


@pytest.mark.parametrize(("format", "row"), [("corners", "car 11 6 40 25"), ("visdrone", "11,6,30,20,1,4,0,0")])
def test_format_suffix_states_the_pixel_origin(write_dataset, format, row):
    dataset = read_dataset(write_dataset({"a.txt": row, "a.png": IMAGE_SIZE}), f"{format}-1-based")
    assert (list_boxes(dataset), dataset.boxes.area.tolist()) == ([("car", XYXY[0])], [600])


def test_ground_truth_is_read_beside_a_directory_of_predictions(write_dataset):
    files = {"truth/a.txt": "cat 50 20 90 45", "results/a.txt": "dog 0.9 1 2 30 40", "images/a.png": IMAGE_SIZE}
    assert list_boxes(read_dataset(write_dataset(files))) == [("cat", XYXY[1])]


def test_converted_yolo_labels_are_read_beside_their_originals(write_dataset):
    files = {"annotations/a.txt": "1,1,9,9,1,4,0,0", "labels/a.txt": "0 .25 .3 .3 .4", "images/a.png": IMAGE_SIZE}
    assert list_boxes(read_dataset(write_dataset(files))) == [("0", XYXY[0])]


def test_mot_class_ids_count_from_one_in_labels_file(write_dataset):
    files = {"gt/gt.txt": "1,1,10,5,30,20,1,1,1", "gt/labels.txt": "fish\ncrab\n", "img1/000001.png": IMAGE_SIZE}
    assert list_boxes(read_dataset(write_dataset(files))) == [("fish", XYXY[0])]


def test_frames_that_may_be_offset_are_rejected(write_dataset):
    files = {"gt/gt.txt": "1,1,10,5,30,20,1,1,1", "img1/frame_0.png": IMAGE_SIZE, "img1/frame_1.png": IMAGE_SIZE}
    assert "has no frame 0" in get_error(write_dataset(files))


@pytest.mark.parametrize(
    "text",
    [
        "10,5,30,20,1,4,0,0\n50,20,40,25,1,9,0,0\n60,0,20,10,0,0,0,0",
        "".join(
            f"{name} 0 0 0 {box} 1 1 1 0 0 9 0\n"
            for name, box in [("car", "10 5 40 25"), ("bus", "50 20 90 45"), ("DontCare", "60 0 80 10")]
        ),
    ],
)
def test_ignore_region_covers_every_class_and_is_counted_separately(write_dataset, text):
    dataset = read_dataset(write_dataset({"labels/a.txt": text, "images/a.png": IMAGE_SIZE}))
    regions = dataset.boxes[dataset.boxes.crowd]
    assert (sorted(regions.labels), regions.xyxy.tolist()) == ([0, 1], [[60, 0, 80, 10]] * 2)
    counts = compute_dataset_statistics(dataset)
    assert counts["classes"] == {"car": 1, "bus": 1}
    assert [counts[key] for key in ("boxes", "ignore_regions", "crowd", "difficult")] == [2, 1, 0, 0]


@pytest.mark.parametrize(
    ("file", "text", "column_names"),
    [
        ("labels/a.txt", "2\n10 5 40 25 7\n50 20 90 45 7", "xmin ymin xmax ymax class"),
        ("labels/a.txt", "7 10 5 30 20\n7 50 20 40 25", "class xmin ymin width height"),
        ("boxes.csv", "7;a.png;5;10;25;40\n7;a.png;20;50;45;90", "class ymin xmin ymax xmax"),
        ("boxes.csv", "bild,art,l,o,r,u\na.png,7,10,5,40,25\na.png,7,50,20,90,45", "class xmin ymin xmax ymax"),
        ("boxes.csv", "image,breed,x1,y1,x2,y2\na.png,7,10,5,40,25\na.png,7,50,20,90,45", "class"),
    ],
)
def test_unknown_text_is_read_with_the_edited_draft(write_dataset, tmp_path, file, text, column_names):
    message = get_error(write_dataset({file: text, "images/a.png": IMAGE_SIZE}))
    assert file in message
    assert "unknown name '?'" in get_error(save_draft(tmp_path, message, []))
    dataset = read_dataset(save_draft(tmp_path, message, column_names.split()))
    assert list_boxes(dataset) == [("7", box) for box in XYXY]


def test_sizes_are_not_read_as_corners(write_dataset):
    message = get_error(write_dataset({"labels/a.txt": "cat 10 5 30 20\ncat 50 20 40 25", "images/a.png": IMAGE_SIZE}))
    assert "first row 'cat 10 5 30 20'" in message
    assert "1 of 2 boxes are inverted" in message


def test_rows_that_fit_as_corners_and_as_sizes_need_a_format(write_dataset):
    root = write_dataset({"labels/a.txt": "cat 10 5 40 25\ncat 2 8 70 30", "images/a.png": IMAGE_SIZE})
    assert "pass --format corners" in get_error(root)
    assert list_boxes(read_dataset(root, "corners"))[0] == ("cat", XYXY[0])


def test_maxima_that_follow_the_minima_are_corners(write_dataset):
    rows = "".join(f"cat {x} 5 {x + 10} 15\n" for x in (0, 10, 20, 30))
    dataset = read_dataset(write_dataset({"labels/a.txt": rows, "images/a.png": IMAGE_SIZE}))
    assert dataset.boxes.xywh[:, 2:].tolist() == [[10, 10]] * 4


def test_row_with_a_surplus_number_is_rejected(write_dataset):
    files = {"labels/a.txt": "cat 10 5 30 20\ncat 0.9 5 10 30 40", "images/a.png": IMAGE_SIZE}
    assert "line 2: difficult is '40'" in get_error(write_dataset(files))


def test_unreadable_annotation_file_is_named(write_dataset):
    assert "boxes.mat" in get_error(write_dataset({"boxes.mat": b"MATLAB", "images/a.png": IMAGE_SIZE}))


def test_rotated_boxes_equal_the_bounds_of_their_vertices(write_dataset):
    rng = random.Random(0)
    tables = {"angle": ["image,class,cx,cy,w,h,angle"], "vertices": ["image,class,x1,y1,x2,y2,x3,y3,x4,y4"]}
    expected = []
    for _ in range(20):
        x, y, width, height, degrees = (rng.uniform(10, 80) for _ in range(5))
        rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
        offsets = [complex(i * width / 2, j * height / 2) for i, j in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
        points = np.array([complex(x, y) + offset * rotation for offset in offsets])
        tables["angle"].append(f"a.png,ship,{x},{y},{width},{height},{degrees}")
        tables["vertices"].append("a.png,ship," + ",".join(f"{point.real},{point.imag}" for point in points))
        expected.append([points.real.min(), points.imag.min(), points.real.max(), points.imag.max()])
    for name, rows in tables.items():
        dataset = read_dataset(write_dataset({"boxes.csv": "\n".join(rows), "a.png": IMAGE_SIZE}, name))
        np.testing.assert_allclose(dataset.boxes.xyxy, expected, atol=1e-4)
        assert summarize_notes(dataset.notes) == ["20 × rotated box: read as plain boxes (first: boxes.csv)"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("image,class,cx,cy,w,h,theta\na.png,cat,50,20,10,10,1.2", "'theta' could rotate"),
        ("image,class,xmin,ymin,xmax,ymax,rotation\na.png,cat,1,2,30,40,45", "'rotation' could rotate"),
        ("image,class,cx,cy,w,h,angle\na.png,cat,50,20,10,10,45°", "'angle' could rotate"),
        ("image,class,cx,cy,w,h,winkel\na.png,cat,50,20,10,10,45", "'winkel' could be an angle"),
        ("image,type,species,x1,y1,x2,y2\na.png,rect,cat,1,2,30,40", "'species' could be the class"),
        ("image,class,x1,y1,x2,y2,phase\na.png,cat,1,2,30,40,test", "'phase' could be the partition"),
        ("image,class,x1,y1,x2,y2,is_valid\na.png,a,1,2,9,9,1\nb.png,a,1,2,9,9,0", "'is_valid' could be the part"),
        ("image,class,x1,y1,x2,y2,phase\na.png,a,1,2,9,9,train\nb.png,a,1,2,9,9,unseen", "'phase' could be the part"),
        ("image,class,x1,y1,x2,y2,x3\na.png,cat,1,2,30,40,45", "'x3' could be a vertex"),
        ("image,class,x1,y1,x2,y2,class\na.png,cat,1,2,30,40,dog", "'class' is repeated"),
        ("image,class,x1,y1,x2,y2,x2.1\na.png,cat,1,2,30,40,50", "'x2.1' is repeated"),
        ("image,class,x1,y1,x2,y2,label\na.png,pet,1,2,30,40,cat\na.png,pet,5,6,30,40,dog", "'label' could be the"),
        ("image,class,x1,y1,x2,y2,split\na.png,cat,1,2,30,40,unseen", "line 2: the partition name 'unseen'"),
        ("image,class,x1,y1,x2,y2\na.png,cat,1,2,30,40\na\0png,cat,1,2,30,40", "line 3: the name 'a\\x00png'"),
    ],
)
def test_table_is_rejected_with_the_column_or_line(write_dataset, table, expected):
    assert expected in get_error(write_dataset({"boxes.csv": table, "a.png": IMAGE_SIZE}))


def test_other_columns_are_listed_in_a_note(write_dataset):
    table = "image,class,class_id,weather,x1,y1,x2,y2,angle\na.png,cat,1,rain,10,5,40,25,0"
    dataset = read_dataset(write_dataset({"boxes.csv": table, "a.png": IMAGE_SIZE}))
    assert list_boxes(dataset) == [("cat", XYXY[0])]
    assert [note.kind for note in dataset.notes] == ["column 'class_id'", "column 'weather'"]


def test_image_with_rows_in_two_partitions_is_held_out_with_all_its_boxes(write_dataset):
    rows = ["a.png,cat,10,5,40,25,train", "a.png,cat,50,20,90,45,holdout", "b.png,cat,1,2,3,4,train"]
    table = "\n".join(["image,class,x1,y1,x2,y2,split", *rows, "c.png,cat,1,2,3,4,dev"])
    dataset = read_dataset(
        write_dataset({"boxes.csv": table, "a.png": IMAGE_SIZE, "b.png": IMAGE_SIZE, "c.png": IMAGE_SIZE})
    )
    partitions = {name: dataset.files[images].tolist() for name, images in dataset.partitions.items()}
    assert partitions == {"train": ["b.png"], "val": ["c.png"], "test": ["a.png"]}
    assert dataset.select_images(dataset.partitions["test"]).boxes.xyxy.tolist() == XYXY
    assert [issue.kind for issue in dataset.issues] == ["image in both train and test"]
