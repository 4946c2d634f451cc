"""A file in another format is rejected with the flags that fix it, but a poor model's file is accepted."""

import json
import re
import shlex
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from detection.data import Dataset, Instances
from detection.data.predictions import PredictionFormat
from detection.data.predictions.format_detection import read_predictions
from detection.utils.errors import UserError

SIZE = np.array([640, 480])


def generate_boxes(rng, count, max_side_fraction=0.3):
    box_sizes = rng.uniform(max_side_fraction / 4, max_side_fraction, (count, 2)) * SIZE
    top_left = rng.random((count, 2)) * (SIZE - box_sizes)
    return np.hstack([top_left, top_left + box_sizes])


def make_dataset(rng, image_count=30, class_count=5, boxes_per_image=2, max_side_fraction=0.3):
    """Return a dataset whose image ids differ from its stems, with gaps in its class ids and imbalanced classes."""
    box_count = image_count * boxes_per_image
    class_weights = 1 / np.arange(1, class_count + 1)
    labels = rng.choice(class_count, box_count, p=class_weights / class_weights.sum())
    image_indices = np.arange(box_count) % image_count
    return Dataset(
        root=Path("absent"),
        format="coco",
        class_names=tuple(f"c {label}" for label in range(class_count)),
        class_ids=tuple(label + 1 + label // 3 for label in range(class_count)),
        image_ids=np.arange(1, image_count + 1).astype(object),
        files=np.array([f"{stem + 1:04}.jpg" for stem in rng.permutation(image_count)]),
        sizes=np.tile(SIZE, (image_count, 1)),
        boxes=Instances.from_rows(
            image_count, image_indices, generate_boxes(rng, box_count, max_side_fraction), labels
        ),
    )


def simulate_predictions(rng, ground_truth):
    """Detect 70% of the objects, classify 85% of those correctly, and add one false positive per object."""
    detected = ground_truth[rng.random(len(ground_truth)) < 0.7]
    xyxy = detected.xyxy + rng.normal(0, 0.04, (len(detected), 4)) * np.tile(detected.xywh[:, 2:], 2)
    labels = np.where(rng.random(len(detected)) < 0.85, detected.labels, rng.permutation(detected.labels))
    xyxy = np.vstack([xyxy, generate_boxes(rng, len(ground_truth))])
    labels = np.append(labels, ground_truth.labels)
    scores = np.append(rng.uniform(0.3, 1, len(detected)), rng.uniform(0, 0.5, len(ground_truth)))
    return Instances.from_rows(
        ground_truth.image_count,
        np.append(detected.image_indices, ground_truth.image_indices),
        xyxy,
        labels,
        scores=scores,
    )


def encode_boxes(boxes, box_format, units):
    scale = {"normalised": np.tile(SIZE, 2), "percent": np.tile(SIZE, 2) / 100, "pixels": 1}[units]
    x1, y1, x2, y2 = (boxes.xyxy / scale).T
    columns = {
        "xywh": (x1, y1, x2 - x1, y2 - y1),
        "xyxy": (x1, y1, x2, y2),
        "xxyy": (x1, x2, y1, y2),
        "yxyx": (y1, x1, y2, x2),
        "cxcywh": ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1),
    }
    return np.transpose(columns[box_format]).tolist()


def write_coco_file(directory, dataset, boxes, box_format="xywh", units="pixels", image_ids=None, class_ids=None):
    image_ids = image_ids or dataset.image_ids
    class_ids = class_ids or dataset.class_ids
    rows = zip(boxes.image_indices, boxes.labels, encode_boxes(boxes, box_format, units), boxes.scores, strict=True)
    entries = [
        {"image_id": image_ids[image_index], "category_id": class_ids[label], "bbox": bbox, "score": score}
        for image_index, label, bbox, score in rows
    ]
    (directory / "results.json").write_text(json.dumps(entries))
    return directory / "results.json"


