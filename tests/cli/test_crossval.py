"""The `crossval` and `leaderboard` commands."""

import csv
import json
import re
import shutil
import statistics

import pytest
import torch

from detection.data import read_dataset

pytestmark = pytest.mark.slow
SHORT_RUN = ("--config", "yolov2-demo", "--img-size", 64, "-b", 4, "--epochs", 3, "--device", "cpu")
SEARCH = (*SHORT_RUN, "--folds", 2, "--grid", "lr=1e-9,5e-3")


def read_json(path):
    return json.loads(path.read_text())


def test_a_search_follows_the_protocol_and_test_labels_decide_nothing(stratadet, shapes, tmp_path):
    sequential = tmp_path / "sequential"
    tasks = tmp_path / "tasks"
    scrambled = tmp_path / "scrambled"
    stratadet("crossval", shapes, *SEARCH, "--out", sequential)
    summary = read_json(sequential / "summary.json")
    dataset = read_dataset(shapes)
    test_ids = set(dataset.image_ids[dataset.partitions["test"]])
    trainval_ids = set(dataset.image_ids) - test_ids
    assert summary["best"] == {"lr": 5e-3}
    assert (summary["test"]["images"], summary["test"]["threshold"]) == (8, summary["out_of_fold"]["threshold"])
    folds = [read_json(sequential / f"candidate1-fold{fold}/split.json")["partitions"] for fold in range(2)]
    assert set(folds[0]["val"]) == set(folds[1]["train"]) == trainval_ids - set(folds[1]["val"])
    assert set(read_json(sequential / "refit/split.json")["partitions"]["train"]) == trainval_ids
    assert {row["image_id"] for row in read_json(sequential / "out_of_fold.json")} == trainval_ids
    fold_map50s = [read_json(sequential / f"candidate1-fold{fold}/summary.json")["voc_map"] for fold in range(2)]
    winner = summary["candidates"][1]
    assert (winner["mean"]["voc_map"], winner["std"]["voc_map"]) == pytest.approx(
        (statistics.mean(fold_map50s), statistics.stdev(fold_map50s))
    )
    stratadet("evaluate", shapes, "--checkpoint", sequential / "refit/best.pt", "--json", tmp_path / "test.json")
    assert read_json(tmp_path / "test.json").items() >= summary["test"].items()

    # The same search as array tasks in another order, on data whose test labels are scrambled.
    shutil.copytree(shapes, scrambled)
    for stem in test_ids:
        annotation_path = scrambled / f"Annotations/{stem}.xml"
        annotation_path.write_text(
            re.sub("circle|square", "triangle", annotation_path.read_text()).replace("<xmin>", "<xmin>0.")
        )
    for task in (3, 0, 2, 1):
        stratadet("crossval", scrambled, *SEARCH, "--out", tasks, "--task", task)
    assert stratadet("crossval", scrambled, *SEARCH, "--out", tasks).count("already finished") == 4
    other = read_json(tasks / "summary.json")
    assert other.pop("test") != summary.pop("test")
    assert other == summary
    torch.testing.assert_close(
        *(torch.load(out / "refit/best.pt")["weights"] for out in (sequential, tasks)), atol=0, rtol=0
    )

    assert "other folds" in stratadet("crossval", shapes, *SEARCH, "--folds", 3, "--out", sequential, status=1)
    assert "epochs was 3" in stratadet("crossval", shapes, *SEARCH, "--epochs", 4, "--out", sequential, status=1)


def test_one_fold_with_a_sampled_test_partition_a_yaml_grid_and_a_candidate_that_diverges(stratadet, shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("ImageSets"))
    (tmp_path / "grid.yaml").write_text("lr: [1e12, 5e-3]\nfreeze-backbone: [false]\n")
    search = ("--folds", 1, "--grid", tmp_path / "grid.yaml", "--out", tmp_path / "out")
    assert "(diverged)" in stratadet("crossval", tmp_path / "data", *SHORT_RUN, *search)
    summary = read_json(tmp_path / "out/summary.json")
    assert summary["best"] == {"lr": 5e-3, "freeze_backbone": False}
    assert (summary["test"]["images"], summary["out_of_fold"]["images"]) == (8, 6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--grid", "lrr=1"), "Did you mean 'lr'"), (("--grid", "split=milp"), "cannot vary"), (("--task", 5), "0 to 4")],
)
def test_an_invalid_flag_says_what_to_change(stratadet, shapes, tmp_path, flags, message):
    assert message in stratadet("crossval", shapes, *SHORT_RUN, *flags, "--out", tmp_path, status=1)


def test_the_leaderboard_groups_seeds_and_separates_datasets(stratadet, shapes, tmp_path):
    unsafe_name_directory = tmp_path / "=1+1|<b>"
    shutil.copytree(shapes, unsafe_name_directory)
    stratadet("split", shapes, "--out", tmp_path / "split")
    fixed = ("--split", tmp_path / "split/split.json")
    runs = {
        "a": (shapes, *fixed),
        "b": (shapes, *fixed, "--seed", 1),
        "c": (shapes, *fixed, "--lr", 1e-9),
        "d": (unsafe_name_directory, "--seed", 2),
    }
    for name, arguments in runs.items():
        stratadet("train", *arguments, *SHORT_RUN, "--out", tmp_path / name)
    output = stratadet(
        "leaderboard", *(tmp_path / name for name in ("split", *"cabd")), "--csv", tmp_path / "board.csv"
    )
    assert output.count("Det@.5") == 2
    assert "split: it is not a finished run" in output
    assert r"=1+1\|\<b>" in output
    first, second, other_dataset = csv.DictReader((tmp_path / "board.csv").read_text("utf-8-sig").splitlines())
    errors = [100 * read_json(tmp_path / name / "summary.json")["det_err"] for name in "ab"]
    assert (first["Runs"], first["Det@.5"]) == ("2", f"{statistics.mean(errors):.2f} ± {statistics.stdev(errors):.2f}")
    assert first["Data"] == second["Data"] != other_dataset["Data"]
    assert other_dataset["Data"].startswith("'=1+1")
    assert other_dataset["Arguments"] == "'--config yolov2-demo --img-size 64 --batch-size 4 --epochs 3"


def test_a_search_started_with_yolov2_as_the_demo_recipe_continues_with_yolov2(stratadet, shapes, tmp_path):
    flags = ("--img-size", 64, "--epochs", 1, "--folds", 2, "--out", tmp_path)
    stratadet("crossval", shapes, "--config", "yolov2-demo", *flags, "--task", 0)
    stratadet("crossval", shapes, "--config", "demo", *flags, "--task", 1)
    first, second = ((tmp_path / f"candidate0-fold{fold}/config.yaml").read_text() for fold in range(2))
    assert first == second
