"""The evaluate command."""

import argparse
from pathlib import Path
from typing import Any

from detection.cli.options import EVALUATION_HELP, add_config_flags, add_data_arguments
from detection.cli.process import tune_process
from detection.training.interruptions import translate_runtime_errors
from detection.utils import distributed

# The metavar and the help text of each output flag.
OUTPUT_FLAGS = {
    "json": ("FILE", "write the metrics as JSON"),
    "report": ("FILE.html", "write an HTML report with curves, tables and the images with the most errors"),
    "curve": ("FILE.csv", "write the counts and error rates at every score threshold"),
    "per_image": ("FILE.csv", "write the true positives, false positives and false negatives of each image"),
    "save_coco": ("FILE", "write the predictions as COCO results"),
    "save_voc": ("DIR", "write the predictions as VOC devkit results"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument_group("Sources (pass them after DATA; several are compared)").add_argument
    path_list: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    add("--checkpoint", **path_list, help="a run directory, best.pt, last.pt, an exported .onnx or hf:OWNER/NAME")
    add("--predictions", **path_list, help="a COCO results file, or a directory of VOC devkit or YOLO results")
    add("--partition", metavar="NAME|all", help="the images to evaluate (default: test if present, else val, else all)")

    add_prediction_format_arguments(parser)

    add = parser.add_argument_group("Metrics").add_argument
    add(
        "--task",
        choices=("box", "obb", "mask"),
        help="match by the IoU of boxes, oriented boxes or masks (default: the checkpoints' common task, else box)",
    )
    add(
        "--score-threshold",
        type=parse_score_threshold,
        metavar="X|best",
        help="the minimum score of the predictions that count in precision, recall and the error rates (default: the "
        "checkpoint's threshold, or 0 for a predictions file; compared sources are all tuned on the same partition)",
    )
    add("--iou-threshold", type=float, metavar="X", help="the minimum IoU of a match in the error rates (default: 0.5)")
    add("--ignore-difficult", action="store_true", help="exclude VOC's difficult objects from the error rates")
    add(
        "--max-detections",
        type=int,
        metavar="N",
        help="the maximum number of predictions per image and class in mAP50-95 (default: 100, or more if an image "
        "has over 100 objects of a class), and per image from a checkpoint (default: its own limit)",
    )
    add(
        "--coco-backend",
        choices=("builtin", "pycocotools", "hotcoco"),
        help="the library that computes the COCO metrics (default: builtin)",
    )
    add(
        "--slice-by",
        metavar="REGEX|TABLE.csv",
        help="also give the metrics of each slice of the images, such as a camera, and mark the slices that are "
        "significantly worse than the rest; takes the same rules as --group-by",
    )

    add = parser.add_argument_group("Outputs").add_argument
    for name, (metavar, help_text) in OUTPUT_FLAGS.items():
        add(f"--{name.replace('_', '-')}", type=Path, metavar=metavar, help=help_text)
    group = parser.add_argument_group("Split and hardware")
    add_config_flags(group, only=("split", "group_by", "seed", "device", "precision", "workers"), **EVALUATION_HELP)


def add_prediction_format_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Format of the predictions file, where it differs from the standard").add_argument
    add("--box-format", choices=("xywh", "xyxy", "cxcywh", "yxyx", "xxyy", "polygon"), help="the order of coordinates")
    add(
        "--box-units",
        choices=("pixels", "normalised", "percent"),
        help="the unit of the coordinates; normalised means fractions of the image size",
    )
    add(
        "--resized",
        metavar="MODE:SIZE",
        help="the boxes are in the pixels of an image that was resized by stretch:WxH, letterbox:WxH, longer-side:N, "
        "shorter-side:N, shorter-side:NxMAX, scale:FACTOR or none",
    )
    add("--predictions-origin", type=int, choices=(0, 1), help="the coordinate of the first pixel in the predictions")
    add("--score-column", choices=("second", "last", "second-last"), help="the column of the score in text files")
    add(
        "--score-type",
        choices=("confidence", "track-id"),
        help="the content of the score column; with track-id, every box gets the score 1",
    )
    add("--image-ids", choices=("data", "stem"), help="image ids are the dataset's ids, or the stems of its file names")
    add("--image-offset", type=int, metavar="N", help="add N to each image id")
    add("--class-ids", choices=("data", "order"), help="class ids are the dataset's ids, or 0-based class indices")
    add("--id-offset", type=int, metavar="N", help="add N to each class id")
    add(
        "--class-names",
        nargs="+",
        metavar="NAME|FILE",
        help="the model's class names in index order, or a file with one name per line",
    )


def get_class_names(options: argparse.Namespace) -> str | list[str] | None:
    """Return the value of --class-names: a list of names, or the path of a file that lists them."""
    names = options.class_names
    if names and len(names) == 1:
        path = Path(names[0])
        if path.suffix or path.is_file():
            return names[0]
    return names


def parse_score_threshold(text: str) -> float | str:
    if text == "best":
        return text
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or 'best', not {text!r}") from None


def run_command(options: argparse.Namespace) -> None:
    from detection.api.evaluate import evaluate
    from detection.reporting.terminal import format_evaluation

    arguments = {name: value for name, value in vars(options).items() if name not in ("command", "data", "more_data")}
    arguments["class_names"] = get_class_names(options)
    if options.checkpoint:
        tune_process()
    with translate_runtime_errors(), distributed.join_process_group():
        result = evaluate([options.data, *options.more_data], **arguments)
        print(f"\n{format_evaluation(result)}")
        output_paths = [str(arguments[name]) for name in OUTPUT_FLAGS if arguments[name]]
        if output_paths:
            print(f"\nSaved {', '.join(output_paths)}")