def write_text_files(directory, dataset, boxes, box_format="cxcywh", units="normalised", score_column="last"):
    lines = [
        " ".join(map(str, [label, *box, score] if score_column == "last" else [label, score, *box]))
        for label, box, score in zip(boxes.labels, encode_boxes(boxes, box_format, units), boxes.scores, strict=True)
    ]
    for image_index, file in enumerate(dataset.files):
        (directory / file).with_suffix(".txt").write_text("\n".join(lines[boxes.get_image_slice(image_index)]))
    return directory


def read_boxes(path, dataset, options=None):
    return read_predictions(path, dataset, np.arange(len(dataset)), options).boxes


def assert_read_as(expected, path, dataset, error_count):
    """Apply the flags that each error names, as a user would, and then compare the result with `expected`."""
    options = PredictionFormat()
    for _ in range(error_count):
        with pytest.raises(UserError, match="far better") as error:
            read_boxes(path, dataset, options)
        for flag in re.search(r"Pass --(.*?)\.( |$)", str(error.value))[1].split(" --"):
            name, *values = shlex.split(flag)
            value = tuple(values) if name == "class-names" else values[0]
            if "offset" in name:
                value = int(value)
            options |= PredictionFormat(**{name.replace("-", "_"): value})
    boxes = read_boxes(path, dataset, options)
    np.testing.assert_allclose(boxes.xyxy, expected.xyxy, atol=1e-9)
    for column in ("image_indices", "labels", "scores"):
        np.testing.assert_array_equal(getattr(boxes, column), getattr(expected, column))


@pytest.fixture
def case():
    """A dataset, and the predictions of a reasonable model on it."""
    rng = np.random.default_rng(0)
    dataset = make_dataset(rng)
    return dataset, simulate_predictions(rng, dataset.boxes)


@pytest.mark.parametrize(
    "box_options",
    list(product(["xywh", "xyxy", "cxcywh", "yxyx", "xxyy"], ["pixels", "normalised", "percent"])),
    ids=str,
)
def test_box_format_and_units_are_detected(tmp_path, case, box_options):
    dataset, boxes = case
    assert_read_as(boxes, write_coco_file(tmp_path, *case, *box_options), dataset, box_options != ("xywh", "pixels"))
    for column in ("second", "last"):
        is_default = (*box_options, column) == ("cxcywh", "normalised", "last")
        assert_read_as(boxes, write_text_files(tmp_path, *case, *box_options, column), dataset, not is_default)


@pytest.mark.parametrize(
    "class_ids", [[0, 1, 2, 4, 5], [2, 3, 4, 6, 7], [0, 1, 2, 3, 4], [1, 2, 3, 4, 5], [3, 0, 4, 1, 2], [2, 1, 3, 5, 4]]
)
def test_class_numbering_is_detected(tmp_path, case, class_ids):
    assert_read_as(case[1], write_coco_file(tmp_path, *case, class_ids=class_ids), case[0], 1)


def test_image_numbering_and_combined_differences_are_detected(tmp_path, case):
    dataset, boxes = case
    stems = [int(file[:4]) for file in dataset.files]
    for image_ids in (stems, range(30), range(2, 32)):
        assert_read_as(boxes, write_coco_file(tmp_path, *case, image_ids=image_ids), dataset, 1)
    assert_read_as(boxes, write_coco_file(tmp_path, *case, "xyxy", "normalised", stems, range(5)), dataset, 2)


def test_shared_image_ids_of_another_partition_are_detected(tmp_path, case):
    dataset, boxes = case
    val, test = np.split(np.arange(30), 2)
    dataset = replace(dataset, image_ids=np.tile(val, 2).astype(object), partitions={"val": val, "test": test})
    file = write_coco_file(tmp_path, dataset, boxes.select_images(val))
    with pytest.raises(UserError, match=r"Pass --partition val\. .* --image-ids data"):
        read_predictions(file, dataset, test)
    assert set(read_predictions(file, dataset, val).boxes.image_indices) == set(val)
    assert set(read_predictions(file, dataset, test, PredictionFormat(image_ids="data")).boxes.image_indices) == set(
        test
    )


