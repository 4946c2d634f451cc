"""Run the commands and Python examples of the documentation on synthetic shapes, and check its links."""

import json
import re
import shlex
import shutil
import socket
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import detection
from detection.cli import main
from detection.data import read_dataset
from detection.data.synthetic import write_shapes
from detection.inference.video_writer import open_video_writer
from detection.structures.polygons import convert_boxes_to_polygons
from tests.processes import run_script

PROJECT_DIRECTORY = Path(__file__).parents[1]
PAGES = [
    PROJECT_DIRECTORY / "README.md",
    PROJECT_DIRECTORY / "CONTRIBUTING.md",
    *sorted(PROJECT_DIRECTORY.glob("docs/*.md")),
]
EXAMPLE_PATTERN = re.compile(r"```(console|python)\n(.*?)```", re.DOTALL)
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text(encoding="utf-8"))]

# Appended to the commands that train, to shorten them. A later flag overrides an earlier one.
SHORT_TRAINING_FLAGS = ["--config", "demo", "--img-size", "64", "-b", "4", "--epochs", "1"]
EXTRA_FLAGS = {
    "train": SHORT_TRAINING_FLAGS,
    "crossval": [*SHORT_TRAINING_FLAGS, "--folds", "1"],
    "review": [*SHORT_TRAINING_FLAGS, "--folds", "2"],
}
SKIPPED_PREFIXES = ("make ", "source ", "sbatch ", "search=", "array=")  # these need a checkout or SLURM
DOWNLOAD_PATTERN = re.compile("hf:|darknet19_448")  # tests/models covers these with local weights


@pytest.fixture(scope="module")
def docs_workspace(shapes, trained_run, tmp_path_factory):
    """Return a directory with the datasets, images, runs and prediction files that the examples name."""
    workspace = tmp_path_factory.mktemp("workspace")
    dataset = read_dataset(shapes)
    for name in ("DATA", "my-export", "VOC2007", "VOC2012"):  # VOC is not downloaded if its directory exists
        shutil.copytree(shapes, workspace / name)
    # New images, since pre-labeled duplicates of the dataset's images would make all of those unfit for validation.
    unlabeled_shapes = tmp_path_factory.mktemp("unlabeled") / "shapes"
    write_shapes(unlabeled_shapes, 10, seed=1)
    shutil.copytree(unlabeled_shapes / "JPEGImages", workspace / "photos")
    shutil.copy(shapes / "JPEGImages/synthetic_00001.jpg", workspace / "photo.jpg")
    with open_video_writer(workspace / "clip.mp4", 25) as write_frame:
        write_frame(dataset.load_image(0))
    for name in ("RUN", "A", "B"):
        shutil.copytree(trained_run.folder, workspace / name)
    results_path = workspace / "results.json"
    assert (
        main(["evaluate", str(shapes), "--checkpoint", str(workspace / "RUN"), "--save-coco", str(results_path)]) == 0
    )
    shutil.copy(results_path, workspace / "theirs.json")
    write_outlines(workspace / "outlines", dataset)
    write_coco_annotations(workspace / "instances_train2017.json", dataset.boxes)
    return workspace


def write_outlines(directory, dataset):
    """Write a YOLO dataset with each box of the first images of `dataset` as a polygon."""
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(20):
        image_path = Path(shutil.copy(dataset.get_image_path(index), directory / "images"))
        polygons = convert_boxes_to_polygons(dataset.boxes.xyxy[dataset.boxes.get_image_slice(index)])
        rows = [f"0 {' '.join(map(str, (polygon / dataset.sizes[index]).flat))}\n" for polygon in polygons]
        (directory / "labels" / f"{image_path.stem}.txt").write_text("".join(rows))
    (directory / "classes.txt").write_text("shape\n")


