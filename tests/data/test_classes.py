import json
from collections import Counter

import numpy as np
import pytest
import yaml

import detection
from detection.config import make_config
from detection.data import read_dataset
from detection.data.classes import map_class_names, match_classes, remap_classes
from detection.utils.errors import UserError


def list_box_classes(dataset):
    return [dataset.class_names[label] for label in dataset.boxes.labels]


@pytest.mark.parametrize(
    ("source_names", "target_names", "expected"),
    [
        (["aeroplane", "sofa", "tv/monitor", "motorbike"], ["TV", "Couch", "airplane"], {0: 2, 1: 1, 2: 0}),
        (["pottedplant", "Dining_Table", "class 1"], ["dining-table", "potted plant", "class_1"], {0: 1, 1: 0, 2: 2}),
        (["sofa", "couch"], ["couch"], {1: 0}),
        (["couch"], ["sofa", "couch"], {0: 1}),
        (["hot dog"], ["hot-dog", "hot_dog"], {}),
        (["1-2", "AB-", "-", "a", "-1"], ["12", "AB", "_", "A", "1"], {}),
    ],
)
def test_match_classes_is_symmetric_and_one_to_one(source_names, target_names, expected):
    assert match_classes(source_names, target_names) == expected
    assert match_classes(target_names, source_names) == {target: source for source, target in expected.items()}


def test_remap_classes_relabels_boxes_like_a_dict(shapes):
    dataset = read_dataset(shapes)
    rng = np.random.default_rng(0)
    for _ in range(30):
        targets = dict(zip(dataset.class_names[1:], rng.choice([*dataset.class_names, "new", ""], 2), strict=True))
        result = remap_classes(dataset, [f"{old}={new}" for old, new in targets.items()])
        expected = np.array([targets.get(name, name) for name in list_box_classes(dataset)])
        assert list_box_classes(result) == expected[expected != ""].tolist()
        assert np.array_equal(result.boxes.xyxy, dataset.boxes.xyxy[expected != ""])
        assert np.array_equal(result.boxes.image_indices, dataset.boxes.image_indices[expected != ""])
        assert len(set(result.class_ids)) == len(result.class_names) == len(set(expected) - {""})


def test_pairs_apply_simultaneously_and_maps_sequentially():
    assert map_class_names(["a", "b"], ["a=b", "b=a"]) == ["b", "a"]
    assert map_class_names(["van", "car", "couch"], ["van=car"], ["car=auto", "sofa="]) == ["auto", "auto", ""]


def test_recipe_accepts_class_map_as_list_or_dict(tmp_path):
    for text in ("map_classes: [van=car, other=]", "map_classes:\n  van: car\n  other:\n"):
        (tmp_path / "recipe.yaml").write_text(text)
        assert make_config(tmp_path / "recipe.yaml", {}).map_classes == ("van=car", "other=")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["sqare=box"], "Did you mean 'square'"),
        (["square"], "OLD=NEW"),
        (["square=a", "Square=b"], "two new names"),
        (["square=", "circle=", "triangle="], "every class"),
    ],
)
def test_invalid_class_map_is_rejected(shapes, pairs, message):
    with pytest.raises(UserError, match=message):
        detection.check(shapes, map_classes=pairs)


@pytest.mark.slow
def test_split_balances_mapped_classes_and_writes_original_classes(shapes, tmp_path, stratadet):
    dataset = read_dataset(shapes)
    (tmp_path / "yolo").mkdir()
    for image_index, file in enumerate(dataset.files):
        (tmp_path / "yolo" / f"{image_index}.jpg").write_bytes((shapes / file).read_bytes())
        labels = dataset.boxes.labels[dataset.boxes.get_image_slice(image_index)]
        rows = (f"{label} 0.{index + 2} 0.5 0.1 0.1\n" for index, label in enumerate(labels))
        (tmp_path / "yolo" / f"{image_index}.txt").write_text("".join(rows))
    (tmp_path / "yolo/classes.txt").write_text("\n".join(dataset.class_names))
    split_result = detection.split(
        tmp_path / "yolo", tmp_path / "a", map_classes={"square": "circle", "triangle": None}
    )
    assert {"circle", "square"} & {row[0] for row in split_result.balance.build_counts_table()} == {"circle"}
    assert yaml.safe_load((tmp_path / "a/data.yaml").read_text())["names"] == dict(enumerate(dataset.class_names))
    output = stratadet("split", shapes, "--out", tmp_path / "b", "--map-classes", "square=four sides")
    assert "--map-classes 'square=four sides' --split" in output


@pytest.mark.parametrize("class_field", ["category_id", "category_name"])
def test_class_map_applies_to_ground_truth_and_predictions(shapes, tmp_path, class_field):
    dataset = read_dataset(shapes)
    test_set = dataset.select_images(dataset.partitions["test"])
    classes = test_set.class_ids if class_field == "category_id" else ["Circle", "box", "triangle"]
    entries = [
        {"image_id": test_set.image_ids[image_index], class_field: classes[label], "bbox": bbox, "score": 0.9}
        for image_index, label, bbox in zip(
            test_set.boxes.image_indices, test_set.boxes.labels, test_set.boxes.xywh.tolist(), strict=True
        )
    ]
    (tmp_path / "results.json").write_text(json.dumps(entries))
    pairs = ["circle=", "square=corners", "triangle=corners"]
    if class_field == "category_name":
        pairs.append("box=corners")
    metrics = detection.evaluate(shapes, predictions=tmp_path / "results.json", map_classes=pairs)
    assert set(metrics["counts"].values()) == {len(test_set.boxes) - Counter(list_box_classes(test_set))["circle"]}
    assert (metrics["coco_ap"], len(metrics["per_class"])) == (1, 1)
    with pytest.raises(UserError, match="'boxes', which is not a known class"):
        detection.evaluate(shapes, predictions=tmp_path / "results.json", map_classes=["boxes=square"])


@pytest.mark.parametrize(("classes", "expected_ap"), [(["sofa"], 1), (["couch", "sofa"], 0)])
def test_synonym_follows_class_map_unless_dataset_has_both_names(tmp_path, classes, expected_ap):
    annotation = {"image_id": 1, "bbox": [1, 1, 9, 9]}
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 20, "height": 20}],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes)],
        "annotations": [annotation | {"category_id": classes.index("sofa")}],
    }
    data = tmp_path / "labels.json"
    results = tmp_path / "results.json"
    data.write_text(json.dumps(coco))
    results.write_text(json.dumps([annotation | {"category_name": "couch", "score": 1}]))
    for pairs in ([], ["sofa=seat"]):
        assert detection.evaluate(data, predictions=results, map_classes=pairs)["coco_ap"] == pytest.approx(expected_ap)
