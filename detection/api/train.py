"""`detection.train`: from a dataset path to a finished run."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detection.api.data import DataPaths, list_data_paths, open_dataset
from detection.config import Config, validate_options
from detection.config.recipes import Recipe
from detection.data import Dataset
from detection.data.download import resolve_data_path
from detection.inference.loading import load
from detection.inference.model import Model
from detection.partitions.partitions import Partitions
from detection.training.interruptions import StopRequest, translate_runtime_errors
from detection.training.run_directory import RunDirectory
from detection.utils import distributed
from detection.utils.errors import UserError
from detection.utils.outputs import check_outputs, create_run_directory, lock_directory

# The modules that import torch are imported inside the functions, so that invalid arguments are reported at once.
if TYPE_CHECKING:
    from detection.inference.checkpoint import Checkpoint
    from detection.models.detector import Detector
    from detection.training.batches import Transform
    from detection.training.configuration import ConfigRequest
    from detection.training.history import Callback


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: the run directory, which contains best.pt and report.html.
        history: the losses and metrics of each epoch, as in metrics.jsonl.
        scores: the validation metrics of the best epoch, as in summary.json.
        config: all options, including those that the plan chose.
        partitions: the names of the partitions of the run's split.
        is_main: whether this is rank 0. It is true without torchrun or srun.
        model: the model of the best epoch, as `detection.load` returns it.
    """

    folder: Path
    history: list[dict[str, Any]] = field(repr=False)
    scores: dict[str, Any] = field(repr=False)
    config: Config = field(repr=False)
    partitions: tuple[str, ...] = field(repr=False)
    is_main: bool = field(repr=False)
    # A custom detector is kept, since a later run may register another one under the same name.
    _detector: type[Detector] | Detector | None = field(repr=False)

    @cached_property
    def model(self) -> Model:
        return load(self.folder, self.config.device, model=self._detector)


def train(
    data: DataPaths,
    config: Recipe = None,
    out: str | PathLike[str] | None = None,
    model: str | type[Detector] | Detector | None = None,
    transform: Transform | None = None,
    callbacks: Iterable[Callback] = (),
    *,
    resume: bool = False,
    format: str | None = None,
    stop: StopRequest | None = None,
    **options: Any,
) -> Run:
    """Train a detector, and select its best epoch and score threshold on the validation images.

    Args:
        data: a dataset directory or annotation file, or a list of them to merge by class name.
        config: a recipe name, a YAML file or a dict of options. The default is "accurate" on a CUDA GPU, and
            otherwise "fast".
        out: the run directory, which must not contain another run. The default is the first unused runs/DATA-N.
        model: a custom Detector, as a subclass, an instance (which is copied) or its registered name.
        transform: a function `(image, boxes, labels, rng) -> (image, boxes, labels)`. It receives each training image
            as an RGB uint8 array with xyxy boxes in its pixels, before the built-in augmentation.
        callbacks: functions that are called with each epoch's record.
        resume: resume the run in `out`, or start it if there is none. Pass `model` and `transform` again.
        format: the annotation format to read, if the directory contains more than one.
        stop: setting its `signal` attribute makes the run save and raise `Stopped`.
        **options: any key of a YAML recipe, such as `time_limit=600`, `epochs=30` or `init="runs/a"`.

    Returns:
        A `Run`, with `folder`, `history`, `scores` and `model`.

    Raises:
        UserError: if the dataset or an option is invalid. The message says what to change.

    Example:
        run = detection.train("my-export", time_limit=600)
        print(run.scores["coco_ap"], run.model.predict("image.jpg").names)
    """
    start_time = time.monotonic()
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if resume and not out:
        raise UserError("--resume requires --out, the directory of the run to resume.")
    for function in callbacks if transform is None else [transform, *callbacks]:
        if not callable(function):
            raise UserError(f"transform and each of the callbacks must be a function, but one is {function!r}.")
    if model is not None:
        from detection.models.detector import resolve_arch

        options["arch"] = resolve_arch(model)
    options = validate_options(options, "options")
    output_directory = RunDirectory(Path(out)) if out else None

    with translate_runtime_errors(), distributed.join_process_group(), ExitStack() as exit_stack:
        if output_directory:
            distributed.run_on_main_process(lambda: _check_run_directory(output_directory, data, resume))
        download_start_time = time.monotonic()
        distributed.run_on_main_process(lambda: [resolve_data_path(path) for path in list_data_paths(data)])
        start_time += time.monotonic() - download_start_time  # downloads do not count toward the time limit

        from detection.training.configuration import ConfigRequest
        from detection.training.trainer import Trainer

        request = ConfigRequest(config, options)
        partitions, checkpoint, run_directory = distributed.run_on_main_process(
            lambda: _prepare_job(data, format, request, output_directory, resume, transform is not None, exit_stack)
        )
        Trainer(partitions, checkpoint, run_directory, start_time, stop or StopRequest(), transform, callbacks).run()
        return Run(
            folder=run_directory.path,
            history=distributed.run_on_main_process(run_directory.read_history),
            scores=distributed.run_on_main_process(run_directory.read_summary),
            config=checkpoint.config,
            partitions=tuple(checkpoint.split.partitions),
            is_main=distributed.is_main_process(),
            _detector=None if isinstance(model, str) else model,
        )