def write_coco_annotations(path, instances):
    rows = zip(instances.image_indices.tolist(), instances.labels.tolist(), instances.xywh.tolist(), strict=True)
    content = {
        "images": [{"id": image_id} for image_id in range(instances.image_count)],
        "annotations": [{"image_id": image_id, "category_id": label, "bbox": bbox} for image_id, label, bbox in rows],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(3)],
    }
    path.write_text(json.dumps(content))


def shorten_training(train):
    """Wrap `detection.train` so that it trains a small network for one epoch."""

    def train_one_epoch(data, **options):
        if not options.keys() & {"model", "resume"}:
            options["config"] = "demo"
        return train(data, **options | {"img_size": 64, "epochs": 1})

    return train_one_epoch


def run_torchrun(words):
    """Run a `torchrun` command line with two CPU processes on the loopback interface."""
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        port = free_socket.getsockname()[1]
    script_index = next(index for index, word in enumerate(words) if word.endswith(".py"))
    script = PROJECT_DIRECTORY / words[script_index]
    launcher_arguments = words[1:script_index]
    launcher_arguments += ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]
    launcher_arguments += ["--run-path", "--start-method", "fork"]  # so that no rank imports torch again
    script_arguments = words[script_index + 1 :] + EXTRA_FLAGS.get(script.stem, [])
    environment = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    launcher_path = Path(sysconfig.get_path("scripts")) / "torchrun"
    run_script(launcher_path, *launcher_arguments, script, *script_arguments, environment=environment)


def expand_wildcards(words):
    """Replace each word that contains `*` with the matching paths, as a shell would."""
    arguments = []
    for word in words:
        if "*" in word:
            arguments.extend(Path().glob(word))
        else:
            arguments.append(word)
    return arguments


def run_command_line(line, stratadet):
    """Run one `$` line of a console block, unless it needs a checkout, SLURM or a download."""
    words = shlex.split(line.replace("img_size=320,416", "img_size=64,96"), comments=True)
    if words[0] == "torchrun":
        run_torchrun(words)
    elif not line.startswith(SKIPPED_PREFIXES) and not DOWNLOAD_PATTERN.search(line):
        assert words[0] in ("stratadet", "python"), line
        command = words[1].removesuffix(".py")
        arguments = expand_wildcards(words[2:]) + EXTRA_FLAGS.get(command, [])
        if command == "export" and "runs/first" in words:
            arguments.append("--no-nms")  # a fixed batch size exports faster; prediction.md runs the default export
        if "--arch yolov2" in line:
            arguments += ["--config", "yolov2-demo"]
        stratadet(command, *arguments)


def run_python_block(code, namespace):
    """Execute a Python block, or save it as a module if its first line is a comment with a file name."""
    file_name_match = re.match(r"# (\w+\.py)\n", code)
    if file_name_match:
        Path(file_name_match[1]).write_text(code, encoding="utf-8")
    elif "import albumentations" not in code or find_spec("albumentations"):
        exec(code, namespace)


@pytest.mark.usefixtures("isolated_registry")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, docs_workspace, stratadet, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(shutil.copytree(docs_workspace, tmp_path / "workspace"))
    if "--out runs/a" not in text:
        shutil.copytree("RUN", "runs/a")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(detection, "train", shorten_training(detection.train))
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # disables its online version check

    # The examples that evaluate a user's own model expect `loader` and `model` to be defined.
    target = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([1])}
    namespace = {"loader": [(None, [target])], "model": lambda _: [target | {"scores": torch.ones(1)}]}
    for language, block in EXAMPLE_PATTERN.findall(text):
        if language == "python":
            run_python_block(block, namespace)
        else:
            for line in re.findall(r"^\$ (.*)", block, re.MULTILINE):
                run_command_line(line, stratadet)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_name_existing_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_start_with_a_prompt(page):
    """A command without the `$ ` prompt would not be run by test_examples_run."""
    command_pattern = r"^ *(?:stratadet|python (?:train|evaluate)\.py) \w+ .*--.*"
    assert not re.findall(command_pattern, page.read_text(encoding="utf-8"), re.MULTILINE)
