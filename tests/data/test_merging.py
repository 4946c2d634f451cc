import ntpath
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from detection.data import merging


@pytest.mark.parametrize(("target", "expected"), [(r"C:\data\more\cats", "../more/cats"), (r"D:\cats", "D:/cats")])
def test_merged_paths_have_forward_slashes_on_windows(target, expected, monkeypatch):
    monkeypatch.setattr(merging, "os", SimpleNamespace(path=ntpath, sep="\\"))
    assert merging._get_relative_path(PureWindowsPath(r"C:\data\dogs"), PureWindowsPath(target)) == expected
