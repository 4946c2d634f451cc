"""Validation mAP50-95 against training time, for stratadet and its peers: the same images, one core and one evaluator.

    python benchmarks/race.py DATA... --runs fast:112 fast:450 earlier:450 yolov5n:1200 --keep DIR
        [--earlier CHECKOUT] [--yolov5 CHECKOUT --yolov5-weights yolov5n.pt --yolov5-python PYTHON]

Each run has its own learning-rate schedule. `earlier` is the default recipe of another checkout of stratadet. The
peer's image size and frozen layers are chosen per dataset by five-minute runs. Runs in DIR are not repeated,
so use one DIR per machine type. The metrics are written to --table, and the plot is drawn from that table.
"""

import argparse
import csv
import math
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from yolov5_peer import train_tuned_peer

import detection
from detection.api.data import open_dataset
from detection.partitions.partitions import Partitions

PROJECT = Path(__file__).parents[1]
COLUMNS = ("data", "trainer", "seconds", "coco_ap", "voc_map")
MINUTE_TICKS = [1, 2, 4, 8, 20, 60]
LABELS = {"fast": "stratadet fast", "accurate": "stratadet accurate", "earlier": "stratadet 0.3", "yolov5n": "YOLOv5n"}


def train_and_evaluate(data: Path, trainer: str, seconds: int, options: argparse.Namespace) -> dict[str, float]:
    """Train on `data` for `seconds`, unless that run exists, and return its validation metrics."""
    work_directory = options.keep.resolve() / data.name
    split = work_directory / "split.json"
    run_directory = work_directory / f"{trainer}-{seconds}"
    partitions = Partitions.from_dataset(open_dataset(data), str(split) if split.exists() else None)
    partitions.split.write(split)
    if trainer == "yolov5n":
        source = {"predictions": train_tuned_peer(partitions, seconds, work_directory, options)}
    else:
        if not (run_directory / "summary.json").exists():
            recipe = "fast" if trainer == "earlier" else trainer
            checkout = options.earlier.resolve() if trainer == "earlier" else PROJECT
            flags = ["--config", recipe, "--time-limit", str(seconds), "--split", split, "--out", run_directory]
            subprocess.run([sys.executable, checkout / "train.py", data.resolve(), *flags], check=True)
        source = {"checkpoint": run_directory}
    metrics = detection.evaluate(data, partition="val", split=split, **source)
    return {"coco_ap": round(metrics["coco_ap"], 4), "voc_map": round(metrics["voc_map"], 4)}


def draw_curves(rows: list[dict[str, str]], plot: Path) -> None:
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        curves[row["data"]][row["trainer"]].append((float(row["seconds"]) / 60, 100 * float(row["coco_ap"])))
    row_count = math.ceil(len(curves) / 3)
    figure = Figure((9, 2.7 * row_count), layout="constrained")
    panels = np.ravel(figure.subplots(row_count, 3, sharex=True))
    lines = {}
    for axes, (data, trainers) in zip(panels, curves.items(), strict=False):
        for trainer, points in trainers.items():
            color = f"C{list(LABELS).index(trainer)}"
            (lines[LABELS[trainer]],) = axes.plot(*zip(*sorted(points), strict=True), "o-", color=color)
            last = max(points)
            offset = (-10, 7) if trainer == "fast" else (6, -8)  # the two stratadet versions end close together
            axes.annotate(f"{last[1]:.1f}", last, xytext=offset, textcoords="offset points", color=color)
        axes.set(title=data, xscale="log", xlim=(1, 130), ylim=(0, 1.15 * axes.get_ylim()[1]))
        axes.set_xticks(MINUTE_TICKS, labels=map(str, MINUTE_TICKS))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("minutes on one CPU core")
    figure.supylabel("validation mAP50-95")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    figure.savefig(plot, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--runs", nargs="*", default=[], metavar="TRAINER:SECONDS", help=", ".join(LABELS))
    parser.add_argument("--keep", type=Path, default=Path("runs/race"), metavar="DIR")
    for name in ("earlier", "yolov5", "yolov5-weights", "yolov5-python"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--table", type=Path, default=PROJECT / "benchmarks/race.csv")
    parser.add_argument("--plot", type=Path, default=PROJECT / "docs/images/race.png")
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"
    stored = csv.DictReader(options.table.read_text().splitlines() if options.table.exists() else [])
    rows = {(row["data"], row["trainer"], row["seconds"]): row for row in stored}
    for data in options.data:
        for trainer, seconds in (run.split(":") for run in options.runs):
            key = data.name, trainer, seconds
            rows[key] = dict(zip(COLUMNS, key, strict=False)) | train_and_evaluate(data, trainer, int(seconds), options)
            lines = [COLUMNS, *([row[name] for name in COLUMNS] for row in rows.values())]
            options.table.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    draw_curves(list(rows.values()), options.plot)


if __name__ == "__main__":
    main()
