"""The `crossval` command."""

import argparse
from pathlib import Path
from typing import Any

from detection.cli.options import add_config_flags, add_data_arguments, add_recipe_argument, get_explicit_options
from detection.cli.process import stop_on_signals, tune_process
from detection.utils.errors import UserError
from detection.utils.files import read_yaml


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add_recipe_argument(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the directory for all runs and the report; running the same command again resumes the search in it",
    )
    parser.add_argument(
        "--folds",
        type=int,
        default=5,
        metavar="K",
        help="the number of folds; 1 holds out 20%% of the images for validation (default: 5)",
    )
    parser.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        default=[],
        metavar="OPTION=A,B|FILE",
        help="the option values to search in all combinations, such as lr=1e-3,3e-3, or a YAML file of lists",
    )
    parser.add_argument(
        "--test-share",
        type=float,
        default=0.2,
        metavar="R",
        help="the fraction of images to hold out for testing if DATA has no test partition (default: 0.2)",
    )
    parser.add_argument(
        "--task",
        dest="tasks",
        action="append",
        default=[],
        metavar="N|box|obb|mask",
        help="a number, for a job array: train only run N of candidates × folds, counted from 0. A name: what to "
        "predict, as for train. Pass the flag twice for both",
    )
    add_config_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    array_task = None
    config_options = get_explicit_options(options)
    for value in options.tasks:
        if value.removeprefix("-").isdecimal():
            array_task = int(value)
        else:
            config_options["task"] = value
    tune_process()
    with stop_on_signals() as stop:
        from detection.api.crossval import crossval
        from detection.reporting.tables import build_candidates_table, format_options
        from detection.reporting.terminal import format_metrics, format_table

        summary = crossval(
            [options.data, *options.more_data],
            options.out,
            options.config,
            folds=options.folds,
            grid=_parse_grid(options.grid),
            test_share=options.test_share,
            array_task=array_task,
            format=options.format,
            stop=stop,
            **config_options,
        )
    if summary:
        print(f"\n{format_table(build_candidates_table(summary))}\n")
        print(f"Best: {format_options(summary['best'])}")
        print(f"On test: {format_metrics(summary['test'])}")
        print(f"Checkpoint: {options.out / 'refit/best.pt'}")


def _parse_grid(arguments: list[str]) -> dict[str, list[Any]]:
    """Merge the arguments of --grid, each OPTION=A,B or a YAML file, into the values of each option."""
    grid: dict[str, list[Any]] = {}
    for argument in arguments:
        if "=" in argument and not Path(argument).is_file():
            name, _, text = argument.partition("=")
            axes = {name: text.split(",")}
        else:
            axes = read_yaml(Path(argument))
        if not isinstance(axes, dict) or not all(isinstance(values, list) and values for values in axes.values()):
            raise UserError(f"--grid {argument} must map each option to a non-empty list, as in 'lr: [1e-3, 3e-4]'.")
        for name, values in axes.items():
            grid.setdefault(name, []).extend(values)
    return grid
