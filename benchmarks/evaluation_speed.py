"""Time evaluation, against pycocotools and Holocron's matching loop.

The input is the boxes of COCO val2017 on 640 × 480 images, with 500,000 seeded detections:

    STRATADET_TEST_DATA=DIR python benchmarks/evaluation_speed.py [command] [pycocotools] [rates] [scale]

Times are CPU seconds.
"""

import contextlib
import io
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from detection.data import Dataset, Instances, read_dataset
from detection.data.predictions.format_detection import read_predictions
from detection.metrics.matching import match_predictions
from detection.metrics.rates import compute_error_curve
from detection.metrics.scoring import Evaluation

ROOT = Path(__file__).parents[1]
DETECTION_COUNT = 500_000
CLASS_COUNT = 80
IMAGE_SIZE = np.array([640, 480])
# On Linux, a child inherits its parent's peak memory, so a small intermediate process starts and measures the command.
MEASURING_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN); print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
)


def build_coco_entries(image_ids: np.ndarray, labels: np.ndarray, xywh: np.ndarray, **extra: np.ndarray) -> list[dict]:
    columns = {"image_id": image_ids, "category_id": labels, "bbox": xywh.round(2), **extra}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def write_inputs(source_directory: Path, annotations_path: Path, results_path: Path) -> None:
    """Write three jittered detections per object, a fifth with a random class, and low-scoring random boxes."""
    with lzma.open(source_directory / "val2017.csv.xz", "rt") as file:
        image_ids, labels, *cxcywh = np.loadtxt(file, delimiter=",", skiprows=1, unpack=True)
    centers, sizes = np.hsplit(np.column_stack(cxcywh), 2)
    is_valid = (sizes > 0).all(1)
    image_ids = image_ids[is_valid].astype(int)
    labels = labels[is_valid].astype(int)
    xywh = np.hstack([centers - sizes / 2, sizes])[is_valid] * np.tile(IMAGE_SIZE, 2)
    object_count = len(xywh)

    annotation_ids = np.arange(1, object_count + 1)
    class_names = (source_directory / "classes.txt").read_text().splitlines()
    annotations = {
        "info": {},
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": 640, "height": 480}
            for image_id in np.unique(image_ids).tolist()
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(class_names)],
        "annotations": build_coco_entries(
            image_ids, labels, xywh, id=annotation_ids, area=xywh[:, 2:].prod(1), iscrowd=np.zeros(object_count, int)
        ),
    }
    annotations_path.write_text(json.dumps(annotations))

    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(object_count), 3)
    random_count = DETECTION_COUNT - len(rows)
    jitter = rng.normal(0, 0.1, (len(rows), 4)) * np.tile(xywh[rows, 2:], 2)
    random_sizes = rng.uniform(0.02, 0.5, (random_count, 2)) * IMAGE_SIZE
    noisy_labels = np.where(rng.random(len(rows)) < 0.8, labels[rows], rng.integers(CLASS_COUNT, size=len(rows)))
    detection_image_ids = np.append(image_ids[rows], rng.choice(np.unique(image_ids), random_count))
    detection_labels = np.append(noisy_labels, rng.integers(CLASS_COUNT, size=random_count))
    random_boxes = np.hstack([rng.random((random_count, 2)) * (IMAGE_SIZE - random_sizes), random_sizes])
    scores = np.append(rng.random(len(rows)) ** np.tile([0.5, 3, 3], object_count), 0.4 * rng.random(random_count) ** 3)
    detections = build_coco_entries(
        detection_image_ids, detection_labels, np.vstack([xywh[rows] + jitter, random_boxes]), score=scores
    )
    results_path.write_text(json.dumps(sorted(detections, key=lambda entry: entry["image_id"])))


def load_inputs(annotations_path: Path, results_path: Path) -> tuple[Dataset, Instances]:
    dataset = read_dataset(annotations_path)
    predictions, _ = read_predictions(results_path, dataset, np.arange(len(dataset)))
    return dataset, predictions


def measure_cpu_seconds(function: Callable[[], object], repeat: int) -> float:
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=repeat))


def time_error_curve(ground_truth: Instances, predictions: Instances, repeat: int) -> float:
    def compute_counts() -> None:
        matching = match_predictions(ground_truth, predictions, 0.5)
        compute_error_curve(ground_truth, predictions, matching).get_counts(0)

    return measure_cpu_seconds(compute_counts, repeat)


def time_all_metrics(dataset: Dataset, predictions: Instances) -> float:
    return measure_cpu_seconds(lambda: Evaluation(dataset, predictions, 0).metrics, 1)


