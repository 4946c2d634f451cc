"""A background thread that sends a run to one experiment tracker, so that no failure or delay affects training."""

from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from threading import Thread
from types import TracebackType
from typing import Any, Self

import msgspec

from detection.training.experiment_trackers.client import JobStatus, RunDescription, TrackerClient
from detection.training.history import EpochRecord
from detection.training.run_directory import RunDirectory
from detection.utils.errors import Stopped
from detection.utils.files import check_format_version, read_json, write_json
from detection.utils.log import log

TRACKER_NAMES = ("mlflow", "wandb")  # each is an option, a module and an extra
FORMAT_VERSION = 1
FINISH_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 15  # shorter, since a scheduler is about to kill the job
MAX_ERROR_LENGTH = 300


class TrackerState(msgspec.Struct):
    """The content of a run's mlflow.json or wandb.json."""

    run_id: str | None = None
    logged_epochs: int = 0
    format_version: int = FORMAT_VERSION


def create_tracker_client(name: str) -> TrackerClient:
    if name == "mlflow":
        from detection.training.experiment_trackers.mlflow_client import MlflowTrackerClient

        return MlflowTrackerClient()
    from detection.training.experiment_trackers.wandb_client import WandbTrackerClient

    return WandbTrackerClient()


class TrackerLogger:
    """A context manager around one job. Whatever could not be sent is sent again after the next epoch.

    Args:
        name: One of TRACKER_NAMES.
        records: The records of the epochs that earlier jobs completed.
    """

    def __init__(
        self,
        name: str,
        run_directory: RunDirectory,
        options: Mapping[str, Any],
        plan: Sequence[str],
        records: Sequence[EpochRecord],
    ) -> None:
        self.name = name
        self.client = create_tracker_client(name)
        self.run_directory = run_directory
        self.description = RunDescription(run_directory.path.resolve(), options, plan)
        self.state_path = self.description.directory / f"{name}.json"
        self.records = list(records)
        self.initial_epoch_count = len(records)
        self.state: TrackerState | None = None  # None until the tracker's run has started
        self.has_warned = False
        self.requests: SimpleQueue[JobStatus | None] = SimpleQueue()  # None while the job is running
        self.thread = Thread(target=self._process_requests, name=f"{name} logger", daemon=True)

    def __enter__(self) -> Self:
        self.requests.put(None)
        self.thread.start()
        return self

    def log_record(self, record: EpochRecord) -> None:
        self.records.append(record)
        self.requests.put(None)

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        status: JobStatus = "finished"
        if error is not None:
            status = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
        self.requests.put(status)
        timeout = FINISH_TIMEOUT_SECONDS if status == "finished" else STOP_TIMEOUT_SECONDS
        self.thread.join(timeout)
        if self.thread.is_alive():
            self._warn_incomplete(f"no response within {timeout:g} s")

    def _process_requests(self) -> None:
        status = None
        while status is None:
            status = self.requests.get()
            if status is None and not self.requests.empty():
                continue  # the next request covers this one
            try:
                self._send_pending_records()
                if status:
                    self._end_run(status)
            except Exception as error:  # the libraries raise network, database and file errors of many types
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_ERROR_LENGTH]
                if status:
                    self._warn_incomplete(reason)
                elif not self.has_warned:
                    log.warning(f"--{self.name} could not log ({reason}). Training continues, and retries each epoch.")
                    self.has_warned = True

    def _send_pending_records(self) -> None:
        if self.state is None:
            self.state = self._start_run()
        for record in self.records[self.state.logged_epochs :]:
            metrics = _select_numbers(record)
            del metrics["epoch"]
            self.client.log_epoch(record["epoch"], metrics)
            self.state.logged_epochs += 1
            self._write_state(self.state)

    def _start_run(self) -> TrackerState:
        stored_state = TrackerState()
        if self.state_path.exists():
            stored_state = read_json(self.state_path, TrackerState, "an experiment tracker's state")
            check_format_version(self.state_path, stored_state.format_version, FORMAT_VERSION)
        state = TrackerState(self.client.start_run(stored_state.run_id, self.description))
        if state.run_id == stored_state.run_id:
            # A killed job may have logged epochs after its last save, which this job repeats.
            state.logged_epochs = min(stored_state.logged_epochs, self.initial_epoch_count)
        self._write_state(state)
        return state

    def _write_state(self, state: TrackerState) -> None:
        content = {"format_version": FORMAT_VERSION, "run_id": state.run_id, "logged_epochs": state.logged_epochs}
        write_json(self.state_path, content)

    def _end_run(self, status: JobStatus) -> None:
        directory = self.run_directory
        try:
            if status == "finished":
                summary = _select_numbers(directory.read_summary())
                del summary["format_version"]
                paths = [directory.config_path, directory.summary_path, directory.report_path, directory.best_path]
                self.client.log_results({f"best/{key}": value for key, value in summary.items()}, paths)
        finally:
            self.client.end_run(status)

    def _warn_incomplete(self, reason: str) -> None:
        log.warning(
            f"the log of --{self.name} is incomplete ({reason}). The files in {self.run_directory.path} are not "
            "affected. To send the rest, repeat the command with --resume and that directory as --out."
        )


def _select_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: value for key, value in values.items() if isinstance(value, int | float) and not isinstance(value, bool)
    }
