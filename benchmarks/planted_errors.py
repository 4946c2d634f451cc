"""Inject an annotation error into 5% of a dataset's images, and count how many `review` ranks in its top 10%.

    python benchmarks/planted_errors.py DATA OUT --seed 1 --time-limit 900 [--cleanlab VENV/bin/python]

OUT receives the corrupted dataset, the review and its out-of-fold predictions. Repeating the command resumes training,
or only ranks again if the predictions exist.
"""

import argparse
import json
import pickle
import subprocess
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import detection
from detection.cli.process import tune_process
from detection.data import Dataset, Instances, read_dataset
from detection.data.checks import check_images
from detection.data.formats.annotation_writers import copy_image
from detection.data.formats.coco_writer import encode_coco_file
from detection.metrics.label_issues import ISSUE_TYPES
from detection.structures.boxes import convert_xywh_to_xyxy

CORRUPTED_FRACTION = 0.05
INSPECTED_FRACTION = 0.1
# cleanlab trusts only scores above 0.95, which this detector rarely reaches, so it also gets them divided by this.
CONFIDENT_SCORE = 0.55
CLEANLAB_SCRIPT = """import pickle, sys, numpy as np
from cleanlab.object_detection.rank import get_label_quality_scores
labels, predictions = pickle.load(sys.stdin.buffer)
labels = [{"bboxes": np.array(boxes).reshape(-1, 4), "labels": np.array(classes, int)} for boxes, classes in labels]
predictions = [[np.array(rows).reshape(-1, 5) for rows in image] for image in predictions]
print(np.argsort(get_label_quality_scores(labels, predictions, verbose=False), kind="stable").tolist())
"""


def inject_errors(dataset: Dataset, seed: int) -> tuple[Dataset, dict[int, str]]:
    """Return the corrupted dataset, and the issue type of each corrupted image. All types are equally frequent.

    A spurious box has the class and size of a real one. A misplaced box is shifted by 35 to 70% of its size.
    """
    rng = np.random.default_rng(seed)
    objects = dataset.get_objects()
    error_count = round(CORRUPTED_FRACTION * len(dataset))
    corrupted_images = rng.choice(np.flatnonzero(objects.counts_per_image), error_count, replace=False).tolist()
    issue_types = dict(
        zip(corrupted_images, np.resize(rng.permutation(ISSUE_TYPES), error_count).tolist(), strict=True)
    )
    classes = np.unique(objects.labels)
    # (image index, label, xyxy) by row.
    annotations = dict(enumerate(zip(objects.image_indices, objects.labels, objects.xyxy, strict=True)))
    for image_index, issue_type in issue_types.items():
        if issue_type == "spurious":
            row = rng.integers(len(objects))
        else:
            row = rng.integers(*objects.offsets[image_index : image_index + 2])
        label = objects.labels[row]
        top_left, bottom_right = objects.xyxy[row].reshape(2, 2)
        image_size = dataset.sizes[image_index]
        box_size = np.minimum(bottom_right - top_left, image_size)
        if issue_type == "wrong_class":
            annotations[row] = image_index, rng.choice(classes[classes != label]), objects.xyxy[row]
        elif issue_type == "missing":
            del annotations[row]
        elif issue_type == "spurious":
            position = rng.uniform(0, image_size - box_size)
            annotations[len(objects) + image_index] = image_index, label, np.append(position, position + box_size)
        else:
            angle = rng.uniform(0, 2 * np.pi)
            shift = box_size * rng.uniform(0.35, 0.7) * [np.cos(angle), np.sin(angle)]
            shift = np.where((top_left + shift < 0) | (bottom_right + shift > image_size), -shift, shift)
            shifted = np.array([top_left + shift, bottom_right + shift]).clip(0, image_size)
            annotations[row] = image_index, label, shifted.ravel()
    image_indices, labels, boxes = zip(*annotations.values(), strict=True)
    return replace(dataset, boxes=Instances.from_rows(len(dataset), image_indices, boxes, labels)), issue_types


def rank_with_cleanlab(python: str, dataset: Dataset, predictions: Instances) -> list[int]:
    """Return the image indices in ascending order of cleanlab's label quality. `python` has cleanlab installed."""
    scored_boxes = np.column_stack([predictions.xyxy, predictions.scores])
    image_labels = []
    image_predictions = []
    for image_index in range(len(dataset)):
        gt_rows = dataset.boxes.get_image_slice(image_index)
        image_labels.append((dataset.boxes.xyxy[gt_rows].tolist(), dataset.boxes.labels[gt_rows].tolist()))
        rows = predictions.get_image_slice(image_index)
        image_predictions.append(
            [
                scored_boxes[rows][predictions.labels[rows] == label].tolist()
                for label in range(len(dataset.class_names))
            ]
        )
    payload = pickle.dumps((image_labels, image_predictions))
    return json.loads(subprocess.check_output([python, "-c", CLEANLAB_SCRIPT], input=payload))


def count_missed_errors(ranking: list[int], issue_types: dict[int, str], image_count: int) -> Counter[str]:
    """Count by type the injected errors outside the top INSPECTED_FRACTION of the ranked image indices."""
    inspected = list(dict.fromkeys(ranking))[: round(INSPECTED_FRACTION * image_count)]
    return Counter(issue_type for image_index, issue_type in issue_types.items() if image_index not in inspected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--time-limit", type=float, default=900)
    parser.add_argument("--cleanlab", metavar="PYTHON", help="an interpreter that has cleanlab installed")
    options = parser.parse_args()
    tune_process()

    dataset, issue_types = inject_errors(check_images(read_dataset(options.data)), options.seed)
    data_directory = options.out / "data"
    files = dataset.files.tolist()
    if not data_directory.exists():
        for image_index, file in enumerate(files):
            copy_image(dataset.get_image_path(image_index), data_directory / file, link=True)
        (data_directory / "boxes.json").write_bytes(encode_coco_file(dataset))
    errors_by_file = {files[image_index]: issue_type for image_index, issue_type in issue_types.items()}
    (options.out / "planted.json").write_text(json.dumps(errors_by_file))

    start_time = time.monotonic()
    predictions_path = options.out / "review/out_of_fold.json"
    source = {"predictions": predictions_path} if predictions_path.exists() else {"time_limit": options.time_limit}
    issues = detection.review(data_directory, predictions_path.parent, **source)
    print(f"The review took {time.monotonic() - start_time:.0f} s")

    index_by_file = {file: index for index, file in enumerate(files)}
    rankings = {"review": [index_by_file[issue["file_name"]] for issue in issues]}
    if options.cleanlab:
        entries = json.loads(predictions_path.read_bytes())
        predictions = Instances.from_rows(
            len(files),
            [index_by_file[entry["file_name"]] for entry in entries],
            convert_xywh_to_xyxy([entry["bbox"] for entry in entries]),
            [dataset.class_names.index(entry["category_name"]) for entry in entries],
            scores=[entry["score"] for entry in entries],
        )
        rankings["cleanlab"] = rank_with_cleanlab(options.cleanlab, dataset, predictions)
        rescaled = replace(predictions, scores=(predictions.scores / CONFIDENT_SCORE).clip(max=1))
        rankings["cleanlab with rescaled scores"] = rank_with_cleanlab(options.cleanlab, dataset, rescaled)
    for name, ranking in rankings.items():
        missed = count_missed_errors(ranking, issue_types, len(files))
        print(f"{name} finds {len(issue_types) - missed.total()} of {len(issue_types)} errors; missed: {dict(missed)}")


if __name__ == "__main__":
    main()
