"""--mlflow with a SQLite store, --wandb in offline mode, and trackers that fail."""

import json
import os
import signal
import threading
from unittest import mock

import pytest

import detection
from detection.config import make_config, recipes
from detection.training.experiment_trackers import logger
from detection.training.experiment_trackers.logger import TrackerLogger
from detection.training.interruptions import StopRequest
from detection.training.run_directory import RunDirectory
from detection.utils.errors import Stopped, UserError

pytestmark = pytest.mark.slow
UPLOADED_NAMES = ["best.pt", "config.yaml", "report.html", "summary.json"]


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    """Keep both libraries off the network and their files in `tmp_path`, whatever the developer has configured."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    environment |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        **{f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")},
    }
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, environment, clear=True):
        yield


@pytest.fixture
def run_directory(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    directory.path.mkdir()
    for name in UPLOADED_NAMES:
        (directory.path / name).touch()
    directory.write_summary({"coco_ap": 0.5})
    return directory


@pytest.fixture
def mock_client(monkeypatch):
    client = mock.Mock()
    client.start_run.return_value = "id"
    monkeypatch.setattr(logger, "create_tracker_client", lambda name: client)
    return client


def read_wandb_records(run_path):
    """Return the bytes of each job's offline log, in which keys and values are plain strings."""
    return [path.read_bytes() for path in sorted(run_path.glob("wandb/offline-run-*/run-*.wandb"))]


def test_a_resumed_job_continues_the_same_run_in_both_trackers(shapes, minimal_options, tmp_path, monkeypatch):
    import mlflow
    import wandb

    monkeypatch.setattr(logger, "STOP_TIMEOUT_SECONDS", 120)  # creating the store is slow on a busy machine
    stop = StopRequest()

    def request_stop(record):
        stop.signal = signal.SIGTERM

    run_path = tmp_path / "run"
    options = minimal_options | {"epochs": 2, "out": run_path, "mlflow": True, "wandb": True}
    client = mlflow.MlflowClient()
    try:
        with pytest.raises(Stopped):
            detection.train(shapes, stop=stop, callbacks=[request_stop], **options)
        experiment_ids = [client.get_experiment_by_name("stratadet").experiment_id]
        assert [run.info.status for run in client.search_runs(experiment_ids)] == ["KILLED"]
        detection.train(shapes, resume=True, **options | {"save_every": 60})
    finally:
        wandb.teardown()

    directory = RunDirectory(run_path)
    (run,) = client.search_runs(experiment_ids)
    assert run.info.status == "FINISHED"
    assert run.data.params["epochs"] == "2"
    assert run.data.tags["mlflow.note.content"] == "\n\n".join(detection.load(run_path).checkpoint.plan)
    assert run.data.metrics["best/coco_ap"] == directory.read_summary()["coco_ap"]
    losses = [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss")]
    assert losses == [(record["epoch"], record["loss"]) for record in directory.read_history()]
    assert sorted(artifact.path for artifact in client.list_artifacts(run.info.run_id)) == UPLOADED_NAMES

    run_id = json.loads((run_path / "wandb.json").read_text())["run_id"]
    assert [path.name for path in run_path.glob("wandb/offline-run-*/*.wandb")] == [f"run-{run_id}.wandb"] * 2
    first_job, second_job = read_wandb_records(run_path)
    assert b"best_metric" in first_job
    assert all(b"det_err" in job for job in (first_job, second_job))
    assert all(name.encode() in second_job for name in [*UPLOADED_NAMES, "best/coco_ap"])

    # A run that was deleted from the store is logged again in full.
    client.delete_run(run.info.run_id)
    with TrackerLogger("mlflow", directory, {}, [], directory.read_history()):
        pass
    (new_run,) = client.search_runs(experiment_ids)
    assert len(client.get_metric_history(new_run.info.run_id, "loss")) == 2


def test_an_unreachable_server_gives_a_warning(run_directory, unreachable_url, capsys):
    os.environ["MLFLOW_TRACKING_URI"] = unreachable_url
    with TrackerLogger("mlflow", run_directory, {}, [], []) as tracker:
        tracker.log_record({"epoch": 1, "loss": 1.0})
    assert "the log of --mlflow is incomplete (MlflowException" in capsys.readouterr().err


def test_epochs_are_sent_once_after_an_outage(run_directory, mock_client):
    has_failed = threading.Event()
    logged_epochs = []

    def log_epoch(epoch, metrics):
        if epoch == 2 and not has_failed.is_set():
            has_failed.set()
            raise ConnectionError
        logged_epochs.append((epoch, metrics))

    mock_client.log_epoch = log_epoch
    with TrackerLogger("mlflow", run_directory, {}, [], [{"epoch": 1, "loss": 3, "clf_err": None}]) as tracker:
        tracker.log_record({"epoch": 2, "loss": 2})
        assert has_failed.wait(30)
        tracker.log_record({"epoch": 3, "loss": 1})
    assert logged_epochs == [(1, {"loss": 3}), (2, {"loss": 2}), (3, {"loss": 1})]
    mock_client.end_run.assert_called_once_with("finished")


def test_a_tracker_that_hangs_delays_only_the_end_of_the_job(run_directory, mock_client, monkeypatch, capsys):
    monkeypatch.setattr(logger, "FINISH_TIMEOUT_SECONDS", 0.01)
    is_released = threading.Event()
    mock_client.log_epoch = lambda epoch, metrics: is_released.wait(30)
    with TrackerLogger("wandb", run_directory, {}, [], []) as tracker:
        tracker.log_record({"epoch": 1, "loss": 1})
    assert "no response within 0.01 s" in capsys.readouterr().err
    is_released.set()
    tracker.thread.join()


def test_an_error_in_training_marks_the_run_as_failed(run_directory, mock_client):
    with pytest.raises(ZeroDivisionError), TrackerLogger("wandb", run_directory, {}, [], []):
        raise ZeroDivisionError
    mock_client.end_run.assert_called_once_with("failed")
    mock_client.log_results.assert_not_called()


@pytest.mark.parametrize("name", logger.TRACKER_NAMES)
def test_a_missing_library_is_reported_before_training(name, monkeypatch):
    monkeypatch.setattr(recipes, "find_spec", lambda module: None)
    with pytest.raises(UserError, match=f"--{name} requires .* pip install {name}"):
        make_config("demo", {name: True})
