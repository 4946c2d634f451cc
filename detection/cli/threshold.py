"""The threshold command."""

import argparse
from pathlib import Path

from detection.cli.options import EVALUATION_HELP, add_config_flags, add_data_arguments
from detection.cli.process import tune_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True, metavar="MODEL", help="a run directory, a checkpoint or an .onnx")
    add("--min-recall", type=float, metavar="X", help="the fraction of objects that must be detected, such as 0.95")
    add("--min-precision", type=float, metavar="X", help="the fraction of predictions that must be correct")
    add("--per-class", action="store_true", help="choose a separate threshold for each class")
    add("--iou-threshold", type=float, metavar="X", help="the minimum IoU of a true positive (default: 0.5)")
    add("--ignore-difficult", action="store_true", help="ignore VOC's difficult objects")
    add(
        "--json", type=Path, metavar="FILE", help="write the result, which predict and export take as --score-threshold"
    )
    add_config_flags(parser, only=("split", "device"), **EVALUATION_HELP)


def run_command(options: argparse.Namespace) -> None:
    from detection.api.threshold import choose_threshold
    from detection.reporting.deployment import format_operating_points

    tune_process()
    arguments = {
        name: value
        for name, value in vars(options).items()
        if value is not None and name not in ("command", "data", "more_data")
    }
    result = choose_threshold([options.data, *options.more_data], **arguments)
    print(f"\n{format_operating_points(result)}")
    if options.json:
        print(f"\nSaved {options.json}. To use it, pass --score-threshold {options.json} to predict or export.")
