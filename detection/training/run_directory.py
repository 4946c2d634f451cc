"""The directory that contains a run's outputs. Only the main process writes to it."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from detection import __version__
from detection.config import Config
from detection.utils.errors import UserError
from detection.utils.files import check_format_version, open_atomic, read_json, read_text, write_json

if TYPE_CHECKING:
    from detection.partitions.manifest import Manifest

FORMAT_VERSION = 2
# A dry run writes these two, and the run may then use the same directory.
SAMPLES_NAME = "samples.jpg"
LR_PLOT_NAME = "lr.png"
RECORDED_PACKAGES = ("torch", "torchvision", "timm", "numpy")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best_path = path / "best.pt"
        self.last_path = path / "last.pt"
        self.initial_path = path / "initial.pt"  # the starting weights, until best.pt is compared with them exactly
        self.config_path = path / "config.yaml"
        self.split_path = path / "split.json"
        self.jobs_path = path / "jobs.jsonl"
        self.metrics_path = path / "metrics.jsonl"
        self.timings_path = path / "timings.jsonl"
        self.summary_path = path / "summary.json"
        self.report_path = path / "report.html"
        self.tensorboard_path = path / "tensorboard"
        self.requeue_path = path / "requeue"  # exists if a stopped job should be submitted again

    def require_available(self, resume: bool) -> None:
        """Raise UserError unless the directory is missing or empty, or contains a run and `resume` is true."""
        was_killed_before_saving = self.jobs_path.exists() and not self.summary_path.exists()
        if resume and (self.last_path.exists() or was_killed_before_saving):
            return
        if not self.path.exists():
            return
        entry_names = {entry.name for entry in self.path.glob("[!.]*")}
        if self.path.is_file() or entry_names - {SAMPLES_NAME, LR_PLOT_NAME}:
            resume_hint = ", or --resume to resume that run" if self.last_path.exists() else ""
            raise UserError(
                f"{self.path} exists and is not an empty directory, and a run never overwrites files. "
                f"Pass another --out{resume_hint}."
            )

    def record_job(self, config: Config, split: Manifest, data_fingerprint: dict[str, str], hardware: str) -> None:
        """Append this job to jobs.jsonl, write config.yaml and split.json, and clear the requeue marker."""
        job = {
            "format_version": FORMAT_VERSION,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": sys.orig_argv,
            "versions": {"stratadet": __version__} | {name: version(name) for name in RECORDED_PACKAGES},
            "hardware": hardware,
            "seed": config.seed,
            "data": data_fingerprint,
        }
        earlier_jobs = self.jobs_path.read_bytes() if self.jobs_path.exists() else b""
        _write_atomically(self.jobs_path, earlier_jobs + _encode_json_lines([job]))
        _write_atomically(
            self.config_path, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True).encode()
        )
        split.write(self.split_path)
        self.requeue_path.unlink(missing_ok=True)

    def write_history(self, records: Sequence[dict[str, Any]], timings: Sequence[dict[str, Any]]) -> None:
        """Rewrite metrics.jsonl and timings.jsonl. Appending would duplicate an epoch that a resumed job repeats."""
        _write_atomically(self.metrics_path, _encode_json_lines(records))
        _write_atomically(self.timings_path, _encode_json_lines(timings))

    def read_options(self) -> dict[str, Any]:
        """Read config.yaml without validation, so that the options of an unregistered detector are accepted."""
        options = yaml.safe_load(read_text(self.config_path))
        return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}

    def read_history(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics_path.read_bytes().splitlines()]

    def read_summary(self) -> dict[str, Any]:
        summary = read_json(self.summary_path, dict[str, Any], "a run's summary")
        check_format_version(self.summary_path, summary.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary_path, {"format_version": FORMAT_VERSION, **summary})


def _write_atomically(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def _encode_json_lines(records: Sequence[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()