def test_explicit_option_disables_detection(tmp_path, case):
    dataset, boxes = case
    swapped = read_boxes(
        write_coco_file(tmp_path, *case, class_ids=[2, 1, 3, 5, 6]), dataset, PredictionFormat(class_ids="data")
    )
    assert swapped.labels.tolist() == boxes.remap_labels([1, 0, 2, 3, 4]).labels.tolist()
    corners = read_boxes(write_coco_file(tmp_path, *case, "xyxy"), dataset, PredictionFormat(box_format="xywh"))
    np.testing.assert_allclose(corners.xywh, boxes.xyxy)


def generate_poor_predictions(rng, ground_truth, class_count):
    count = len(ground_truth)
    box_sizes = np.tile(ground_truth.xywh[:, 2:], 2)
    ground_truth = replace(ground_truth, scores=rng.random(count))
    yield replace(ground_truth, xyxy=generate_boxes(rng, count, rng.choice([0.05, 0.3, 0.95])))
    yield replace(ground_truth, xyxy=ground_truth.xyxy + rng.normal(0, 0.25, (count, 4)) * box_sizes)
    yield replace(ground_truth, xyxy=ground_truth.xyxy + 0.3 * box_sizes * [-1, -1, 1, 1])
    yield replace(ground_truth, xyxy=np.tile([100.0, 80, 500, 400], (count, 1)))
    yield replace(ground_truth, xyxy=rng.permutation(ground_truth.xyxy))
    yield replace(ground_truth, labels=rng.integers(class_count, size=count))
    yield replace(ground_truth, labels=np.full(count, rng.integers(class_count)))
    yield replace(
        ground_truth,
        labels=np.where(rng.random(count) < 0.4, ground_truth.labels, (ground_truth.labels + 1) % class_count),
    )
    yield simulate_predictions(rng, ground_truth)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_poor_predictions_are_accepted(tmp_path, seed):
    rng = np.random.default_rng(seed)
    class_count = rng.choice([2, 3, 20])
    dataset = make_dataset(rng, rng.choice([12, 40]), class_count, rng.choice([1, 4]), rng.choice([0.2, 0.95]))
    for boxes in generate_poor_predictions(rng, dataset.boxes, class_count):
        assert len(read_boxes(write_coco_file(tmp_path, dataset, boxes), dataset)) == len(boxes)
        assert len(read_boxes(write_text_files(tmp_path, dataset, boxes), dataset)) == len(boxes)


def resize_boxes(boxes, sizes, resized):
    """Apply each resize by a plain loop, independently of the implementation."""
    rows = []
    for box, (width, height) in zip(boxes.xyxy, sizes[boxes.image_indices], strict=True):
        longer = max(width, height)
        shorter = min(width, height)
        scale_x, scale_y, left, top = {
            "stretch:416x416": (416 / width, 416 / height, 0, 0),
            "stretch:1000x1000": (1000 / width, 1000 / height, 0, 0),
            "stretch:320x256": (320 / width, 256 / height, 0, 0),
            "longer-side:640": (640 / longer, 640 / longer, 0, 0),
            "letterbox:640": (640 / longer, 640 / longer, 320 - 320 * width / longer, 320 - 320 * height / longer),
            "shorter-side:800x1333": (*[min(800 / shorter, 1333 / longer)] * 2, 0, 0),
            "scale:0.4": (0.4, 0.4, 0, 0),
            "scale:0.95": (0.95, 0.95, 0, 0),
        }[resized]
        rows.append(box * [scale_x, scale_y, scale_x, scale_y] + [left, top, left, top])
    return replace(boxes, xyxy=np.array(rows))


