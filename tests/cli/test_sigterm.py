"""SIGTERM interrupts a command as Ctrl-C does, and a retry removes what SIGKILL left."""

import signal
import subprocess
import sys

import pytest

from detection.cli.process import interrupt_on_sigterm, stop_on_signals
from detection.data.formats import annotation_writers
from detection.utils.errors import Terminated
from detection.utils.outputs import check_outputs

WRITER_SCRIPT = """
import sys
from pathlib import Path
from detection.utils.files import create_staging_directory, open_atomic

with create_staging_directory(Path(sys.argv[1])), open_atomic(Path(sys.argv[2])):
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_terminated_conversion_leaves_no_file(shapes, tmp_path, stratadet, monkeypatch):
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(annotation_writers, "copy_image", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    stratadet("convert", shapes, "--to", "yolo", "--out", tmp_path / "output", status=128 + signal.SIGTERM)
    assert list((tmp_path / "output").iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) == handler


def test_sigterm_before_training_interrupts_once():
    with interrupt_on_sigterm(), stop_on_signals() as stop:
        with pytest.raises(Terminated):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert stop.signal == signal.SIGTERM
        stop.signal = 0  # so that the handlers are restored


@pytest.mark.slow
def test_temporary_files_are_removed_only_after_their_process_ends(tmp_path):
    outputs = {"new_directory": tmp_path / "output", "predictions": tmp_path / "[a].json"}
    command = [sys.executable, "-c", WRITER_SCRIPT, *outputs.values()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        check_outputs(**outputs)
        assert {path.suffix for path in tmp_path.rglob(".*")} >= {".partial", ".unfinished"}
        writer.kill()
    check_outputs(**outputs)
    assert list(tmp_path.rglob("*")) == [tmp_path / "output"]
