import errno
import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from scipy.stats import entropy


@pytest.fixture(autouse=True)
def balance_plot(request, monkeypatch):
    """Skip the slow balance plot, except in tests that request this fixture by name."""
    if "balance_plot" not in request.function.__code__.co_varnames:
        monkeypatch.setattr("detection.reporting.balance.BalanceReport.save_plot", lambda *_: None)


@pytest.fixture
def split(stratadet, tmp_path):
    """Return a function that runs the command, and returns split.json's content plus "out" and "output"."""

    def run_split(data, *flags):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        output = stratadet("split", data, "--out", out, *flags)
        return json.loads((out / "split.json").read_bytes()) | {"out": out, "output": output}

    return run_split


def get_sizes(result):
    return {name: len(keys) for name, keys in result["partitions"].items()}


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)


def write_coco(path, numbers, classes=("cat", "=1+1", "$a_b$"), first_id=0):
    """Write a COCO file. An image's objects depend only on its number, and have their class and file in `note`."""
    images = []
    annotations = []
    for image_id, number in enumerate(numbers, first_id):
        images.append({"id": image_id, "file_name": f"é{number}.png", "width": 8, "height": 8, "video": number // 4})
        for name in np.random.default_rng(number).choice(sorted(classes), number % 4).tolist():
            row = {"id": len(annotations), "image_id": image_id, "category_id": 5 * classes.index(name)}
            shape = {
                "bbox": [1, 1, 2.5, 3 + len(annotations) % 4],
                "segmentation": [[1, 1, 3.5, 1, 2, 4]],
                "iscrowd": 0,
            }
            annotations.append(row | shape | {"note": [name, f"é{number}.png"]})
    categories = [{"id": 5 * index, "name": name, "keypoints": []} for index, name in enumerate(classes)]
    content = {"info": {"year": 2020}, "images": images, "annotations": annotations, "categories": categories}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return content


@pytest.mark.parametrize(
    ("flags", "expected", "keeps_test"),
    [
        ("", {"train": 26, "val": 6, "test": 8}, True),
        ("--ratios 0.7 0.2 0.1", {"train": 28, "val": 8, "test": 4}, False),
        ("--ratios 0.5 0.25 tune=0.25 --method greedy", {"train": 16, "val": 8, "tune": 8, "test": 8}, True),
        ("--ratios .25 .25 .25 .25 --test-share 0", {f"part{index}": 10 for index in range(4)}, False),
        ("--folds 2", {"fold0": 16, "fold1": 16, "test": 8}, True),
        ("--folds 2 --test-share 0.1 --method random", {"fold0": 18, "fold1": 18, "test": 4}, False),
    ],
)
def test_partition_sizes_with_a_predefined_test_partition(split, shapes, flags, expected, keeps_test):
    result = split(shapes, *flags.split())
    assert get_sizes(result) == pytest.approx(expected, abs="greedy" in flags and 2)
    assert len({key for keys in result["partitions"].values() for key in keys}) == 40
    assert (result["partitions"].get("test") == (shapes / "ImageSets/Main/test.txt").read_text().split()) == keeps_test
    assert ("stay in test" if keeps_test else "were pooled") in result["output"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ratios 70 30", "make them sum to 1, such as 0.7 0.3"),
        ("--ratios 1", "at least two partitions"),
        ("--ratios 0,8 0,2", "invalid value '0,8'"),
        ("--ratios val=0.5 0.5", "names a partition twice"),
        ("--ratios ../a=0.5 b=0.5", "not a valid partition name"),
        ("--folds 0", "at least 2"),
        ("--folds 5 --group-by _000.", "at least 5 groups, and the data has 4"),
        ("--folds 5 --test-share 1", "fraction below 1"),
        ("--group-by (", "not a valid regular expression"),
        ("--group-by field:video", "needs COCO data"),
        ("--gamma circel=1", "Did you mean 'circle'"),
        ("--lambda-cls -1", "between 0 and"),
    ],
)
def test_invalid_flags_give_an_actionable_error(stratadet, shapes, tmp_path, flags, message):
    assert message in stratadet("split", shapes, "--out", tmp_path / "out", *flags.split(), status=1)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_or_written_into_the_data(stratadet, shapes, tmp_path):
    (tmp_path / "train.txt").write_text("mine")
    assert "not empty" in stratadet("split", shapes, "--out", tmp_path, status=1)
    assert "inside the data" in stratadet("split", shapes, "--out", shapes / "out", status=1)


@pytest.mark.slow
def test_coco_keeps_every_field_and_reports_the_correct_objective_and_kl(split, tmp_path, balance_plot):
    source = write_coco(tmp_path / "data/all.json", range(60))
    flags = "--ratios 0.7 0.3 --lambda-card 2 --lambda-cls 3 --gamma cat=0.5 --group-by field:video"
    result = split(tmp_path / "data/all.json", *flags.split())
    dataset_counts = Counter(row["note"][0] for row in source["annotations"])
    objective = 0
    for name, ratio in {"train": 0.7, "val": 0.3}.items():
        ids = result["partitions"][name]
        written = COCO(result["out"] / f"annotations/instances_{name}.json").dataset
        assert written == source | {
            "images": [row for row in source["images"] if row["id"] in ids],
            "annotations": [row for row in source["annotations"] if row["image_id"] in ids],
        }
        assert set(Counter(row["video"] for row in written["images"]).values()) == {4}
        partition_counts = Counter(row["note"][0] for row in written["annotations"])
        objective += 2 * abs(len(ids) - ratio * 60)
        for class_name, total in dataset_counts.items():
            gamma = 0.5 if class_name == "cat" else 1 / total
            objective += 3 * gamma * abs(partition_counts[class_name] - ratio * total)
        kl = entropy([partition_counts[class_name] for class_name in dataset_counts], list(dataset_counts.values()))
        assert f"{kl:.2e}" in result["output"]
    assert result["objective"] == pytest.approx(objective)
    assert Image.open(result["out"] / "balance.png").width > 500


@pytest.mark.slow
def test_coco_files_with_clashing_ids_merge_into_ones_that_torchvision_opens(split, tmp_path):
    from torchvision.datasets import CocoDetection

    data = tmp_path / "data"
    object_count = 0
    for name, numbers, classes in (("train", range(20), ("a", "b")), ("val", range(20, 40), ("c", "b", "a"))):
        object_count += len(write_coco(data / f"annotations/instances_{name}.json", numbers, classes)["annotations"])
        for number in numbers:
            write_image(data / name / f"é{number}.png", number)
    result = split(data, "--folds", 2)
    for fold in ("fold0", "fold1"):
        loaded = CocoDetection(data, result["out"] / f"annotations/instances_{fold}.json")
        assert sorted(row["file_name"] for row in loaded.coco.imgs.values()) == sorted(result["partitions"][fold])
        for row in (row for _, rows in loaded for row in rows):
            file = loaded.coco.imgs[row["image_id"]]["file_name"]
            assert row["note"] == [loaded.coco.cats[row["category_id"]]["name"], file.split("/")[1]]
            object_count -= 1
    assert object_count == 0


def test_images_that_the_reader_skips_are_in_no_written_file(split, tmp_path):
    content = write_coco(tmp_path / "data/all.json", [1, 2, 1, 5, 6, 7, 9, 10])
    result = split(tmp_path / "data/all.json", "--folds", 2, "--group-by", "field:video")
    assert sorted(get_sizes(result).values()) == [3, 4]
    for name, ids in result["partitions"].items():
        written = json.loads((result["out"] / f"annotations/instances_{name}.json").read_bytes())
        assert written["annotations"] == [row for row in content["annotations"] if row["image_id"] in ids]
        assert {row["video"] for row in written["images"]} in ({1}, {0, 2})


@pytest.mark.slow
def test_torchvision_opens_voc_lists(stratadet, shapes, tmp_path):
    from torchvision.datasets import VOCDetection

    stratadet("split", shapes, "--out", tmp_path / "VOCdevkit/VOC2007")
    lengths = [len(list(VOCDetection(tmp_path, "2007", name))) for name in ("train", "val", "trainval", "test")]
    assert lengths == [26, 6, 32, 8]


def test_yolo_lists_and_yaml(split, tmp_path):
    data = tmp_path / "data"
    names = ["no", "é: #1", "007"]
    (data / "labels").mkdir(parents=True)
    (data / "classes.txt").write_bytes("\n".join(names).encode())
    for number in range(12):
        write_image(data / f"images/{number}.png", number)
        (data / f"labels/{number}.txt").write_text(f"{number % 3} 0.5 0.5 0.5 0.5\n")
    out = split(data, "--ratios", 0.75, 0.25)["out"]
    content = yaml.safe_load((out / "data.yaml").read_bytes())
    assert content == {"train": "train.txt", "val": "val.txt", "names": dict(enumerate(names))}
    listed_files = (out / "train.txt").read_text().splitlines() + (out / "val.txt").read_text().splitlines()
    assert sorted(listed_files) == sorted(map(str, (data / "images").iterdir()))
    fold = yaml.safe_load((split(data, "--folds", 3)["out"] / "fold1.yaml").read_bytes())
    assert (fold["train"], fold["val"]) == (["fold0.txt", "fold2.txt"], "fold1.txt")


@pytest.mark.slow
def test_a_grown_split_keeps_old_images_and_their_groups(split, tmp_path):
    write_coco(tmp_path / "old/all.json", range(1, 62, 2))
    old = split(tmp_path / "old/all.json", "--ratios", 0.6, 0.2, 0.2, "--group-by", "field:video")
    write_coco(tmp_path / "new/all.json", range(119, 1, -1), first_id=7)  # renumbered, and without the first
    new = split(tmp_path / "new/all.json", "--grow", old["out"] / "split.json")
    assert "30 images stay, 88 are new, 1 are no longer" in new["output"]
    assert get_sizes(new) == pytest.approx({"train": 70.8, "val": 23.6, "test": 23.6}, abs=2)
    video_partitions = {
        (int(result["files"][str(key)].split("é")[1][:-4]) // 4, name)
        for result in (old, new)
        for name, keys in result["partitions"].items()
        for key in keys
    }
    assert len(video_partitions) == 30
    assert split(tmp_path / "new/all.json", "--grow", new["out"] / "split.json")["partitions"] == new["partitions"]


def test_growing_a_handwritten_split_keeps_the_predefined_test_partition(split, shapes, tmp_path):
    stems = (shapes / "ImageSets/Main/trainval.txt").read_text().split()
    test = (shapes / "ImageSets/Main/test.txt").read_text().split()
    (tmp_path / "old.json").write_text(json.dumps({"partitions": {"a": stems[:6], "b": stems[6:8], "test": test[:1]}}))
    result = split(shapes, "--grow", tmp_path / "old.json")
    assert get_sizes(result) == {"a": 24, "b": 8, "test": 8}
    assert (result["partitions"]["a"][:6], result["partitions"]["test"]) == (stems[:6], test)


@pytest.mark.slow
@pytest.mark.parametrize("subdirectory", ["", "images", "train"])
def test_class_directories(split, stratadet, tmp_path, subdirectory):
    data = tmp_path / "data"
    for number, name in enumerate(["a b"] * 18 + ["é"] * 10 + ["rare"] * 2):
        write_image(data / subdirectory / name / f"{number}.png", number)
    for stray_file in ("README.txt", "cover.png", f"{subdirectory}/é/._1.png".lstrip("/")):
        (data / stray_file).write_text("no class")
    default_result = split(data, "--ratios", 0.9, 0.1)
    assert "val lacks the classes: rare" in default_result["output"]
    covered = split(data, "--ratios", 0.9, 0.1, "--cover")
    listed_files = (covered["out"] / "val.txt").read_bytes().decode().splitlines()
    assert sorted(path.split("/")[-2] for path in listed_files) == ["a b", "rare", "é"]
    assert "inside the data" in stratadet("split", data, "--out", data / "out", status=1)


def test_leaks_in_the_predefined_partitions_are_reported(split, shapes, tmp_path):
    image_directory = shutil.copytree(shapes, tmp_path / "data") / "JPEGImages"
    shutil.copy(image_directory / "synthetic_00000.jpg", image_directory / "synthetic_00039.jpg")
    result = split(tmp_path / "data", "--ratios", 0.1, 0.9)
    assert "synthetic_00039.jpg and JPEGImages/synthetic_00000.jpg" in result["leaks"][0]
    listed_files = (result["out"] / "ImageSets/Main/train.txt").read_text().split()
    assert set(result["partitions"]["train"]) - set(listed_files) == {"synthetic_00000"}
    pooled_result = split(tmp_path / "data", "--ratios", 0.4, 0.3, 0.3)
    assert (pooled_result["leaks"], "in the predefined split, 1 images of test" in pooled_result["output"]) == (
        [],
        True,
    )


def test_voc2012_is_split_without_its_images(split, real_data):
    result = split(real_data / "VOC2012")
    assert (get_sizes(result), result["optimal"]) == ({"train": 9232, "val": 2308}, True)
    assert result["objective"] == pytest.approx(0.09313, abs=1e-5)


def test_an_infinite_time_limit_is_accepted_and_a_huge_lambda_is_rejected(stratadet, shapes, tmp_path):
    stratadet("split", shapes, "--time-limit", "inf", "--out", tmp_path / "a")
    assert json.loads((tmp_path / "a/split.json").read_text())["optimal"]
    assert "lambda_cls" in stratadet("split", shapes, "--lambda-cls", "1e308", "--out", tmp_path / "b", status=1)


def test_a_full_disk_leaves_nothing_to_block_the_retry(stratadet, shapes, tmp_path, monkeypatch):
    syncs = iter(range(2))

    def fail_third_fsync(file):
        if next(syncs, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_third_fsync)
        assert "Free some space" in stratadet("split", shapes, "--out", tmp_path, status=1)
    assert not list(tmp_path.iterdir())
    stratadet("split", shapes, "--out", tmp_path)


def test_a_split_of_names_in_latin_1_opens_again(split, tmp_path):
    for number in range(5):
        write_image(tmp_path / os.fsdecode(b"data/caf\xe9%d.png" % number), number)
        (tmp_path / os.fsdecode(b"data/caf\xe9%d.txt" % number)).write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "data/classes.txt").write_text("a")
    first = split(tmp_path / "data")
    assert split(tmp_path / "data", "--grow", first["out"], "--seed", 1)["partitions"] == first["partitions"]
    assert sorted(first["files"].values()) == sorted(path.name for path in (tmp_path / "data").glob("*.png"))
