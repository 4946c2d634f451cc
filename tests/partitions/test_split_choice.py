from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detection.data import read_dataset
from detection.partitions.manifest import Manifest
from detection.partitions.splitting import choose_split
from detection.utils.errors import UserError

TRAIN_VAL_TEST = {"train": range(15), "val": range(15, 30), "test": range(30, 40)}
TRAIN_VAL = {"train": range(30), "val": range(30, 40)}


@pytest.mark.parametrize(
    ("directory", "predefined", "choice", "method", "sizes"),
    [
        ("mine", TRAIN_VAL_TEST, None, "official", [15, 15, 10]),
        ("mine", TRAIN_VAL_TEST, "milp", "milp", [24, 6, 10]),
        ("mine", {}, None, "milp", [32, 8]),
        ("mine", {"train": range(30), "test": range(30, 40)}, None, "milp", [24, 6, 10]),
        ("VOC2007", TRAIN_VAL_TEST, None, "milp", [24, 6, 10]),
        ("VOC2012", TRAIN_VAL, None, "milp", [32, 8]),
        ("VOC2012", TRAIN_VAL, "official", "official", [30, 10]),
        ("COCO2017", TRAIN_VAL, None, "milp", [24, 6, 10]),
        ("COCO2017", TRAIN_VAL, "random", "random", [24, 6, 10]),
    ],
)
def test_the_chosen_split_depends_on_the_dataset_and_the_option(shapes, directory, predefined, choice, method, sizes):
    partitions = {name: np.array(images) for name, images in predefined.items()}
    dataset = replace(read_dataset(shapes), root=Path(directory), partitions=partitions)
    split = choose_split(dataset, choice, seed=0)
    resolved = split.resolve(dataset)
    assert split.method == method
    assert [len(images) for images in resolved.values()] == sizes
    assert sorted(np.concatenate(list(resolved.values()))) == list(range(40))
    if "test" in resolved:
        assert resolved["test"].tolist() == list(range(30, 40))


def test_a_saved_split_is_used_only_on_its_own_data(shapes, tmp_path):
    dataset = read_dataset(shapes)
    split = choose_split(dataset, "milp", seed=3)
    split.write(tmp_path / "split.json")
    assert choose_split(dataset, str(tmp_path / "split.json"), seed=0) == split == choose_split(dataset, "milp", 3)
    with pytest.raises(UserError, match="does not have"):
        split.resolve(dataset.select_images(np.arange(5)))
    with pytest.raises(UserError, match="another dataset"):
        split.resolve(replace(dataset, files=np.strings.replace(dataset.files, "synthetic", "photo")))


def test_a_newer_format_version_is_rejected(tmp_path):
    (tmp_path / "split.json").write_text('{"format_version": 99, "partitions": {}}')
    with pytest.raises(UserError, match="Upgrade"):
        Manifest.read(tmp_path / "split.json")


def test_a_split_file_names_each_image_at_most_once(shapes, tmp_path):
    file = tmp_path / "split.json"
    file.write_text('{"partitions": {"train": ["synthetic_00000", "synthetic_00001"], "val": ["synthetic_00002"]}}')
    assert "37 images are in no partition" in choose_split(read_dataset(shapes), str(file), 0).describe()
    file.write_text(file.read_text().replace("00002", "00001"))
    with pytest.raises(UserError, match=r"synthetic_00001\.jpg twice"):
        choose_split(read_dataset(shapes), str(file), 0)
