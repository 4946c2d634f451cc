"""The leaderboard command."""

import argparse
import sys
from pathlib import Path

from detection.training.run_directory import RunDirectory
from detection.utils.errors import UserError
from detection.utils.files import open_atomic
from detection.utils.outputs import check_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="the directories of finished runs")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table to this CSV file")


def run_command(options: argparse.Namespace) -> None:
    from detection.reporting.leaderboard import FinishedRun, build_leaderboard, format_csv, format_markdown

    check_outputs(leaderboard=options.csv)
    runs = []
    for path in dict.fromkeys(run_path.resolve() for run_path in options.runs):
        directory = RunDirectory(path)
        if not directory.summary_path.exists() or not directory.config_path.exists():
            print(f"Skipped {path}: it is not a finished run.", file=sys.stderr)
            continue
        summary = directory.read_summary()
        if summary.get("images_trained_on", 1):
            print(f"Skipped {path}: it was trained on some of its validation images.", file=sys.stderr)
            continue
        runs.append(FinishedRun(path.name, directory.read_options(), summary))
    if not runs:
        raise UserError("None of these directories can be ranked. Pass the --out directories of finished runs.")
    leaderboard = build_leaderboard(runs)
    print(format_markdown(leaderboard))
    if options.csv:
        with open_atomic(options.csv) as file:
            file.write(format_csv(leaderboard).encode("utf-8-sig", errors="replace"))
