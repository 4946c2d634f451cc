"""No command modifies its inputs or another run, whatever output paths it is given."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from detection.cli import main

pytestmark = pytest.mark.slow

TRAIN_ARGUMENTS = ["--config", "demo", "--img-size", "64", "--epochs", "1", "--device", "cpu", "-j", "0"]
EVALUATE_COMMAND = ["evaluate", "data", "--predictions", "user/predictions.json", "--split", "split"]
OVERWRITING_COMMANDS = {
    "a.json": ["check", "data", "--split", "split", "--sheet", "out/sheet.jpg", "--json"],
    "b.jpg": ["check", "data", "--sheet"],
    "c.json": [*EVALUATE_COMMAND, "--json"],
    "d.html": [*EVALUATE_COMMAND, "--report"],
    "e.csv": [*EVALUATE_COMMAND, "--curve"],
    "f.json": [*EVALUATE_COMMAND, "--save-coco"],
    "g": [*EVALUATE_COMMAND, "--save-voc"],
    "h.csv": ["leaderboard", "run", "--csv"],
    "i.json": ["predict", "run", "user/image.jpg", "--json"],
    "j": ["predict", "run", "user/image.jpg", "--draw"],
}
NON_OVERWRITING_COMMANDS = [
    ["split", "data", "--out"],
    ["train", "data", *TRAIN_ARGUMENTS, "--out"],
    ["export", "run", "--out"],
]


@pytest.fixture(scope="module")
def workspace(shapes, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    shutil.copytree(shapes, workspace / "data")
    (workspace / "user").mkdir()
    shutil.copy(shapes / "JPEGImages/synthetic_00000.jpg", workspace / "user/image.jpg")
    (workspace / "user/model.onnx").write_bytes(b"\x08\x09another tool's")
    (workspace / "user/predictions.json").write_text(
        '[{"image_id": "synthetic_00039", "category_id": 1, "bbox": [1, 1, 30, 30], "score": 0.5}]'
    )
    assert main(["split", str(workspace / "data"), "--out", str(workspace / "split")]) == 0
    assert main(["train", str(workspace / "data"), *TRAIN_ARGUMENTS, "--out", str(workspace / "run")]) == 0
    return workspace


def test_existing_files_are_never_overwritten(workspace, stratadet, monkeypatch):
    monkeypatch.chdir(workspace)
    file_lists = [
        [path for path in sorted(Path(name).rglob("[!.]*")) if path.is_file()]
        for name in ("data", "split", "run", "user")
    ]
    before = {path: path.read_bytes() for paths in file_lists for path in paths}
    rng = np.random.default_rng(0)
    for command in (*OVERWRITING_COMMANDS.values(), *NON_OVERWRITING_COMMANDS):
        for paths in file_lists:
            for path in rng.choice(paths, 3, replace=False):
                stratadet(*command, path, status=1)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", OVERWRITING_COMMANDS)
def test_earlier_output_of_the_same_type_is_overwritten(workspace, stratadet, monkeypatch, name):
    monkeypatch.chdir(workspace)
    for _ in range(2):
        stratadet(*OVERWRITING_COMMANDS[name], Path("out", name))
    assert Path("out", name).exists()
