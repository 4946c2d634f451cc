"""The checkpoint that a job starts from: a newly planned and built model, or the last.pt of an earlier job."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from detection.config import Config
from detection.config.detectors import StrataConfig
from detection.config.options import DEFAULT_ARCH
from detection.config.recipes import format_flag
from detection.data.classes import align_class_spellings, describe_shared_classes, format_class_list, match_classes
from detection.inference.checkpoint import Checkpoint
from detection.inference.checkpoint_paths import BUNDLED_PATH
from detection.inference.scale_search import ImageSides
from detection.models.detector import Detector, build_detector, get_registered_detector
from detection.models.planning import Plan, get_training_objects
from detection.models.strata.multi_network import transfer_weights
from detection.partitions.partitions import Partitions
from detection.runtime.device import DeviceContext
from detection.training.autoconfig.optimization import plan_new_shape_head
from detection.training.autoconfig.planner import create_plan, finalize_plan, log_plan
from detection.training.configuration import ConfigRequest, list_inherited_planned_options, resolve_config
from detection.training.kept_classes import (
    fit_kept_networks,
    get_kept_thresholds,
    list_model_classes,
    plan_kept_classes,
    warn_about_reinitialized_classes,
    warn_about_unlabeled_classes,
)
from detection.training.run_directory import RunDirectory
from detection.utils.errors import UserError
from detection.utils.log import log


def build_initial_model(partitions: Partitions, request: ConfigRequest) -> tuple[Detector, Plan]:
    """Plan the run and build the model to train. Its config includes the plan's choices."""
    training = partitions.train
    class_names = training.class_names
    objects, _ = get_training_objects(training)
    if not len(objects):
        raise UserError(f"The training partition of {training.root} contains no objects. Annotate some of its images.")
    config, fixed_options = resolve_config(request, class_names)
    init_checkpoint = request.init_checkpoint
    init_model = init_checkpoint.build_model() if init_checkpoint else None
    device_context = DeviceContext.from_config(config)
    plan = create_plan(partitions, config, fixed_options, init_checkpoint, device_context)
    if init_model and config.keep_classes:
        plan_kept_classes(plan, init_model.config)
        warn_about_unlabeled_classes(training, init_model.class_names)
    initial_task = init_model.config.task if init_model else "box"
    if config.task not in ("box", initial_task):
        plan_new_shape_head(plan)

    config = plan.config
    if init_model:
        _require_same_structure(config, init_model.config)
    fitted = get_registered_detector(config.arch).fit(training, config, init_model)
    model_class_names, _ = list_model_classes(training, config, init_checkpoint)
    if init_model and config.keep_classes:
        fitted = fit_kept_networks(training, model_class_names, init_model)
    source_model = init_model
    if init_model:
        _log_class_transfer(config, class_names, init_model.class_names)
    elif isinstance(config, StrataConfig) and config.pretrained:
        source_model = Checkpoint.load(BUNDLED_PATH).build_model()
    try:
        model = build_detector(config, model_class_names, fitted, config.starts_pretrained and not source_model)
    except UserError:
        log_plan(plan.reasons)  # it explains why the run needed a download that failed
        raise
    if source_model:
        transfer_weights(model, source_model)
    if init_model:
        warn_about_reinitialized_classes(model, init_model)
    finalize_plan(plan, model, partitions.val, device_context)
    model.config = plan.config
    return model, plan


