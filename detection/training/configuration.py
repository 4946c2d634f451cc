"""Resolving a run's configuration from its sources. `resolve_config` states their order of precedence."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from detection.config import MAY_CHANGE_ON_RESUME, Config, list_recipes, make_config, read_recipe, validate_options
from detection.config.options import DEFAULT_ARCH, InputConfig, RunConfig
from detection.config.recipes import Recipe, merge_options
from detection.data.classes import match_classes
from detection.inference.checkpoint import Checkpoint
from detection.models.backbones import requires_fixed_input_size
from detection.partitions.fingerprint import TrainingImageHashes
from detection.runtime.device import select_device
from detection.utils.errors import UserError
from detection.utils.log import log

DEFAULT_RECIPES = ("fast", "accurate")
INPUT_OPTIONS = {field.name for field in fields(InputConfig)}
CLASS_DEPENDENT_OPTIONS = {*INPUT_OPTIONS, "flip"}  # inherited unchanged if the --init model has all the classes
SHARED_OPTIONS = {field.name for field in fields(Config)}  # by all detectors
RUN_OPTIONS = {field.name for field in fields(RunConfig)}
NON_INHERITED_OPTIONS = {
    "epochs",
    "time_limit",
    "backbone_weights",
    "keep_classes",
    "rotate",
    "shape_lr_scale",
    *RUN_OPTIONS,
}
MACHINE_OPTIONS = ("device", "workers")  # a resumed run does not take these from its earlier job
# A run or a search that a release without these options started continues with them disabled.
LATER_PLANNED_OPTIONS = {"pretrained": False, "vit_adapter": False, "balance_classes": 0.0}


class ConfigRequest:
    """The user's input to `resolve_config`: a recipe (None for the default), and the flags that override it."""

    def __init__(self, recipe: Recipe, flags: Mapping[str, Any]) -> None:
        self.recipe = recipe
        self.flags = validate_options(flags, "options")

    @property
    def has_default_recipe(self) -> bool:
        return self.recipe is None or self.recipe in DEFAULT_RECIPES

    @cached_property
    def init_checkpoint(self) -> Checkpoint | None:
        """The checkpoint that --init names, in the flags or in the recipe."""
        path = merge_options(None if self.has_default_recipe else self.recipe, self.flags).get("init")
        return Checkpoint.load(Path(path)) if path else None

    @property
    def inherits_options(self) -> bool:
        """Whether the options of the --init model replace the recipe."""
        if not self.has_default_recipe or self.init_checkpoint is None:
            return False
        init_arch = self.init_checkpoint.config.arch
        return self.flags.get("arch", init_arch) == init_arch

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options that the recipe and the flags set, without defaults."""
        return merge_options(_select_recipe(self), self.flags)

    @cached_property
    def config(self) -> Config:
        """The configuration before the dataset is known, and so before the plan."""
        return resolve_config(self).config

    @property
    def init_training_images(self) -> TrainingImageHashes | None:
        """The images that the --init model was trained on, which must not be used for validation."""
        if self.init_checkpoint is None:
            return None
        hashes = self.init_checkpoint.training_image_hashes
        # The exact COCO images are known only for strata-coco. Evaluation warns about those of other COCO models.
        return hashes if self.init_checkpoint.config.arch == DEFAULT_ARCH else hashes._replace(coco=False)

    def override_flags(self, flags: Mapping[str, Any]) -> ConfigRequest:
        return ConfigRequest(self.recipe, {**self.flags, **flags})

    def replace_recipe(self, config_path: Path) -> ConfigRequest:
        """Return a request with the same flags, and a run's config.yaml as its recipe."""
        stored_options = read_recipe(str(config_path))
        recipe = {name: value for name, value in stored_options.items() if name not in MACHINE_OPTIONS}
        if recipe.get("arch") == DEFAULT_ARCH:
            recipe = LATER_PLANNED_OPTIONS | recipe
        return ConfigRequest(recipe, self.flags)


class ResolvedConfig(NamedTuple):
    config: Config
    fixed_options: set[str]  # the plan may choose all the others


def resolve_config(
    request: ConfigRequest, class_names: Sequence[str] = (), stored_config: Config | None = None
) -> ResolvedConfig:
    """Resolve a run's configuration. Each source overrides the ones above it:

    1. The detector's defaults.
    2. The plan, which is made afterwards, and chooses only options that are not in `fixed_options`.
    3. The recipe. The default is `accurate` on a CUDA GPU and `fast` elsewhere. These two are ignored for another
       detector, and are replaced by the options of an --init model, except those that are planned again for a dataset
       with `class_names`.
    4. The flags.

    A resumed run passes its `stored_config`, which replaces 1 to 3. Its flags must equal the stored values, except for
    those in MAY_CHANGE_ON_RESUME.
    """
    if stored_config is not None:
        config = _apply_resume_flags(request, stored_config)
        return ResolvedConfig(config, set(asdict(config)))
    config = make_config(request.options, {})
    fixed_options = set(request.options)
    init_checkpoint = request.init_checkpoint
    if init_checkpoint and request.inherits_options:
        defaults = asdict(make_config({"arch": config.arch}, {}))
        fixed_options -= _find_replanned_options(init_checkpoint, config, defaults, class_names) - set(request.flags)
        reset_options = _get_planned_options(init_checkpoint) - fixed_options
        config = replace(config, **{name: defaults[name] for name in reset_options})
    return ResolvedConfig(config, fixed_options)


