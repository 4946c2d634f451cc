import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import detection
from detection.data import Dataset, Instances
from detection.data.predictions import write_coco_results
from detection.data.predictions.format_detection import read_predictions
from detection.data.predictions.text import write_voc_results
from detection.utils.errors import UserError

ENTRY = {"image_id": 5, "category_id": 3, "bbox": [10, 20, 40, 60], "score": 0.5}


class Prediction(NamedTuple):
    image_index: int
    label: int
    xyxy: list[float]
    score: float


@pytest.fixture
def dataset(tmp_path):
    return Dataset(
        root=tmp_path / "data",
        format="voc",
        class_names=("café", "traffic_light", "../<b>%41 x"),
        class_ids=(1, 3, 4),
        image_ids=np.array(["2008_000008", "000005", "x"], object),
        files=np.array(["a/é 1.v2.png", "a/000005.jpg", "b/x.jpg"]),
        sizes=np.array([[100, 200]] * 3),
        boxes=Instances.from_rows(3, [], [], []),
    )


@pytest.fixture
def read_results(tmp_path, dataset):
    """Return a function that writes COCO results or a directory of text files, and reads them as `Prediction`s."""

    def write_and_read(content, dataset=dataset, evaluated_indices=(0, 1, 2)):
        if isinstance(content, list) or "annotations" in content:
            path = tmp_path / "results.json"
            path.write_text(json.dumps(content), "utf-8-sig")
        else:
            path = tmp_path / "results"
            path.mkdir()
            for name, text in content.items():
                (path / name).write_bytes(text.encode())
        boxes = read_predictions(path, dataset, np.array(evaluated_indices)).boxes
        columns = boxes.image_indices, boxes.labels, boxes.xyxy.round(9), boxes.scores.round(9)
        return list(map(Prediction, *(column.tolist() for column in columns), strict=True))

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        [ENTRY],
        {"annotations": [ENTRY]},
        {
            "images": [{"id": 1, "file_name": "000005.jpg"}],
            "categories": [{"id": 1, "name": "traffic_light"}],
            "annotations": [ENTRY | {"image_id": 1, "category_id": 1, "segmentation": []}],
        },
        {"000005.txt": "traffic_light 0.3 0.25 0.4 0.3 0.5"},
        [ENTRY | {"image_id": "000005", "category_id": "3", "score": "0.5", "file_name": None}],
        [
            ENTRY
            | {"image_id": "x", "category_id": 1, "file_name": r"C:\old\000005.JPG", "category_name": "Traffic_light"}
        ],
        {"comp3_det_test_traffic_light.txt": "\ufeff000005 0.5 11 21 50 80\r\n\r\n", "._x.txt": "\0"},
        {"traffic_light.txt": "000005.jpg\t5e-1  11.0 21 50 80 "},
        {"000005.txt": "1 0.3 0.25 0.4 0.3 0.5\n", "x.txt": ""},
        {"000005.txt": "traffic_light 0.5 10 20 50 80\n"},
        {"000005.txt": "traffic_light, 0.5, 10, 20, 50, 80,\n"},
        {"000005.txt": "1 0.1 0.2 0.3 0.1 0.5 0.2 0.3 0.4 0.5\n"},
        {"traffic_light.txt": "000005 0.5 10 40 30 20 50 40 30 80\n"},
        {"000005.txt": "0.0 0.3 0.25 0.4 0.3 0.5\n", "classes.txt": "traffic_light\r\nunused\r\n"},
    ],
)
def test_every_file_format_reads_the_same_prediction(read_results, content):
    assert read_results(content) == [Prediction(1, 1, [10, 20, 50, 80], 0.5)]