def create_initial_checkpoint(
    partitions: Partitions, request: ConfigRequest, has_transform: bool = False
) -> Checkpoint:
    """Return the checkpoint of a new run before its first step. `has_transform` says whether the user passed one."""
    if has_transform and getattr(request.config, "cache_features", False):
        raise UserError(
            "cache_features=True computes each image's features once, so the transform would not be used. "
            "Remove either argument."
        )
    model, plan = build_initial_model(partitions, request)
    training = partitions.train
    init_checkpoint = request.init_checkpoint
    training_images = partitions.identify_training_images(request.init_training_images, model.config.group_by)
    shared_classes = match_classes(training.class_names, init_checkpoint.class_names if init_checkpoint else ())
    class_names, class_ids = list_model_classes(training, model.config, init_checkpoint)
    inherited_options = [name for name in list_inherited_planned_options(request) if name not in plan.chosen]
    return Checkpoint(
        config=model.config,
        class_names=class_names,
        class_ids=class_ids,
        split=partitions.split,
        trained_on=torch.from_numpy(training_images.signatures),
        trained_on_groups=torch.from_numpy(training_images.groups),
        trained_on_hashes=torch.from_numpy(training_images.hashes),
        data=partitions.fingerprint,
        weights=model.state_dict(),
        fitted=model.fitted,
        chosen=plan.chosen + inherited_options,
        plan=plan.reasons,
        scaling=training.scaling,
        image_sides=ImageSides.from_sizes(training.sizes, partitions.val.sizes),
        has_transform=has_transform,
        shared_class_count=len(shared_classes),
        kept_thresholds=get_kept_thresholds(model, init_checkpoint),
        saw_coco=init_checkpoint.saw_coco if init_checkpoint else model.config.starts_from_coco,
    )


def load_resume_checkpoint(
    run_directory: RunDirectory, request: ConfigRequest, has_transform: bool = False
) -> Checkpoint:
    """Load the run's last.pt, with the options that this job is allowed to change."""
    checkpoint = Checkpoint.load(run_directory.last_path)
    if checkpoint.has_transform and not has_transform:
        raise UserError("The run was started with a transform. Pass the same one to detection.train to resume it.")
    if has_transform and not checkpoint.has_transform:
        raise UserError("The run was started without a transform. Remove the transform argument to resume it.")
    return replace(checkpoint, config=resolve_config(request, stored_config=checkpoint.config).config)


def require_no_earlier_result(run_directory: RunDirectory, partitions: Partitions) -> None:
    """Raise UserError if best.pt exists, unless this run wrote it and was killed before it first saved last.pt."""
    best_path = run_directory.best_path
    if not best_path.exists():
        return
    checkpoint = Checkpoint.load(best_path)
    if checkpoint.epoch > 1 or checkpoint.data != partitions.fingerprint:
        raise UserError(
            f"{run_directory.path} contains a best.pt but no last.pt to resume from, and a run never overwrites "
            f"results. Pass another --out, and --init {best_path} to start from those weights."
        )


def _require_same_structure(config: Config, init_config: Config) -> None:
    """Raise UserError if the network of `config` cannot take the weights of the --init model."""
    for name in ("arch", *get_registered_detector(config.arch).STRUCTURE):
        value = getattr(config, name)
        init_value = getattr(init_config, name)
        # The frozen networks of --keep-classes have this run's structure, so none of its layers may be new.
        adds_pyramid_level = name == "finest_stride" and value < init_value and not config.keep_classes
        if value != init_value and not adds_pyramid_level:
            raise UserError(
                f"--init {config.init} has {name}={init_value}, but this run has {name}={value}. "
                f"Pass {format_flag(name, init_value)}, or remove --config and --arch."
            )


def _log_class_transfer(config: Config, class_names: Sequence[str], init_class_names: Sequence[str]) -> None:
    """Log which classes keep their outputs from the --init model, and warn about those that are dropped."""
    init_path = config.init
    aligned_names = align_class_spellings(class_names, init_class_names)
    log.info(f"{init_path} has {describe_shared_classes(class_names, init_class_names, aligned_names)}.")
    shared_labels = set(match_classes(class_names, init_class_names).values())
    other_names = [name for label, name in enumerate(init_class_names) if label not in shared_labels]
    if other_names and config.keep_classes:
        log.info(f"Classes of {init_path} that are kept, and are not validated: {format_class_list(other_names)}")
    elif other_names:
        hint = " Pass --keep-classes to keep them." if config.arch == DEFAULT_ARCH else ""
        log.warning(
            f"{len(other_names)} of the {len(init_class_names)} classes of {init_path} are not in the dataset, and "
            f"are dropped: the new model will not detect {format_class_list(other_names)}.{hint}"
        )
