import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from detection.utils.errors import UserError
from detection.utils.outputs import FILE_SIGNATURES, check_outputs, create_run_directory, lock_directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("output_type", FILE_SIGNATURES)
def test_unrelated_file_is_never_overwritten(output_type):
    Image.new("RGB", (8, 8)).save("image.jpg")
    Path("truth.json").write_text('{"images": [], "annotations": [{"image_id": 1}]}')
    Path("results.json").write_text('[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]')
    Path("page.html").write_text("<!DOCTYPE html><p>mine")
    Path("groups.csv").write_text("image,group\n", "utf-8-sig")
    for path in list(Path().iterdir()):
        with pytest.raises(UserError, match="not an earlier output"):
            check_outputs(**{output_type: path})
    Path("empty").touch()
    check_outputs(**{output_type: "empty"})


def test_input_is_recognized_through_links():
    Path("data").mkdir()
    Path("predictions.json").write_text("[]")
    Path("link.json").symlink_to("predictions.json")
    Path("data_link").symlink_to("data")
    check_outputs(["data"], predictions="predictions.json")
    with pytest.raises(UserError, match="also an input"):
        check_outputs(["link.json"], predictions="data/../predictions.json")
    with pytest.raises(UserError, match="inside the dataset"):
        check_outputs(["data"], predictions="data_link/new/predictions.json")


def test_reserved_run_names_are_rejected_before_they_exist():
    Path("run").mkdir()
    Path("run/jobs.jsonl").touch()
    check_outputs(metrics="run/test.json", report="report.html")
    for name in ("summary.json", "last.pt", "report.html"):
        with pytest.raises(UserError, match="part of the run"):
            check_outputs(report=f"run/{name}")


def test_unwritable_paths_are_rejected():
    Path("file").touch()
    os.mkfifo("pipe")
    for outputs, message in (
        ({"metrics": "."}, "is a directory"),
        ({"metrics": "pipe"}, "or a pipe"),
        ({"metrics": "file/a.json"}, "cannot be written"),
        ({"metrics": "n" * 300}, "cannot be written"),
        ({"drawings": "file"}, "is a file"),
        ({"metrics": "a", "curve": "./a"}, "two outputs"),
    ):
        with pytest.raises(UserError, match=message):
            check_outputs(**outputs)


def test_concurrent_runs_get_distinct_directories():
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(create_run_directory, ["a"] * 20)) == {Path(f"runs/a-{n + 1}") for n in range(20)}


LOCKING_SCRIPT = """
import errno, fcntl, pathlib, sys
from detection.utils.outputs import lock_directory
def raise_unsupported(*_): raise OSError(errno.ENOSYS, "Function not implemented")
if sys.argv[1] == "False": fcntl.lockf = raise_unsupported
with lock_directory(pathlib.Path("run")): print(flush=True); input()
"""


def raise_unsupported(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.slow
@pytest.mark.parametrize("has_locks", [True, False])
def test_directory_lock_is_held_until_the_process_is_killed(has_locks, monkeypatch):
    if not has_locks:
        monkeypatch.setattr("fcntl.lockf", raise_unsupported)
    command = [sys.executable, "-c", LOCKING_SCRIPT, str(has_locks)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(UserError, match="Another job"), lock_directory(Path("run")):
            pass
        process.kill()
    for _ in range(2):
        Path("run/.last.pt.0.partial").touch()
        with lock_directory(Path("run")):
            assert not list(Path("run").glob(".*.partial"))


def test_requeued_job_acquires_the_fallback_lock_of_another_node(monkeypatch):
    monkeypatch.setattr("fcntl.lockf", raise_unsupported)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Path(".owner0").write_text("another-node 1 7 0")
    with pytest.raises(UserError, match=r"delete \.owner0"), lock_directory(Path()):
        pass
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with lock_directory(Path()):
        monkeypatch.setenv("SLURM_JOB_ID", "8")
        with (
            pytest.raises(UserError, match=r"delete \.owner1"),
            lock_directory(Path()),
        ):  # deleting .owner0 would admit a second job
            pass


def test_locked_directory_is_rejected_on_windows(monkeypatch):
    def raise_locked(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=raise_locked, LK_NBLCK=2))
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="Another job"), lock_directory(Path()):
        pass