def test_alternative_spellings_of_ids_and_names_resolve(read_results):
    assert read_results([ENTRY | {"image_id": 2008000008}])[0].image_index == 0
    [prediction] = read_results([ENTRY | {"file_name": "e\u0301 1.v2.png", "category_name": "cafe\u0301"}])
    assert (prediction.image_index, prediction.label) == (0, 0)
    assert read_results([ENTRY | {"image_id": "é 1.v2"}])[0].image_index == 0
    assert read_results([ENTRY | {"image_id": "5"}])[0].image_index == 1
    assert read_results([]) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 6}, "entry 1: image_id 6 is not"),
        ({"image_id": None}, "entry 1: there is no image_id"),
        ({"file_name": "y.jpg"}, "entry 1: image 'y' is not"),
        ({"category_id": 0}, "entry 1: category_id 0 is not"),
        ({"bbox": [0, float("nan"), 1, 1]}, r"\$\[1\].bbox"),
        ({"score": "inf"}, "entry 1 has .* score inf"),
        ({"bbox": [0, 1, 2]}, r"\$\[1\].bbox"),
        ({"score": None}, r"`score` - at `\$\[1\]`"),
    ],
)
def test_invalid_coco_entry_is_reported(read_results, change, message):
    with pytest.raises(UserError, match=f"results.json.*{message}"):
        read_results([ENTRY, {key: value for key, value in (ENTRY | change).items() if value is not None}])


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("x.txt", "1 0.3 0.25 0.4 0.3", "line 2 is .* height score'"),
        ("x.txt", "1 nan 0.25 0.4 0.3 0.5", "line 2 is .* finite"),
        ("x.txt", "3 0.3 0.25 0.4 0.3 0.5", "line 2: class 3 is not"),
        ("x.txt", "1 30 50 40 60 0.5", "line 2: the box is in pixels"),
        ("y.txt", "1 0.3 0.25 0.4 0.3 0.5", "image 'y' is not"),
        ("comp4_det_val_café.txt", "y 0.5 1 1 2 2", "line 2: image 'y' is not"),
        ("comp4_det_val_café.txt", "x 1 1 2 2", "line 2 is .*'image score"),
        ("x.txt", "1 0.3 0.25 0.4 0.3 0.5 7", "line 2: .* --score-column second-last"),
        ("x.txt", "café 0.3 0.25 0.4 0.3 30 0.5", "line 2: .* rotated box as its 4 corners"),
        ("x.txt", "1 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2", "line 2: a polygon needs .* a score"),
    ],
)
def test_invalid_text_line_is_reported(read_results, name, line, message):
    with pytest.raises(UserError, match=f"{name}: {message}"):
        read_results({name: f"\n{line}\n"})


def test_ambiguous_image_id_needs_a_partition_or_path(read_results, dataset):
    ambiguous_dataset = replace(
        dataset, image_ids=np.array([5, 5, 6], object), files=np.array(["a/1.jpg", "b/1.jpg", "2.jpg"])
    )
    assert read_results([ENTRY], ambiguous_dataset, evaluated_indices=[0, 2])[0].image_index == 0
    assert read_results([ENTRY | {"file_name": "/elsewhere/b/1.jpg"}], ambiguous_dataset)[0].image_index == 1
    with pytest.raises(UserError, match=r"could be a/1.jpg or b/1.jpg"):
        read_results([ENTRY], ambiguous_dataset)


@pytest.mark.parametrize("files", [None, ["a/1.jpg", "b/1.jpg", "1.jpg"]])
def test_written_results_round_trip(tmp_path, dataset, files):
    dataset = replace(dataset, files=np.array(files or dataset.files))
    xyxy = np.sort(np.random.default_rng(0).random((3, 4)) * 100)
    predictions = Instances.from_rows(3, [0, 1, 2], xyxy, [2, 0, 1], scores=[1 / 3, 1e-9, 1])
    write_coco_results(tmp_path / "out/results.json", dataset, predictions)
    write_voc_results(tmp_path / "out/voc", "my_val", dataset, predictions)
    assert [path.parent.name for path in tmp_path.rglob("*.txt")] == ["voc"] * 3
    first_entry = json.loads((tmp_path / "out/results.json").read_bytes())[0]
    assert (first_entry["image_id"], first_entry["category_id"]) == ("2008_000008", 4)
    for name in ("results.json", "voc"):
        restored = read_predictions(tmp_path / "out" / name, dataset, np.arange(3)).boxes
        np.testing.assert_allclose(restored.xyxy, xyxy, atol=1e-12)
        for column in ("image_indices", "labels", "scores"):
            np.testing.assert_array_equal(getattr(restored, column), getattr(predictions, column))


