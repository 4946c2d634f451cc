"""The convert command."""

import argparse
from pathlib import Path

from detection.cli.options import add_config_flags, add_data_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--to", choices=("coco", "voc", "yolo"), required=True, help="the output format")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory, which must be new or empty"
    )
    parser.add_argument(
        "--split", metavar="milp|SPLIT.json", help="the partitions to write (default: the dataset's predefined ones)"
    )
    add_config_flags(
        parser,
        only=("task", "group_by", "labels_corrected"),
        task="the geometry to write for each object (default: box)",
    )
    parser.add_argument("--link", action="store_true", help="create symlinks to the images instead of copies")


def run_command(options: argparse.Namespace) -> None:
    from detection.api.convert import convert

    keyword_arguments = {
        name: value for name, value in vars(options).items() if name not in ("command", "data", "more_data")
    }
    for message in convert([options.data, *options.more_data], **keyword_arguments):
        print(message)
    if keyword_arguments.get("task", "box") == "box":
        print("Only boxes and classes are written: no polygons, keypoints or attributes. For shapes, pass --task.")
