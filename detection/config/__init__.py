"""Training options. Each is defined once, and its flag, YAML key, --help text and documentation are derived from it."""

from detection.config.detectors import DETECTORS
from detection.config.options import MAY_CHANGE_ON_RESUME, Config, Precision
from detection.config.recipes import list_recipes, make_config, read_recipe, validate_options

__all__ = [
    "DETECTORS",
    "MAY_CHANGE_ON_RESUME",
    "Config",
    "Precision",
    "list_recipes",
    "make_config",
    "read_recipe",
    "validate_options",
]