def test_class_ids_follow_the_annotation_file_of_the_evaluated_images(read_results, dataset):
    numberings = tuple(dict(zip(dataset.class_names, ids, strict=True)) for ids in ((1, 3, 4), (3, 1, 4)))
    two_source_dataset = replace(dataset, source_indices=np.array([0, 1, 1]), source_class_ids=numberings)
    assert read_results([ENTRY], two_source_dataset, evaluated_indices=[1, 2])[0].label == 0
    with pytest.raises(UserError, match="category_id 3 differs"):
        read_results([ENTRY], two_source_dataset)


def test_file_name_ignores_case_and_suffix_breaks_ties(read_results, dataset):
    ambiguous_dataset = replace(dataset, files=np.array(["a/x.png", "a/x.jpg", "b/Y.jpg"]))
    predictions = read_results([ENTRY | {"file_name": name} for name in ("a/x.jpg", "y.JPG")], ambiguous_dataset)
    assert [prediction.image_index for prediction in predictions] == [1, 2]


def test_yolo_results_are_scaled_by_the_checked_image_size(read_results, dataset, write_dataset):
    write_dataset({"b/x.jpg": (200, 100)})  # declared with its sides swapped
    assert read_results({"x.txt": "0 .5 .5 1 1 .9"}) == [Prediction(2, 0, [0, 0, 200, 100], 0.9)]


def test_stems_that_differ_only_in_case_are_distinguished(read_results, dataset):
    ambiguous_dataset = replace(dataset, files=np.array(["IMG_a.jpg", "img_A.jpg", "b.jpg"]))
    predictions = read_results([ENTRY | {"image_id": "img_A"}, ENTRY | {"file_name": "IMG_a.png"}], ambiguous_dataset)
    assert [prediction.image_index for prediction in predictions] == [0, 1]


@pytest.mark.parametrize(
    ("gt_xmin", "corners", "options"),
    [
        (4, "4 6 16 18", {}),
        (4, "4 6 16 18", {"format": "voc-0-based"}),
        (0, "0 6 16 18", {}),
        (1, "0 5 16 18", {}),
        (4, "3.001 5 16 18", {}),
        (4, "3 5 16 18", {"predictions_origin": 0}),
        (3, "4 7 16 18", {"format": "voc-0-based", "predictions_origin": 1}),
        (3, "4 7 13 12", {"format": "voc-0-based", "predictions_origin": 1, "box_format": "xywh"}),
    ],
)
def test_pixel_origin_of_predictions_against_voc_ground_truth(write_dataset, tmp_path, gt_xmin, corners, options):
    box = f"<bndbox><xmin>{gt_xmin}</xmin><ymin>6</ymin><xmax>16</xmax><ymax>18</ymax></bndbox>"
    data = write_dataset(
        {"a.jpg": (40, 30), "a.xml": f"<annotation><object><name>bolt</name>{box}</object></annotation>"}
    )
    (tmp_path / "a.txt").write_text(f"bolt 0.9 {corners}")
    assert detection.evaluate(data, predictions=tmp_path / "a.txt", **options)["coco_ap"] == 1


def test_map50_of_corners_format_includes_the_last_pixel(write_dataset, tmp_path):
    data = write_dataset({"images/a.jpg": (40, 30), "truth/a.txt": "bolt 1 1 10 10"})
    (tmp_path / "a.txt").write_text("bolt 0.9 1 1 10 5")  # IoU 50/100 with the last pixel, and 36/81 without
    metrics = detection.evaluate(data, predictions=tmp_path / "a.txt", format="corners")
    assert (metrics["voc_map"], metrics["coco"]["AP50"]) == (1, 0)
    metrics = detection.evaluate(data, predictions=tmp_path / "a.txt", format="corners-1-based")
    assert (metrics["voc_map"], metrics["coco"]["AP50"]) == (1, 1)
