"""Arguments that commands share: DATA, and the flags that are generated from the config's fields."""

import argparse
import re
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any

from detection.config import DETECTORS, Config, list_recipes
from detection.config.options import SECTIONS
from detection.config.recipes import get_choices, get_option_fields

DATA_HELP = (
    "the dataset: a directory as your labeling tool exported it, an annotation file, or one of VOC2007, VOC2012 and "
    "COCO2017, which are downloaded. Several are merged by class name"
)
# The default detector's plan sets these options, so --help does not show their fields' defaults.
PLANNED_OPTIONS = {
    *("backbone", "neck_width", "finest_stride", "freeze_until", "freeze_depthwise", "freeze_norm", "max_detections"),
    *("img_size", "aspect", "crop_size", "min_scale", "start_scale", "zoom", "flip", "mosaic", "mosaic_until"),
    *("batch_size", "lr", "backbone_lr_scale", "epoch_repeats", "crops_per_image", "rotate", "pretrained"),
    *("freeze_blocks", "max_background", "val_images", "accumulate", "vit_adapter", "layer_decay"),
    *("shape_lr_scale", "epochs", "balance_classes", "resize"),
}
DISPLAYED_DEFAULTS = dict.fromkeys(PLANNED_OPTIONS, "automatic") | {"samples": "set by the recipe"}
METAVARS = {
    "arch": "NAME",
    "backbone": "NAME",
    "backbone_weights": "FILE",
    "crop_size": "PIXELS",
    "device": "NAME",
    "group_by": "RULE",
    "img_size": "PIXELS",
    "init": "MODEL",
    "save_every": "SECONDS",
    "split": "METHOD|FILE",
    "time_limit": "SECONDS",
}
EVALUATION_HELP = {
    "split": "a split.json, official, milp, greedy or random (default: the checkpoint's split, else the dataset's)",
    "seed": "the random seed of a new split, and of the bootstrap confidence intervals (default: 0)",
    "precision": "the floating-point precision of inference (default: fp32)",
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("more_data", nargs="*", default=[], metavar="DATA", help=argparse.SUPPRESS)
    group = parser.add_argument_group("How to read DATA")
    group.add_argument(
        "--format",
        metavar="NAME",
        help="the annotation format, if a directory contains several: voc, coco, yolo, ... For VOC and headerless "
        "text, a suffix states the pixel origin of the ground truth: voc-0-based, voc-1-based, corners-1-based",
    )
    group.add_argument(
        "--exif", choices=("apply", "ignore"), help="whether the labeling tool applied the images' EXIF orientation"
    )
    group.add_argument(
        "--map-classes", nargs="+", action="extend", metavar="OLD=NEW", help="rename or merge classes; OLD= drops one"
    )


def add_recipe_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="NAME|FILE",
        help=f"a recipe, which is a set of options that flags override: {', '.join(list_recipes())}, or a YAML file "
        "of your own (default: accurate on a CUDA GPU, otherwise fast)",
    )


def add_config_flags(parser: Any, only: Collection[str] | None = None, **help_overrides: str) -> None:
    """Add a flag for each option in `only`, or else a section for each group of options that `parser` still lacks.

    `help_overrides` replaces the help of options in `only` whose meaning differs from that in training.
    """
    field_by_name = get_option_fields() | {field.name: field for field in fields(DETECTORS["strata"].options)}
    if only is not None:
        for name in only:
            _add_flag(parser, field_by_name[name], help_overrides.get(name))
        return
    for title, section_fields in _iter_sections():
        group = parser.add_argument_group(title)
        for field in section_fields:
            with suppress(argparse.ArgumentError):  # the parser already has this flag
                _add_flag(group, field_by_name[field.name])


