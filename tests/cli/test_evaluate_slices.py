"""`evaluate --slice-by` and `--per-image`."""

import csv
import json

import pytest

import detection
from detection.utils.errors import UserError


@pytest.fixture
def cameras(tmp_path):
    """Write 3 cameras of 8 images with 2 objects each. Return the annotations, and good and bad predictions.

    In the bad predictions, cam2 detects only its first object and gives it the wrong class.
    """
    # The ids descend, so the evaluation reorders the images.
    images = [
        {"id": 24 - index, "file_name": f"cam{index // 8}_{index}.jpg", "width": 200, "height": 100}
        for index in range(24)
    ]
    objects = [
        {"id": 100 * image["id"] + left, "image_id": image["id"], "category_id": 1, "bbox": [left, 10, 40, 40]}
        for image in images
        for left in (10, 90)
    ]
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "bus"}]
    good = [entry | {"score": 0.9} for entry in objects]
    contents = {
        "annotations.json": {"images": images, "annotations": objects, "categories": categories},
        "good.json": good,
        "bad.json": [*good[:32], good[32] | {"category_id": 2}],
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(json.dumps(content))
    return [tmp_path / name for name in contents]


def test_slices_are_printed_compared_and_written(stratadet, cameras, tmp_path):
    annotations, good, bad = cameras
    outputs = ["--json", tmp_path / "m.json", "--report", tmp_path / "r.html", "--per-image", tmp_path / "images.csv"]
    for _ in range(2):  # the second run overwrites the outputs of the first
        text = stratadet("evaluate", annotations, "--predictions", good, bad, "--slice-by", r"^cam\d", *outputs)
    for page in (text, (tmp_path / "r.html").read_text()):
        assert "No slice is significantly worse" in page
        assert "significantly worse than the rest: cam2." in page

    result = json.loads((tmp_path / "m.json").read_text())
    recalls = {name: entry["det_recall"] for name, entry in result["results"][1]["slices"].items()}
    assert recalls == {"cam0": 1, "cam1": 1, "cam2": 0}
    winners = [entry["coco_ap"]["better"] for entry in result["comparisons"][0]["slices"].values()]
    assert winners == [None, None, str(good)]

    header, *rows = csv.reader((tmp_path / "images.csv").read_text().splitlines())
    assert header[3:] == [
        "slice",
        "objects",
        "predictions",
        "true_positives",
        "false_positives",
        "false_negatives",
        "wrong_class",
    ]
    assert len(rows) == 48
    assert [str(bad), "cam2_16.jpg", "8", "cam2", "2", "1", "0", "1", "2", "1"] in rows
    assert [str(bad), "cam0_0.jpg", "24", "cam0", "2", "2", "2", "0", "0", "0"] in rows


def test_images_that_a_table_omits_form_their_own_slice(cameras, tmp_path):
    annotations, _, bad = cameras
    table = tmp_path / "weather.csv"
    table.write_text("image,group\ncam0_0.jpg,sun\ncam2_20.jpg,rain\ncam2_21.jpg,rain\n")
    slices = detection.evaluate(annotations, predictions=bad, slice_by=table)["slices"]
    counts = {name: (entry["images"], entry["counts"]["correct"]) for name, entry in slices.items()}
    assert counts == {"(none)": (21, 30), "rain": (2, 0), "sun": (1, 2)}
    with pytest.raises(UserError, match="also an input"):
        detection.evaluate(annotations, predictions=bad, slice_by=table, per_image=table)


@pytest.mark.parametrize("slice_by", ["", "cam(", "drone", "missing.csv", "field:site"])
def test_an_invalid_rule_is_reported_under_its_own_flag(cameras, slice_by):
    with pytest.raises(UserError, match=r"^--slice-by "):
        detection.evaluate(cameras[0], predictions=cameras[1], slice_by=slice_by)


def test_slice_names_keep_their_spelling(stratadet, cameras, tmp_path):
    annotations, good, _ = cameras
    names = ["5 mW", "5 MW", "Straße", "<b>1 m²</b>"]
    rows = [f"cam{index // 8}_{index}.jpg, {names[index % 4]} " for index in range(24)]
    (tmp_path / "sites.csv").write_text("\n".join(["image,group", *rows]), "utf-8")
    outputs = ["--json", tmp_path / "m.json", "--report", tmp_path / "r.html"]
    text = stratadet("evaluate", annotations, "--predictions", good, "--slice-by", tmp_path / "sites.csv", *outputs)
    assert "separate slices '5 mW' and '5 MW'" in text
    assert set(json.loads((tmp_path / "m.json").read_bytes())["slices"]) == set(names)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;b&gt;1 m²" in page
    assert names[3] not in page


def test_an_image_whose_capture_groups_are_empty_has_no_slice(cameras):
    slices = detection.evaluate(cameras[0], predictions=cameras[1], slice_by="^cam(0?)(_?)")["slices"]
    assert list(slices) == ["0/_", "(none)"]


def test_only_formulas_are_escaped_in_the_counts_per_image(cameras, tmp_path):
    (tmp_path / "sites.csv").write_text("image,group\ncam0_0.jpg,=A1\ncam0_1.jpg,@SUM(A1)\ncam0_2.jpg,-10C\n")
    detection.evaluate(
        cameras[0], predictions=cameras[1], slice_by=tmp_path / "sites.csv", per_image=tmp_path / "i.csv"
    )
    rows = csv.DictReader((tmp_path / "i.csv").read_text().splitlines())
    assert {row["slice"] for row in rows} == {"'=A1", "'@SUM(A1)", "-10C", "(none)"}
