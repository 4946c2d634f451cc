"""The review command."""

import argparse
from dataclasses import fields
from pathlib import Path

from detection.cli.evaluate import add_prediction_format_arguments, get_class_names
from detection.cli.options import add_config_flags, add_data_arguments, add_recipe_argument, get_explicit_options
from detection.cli.process import stop_on_signals, tune_process
from detection.utils.errors import format_count

MAX_PRINTED_ISSUES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add_recipe_argument(parser)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the directory for the runs and the report; repeating the command resumes the work in it",
    )
    add_config_flags(parser, only=("time_limit",), time_limit="the training time in seconds, for all folds together")
    add("--folds", type=int, default=3, metavar="K", help="train K models, each on all folds but one (default: 3)")
    add(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="use these predictions instead of training; their model must not have been trained on the images",
    )
    add_prediction_format_arguments(parser)
    add_config_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    tune_process()
    with stop_on_signals() as stop:
        from detection.api.review import review
        from detection.data.predictions import PredictionFormat

        format_options = {field.name: getattr(options, field.name) for field in fields(PredictionFormat)}
        format_options["class_names"] = get_class_names(options)
        issues = review(
            [options.data, *options.more_data],
            options.out,
            options.config,
            folds=options.folds,
            predictions=options.predictions,
            format=options.format,
            stop=stop,
            **format_options,
            **get_explicit_options(options),
        )
    image_count = len({issue["file_name"] for issue in issues})
    print(f"\n{format_count(len(issues), 'suspected annotation error')} in {format_count(image_count, 'image')}")
    for issue in issues[:MAX_PRINTED_ISSUES]:
        print(f"  {issue['score']:.2f}  {issue['kind']:11}  {issue['file_name']}")
    print(f"Saved {options.out / 'report.html'} and {options.out / 'suspects.json'}")