def get_explicit_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the config options that were passed on the command line."""
    values = {name: getattr(options, name, None) for name in get_option_fields()}
    return {name: value for name, value in values.items() if value is not None}


def parse_number_or_path(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def format_command(command: str, options: argparse.Namespace, *flags: object) -> str:
    """Return a shell command that runs `command` with `flags` on the same data as `options`."""
    arguments = ["stratadet", command, options.data, *options.more_data]
    if options.format:
        arguments += ["--format", options.format]
    if options.exif:
        arguments += ["--exif", options.exif]
    if options.map_classes:
        arguments += ["--map-classes", *options.map_classes]
    return format_shell_command([*arguments, *map(str, flags)])


def format_shell_command(arguments: list[str]) -> str:
    """Quote `arguments` for this platform's shell. Windows' cmd does not support the single quotes of `shlex`."""
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)


def format_options_page() -> str:
    """Return the content of docs/options.md, which `make docs` writes."""
    lines = [
        "# Training options",
        "",
        "Each flag is also a key of a YAML file for `--config`, with `_` or `-` between its words, and a keyword of",
        "`detection.train`. A [recipe](training.md#recipes) replaces some of these defaults, and so does the",
        "[plan](training.md#the-plan) that a run makes for its data. A flag overrides both.",
    ]
    for title, section_fields in _iter_sections():
        lines += ["", f"## {title}", "", "| flag | default | meaning |", "|---|---|---|"]
        lines += map(_format_option_row, section_fields)
    return "\n".join(lines)


def _format_option_row(field: Field[Any]) -> str:
    flags = _get_flag_names(field)
    if field.type is bool:
        flags.append("--no-" + field.name.replace("_", "-"))
    description = field.metadata.get("help", "")
    choices = _get_field_choices(field)
    if choices:
        description += "; one of " + " ".join(f"`{choice}`" for choice in choices)
    default = "" if field.default in (None, ()) else f"`{field.default}`"
    return f"| {', '.join(f'`{flag}`' for flag in flags)} | {default} | {description} |"


def _iter_sections() -> Iterator[tuple[str, list[Field[Any]]]]:
    """Yield the title and fields of each shared section, and then each detector's own options and changed defaults."""
    for section in SECTIONS:
        yield str(section.__doc__), list(fields(section))
    shared_defaults = {field.name: field.default for field in fields(Config)}
    for config_class in dict.fromkeys(spec.options for spec in DETECTORS.values()):
        detector_fields = [
            field for field in fields(config_class) if shared_defaults.get(field.name, ...) != field.default
        ]
        if detector_fields:
            yield str(config_class.__doc__).partition("(")[0], detector_fields


def _add_flag(group: Any, field: Field[Any], help_text: str | None = None) -> None:
    if help_text is None:
        help_text = _format_help(field)
    settings = {"action": argparse.BooleanOptionalAction} if _is_boolean(field) else {"metavar": _get_metavar(field)}
    group.add_argument(
        *_get_flag_names(field), default=argparse.SUPPRESS, help=help_text.replace("%", "%%"), **settings
    )


def _format_help(field: Field[Any]) -> str:
    help_text = field.metadata.get("help", "")
    if field.name == "arch":
        help_text += f". Choose from {', '.join(DETECTORS)}"
    default = field.default
    if _is_boolean(field):
        default = "on" if default else "off"
    default = DISPLAYED_DEFAULTS.get(field.name, default)
    return help_text if default is None else f"{help_text} (default: {default})"


def _get_metavar(field: Field[Any]) -> str:
    if field.name in METAVARS:
        return METAVARS[field.name]
    choices = _get_field_choices(field)
    if choices:
        return "|".join(map(str, choices))
    return "N" if re.search(r"\bint\b", str(field.type)) else "X"


def _is_boolean(field: Field[Any]) -> bool:
    return field.type in (bool, "bool")


def _get_field_choices(field: Field[Any]) -> Collection[Any]:
    return DETECTORS if field.name == "arch" else get_choices(field.type)


def _get_flag_names(field: Field[Any]) -> list[str]:
    """Return the short flag, if the field has one, and the long flag."""
    return [flag for flag in (field.metadata.get("short"), "--" + field.name.replace("_", "-")) if flag]
