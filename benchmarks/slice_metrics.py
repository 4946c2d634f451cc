"""Time `evaluate --slice-by` against the plain evaluation, and count how often it marks a slice.

The input is that of evaluation_speed.py: the boxes of COCO val2017, with 500,000 seeded detections.

    STRATADET_TEST_DATA=DIR python benchmarks/slice_metrics.py [speed] [marks]

Times are CPU seconds.
"""

from pathlib import Path

import numpy as np
from evaluation_speed import load_inputs, measure_cpu_seconds, run_benchmarks

import detection
from detection.metrics.scoring import Evaluation
from detection.metrics.slices import evaluate_slices

TRIAL_COUNT = 200
CAMERA_SIZES = (2, 5, 10, 10, 20, 20, 20, 40, 53)  # images
BAD_CAMERA = 4


def benchmark_speed(annotations_path: Path, results_path: Path) -> None:
    """Time the whole evaluation and the metrics alone. The last two digits of a file name give 100 slices."""

    def time_evaluate(slice_by: str | None) -> float:
        return measure_cpu_seconds(
            lambda: detection.evaluate(annotations_path, predictions=results_path, slice_by=slice_by), 2
        )

    plain_seconds = time_evaluate(None)
    sliced_seconds = time_evaluate(r"(\d\d?)\.jpg")
    print(
        f"evaluate: {plain_seconds:.2f} s, with slices {sliced_seconds:.2f} s ({sliced_seconds / plain_seconds:.2f}×)"
    )

    dataset, predictions = load_inputs(annotations_path, results_path)
    plain_seconds = measure_cpu_seconds(lambda: Evaluation(dataset, predictions, 0).metrics, 2)
    evaluation = Evaluation(dataset, predictions, 0)
    names = [str(index % 100) for index in range(len(dataset))]
    sliced_seconds = plain_seconds + measure_cpu_seconds(lambda: evaluate_slices(evaluation, names), 2)
    print(f"metrics: {plain_seconds:.2f} s, with slices {sliced_seconds:.2f} s ({sliced_seconds / plain_seconds:.2f}×)")


def benchmark_marks(annotations_path: Path, results_path: Path) -> None:
    """Assign random images to nine cameras, then drop 8 of 9 detections of one camera in a tenth as many trials."""
    dataset, predictions = load_inputs(annotations_path, results_path)
    camera_ids = np.repeat(np.arange(len(CAMERA_SIZES)), CAMERA_SIZES)

    def list_marked_cameras(seed: int, drop_fraction: float) -> list[int]:
        rng = np.random.default_rng(seed)
        image_indices = rng.choice(len(dataset), len(camera_ids), replace=False)
        detections = predictions.select_images(image_indices)
        is_dropped = (camera_ids[detections.image_indices] == BAD_CAMERA) & (
            rng.random(len(detections)) < drop_fraction
        )
        evaluation = Evaluation(dataset.select_images(image_indices), detections[~is_dropped], 0.4)
        slices = evaluate_slices(evaluation, camera_ids[evaluation.image_order].astype(str).tolist())
        return [int(name) for name, result in slices.items() if result.summary["worse"]]

    false_count = sum(bool(list_marked_cameras(seed, 0)) for seed in range(TRIAL_COUNT))
    print(f"no true difference: {false_count} of {TRIAL_COUNT} trials mark a camera")
    marks = [list_marked_cameras(seed, 8 / 9) for seed in range(TRIAL_COUNT // 10)]
    print(f"one bad camera: marked in {sum(BAD_CAMERA in cameras for cameras in marks)} of {len(marks)} trials")


BENCHMARKS = {"speed": benchmark_speed, "marks": benchmark_marks}


if __name__ == "__main__":
    run_benchmarks(BENCHMARKS, __doc__)
