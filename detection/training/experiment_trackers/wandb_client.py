"""Logging to Weights & Biases, with the account, project and mode that its environment variables select."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import wandb

from detection.training.experiment_trackers.client import DEFAULT_PROJECT, JobStatus, RunDescription

EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}
LOGIN_TIMEOUT_SECONDS = 1  # of the prompt for a missing API key, which would interrupt the progress bar
UPLOAD_TIMEOUT_SECONDS = 100  # without it, W&B blocks the interpreter's exit until its server is reachable


class WandbTrackerClient:
    """A `TrackerClient` that creates a run of its own, so the caller may have another."""

    run: wandb.Run

    def start_run(self, run_id: str | None, description: RunDescription) -> str:
        self.run = wandb.init(
            id=run_id,
            resume="allow" if run_id else None,
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            name=os.environ.get("WANDB_NAME") or description.directory.name,
            dir=os.environ.get("WANDB_DIR") or description.directory,
            config=dict(description.options),
            allow_val_change=True,
            notes="\n\n".join(description.plan) or None,
            settings=wandb.Settings(
                console="off", login_timeout=LOGIN_TIMEOUT_SECONDS, finish_timeout=UPLOAD_TIMEOUT_SECONDS
            ),
        )
        # W&B drops a step that is lower than the last one, and a resumed job may repeat an epoch.
        self.run.define_metric("*", step_metric="epoch")
        return self.run.id

    def log_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self.run.log({"epoch": epoch, **metrics})

    def log_results(self, metrics: Mapping[str, float], paths: Sequence[Path]) -> None:
        self.run.summary.update(dict(metrics))
        artifact = wandb.Artifact(f"run-{self.run.id}-model", type="model")
        for path in paths:
            artifact.add_file(str(path))
        self.run.log_artifact(artifact, aliases=["best"])

    def end_run(self, status: JobStatus) -> None:
        self.run.finish(exit_code=EXIT_CODES[status])