@pytest.mark.parametrize(
    ("resized", "box_format"),
    [
        ("stretch:416x416", "xywh"),
        ("stretch:1000x1000", "yxyx"),
        ("stretch:320x256", "xywh"),
        ("longer-side:640", "xywh"),
        ("letterbox:640", "xyxy"),
        ("shorter-side:800x1333", "xywh"),
        ("scale:0.4", "xywh"),
        ("scale:0.95", "xywh"),
    ],
)
def test_resize_is_detected(tmp_path, case, resized, box_format):
    dataset, boxes = case
    sizes = np.tile([[640, 480], [700, 1000], [1920, 900]], (10, 1))
    ground_truth, boxes = (
        replace(instances, xyxy=instances.xyxy * np.tile(sizes / SIZE, 2)[instances.image_indices])
        for instances in (dataset.boxes, boxes)
    )
    dataset = replace(dataset, sizes=sizes, boxes=ground_truth)
    path = write_coco_file(tmp_path, dataset, resize_boxes(boxes, sizes, resized), box_format)
    assert_read_as(boxes, path, dataset, 1)
    assert len(read_boxes(path, dataset, PredictionFormat(box_format=box_format, resized="none"))) == len(boxes)


def test_padding_only_letterbox_is_detected(tmp_path, case):
    dataset, boxes = case
    assert_read_as(
        boxes, write_coco_file(tmp_path, dataset, resize_boxes(boxes, dataset.sizes, "letterbox:640")), dataset, 1
    )


@pytest.mark.parametrize("resized", ["640", "stretch:0x640", "scale:1x2", "crop:64"])
def test_invalid_resize_is_rejected(tmp_path, case, resized):
    with pytest.raises(UserError, match=f"--resized '{resized}' is not valid"):
        read_boxes(write_coco_file(tmp_path, *case), case[0], PredictionFormat(resized=resized))


def test_constant_offset_on_colocated_objects_is_not_a_resize(tmp_path, case):
    ground_truth = replace(case[0].boxes, xyxy=np.tile([300.0, 200, 360, 260], (60, 1)))
    dataset = replace(case[0], boxes=ground_truth)
    shifted = replace(ground_truth, xyxy=ground_truth.xyxy + 15)
    np.testing.assert_allclose(read_boxes(write_coco_file(tmp_path, dataset, shifted), dataset).xyxy, shifted.xyxy)


def test_track_ids_are_not_read_as_scores(tmp_path, case):
    dataset, boxes = case
    track_ids = 1.0 + np.arange(len(boxes)) - boxes.offsets[boxes.image_indices]
    path = write_text_files(tmp_path, dataset, replace(boxes, scores=track_ids))
    with pytest.raises(UserError, match=r"track ids .* --score-type track-id"):
        read_boxes(path, dataset)
    assert set(read_boxes(path, dataset, PredictionFormat(score_type="track-id")).scores) == {1}
    np.testing.assert_array_equal(
        read_boxes(path, dataset, PredictionFormat(score_type="confidence")).scores, track_ids
    )
    for scores in (100 * boxes.scores, (10 * boxes.scores).round(-1), np.ones(len(boxes))):
        np.testing.assert_array_equal(
            read_boxes(write_text_files(tmp_path, dataset, replace(boxes, scores=scores)), dataset).scores, scores
        )


@pytest.mark.parametrize(
    ("row_format", "error_count"),
    [
        ("{label} {x1} {cy} {cx} {y1} {x2} {cy} {cx} {y2} {score}", 0),
        ("c {label} {x1} {y1} {x2} {y1} {cx} {y2} {score}", 0),
        ("{label} {score} {x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2}", 1),
        ("{label} {x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {score} 7", 1),
        ("{label} {cx} {cy} {width} {height} {score} 7", 1),
        ("{label} {cx} {cy} {width} {height} {cx} {cy} {cx} {y1} {score}", 1),
    ],
)
def test_rows_with_polygons_keypoints_or_track_ids(tmp_path, case, row_format, error_count):
    dataset, boxes = case
    names = ("label", "score", "x1", "y1", "x2", "y2", "cx", "cy", "width", "height")
    coordinates = np.hstack([encode_boxes(boxes, box_format, "normalised") for box_format in ("xyxy", "cxcywh")])
    rows = zip(boxes.labels, boxes.scores, *coordinates.T, strict=True)
    lines = [row_format.format_map(dict(zip(names, row, strict=True))) for row in rows]
    for image_index, file in enumerate(dataset.files):
        (tmp_path / file).with_suffix(".txt").write_text("\n".join(lines[boxes.get_image_slice(image_index)]))
    assert_read_as(boxes, tmp_path, dataset, error_count)
