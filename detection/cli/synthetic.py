"""The synthetic command."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=int, default=500, metavar="N", help="the number of images (default: 500)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new output directory")


def run_command(options: argparse.Namespace) -> None:
    from detection.data.synthetic import write_shapes

    write_shapes(options.out, options.images, options.seed)
    print(f"Wrote {options.images} synthetic images of shapes to {options.out}")
