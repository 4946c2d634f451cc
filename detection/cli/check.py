"""The check command."""

import argparse
from itertools import count
from pathlib import Path

from detection.cli.options import add_config_flags, add_data_arguments, get_explicit_options
from detection.config import make_config
from detection.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the counts and all problems to this JSON file")
    parser.add_argument(
        "--sheet",
        type=Path,
        metavar="FILE.jpg",
        help="write a grid of sample images with their boxes to this file (default: beside --json, or in runs/)",
    )
    option_names = ("task", "split", "group_by", "seed", "labels_corrected")
    add_config_flags(
        parser,
        only=option_names,
        seed="random seed of the split (default: 0)",
        task="the geometry to read and draw for each object (default: box)",
    )


def run_command(options: argparse.Namespace) -> None:
    from detection.api.check import check
    from detection.reporting.dataset_statistics import format_dataset_statistics

    explicit_options = get_explicit_options(options)
    task = explicit_options.pop("task", "box")  # a Config would also require a detector that supports the task
    config = make_config(None, explicit_options)
    data_paths = [options.data, *options.more_data]
    output_directory = options.json.parent if options.json else Path("runs")
    result = check(
        data_paths,
        task=task,
        format=options.format,
        exif=options.exif,
        map_classes=options.map_classes,
        split=config.split,
        group_by=config.group_by,
        seed=config.seed,
        labels_corrected=config.labels_corrected,
        json=options.json,
        sheet=options.sheet or _choose_sheet_path(data_paths, output_directory),
    )
    print(format_dataset_statistics(result))
    if result["sheet"]:
        print(f"Sample images with their boxes: {result['sheet']}")
    if result["refusal"]:
        raise UserError(result["refusal"])


def _choose_sheet_path(data_paths: list[str], output_directory: Path) -> Path | None:
    """Return an unused file name in `output_directory`, or None if that directory is inside a dataset."""
    from detection.data.discovery.format_selection import get_dataset_root

    if any(output_directory.resolve().is_relative_to(get_dataset_root(Path(path)).resolve()) for path in data_paths):
        print(
            f"No sheet of sample images is written, since {output_directory} is inside the dataset. "
            "Pass --sheet FILE.jpg with a path outside it."
        )
        return None
    stem = Path(data_paths[0]).resolve().stem
    candidates = (output_directory / f"{stem}-samples-{number}.jpg" for number in count(1))
    return next(path for path in candidates if not path.exists())
