"""The predict command."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detection.cli.labeling_commands import format_labeling_commands
from detection.cli.options import EVALUATION_HELP, add_config_flags, get_explicit_options, parse_number_or_path
from detection.cli.process import tune_process
from detection.utils.errors import UserError, format_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="MODEL", help="a run directory, a checkpoint, an .onnx file or hf:OWNER/NAME")
    add("inputs", type=Path, nargs="+", metavar="IMAGE|DIR|VIDEO", help="images, directories of images, or videos")
    add(
        "--score-threshold",
        type=parse_number_or_path,
        metavar="X|FILE",
        help="the minimum score to keep: a number, or a file written by `stratadet threshold` (default: the model's)",
    )
    add("--classes", nargs="+", action="extend", metavar="NAME", help="keep only the detections of these classes")
    add("--nms-iou", metavar="X", help="the IoU above which NMS removes the worse of two boxes (default: as trained)")
    add(
        "--agnostic-nms",
        action=argparse.BooleanOptionalAction,
        help="apply NMS across classes too, so that an object gets one box (default: on with --track)",
    )
    add("--tiles", choices=("auto", "off"), default="auto", help="off downscales a large image instead of tiling it")
    add("--every", type=int, default=1, metavar="N", help="process every Nth frame of a video")
    add("--json", type=Path, metavar="FILE", help="write the detections as COCO results, with file and class names")
    add("--draw", type=Path, metavar="DIR", help="draw the detections, into NAME.boxes.jpg or NAME.boxes.mp4 in DIR")
    add("--save-labels", type=Path, metavar="DIR", help="write the detections as labels, keeping any existing labels")
    add("--to", choices=("coco", "voc", "yolo"), help="the annotation format for --save-labels")
    add_config_flags(parser, only=("device", "precision"), **EVALUATION_HELP)
    add("--max-detections", metavar="N", help="the maximum detections per image (default: as trained)")
    add = parser.add_argument_group("Tracking and counting in videos").add_argument
    add("--track", action="store_true", help="give each object a track_id that it keeps from frame to frame")
    add("--line", action="append", default=[], metavar="X1,Y1,X2,Y2", help="count this line's crossings by direction")
    add("--zone", action="append", default=[], metavar="X,Y,...", help="measure a polygon's occupancy and dwell time")
    add("--counts", type=Path, metavar="FILE", help="write the track counts, crossings and dwell times as JSON")
    add("--mot", type=Path, metavar="DIR", help="write the tracks in MOTChallenge's format, into NAME.txt in DIR")


def run_command(options: argparse.Namespace) -> None:
    from detection.api.predict import predict
    from detection.inference.video import is_video

    tune_process()
    summary = predict(
        options.checkpoint,
        options.inputs,
        score_threshold=options.score_threshold,
        classes=options.classes,
        agnostic_nms=options.agnostic_nms,
        tiles=options.tiles,
        every=options.every,
        track=options.track,
        lines=options.line,
        zones=options.zone,
        counts=options.counts,
        mot=options.mot,
        json=options.json,
        draw=options.draw,
        save_labels=options.save_labels,
        to=options.to,
        **get_explicit_options(options),
    )
    for video_counts in summary.counts:
        print("\n".join(_format_counts(video_counts)))
    unit = "frame" if any(is_video(path) for path in options.inputs) else "image"
    images = format_count(summary.image_count, unit)
    if isinstance(summary.threshold, dict):
        threshold = "per-class score thresholds"
    else:
        threshold = f"score threshold {summary.threshold:.4g}"
    print(f"{format_count(summary.detection_count, 'detection')} in {images}, at {threshold}")
    outputs = (options.json, options.draw, options.save_labels, options.counts, options.mot)
    output_paths = dict.fromkeys(str(path) for path in outputs if path)
    if output_paths:
        print(f"Saved {', '.join(output_paths)}")
    if options.save_labels:
        for line in format_labeling_commands(options.save_labels, options.to, summary.task):
            print(line)
    if summary.image_count:
        print(
            f"Latency {1000 * summary.prediction_seconds / summary.image_count:.1f} ms per {unit}, throughput "
            f"{summary.image_count / summary.total_seconds:.1f} {unit}s/s with the outputs, on {summary.hardware}"
        )
    if summary.errors:
        heading = f"{format_count(len(summary.errors), 'file')} could not be fully read or drawn:"
        raise UserError("\n  ".join([heading, *summary.errors]))


def _format_counts(counts: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that summarize one video's tracks, lines and zones."""
    tracks = format_count(sum(counts["tracks"].values()), "track")
    yield ", ".join([f"{counts['file_name']}: {tracks}", *(f"{n} {name}" for name, n in counts["tracks"].items())])
    for number, line in enumerate(counts["lines"], 1):
        yield f"  line {number}: {line['in']} in, {line['out']} out"
    for number, zone in enumerate(counts["zones"], 1):
        text = f"  zone {number}: {format_count(len(zone['tracks']), 'track')}, at most {zone['max_occupancy']} at once"
        yield f"{text}, mean dwell time {zone['mean_dwell_seconds']:.2f} s" if zone["tracks"] else text
