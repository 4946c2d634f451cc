import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pytest

from detection.utils import files
from detection.utils.errors import UserError
from detection.utils.files import encode_json, open_atomic, read_json, read_text, read_yaml, write_json

LATIN_1_NAME = os.fsdecode(b"caf\xe9.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
        "a: " + "[" * 100_000,
        "a: &a [*a]",
        "a: [1",
    ],
    ids=["wide", "chained", "deep", "circular", "unclosed"],
)
def test_unbounded_or_invalid_yaml_is_rejected(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=r"a\.yaml is n"):
        read_yaml(tmp_path / "a.yaml")


def test_yaml_scalars_are_strings_and_aliases_are_expanded(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 010\nnames: &n [no, 1e3]\nagain: *n")
    assert read_yaml(tmp_path / "a.yaml") == {"seed": "010", "names": ["no", "1e3"], "again": ["no", "1e3"]}


def test_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    with pytest.raises(UserError, match="is a pipe"):
        read_text(tmp_path / "a.txt")


def test_nan_is_read_as_null_outside_strings(tmp_path):
    content = {'a "NaN': [float("nan"), -1, float("-inf"), "Infinity\\"], "N": float("inf")}
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert read_json(tmp_path / "a.json", Any, "x") == {'a "NaN': [None, -1, None, "Infinity\\"], "N": None}


class ImageRecord(msgspec.Struct):
    file_name: str


@pytest.mark.parametrize("name", [LATIN_1_NAME, "é.jpg", np.str_("a.jpg")])
def test_file_names_round_trip_through_json(tmp_path, name):
    path = tmp_path / ("n" * 250 + ".json")
    write_json(path, [ImageRecord(name)])
    assert read_json(path, list[ImageRecord], "x") == [ImageRecord(name)]
    assert json.loads(encode_json([ImageRecord(name)])) == [{"file_name": name}]


def test_full_disk_raises_user_error_and_keeps_the_old_file(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with pytest.raises(UserError, match="Free some space"), open_atomic(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_rename_retries_on_windows(tmp_path, monkeypatch):
    errors = [PermissionError()] * 2
    replace = Path.replace

    def replace_after_errors(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_after_errors)
    monkeypatch.setattr(files, "RENAME_RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(sys, "platform", "win32")
    write_json(tmp_path / "a", 1)
    assert (tmp_path / "a").read_text() == "1\n"


@pytest.mark.slow
def test_closed_stdout_does_not_abort_a_command(shapes, tmp_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [sys.executable, "-m", "detection", "check", shapes, "--json", tmp_path / "a.json"]
    process = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE, check=False)
    os.close(write_fd)
    assert (process.returncode, process.stderr, (tmp_path / "a.json").exists()) == (0, b"", True)