def open_training_dataset(data: DataPaths, format: str | None, config: Config) -> Dataset:
    """Read `data` with the EXIF mode and the class mapping of `config`."""
    return open_dataset(data, format=format, exif=config.exif, map_classes=config.map_classes, task=config.task)


def create_partitions(dataset: Dataset, request: ConfigRequest) -> Partitions:
    """Split `dataset` for a new run. No image that the --init model was trained on is used for validation."""
    config = request.config
    return Partitions.from_dataset(
        dataset,
        config.split,
        seed=config.seed,
        group_by=config.group_by,
        seen=request.init_training_images,
        labels_corrected=config.labels_corrected,
    ).require_trainable()


def create_default_run_directory(data: DataPaths, dataset: Dataset) -> RunDirectory:
    """Create the first unused runs/DATA-N."""
    paths = list_data_paths(data)
    return RunDirectory(create_run_directory(Path(paths[0]).resolve().stem, [*paths, dataset.root]))


def _check_run_directory(run_directory: RunDirectory, data: DataPaths, resume: bool) -> None:
    check_outputs(list_data_paths(data), directory=run_directory.path)
    run_directory.require_available(resume)


def _prepare_job(
    data: DataPaths,
    format: str | None,
    request: ConfigRequest,
    run_directory: RunDirectory | None,
    resume: bool,
    has_transform: bool,
    exit_stack: ExitStack,
) -> tuple[Partitions, Checkpoint, RunDirectory]:
    """Return the inputs of the `Trainer`, with the run directory locked until `exit_stack` closes."""
    from detection.training.start import create_initial_checkpoint, load_resume_checkpoint, require_no_earlier_result

    if run_directory and resume:
        if run_directory.last_path.exists():
            exit_stack.enter_context(lock_directory(run_directory.path))
            checkpoint = load_resume_checkpoint(run_directory, request, has_transform)
            config = checkpoint.config
            dataset = open_training_dataset(data, format, config)
            partitions = Partitions.restore(dataset, checkpoint.split, checkpoint.data, group_by=config.group_by)
            return partitions.require_trainable(), checkpoint, run_directory
        if request.has_default_recipe and run_directory.config_path.exists():  # killed before its first save
            request = request.replace_recipe(run_directory.config_path)

    dataset = open_training_dataset(data, format, request.config)
    partitions = create_partitions(dataset, request)
    checkpoint = create_initial_checkpoint(partitions, request, has_transform)
    # The directory is created last, so that invalid data or a failed download leaves none behind.
    run_directory = run_directory or create_default_run_directory(data, dataset)
    exit_stack.enter_context(lock_directory(run_directory.path))
    # Another job may have written to the directory since the first check.
    run_directory.require_available(resume and not run_directory.last_path.exists())
    require_no_earlier_result(run_directory, partitions)
    return partitions, checkpoint, run_directory
