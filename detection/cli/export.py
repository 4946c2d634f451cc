"""The export command."""

import argparse
from pathlib import Path

from detection.cli.options import parse_number_or_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="MODEL", help="a run directory, or its best.pt or last.pt")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="the ONNX file to write")
    add("--no-nms", dest="nms", action="store_false", help="export without NMS, for runtimes that lack the operator")
    add(
        "--score-threshold",
        type=parse_number_or_path,
        metavar="X|FILE",
        help="drop detections below this score: a number, or a file written by `stratadet threshold`",
    )
    add("--img-size", type=int, metavar="N", help="the input's longer side; smaller is faster (default: as trained)")
    add("--max-detections", type=int, metavar="N", help="the maximum detections per image (default: as trained)")
    add(
        "--int8",
        nargs="+",
        metavar="DATA",
        help="quantize to int8, calibrating on the run's dataset DATA, and print the change in mAP50-95",
    )
    add("--format", metavar="NAME", help="with --int8, the annotation format to read if DATA has several")


def run_command(options: argparse.Namespace) -> None:
    from detection.api.export import export
    from detection.reporting.deployment import format_quantization_results

    results = export(**{name: value for name, value in vars(options).items() if name != "command"})
    if results:
        print(f"\n{format_quantization_results(results)}\n")
    print(f"Saved {options.out}")
