"""The `train` flags that replace training: --download-only, --show-samples, --check-setup and --find-lr."""

import os
from pathlib import Path
from typing import Any

from detection.api.data import DataPaths, list_data_paths
from detection.api.train import create_default_run_directory, create_partitions, open_training_dataset
from detection.config.recipes import format_flag
from detection.training.interruptions import translate_runtime_errors
from detection.training.run_directory import LR_PLOT_NAME, SAMPLES_NAME, RunDirectory
from detection.utils import distributed
from detection.utils.errors import UserError
from detection.utils.log import log
from detection.utils.outputs import check_outputs


def run_preflight_checks(
    data: DataPaths,
    format: str | None,
    checks: set[str],
    recipe: str | None,
    output_directory: Path | None,
    options: dict[str, Any],
) -> None:
    """Plan a run and build its model, and then run `checks` (flag names with underscores) instead of training."""
    from detection.models.backbones import build_backbone
    from detection.runtime.device import DeviceContext
    from detection.training.autoconfig.planner import log_plan
    from detection.training.configuration import ConfigRequest
    from detection.training.lr_search import find_lr
    from detection.training.setup_check import fit_one_batch, save_samples
    from detection.training.start import build_initial_model

    if int(distributed.get_launcher_environment(dict(os.environ)).get("WORLD_SIZE", 1)) > 1:
        raise UserError(f"{format_flag(min(checks), True)} runs in one process. Start it without torchrun or srun.")
    if output_directory:
        RunDirectory(output_directory).require_available(resume=False)
        for name in (SAMPLES_NAME, LR_PLOT_NAME):
            check_outputs(list_data_paths(data), image=output_directory / name)
    request = ConfigRequest(recipe, options)
    dataset = open_training_dataset(data, format, request.config)
    partitions = create_partitions(dataset, request)
    with translate_runtime_errors():
        model, plan = build_initial_model(partitions, request)
        log_plan(plan.reasons)
        if "download_only" in checks:
            if "pretrained" in plan.chosen and plan.config.pretrained:
                # With another split, or in a cross-validation, a COCO image can select the ImageNet backbone instead.
                build_backbone(plan.config.backbone, plan.config, pretrained=True)
            log.info("The dataset and the weights are available offline.")
        if checks & {"show_samples", "find_lr"}:
            output_directory = output_directory or create_default_run_directory(data, dataset).path
        if output_directory and "show_samples" in checks:
            save_samples(partitions.train, model.config, output_directory / SAMPLES_NAME)
            log.info(f"Saved {output_directory / SAMPLES_NAME}")
        with DeviceContext.from_config(model.config).activate():
            if "check_setup" in checks:
                fit_one_batch(partitions.train, model)
            if output_directory and "find_lr" in checks:
                plot_path = output_directory / LR_PLOT_NAME
                suggested_lr = find_lr(partitions.train, model, plot_path)
                log.info(f"Try --lr {suggested_lr:g}. Saved {plot_path}")