def benchmark_command(annotations_path: Path, results_path: Path) -> None:
    command = [sys.executable, "-c", MEASURING_SCRIPT, sys.executable, ROOT / "evaluate.py", annotations_path]
    command += ["--predictions", results_path, "--json", annotations_path.with_name("metrics.json")]
    report_flags = ["--report", annotations_path.with_name("report.html")]
    for title, flags in (("whole command", []), ("with --report", report_flags)):
        seconds, kibibytes = np.array([subprocess.check_output(command + flags).split() for _ in range(3)], float).T
        print(f"{title}: {np.median(seconds):.2f} s (median of 3), {kibibytes.max() * 1024 / 1e6:.0f} MB")


def benchmark_pycocotools(annotations_path: Path, results_path: Path) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    start_time = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(annotations_path)
        evaluator = COCOeval(coco, coco.loadRes(str(results_path)), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    print(f"pycocotools, COCO metrics only: {time.process_time() - start_time:.1f} s")
    metrics = list(Evaluation(*load_inputs(annotations_path, results_path), 0).summary["coco"].values())
    print(f"maximum difference in the 12 metrics: {np.abs(evaluator.stats - metrics).max():.1g}")


def benchmark_rates(annotations_path: Path, results_path: Path) -> None:
    import torch

    from detection.models.pylocron import holocron

    dataset, predictions = load_inputs(annotations_path, results_path)

    def split_by_image(instances: Instances) -> list:
        counts = instances.counts_per_image.tolist()
        columns = instances.xyxy.astype(np.float32), instances.labels
        return [torch.from_numpy(column).split(counts) for column in columns]

    images = list(zip(*split_by_image(dataset.boxes), *split_by_image(predictions), strict=True))

    def run_holocron_loop() -> None:
        for gt_boxes, gt_labels, boxes, labels in images:
            gt_rows, rows = holocron.trainer.detection.assign_iou(gt_boxes, boxes)
            (gt_labels[gt_rows] == labels[rows]).sum().item()

    print(f"Holocron's loop, one threshold: {measure_cpu_seconds(run_holocron_loop, 3):.3f} s")
    print(f"error curve, all thresholds: {time_error_curve(dataset.boxes, predictions, 5):.3f} s")


def benchmark_scaling(annotations_path: Path, results_path: Path) -> None:
    """Time ten times the images, one dense image, and many classes."""
    dataset, predictions = load_inputs(annotations_path, results_path)
    for copy_count in (1, 10):
        indices = np.tile(np.arange(len(dataset)), copy_count)
        tiled_dataset = replace(dataset.select_images(indices), image_ids=np.arange(len(indices)).astype(object))
        tiled = predictions.select_images(indices)
        tiled = replace(tiled, scores=tiled.scores + np.random.default_rng(0).random(len(tiled)) * 1e-3)
        curve_seconds = time_error_curve(tiled_dataset.boxes, tiled, 2)
        total_seconds = time_all_metrics(tiled_dataset, tiled)
        print(f"{len(tiled):,} detections: error curve {curve_seconds:.2f} s, all metrics {total_seconds:.2f} s")

    top_left = np.random.default_rng(0).uniform(0, 600, (5000, 2))
    dense_objects, dense_predictions = (
        Instances.from_rows(1, [0] * 5000, np.hstack([top_left, top_left + 20]) + shift, 0, scores=top_left[:, 0])
        for shift in (0, 2)
    )
    dense_dataset = replace(dataset.select_images(np.arange(1)), boxes=dense_objects)
    seconds = time_all_metrics(dense_dataset, dense_predictions)
    print(f"one image with 5,000 objects and 5,000 detections: all metrics {seconds:.2f} s")

    for class_count in (1000, 10_000):
        names = tuple(map(str, range(class_count)))
        relabeled_objects, relabeled_predictions = (
            replace(boxes, labels=boxes.labels + CLASS_COUNT * (boxes.image_indices % (class_count // CLASS_COUNT)))
            for boxes in (dataset.boxes, predictions)
        )
        relabeled = replace(dataset, boxes=relabeled_objects, class_names=names, class_ids=names, source_indices=None)
        print(f"{class_count:,} classes: all metrics {time_all_metrics(relabeled, relabeled_predictions):.2f} s")


BENCHMARKS = {
    "command": benchmark_command,
    "pycocotools": benchmark_pycocotools,
    "rates": benchmark_rates,
    "scale": benchmark_scaling,
}


def run_benchmarks(benchmarks: Mapping[str, Callable[[Path, Path], None]], usage: str | None) -> None:
    """Run the benchmarks that the command line names, or all, on generated annotation and results files."""
    names = sys.argv[1:] or list(benchmarks)
    if "STRATADET_TEST_DATA" not in os.environ or set(names) - benchmarks.keys():
        raise SystemExit(usage)
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "annotations.json"), Path(directory, "results.json")
        write_inputs(Path(os.environ["STRATADET_TEST_DATA"], "coco-boxes"), *paths)
        for name in names:
            benchmarks[name](*paths)


if __name__ == "__main__":
    run_benchmarks(BENCHMARKS, __doc__)
