"""The callbacks that log a run to TensorBoard and to experiment trackers."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from detection.inference.checkpoint import Checkpoint
from detection.training.experiment_trackers.logger import TRACKER_NAMES, TrackerLogger
from detection.training.history import Callback, EpochRecord
from detection.training.run_directory import RunDirectory


@contextmanager
def open_loggers(
    checkpoint: Checkpoint, run_directory: RunDirectory, records: Sequence[EpochRecord]
) -> Generator[list[Callback]]:
    """Yield a callback for each logger that the run's options enable. `records` are those of earlier jobs."""
    options = asdict(checkpoint.config)
    callbacks: list[Callback] = []
    with ExitStack() as exit_stack:
        if options["tensorboard"]:
            logger = open_tensorboard_logger(run_directory.tensorboard_path, len(records))
            callbacks.append(exit_stack.enter_context(logger))
        for name in TRACKER_NAMES:
            if options[name]:
                tracker = TrackerLogger(name, run_directory, options, checkpoint.plan, records)
                callbacks.append(exit_stack.enter_context(tracker).log_record)
        yield callbacks


@contextmanager
def open_tensorboard_logger(log_directory: Path, completed_epochs: int) -> Generator[Callback]:
    """Yield a callback that logs each record. Events that an earlier job logged after `completed_epochs` are purged."""
    from torch.utils.tensorboard import SummaryWriter

    def write_record(record: EpochRecord) -> None:
        for name, value in record.items():
            if name != "epoch" and value is not None:
                writer.add_scalar(name, value, record["epoch"])
        writer.flush()

    with SummaryWriter(str(log_directory), purge_step=completed_epochs + 1) as writer:
        yield write_record
