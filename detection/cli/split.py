"""The split command."""

import argparse
from pathlib import Path

from detection.cli.options import add_data_arguments, format_command
from detection.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty output directory")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--ratios",
        nargs="+",
        metavar="[NAME=]R",
        help="the fractions of train, val and test, or of partitions that you name (default: 0.8 0.2); "
        "a predefined test partition is kept, unless test is given a fraction",
    )
    sizes.add_argument("--folds", type=int, metavar="K", help="make K equal folds, for cross-validation")
    sizes.add_argument("--grow", type=Path, metavar="SPLIT.json", help="keep this split, and assign only new images")
    parser.add_argument(
        "--test-share", type=float, metavar="R", help="hold out a new test partition of this fraction; 0 for none"
    )
    parser.add_argument(
        "--method",
        choices=("milp", "greedy", "random"),
        default="milp",
        help="milp optimizes the class balance; the others are baselines (default: milp)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
    parser.add_argument(
        "--group-by",
        metavar="PATTERN|FILE.csv|field:NAME|none",
        help="keep images in one partition: by a regular expression on file names, a table with the columns image and "
        "group, or a COCO image field; none may separate even copies and the frames of a video",
    )
    parser.add_argument(
        "--near-duplicates", action="store_true", help="keep visually similar images together, as copies always are"
    )
    parser.add_argument(
        "--labels-corrected", action="store_true", help="allow files that are marked as model-labelled in val and test"
    )
    parser.add_argument("--cover", action="store_true", help="put every class in every partition, where possible")
    parser.add_argument(
        "--lambda-card",
        type=float,
        metavar="X",
        help="the weight of size deviations in the objective (default: 1); "
        "with either lambda, the sizes may differ from the ratios by over 2%%",
    )
    parser.add_argument(
        "--lambda-cls", type=float, metavar="X", help="the weight of class deviations in the objective (default: 10)"
    )
    parser.add_argument(
        "--gamma",
        nargs="+",
        metavar="[CLASS=]X",
        help="the weight of every class, or of the named ones (default: 1 / the class's object count)",
    )
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="the maximum search time (default: 60)")


def run_command(options: argparse.Namespace) -> None:
    from detection.api.split import assign_partition_names, split
    from detection.reporting.terminal import format_table

    arguments = {name: value for name, value in vars(options).items() if name not in ("command", "data", "more_data")}
    if options.ratios:
        arguments["ratios"] = assign_partition_names([_parse_named_number("--ratios", text) for text in options.ratios])
    if options.gamma:
        arguments["gamma"] = dict(_parse_named_number("--gamma", text) for text in options.gamma)
    result = split([options.data, *options.more_data], **arguments)
    print(f"\n{format_table(result.balance.build_counts_table())}")
    print(f"\n{format_table(result.balance.build_distances_table())}")
    print(f"\nSplit: {result.manifest.describe()}")
    print("\n  ".join([f"Saved in {options.out}:", *result.written]))
    if {"train", "val"} <= result.partitions.keys() and result.format != "folders":
        print(f"To train on it: {format_command('train', options, '--split', options.out / 'split.json')}")


def _parse_named_number(flag: str, text: str) -> tuple[str, float]:
    """Parse NUMBER or NAME=NUMBER. The name defaults to ""."""
    name, _, number = text.rpartition("=")
    try:
        return name, float(number)
    except ValueError as error:
        raise UserError(f"{flag} has the invalid value {text!r}. Pass a number such as 0.2, or NAME=0.2.") from error
