"""Logging to MLflow, at the store and the experiment that its environment variables select."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from detection.training.experiment_trackers.client import DEFAULT_PROJECT, JobStatus, RunDescription

RUN_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MlflowTrackerClient:
    """A `TrackerClient` that leaves MLflow's active run alone, so the caller may have its own."""

    def __init__(self) -> None:
        self.run_id = ""
        # By default MLflow retries a request for minutes. Failed requests are repeated after the next epoch anyway.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")

    @cached_property
    def client(self) -> mlflow.MlflowClient:
        """The connection, which is opened on first use because that can fail."""
        return mlflow.MlflowClient()

    def start_run(self, run_id: str | None, description: RunDescription) -> str:
        run = self._find_run(self.run_id or run_id)
        if run is None:
            run = self.client.create_run(self._get_experiment_id(), run_name=description.directory.name)
        self.run_id = run.info.run_id
        self.client.update_run(self.run_id, status="RUNNING")
        # Parameters are immutable, so an option that changes on resume keeps its first value.
        parameters = [
            Param(key, str(value)) for key, value in description.options.items() if key not in run.data.params
        ]
        tags = [RunTag("run_directory", str(description.directory))]
        if description.plan:
            tags.append(RunTag("mlflow.note.content", "\n\n".join(description.plan)))
        self.client.log_batch(self.run_id, params=parameters, tags=tags, synchronous=True)
        return self.run_id

    def log_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        timestamp_ms = int(1000 * time.time())
        entries = [Metric(key, value, timestamp_ms, epoch) for key, value in metrics.items()]
        self.client.log_batch(self.run_id, metrics=entries, synchronous=True)

    def log_results(self, metrics: Mapping[str, float], paths: Sequence[Path]) -> None:
        self.log_epoch(0, metrics)
        for path in paths:
            self.client.log_artifact(self.run_id, str(path))

    def end_run(self, status: JobStatus) -> None:
        self.client.set_terminated(self.run_id, RUN_STATUSES[status])

    def _find_run(self, run_id: str | None) -> Run | None:
        """Return the run, or None if it was deleted or belongs to another store."""
        if not run_id:
            return None
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _get_experiment_id(self) -> str:
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if experiment_id:
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self.client.create_experiment(name)
