"""The statistics of a dataset, as `check --json` writes them and as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detection.data import Dataset
from detection.reporting.terminal import format_table
from detection.structures.boxes import compute_box_area, compute_box_sizes

PERCENTILES = {"least": 0, "5%": 5, "median": 50, "95%": 95, "most": 100}  # by JSON key
PERCENTILE_TITLES = ("min", "5%", "median", "95%", "max")
NOTE_KEYS = ("kind", "file", "action", "total")  # in JSON, in the field order of DatasetNote
ISSUE_KEYS = ("kind", "file", "action", "detail")  # in JSON, in the field order of DatasetIssue
MAX_LISTED_ISSUES = 20  # per issue type


def compute_dataset_statistics(dataset: Dataset) -> dict[str, Any]:
    """Count the images, boxes and classes of the dataset and its partitions, and list its notes and issues."""
    boxes = dataset.boxes[~dataset.get_ignore_mask()]
    box_sizes = {}
    smallest_box_file = None
    if len(boxes):
        for dimension, pixels in zip(("width", "height"), compute_box_sizes(boxes.xyxy).T, strict=True):
            values = np.percentile(pixels, list(PERCENTILES.values())).tolist()
            box_sizes[dimension] = dict(zip(PERCENTILES, values, strict=True))
        smallest_box_file = str(dataset.files[boxes.image_indices[compute_box_area(boxes.xyxy).argmin()]])
    return {
        "format": dataset.format,
        **_count_contents(dataset),
        "difficult": int(boxes.difficult.sum()),
        "crowd": int(boxes.crowd.sum()),
        "ignore_regions": dataset.count_ignore_regions(),
        "images_without_boxes": int((boxes.counts_per_image == 0).sum()),
        "most_boxes_in_an_image": int(boxes.counts_per_image.max(initial=0)),
        "box_sizes": box_sizes,
        "smallest_box_in": smallest_box_file,
        "partitions": {
            name: _count_contents(dataset.select_images(indices)) for name, indices in dataset.partitions.items()
        },
        "notes": [dict(zip(NOTE_KEYS, note, strict=True)) for note in dataset.notes],
        "problems": [dict(zip(ISSUE_KEYS, issue, strict=True)) for issue in dataset.issues],
    }


def format_dataset_statistics(statistics: Mapping[str, Any]) -> str:
    columns = statistics["partitions"] | {"all": statistics}
    counts_table = [["partition", *columns]]
    for key in ("images", "boxes"):
        counts_table.append([key, *(f"{column[key]:,}" for column in columns.values())])
    for name in statistics["classes"]:
        counts_table.append([f"  {name}", *(f"{column['classes'][name]:,}" for column in columns.values())])
    sizes_table = [["in pixels", *PERCENTILE_TITLES]]
    for dimension, percentiles in statistics["box_sizes"].items():
        sizes_table.append([f"box {dimension}", *(f"{pixels:.0f}" for pixels in percentiles.values())])

    lines = [
        f"\n{format_table(counts_table)}\n\n{format_table(sizes_table)}\n",
        "{difficult:,} difficult boxes, {crowd:,} crowd regions, {ignore_regions:,} ignore regions, "
        "{images_without_boxes:,} images without boxes, "
        "at most {most_boxes_in_an_image:,} boxes in an image".format_map(statistics),
    ]
    if statistics["boxes"]:
        lines.append(f"The smallest box is in {statistics['smallest_box_in']}")
    return "\n".join([*lines, *_format_issues(statistics["problems"])])


def _format_issues(issues: Sequence[Mapping[str, str]]) -> list[str]:
    lines = []
    type_counts: Counter[str] = Counter()
    for issue in issues:
        type_counts[issue["kind"]] += 1
        if type_counts[issue["kind"]] <= MAX_LISTED_ISSUES:
            detail = f" ({issue['detail']})" if issue["detail"] else ""
            lines.append(f"  {issue['file']}: {issue['kind']}: {issue['action']}{detail}")
    if len(lines) < len(issues):
        lines.append(f"  and {len(issues) - len(lines):,} more of these types. Pass --json FILE to list them all.")
    return [f"Problems: {len(issues):,}", *lines]


def _count_contents(dataset: Dataset) -> dict[str, Any]:
    class_counts = dict(zip(dataset.class_names, dataset.count_boxes_per_class().tolist(), strict=True))
    return {"images": len(dataset), "boxes": sum(class_counts.values()), "classes": class_counts}
