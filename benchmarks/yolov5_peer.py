"""YOLOv5n, fine-tuned from its COCO weights by its own train.py, for race.py. It runs in a process of its own."""

import argparse
import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import yaml
from matplotlib.font_manager import findfont

from detection.data import Instances
from detection.data.predictions import write_coco_results
from detection.metrics.scoring import compute_metrics
from detection.models.planning import get_training_objects
from detection.partitions.partitions import Partitions
from detection.structures.boxes import convert_xywh_to_xyxy

TRIAL_SECONDS = 300
BATCH_SIZE = 16
SIZES = (320, 448)
SIZES_FOR_LARGE_IMAGES = (640, 960)
BACKBONE_LAYERS = 10

# Runs YOLOv5's train.py, and records the CPU time after each step. The first argument is the step at which to stop.
TIMED_TRAINING = """
import sys, time, train
last_step, callbacks = int(sys.argv.pop(1)), train.Callbacks()
options = train.parse_opt()
def record_time(model, step, *others):
    with open(f"{options.save_dir}/clock.txt", "a") as clock:
        print(time.process_time(), file=clock)
    if step == last_step:
        sys.exit()
callbacks.register_action("on_train_batch_end", callback=record_time)
train.main(options, callbacks)
"""


def train_tuned_peer(partitions: Partitions, seconds: int, work_directory: Path, options: argparse.Namespace) -> Path:
    """Return a COCO results file for validation. Short trials choose the image size, and then whether to freeze."""
    if not (work_directory / "yolo").exists():
        _write_yolo_dataset(partitions, work_directory / "yolo")

    @cache
    def run_trial(size: int, frozen_layers: int) -> float:
        predictions = _train_and_predict(partitions, TRIAL_SECONDS, size, frozen_layers, work_directory, options)
        ap = compute_metrics(partitions.val, predictions, None)["coco_ap"]
        print(
            f"YOLOv5n on {work_directory.name} at {size} px with {frozen_layers} layers frozen: mAP50-95 {ap:.1%}",
            flush=True,
        )
        return ap

    sizes = SIZES_FOR_LARGE_IMAGES if np.median(partitions.train.sizes.max(1)) > 1280 else SIZES
    size = max(sizes, key=lambda size: run_trial(size, 0))
    frozen_layers = max((0, BACKBONE_LAYERS), key=lambda frozen_layers: run_trial(size, frozen_layers))
    results = work_directory / f"yolov5n-{seconds}.json"
    write_coco_results(
        results, partitions.val, _train_and_predict(partitions, seconds, size, frozen_layers, work_directory, options)
    )
    return results


def _train_and_predict(
    partitions: Partitions,
    seconds: int,
    size: int,
    frozen_layers: int,
    work_directory: Path,
    options: argparse.Namespace,
) -> Instances:
    """Train for about `seconds`, excluding start-up and validation. A few timed steps determine the epoch count."""

    def run_script(script: list[str], name: str, *flags: object) -> None:
        common_flags = ["--data", work_directory / "yolo/data.yaml", "--imgsz", size, "--device", "cpu", "--workers", 0]
        command = [
            options.yolov5_python,
            *script,
            *common_flags,
            "--project",
            work_directory,
            "--name",
            name,
            "--exist-ok",
            *flags,
        ]
        environment = dict.fromkeys(("YOLOV5_CONFIG_DIR", "YOLO_CONFIG_DIR"), str(work_directory / "yolo"))
        environment |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
        # YOLOv5 checks for updates at start-up, so it runs without network access.
        subprocess.run(
            ["unshare", "-n", *map(str, command)], cwd=options.yolov5, env=os.environ | environment, check=True
        )

    def train(name: str, epochs: int, last_step: int = -1) -> np.ndarray:
        """Train unless the run exists, and return the CPU seconds of each step but the first."""
        clock_path = work_directory / name / "clock.txt"
        if not clock_path.exists():
            flags = ["--epochs", epochs, "--freeze", frozen_layers, "--batch-size", BATCH_SIZE, "--cache", "--noval"]
            script = ["-c", TIMED_TRAINING, str(last_step)]
            run_script(script, name, "--weights", options.yolov5_weights.resolve(), "--noplots", *flags)
        return np.diff(np.loadtxt(clock_path))

    name = f"yolov5n-{size}-{frozen_layers}"
    results = work_directory / f"{name}-{seconds}/last_predictions.json"
    if not results.exists():
        # A full run reuses the trial's step times, which are more precise than a few new ones.
        steps = train(f"{name}-timing", 5, 3) if seconds == TRIAL_SECONDS else train(f"{name}-{TRIAL_SECONDS}", 0)
        epochs = max(1, round(seconds / (np.median(steps) * len(partitions.train) / BATCH_SIZE)))
        training_seconds = train(f"{name}-{seconds}", epochs).sum()
        print(f"{name} on {work_directory.name} trained {epochs} epochs in {training_seconds:.0f} s", flush=True)
        run_script(
            ["val.py"], f"{name}-{seconds}", "--weights", results.with_name("weights") / "last.pt", "--save-json"
        )
    rows = json.loads(results.read_text()) if results.exists() else []
    images, labels, xywh, scores = ([row[key] for row in rows] for key in ("image_id", "category_id", "bbox", "score"))
    return Instances.from_rows(len(partitions.val), images, convert_xywh_to_xyxy(xywh), labels, scores=scores)


def _write_yolo_dataset(partitions: Partitions, directory: Path) -> None:
    """Write the partitions in YOLO's layout, with each image named by its index."""
    for name in ("train", "val"):
        partition = partitions[name]
        objects, normalized_boxes = get_training_objects(partition)
        top_left, bottom_right = np.hsplit(normalized_boxes, 2)
        rows = np.column_stack([objects.labels, (top_left + bottom_right) / 2, bottom_right - top_left])
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / name).mkdir(parents=True)
        for index in range(len(partition)):
            image_path = partition.get_image_path(index)
            shutil.copyfile(image_path, directory / f"images/{name}/{index}{image_path.suffix}")
            np.savetxt(directory / f"labels/{name}/{index}.txt", rows[objects.get_image_slice(index)], "%g")
    layout = {"path": str(directory), "train": "images/train", "val": "images/val"}
    (directory / "data.yaml").write_text(yaml.safe_dump(layout | {"names": list(partitions.train.class_names)}))
    shutil.copyfile(findfont("DejaVu Sans"), directory / "Arial.ttf")  # YOLOv5 would download it
