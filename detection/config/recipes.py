"""Reading recipes (YAML files of options), validating option values, and building a `Config` from them."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, fields
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from detection.config.detectors import DETECTORS, YoloConfig, get_detector_spec
from detection.config.options import Config
from detection.utils.errors import UserError, suggest_closest
from detection.utils.files import read_yaml

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the recipes inside the package, and a checkout has them next to it.
RECIPES = (PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "configs").is_dir() else PACKAGE_DIRECTORY.parent) / "configs"
IMPLICIT_RECIPE_ARCH = YoloConfig.arch  # of a recipe without an arch key
YAML_KEYWORDS = {"": None, "~": None, "null": None, "yes": True, "on": True, "no": False, "off": False}
NO_FREEZING = {"freeze_until": 0, "freeze_blocks": 0, "freeze_depthwise": False, "freeze_norm": False}

Recipe = str | PathLike[str] | Mapping[str, Any] | None  # a built-in recipe's name, a YAML file, or the options


def make_config(recipe: Recipe, flags: Mapping[str, Any]) -> Config:
    """Build the detector's config from its defaults, overridden by `recipe`, overridden by `flags`."""
    options = merge_options(recipe, flags)
    arch = options.get("arch", IMPLICIT_RECIPE_ARCH)
    config_class = get_detector_spec(arch).options
    for name in options.keys() - _get_option_types(config_class).keys():
        other_arch = next(key for key, spec in DETECTORS.items() if name in _get_option_types(spec.options))
        message = f"The option {name} does not apply to --arch {arch}. Remove it, or pass --arch {other_arch}"
        if other_arch == "yolov2":
            message += " or --config yolov2-fast"
        raise UserError(f"{message}.")
    for name, title in (("tensorboard", "TensorBoard"), ("mlflow", "MLflow"), ("wandb", "Weights & Biases")):
        if options.get(name) and not find_spec(name):
            raise UserError(f"--{name} requires {title}. Install it with: pip install {name}")
    return config_class(**options)


def merge_options(recipe: Recipe, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated options of `recipe`, overridden by `flags`. Defaults are not filled in."""
    if isinstance(recipe, str | PathLike):
        options = read_recipe(fspath(recipe))
    else:
        options = validate_options(recipe or {}, "config")
    flags = validate_options(flags, "options", options.get("arch"))
    if flags.get("pretrained_backbone") is False and not (options | flags).get("backbone_weights"):
        options |= NO_FREEZING  # random weights cannot be frozen
    return options | flags


def validate_options(options: Mapping[str, Any], source: str, arch: str | None = None) -> dict[str, Any]:
    """Convert each value to its option's type, accepting the options of any detector.

    `source` says where the options come from, and is the prefix of an error message.
    """
    option_types: dict[str, Any] = {}
    for spec in DETECTORS.values():
        option_types |= _get_option_types(spec.options)
    arch = str(options.get("arch", arch))
    if arch in DETECTORS:  # two detectors may define the same option with different types
        option_types |= _get_option_types(DETECTORS[arch].options)

    validated = {}
    for key, value in options.items():
        name = str(key).replace("-", "_")
        if name not in option_types:
            raise UserError(f"{source}: unknown option {key!r}.{suggest_closest(name, option_types)}")
        option_type = option_types[name]
        try:
            validated[name] = msgspec.convert(_coerce_value(value, option_type), option_type, strict=False)
        except msgspec.ValidationError as error:
            choices = get_choices(option_type)
            hint = f"Choose from {', '.join(map(str, choices))}" if choices else error
            description = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
            help_text = get_option_fields()[name].metadata.get("help", name)
            raise UserError(f"{source}: {key} cannot be {description}. {hint} ({help_text}).") from error
    return validated


def get_option_fields() -> dict[str, Field[Any]]:
    """Return the dataclass fields of all registered detectors' options, by name."""
    return {field.name: field for spec in DETECTORS.values() for field in fields(spec.options)}


def get_choices(option_type: Any) -> tuple[Any, ...]:
    """Return the values of a `Literal` type, or an empty tuple for any other type."""
    return get_args(option_type) if get_origin(option_type) is Literal else ()


def format_flag(name: str, value: Any) -> str:
    """Format an option as a command-line flag, such as `--img-size 320` or `--no-freeze-norm`."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, tuple):
        return f"--{flag} {shlex.join(value)}"
    return f"--{flag} {value}"


def list_recipes() -> list[str]:
    """Return the names of the built-in recipes."""
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_recipe(recipe: str) -> dict[str, Any]:
    """Return the validated options of a built-in recipe or a YAML file."""
    path = RECIPES / f"{recipe}.yaml" if recipe in list_recipes() else Path(recipe)
    if not path.is_file():
        raise UserError(f"--config {recipe} is neither a file nor a built-in recipe ({', '.join(list_recipes())}).")
    options = read_yaml(path) or {}
    if not isinstance(options, dict):
        raise UserError(f"{path} must be a YAML mapping, with lines of the form 'option: value'.")
    for key, value in options.items():
        if isinstance(value, str):
            options[key] = YAML_KEYWORDS.get(value.lower(), value)
    return drop_unused_options(validate_options(options, str(path)))


def drop_unused_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop other detectors' options that have their default values. Runs of format version 1 stored all of them."""
    detector_options = _get_option_types(get_detector_spec(options.get("arch", IMPLICIT_RECIPE_ARCH)).options)
    option_fields = get_option_fields()
    return {
        name: value
        for name, value in options.items()
        if name in detector_options or value != option_fields[name].default
    }


def _coerce_value(value: Any, option_type: Any) -> Any:
    """Convert what msgspec rejects: paths, NumPy scalars, number strings such as 010 and .5, and class mappings."""
    if option_type == tuple[str, ...] and isinstance(value, Mapping):
        return [f"{old}={'' if new is None else new}" for old, new in value.items()]
    if option_type == tuple[str, ...] and isinstance(value, str | None):
        return [value] if value else []
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, str) and str not in (option_type, *get_args(option_type)):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value.item() if hasattr(value, "item") else value


def _get_option_types(config_class: Any) -> dict[str, Any]:
    """Return the type of each option, evaluating the string annotations that a custom detector's module may have."""
    option_types = {field.name: field.type for field in fields(config_class)}
    if any(isinstance(option_type, str) for option_type in option_types.values()):
        hints = get_type_hints(config_class, include_extras=True)
        return {name: hints[name] for name in option_types}
    return option_types