def list_inherited_planned_options(request: ConfigRequest) -> list[str]:
    """Return the input options that an earlier plan chose, so that a further --init does not take them for flags."""
    if not (request.init_checkpoint and request.inherits_options):
        return []
    return sorted((_get_planned_options(request.init_checkpoint) & CLASS_DEPENDENT_OPTIONS) - set(request.flags))


def select_default_recipe(flags: Mapping[str, Any]) -> str:
    return "accurate" if select_device(flags.get("device", "auto")).type == "cuda" else "fast"


def has_all_classes(checkpoint: Checkpoint | None, class_names: Sequence[str]) -> bool:
    """Return whether one network of `checkpoint` has an output for each of `class_names`."""
    if checkpoint is None:
        return False
    labels = list(match_classes(class_names, checkpoint.class_names).values())
    is_one_network = any(set(labels) <= set(network_labels) for network_labels in checkpoint.network_labels)
    return len(labels) == len(class_names) and is_one_network


def _select_recipe(request: ConfigRequest) -> Recipe:
    if not request.has_default_recipe:
        return request.recipe
    if request.init_checkpoint and request.inherits_options:
        log.info(f"Recipe: the options of {request.flags['init']}")
        init_options = asdict(request.init_checkpoint.config)
        excluded_options = NON_INHERITED_OPTIONS
        if _conflicts_with_stretch(request.flags, request.init_checkpoint.config):
            excluded_options = NON_INHERITED_OPTIONS | INPUT_OPTIONS
        return {name: value for name, value in init_options.items() if name not in excluded_options}
    arch = request.flags.get("arch", DEFAULT_ARCH)
    if arch == "yolov2" and request.recipe:
        raise UserError(
            f"--config {request.recipe} is a recipe for --arch {DEFAULT_ARCH}, not for --arch yolov2. "
            f"Pass --config yolov2-{request.recipe}."
        )
    if arch != DEFAULT_ARCH:
        return None
    if request.recipe:
        return request.recipe
    recipe = select_default_recipe(request.flags)
    log.info(f"Recipe: {recipe}, the default on this device")
    return recipe


def _get_planned_options(checkpoint: Checkpoint) -> set[str]:
    """Return the options of `checkpoint` that were chosen for its dataset, and not by the user."""
    is_bundled = checkpoint.is_published and checkpoint.config.arch == DEFAULT_ARCH
    return INPUT_OPTIONS if is_bundled else set(checkpoint.chosen)


def _conflicts_with_stretch(flags: Mapping[str, Any], init_config: Config) -> bool:
    """Return whether the --init model stretches its images, and `flags` need their aspect ratio to be kept."""
    if init_config.arch != DEFAULT_ARCH or init_config.resize != "stretch" or requires_fixed_input_size(init_config):
        return False
    if "resize" in flags or flags.get("keep_classes"):
        return False
    # Stretching turns a rotated rectangle into a parallelogram, and leaves no scale for tiles.
    return flags.get("task") == "obb" or bool(flags.get("min_scale"))


def _find_replanned_options(
    init_checkpoint: Checkpoint, config: Config, defaults: Mapping[str, Any], class_names: Sequence[str]
) -> set[str]:
    """Return the inherited options that the plan chooses again: those that were planned or left at their defaults.

    A detector's own options are excluded, since they describe the network whose weights are reused.
    """
    options = {
        name
        for name in SHARED_OPTIONS
        if init_checkpoint.is_published or name in init_checkpoint.chosen or getattr(config, name) == defaults[name]
    }
    if has_all_classes(init_checkpoint, class_names):
        options -= CLASS_DEPENDENT_OPTIONS
    if config.keep_classes:  # the kept classes were learned at this scale
        options -= INPUT_OPTIONS
    if requires_fixed_input_size(config):  # its position embeddings fit no other input size
        options -= INPUT_OPTIONS
    return options


def _apply_resume_flags(request: ConfigRequest, stored_config: Config) -> Config:
    """Apply the flags that may change on resume. Raise UserError if another flag or a YAML file's option differs."""
    stored_options = asdict(stored_config)
    if request.recipe is None or request.recipe in list_recipes():
        # A built-in recipe may have changed since the run started, so it is not compared.
        requested_options = merge_options(None, request.flags)
        if not request.has_default_recipe and request.options.items() - stored_options.items():
            log.info(f"The resumed run keeps its stored options where they differ from the recipe {request.recipe}.")
    else:
        requested_options = merge_options(request.recipe, request.flags)

    conflicts = [
        f"{name} was {stored_options.get(name)}, and is now {value}"
        for name, value in requested_options.items()
        if value != stored_options.get(name)
        and name not in MAY_CHANGE_ON_RESUME
        and (name, value) != ("grid_stride", 0)  # 0 leaves the choice to the plan
    ]
    if conflicts:
        raise UserError(
            f"Cannot resume with different options: {'; '.join(conflicts)}. Restore the stored values, or start a "
            "new run with another --out (and --init, to start from this run's weights)."
        )
    overrides = {name: getattr(Config, name) for name in MACHINE_OPTIONS}
    overrides |= {name: value for name, value in requested_options.items() if name in MAY_CHANGE_ON_RESUME}
    return make_config(stored_options, overrides)
