"""The `train` command."""

import argparse
from pathlib import Path

from detection.cli.options import (
    add_config_flags,
    add_data_arguments,
    add_recipe_argument,
    format_command,
    get_explicit_options,
)
from detection.cli.process import stop_on_signals, tune_process

EPILOG = """The defaults shown are those of the default detector. Its plan chooses many options from the dataset and the
time limit, and prints each choice as a flag that you can override. docs/options.md lists every detector's defaults."""
PREFLIGHT_CHECKS = {
    "show_samples": "save a grid of augmented training samples in the run directory",
    "check_setup": "check that the model can overfit one batch of four training images",
    "find_lr": "run a learning-rate range test, plot the loss and suggest a value for --lr",
    "download_only": "download the dataset and the weights, to train offline later",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags, starting with the ten most commonly used."""
    parser.epilog = EPILOG
    add_config_flags(parser, only=("time_limit", "epochs"))
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the directory for checkpoints and the report (default: runs/DATA-N)"
    )
    parser.add_argument("--resume", action="store_true", help="resume the run in --out, or start it if there is none")
    add_recipe_argument(parser)
    add_config_flags(parser, only=("init", "split", "img_size", "batch_size", "device"))
    add_data_arguments(parser)
    group = parser.add_argument_group("Instead of training")
    for name, help_text in PREFLIGHT_CHECKS.items():
        group.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=help_text)
    add_config_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    data = [options.data, *options.more_data]
    flags = get_explicit_options(options)
    checks = {name for name in PREFLIGHT_CHECKS if getattr(options, name)}
    tune_process()
    with stop_on_signals() as stop:
        from detection.api.dry_run import run_preflight_checks
        from detection.api.train import train
        from detection.reporting.terminal import format_error_rates, format_metrics

        if checks:
            run_preflight_checks(data, options.format, checks, options.config, options.out, flags)
            return
        run = train(data, options.config, options.out, resume=options.resume, stop=stop, format=options.format, **flags)
    if not run.is_main:
        return
    best_path = run.folder / "best.pt"
    print(f"\nBest epoch: {run.scores['best_epoch']}, saved as {best_path}. On validation:")
    print(format_metrics(run.scores))
    fixed_metrics = run.scores.get("at_fixed_threshold")
    if fixed_metrics:
        print(f"At the fixed threshold {fixed_metrics['threshold']}: {format_error_rates(fixed_metrics)}")
    print(f"\nReport: {run.folder / 'report.html'}")
    if "test" in run.partitions:
        print(f"To evaluate it on test: {format_command('evaluate', options, '--checkpoint', best_path)}")
