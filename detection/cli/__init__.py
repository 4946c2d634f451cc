"""The command-line interface.

Each command is a module with `add_arguments` and `run_command`, which calls the API and prints the result. Slow imports
are inside `run_command`, so that `--help` is fast.
"""

import argparse
import atexit
import errno
import gc
import glob
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from detection import __version__
from detection.cli.options import format_shell_command
from detection.cli.process import interrupt_on_sigterm
from detection.cli.suggestions import suggest_flag
from detection.utils.errors import Stopped, Terminated, UserError


class Command(NamedTuple):
    usage: str
    summary: str


COMMANDS = {
    "train": Command(
        "DATA --time-limit SECONDS --out DIR",
        "Train a detector on labeled images, and write the checkpoint and a report.",
    ),
    "evaluate": Command(
        "DATA (--checkpoint RUN... | --predictions FILE...)",
        "Compute mAP and error rates of a model or a predictions file, or compare several.",
    ),
    "split": Command("DATA --out DIR", "Split a dataset into train, val and test, stratified by class."),
    "check": Command("DATA", "Count a dataset's images and objects, list its problems, and draw sample images."),
    "convert": Command("DATA --to coco|voc|yolo --out DIR", "Convert a dataset to the COCO, VOC or YOLO format."),
    "predict": Command("MODEL IMAGE|DIR|VIDEO... --draw DIR", "Detect objects in images and videos."),
    "threshold": Command(
        "DATA --checkpoint MODEL (--min-recall X | --min-precision X)",
        "Choose a score threshold for a target recall or precision.",
    ),
    "export": Command("MODEL --out FILE.onnx", "Export a trained model to ONNX, which runs without PyTorch."),
    "info": Command("MODEL", "Print a model's classes, input, score threshold, metrics and origin."),
    "crossval": Command(
        "DATA --grid OPTION=A,B --out DIR",
        "Select hyperparameters by cross-validation, and evaluate the best ones on the test partition.",
    ),
    "review": Command("DATA --time-limit SECONDS --out DIR", "Find likely label errors in a dataset."),
    "leaderboard": Command("RUN...", "Rank finished runs by their metrics in a table."),
    "synthetic": Command("--out DIR", "Generate a small synthetic dataset of shapes."),
}


class _BrokenPipeTolerantFile(io.FileIO):
    """Discards output once the reader closes the pipe, as `head` does, so that the command still finishes."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a broken pipe as EINVAL
                raise
            return len(content)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse `arguments` (default: sys.argv). Exit with status 2 on an unknown one."""
    parser = argparse.ArgumentParser(
        "stratadet",
        description="Train and evaluate object detectors.",
        epilog="Start with: stratadet train DATA --time-limit 600. For a command's flags: stratadet COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=f"stratadet {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (usage, summary) in COMMANDS.items():
        command_parser = subparsers.add_parser(
            name, help=summary, description=summary, usage=f"%(prog)s {usage} [options]", allow_abbrev=False
        )
        import_module(f"detection.cli.{name}").add_arguments(command_parser)
    options, unknown_arguments = parser.parse_known_args(arguments)
    if unknown_arguments:
        flag = suggest_flag(unknown_arguments[0], subparsers.choices[options.command]._option_string_actions)
        hint = f"Did you mean {flag!r}?" if flag else f"See stratadet {options.command} --help."
        if unknown_arguments[0] == "--resume" and options.command in ("crossval", "review"):
            hint = "Remove it: the same command always resumes the work in --out."
        parser.exit(2, f"error: {options.command} does not take {' '.join(unknown_arguments)}. {hint}\n")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = parse_arguments(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot encode must not be fatal
    from detection.utils.log import log_to_stdout

    try:
        with interrupt_on_sigterm(), log_to_stdout():
            import_module(f"detection.cli.{options.command}").run_command(options)
    except (UserError, OSError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(f"error: {message}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # for example torch, on a machine that only runs ONNX exports
        message = f"{options.command} needs the package {error.name}, which is not installed. Install it."
        print(f"error: {message}", file=sys.stderr)
        return 1
    except Stopped as stopped:
        flags = ["--out", str(options.out or stopped.run_directory)]
        if options.command == "train":  # crossval and review always resume, and have no --resume
            flags.append("--resume")
        resume_flags = format_shell_command(flags)
        print(f"{stopped} To resume, run the same command with {resume_flags}", file=sys.stderr)
        return 128 + stopped.signal
    except Terminated:
        return 128 + signal.SIGTERM
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def expand_wildcards(arguments: list[str]) -> list[str]:
    """Expand patterns such as runs/* on Windows, whose shells do not. A pattern with no match is kept."""
    if sys.platform != "win32":
        return arguments
    result = []
    for argument in arguments:
        matches = sorted(glob.glob(argument)) if "*" in argument else []  # noqa: PTH207
        result += matches or [argument]
    return result


def script(*command: str) -> NoReturn:
    """Run the command line as the process's entry point, with `command` prepended to sys.argv[1:], and exit."""
    gc.set_threshold(100_000)  # the default threshold makes importing torch trigger many full collections
    # Triton prints false leak reports to stderr when the interpreter unloads it.
    atexit.register(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)
    if sys.stdout and not sys.stdout.isatty():
        buffer = io.BufferedWriter(_BrokenPipeTolerantFile(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, line_buffering=True)
    status = main([*command, *expand_wildcards(sys.argv[1:])])
    gc.freeze()  # skips the final collection
    sys.exit(status)
