import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from torchvision.datasets.voc import DATASET_YEAR_DICT

from detection.data import download, read_dataset
from detection.utils.errors import UserError


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def test_truncated_voc_archive_is_rejected_and_downloaded_again(shapes, file_server, working_directory, monkeypatch):
    archive = file_server.directory / "voc.tar"
    with tarfile.open(archive, "w") as tar:
        tar.add(shapes, "VOCdevkit/VOC2012")
    archive_bytes = archive.read_bytes()
    monkeypatch.setitem(DATASET_YEAR_DICT["2012"], "url", f"{file_server.url}/voc.tar")
    monkeypatch.setitem(DATASET_YEAR_DICT["2012"], "md5", hashlib.md5(archive_bytes).hexdigest())

    archive.write_bytes(archive_bytes[: len(archive_bytes) // 2])
    with pytest.raises(UserError, match="checksum"):
        download.resolve_data_path("VOC2012")
    assert not (working_directory / "VOC2012").exists()

    archive.write_bytes(archive_bytes)
    assert len(read_dataset(download.resolve_data_path("VOC2012"))) == 40
    archive.unlink()
    assert len(read_dataset(download.resolve_data_path("VOC2012"))) == 40
    assert [path.name for path in working_directory.iterdir()] == ["VOC2012"]


def test_only_the_corrupt_coco_archive_is_downloaded_again(file_server, working_directory, monkeypatch):
    monkeypatch.setattr(download, "COCO_HOST", file_server.url)
    archives = [file_server.directory / name for name in download.COCO_ARCHIVES]
    for archive in archives:
        archive.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(archive, "w") as zip_file:
            zip_file.writestr(f"{archive.stem}/file", "payload")
    archive_bytes = archives[-1].read_bytes()
    archives[-1].write_bytes(archive_bytes.replace(b"payload", b"pAyload"))
    with pytest.raises(UserError, match=r"train2017\.zip is corrupt"):
        download.resolve_data_path("COCO2017")
    assert not (working_directory / "COCO2017").exists()

    archives[0].unlink()
    archives[-1].write_bytes(archive_bytes)
    assert [path.read_text() for path in download.resolve_data_path("COCO2017").glob("*/file")] == ["payload"] * 3


@pytest.mark.parametrize("name", ["VOC2012", "COCO2017"])
def test_connection_error_names_the_dataset_directory(name, unreachable_url, working_directory, monkeypatch):
    monkeypatch.setattr(download, "COCO_HOST", unreachable_url)
    monkeypatch.setitem(DATASET_YEAR_DICT["2012"], "url", f"{unreachable_url}/voc.tar")
    with pytest.raises(UserError, match="Could not download") as error:
        download.resolve_data_path(name)
    assert str(working_directory / name) in str(error.value)


@pytest.fixture
def flaky_server(monkeypatch):
    """Serve one zip file as COCO, but only `max_bytes` per connection. Return the server's mutable settings."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zip_file:
        zip_file.writestr("file", bytes(range(256)) * 40)
    state = SimpleNamespace(
        content=content.getvalue(), max_bytes=3000, supports_ranges=True, stalls=False, range_starts=[]
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.supports_ranges else 0
            if "Range" in self.headers:
                state.range_starts.append(start)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(state.content) - start)
            self.end_headers()
            self.wfile.write(state.content[start : start + state.max_bytes])
            if state.stalls:
                self.rfile.read()  # block until the client times out

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(download, "COCO_HOST", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setattr(download, "COCO_ARCHIVES", ["a.zip"])
        yield state
        http_server.shutdown()


def test_interrupted_download_resumes(flaky_server, working_directory):
    flaky_server.supports_ranges = False
    with pytest.raises(UserError, match="ended after 3,000 of"):
        download.resolve_data_path("COCO2017")
    flaky_server.supports_ranges = True
    flaky_server.range_starts = []
    assert (download.resolve_data_path("COCO2017") / "file").read_bytes() == bytes(range(256)) * 40
    assert flaky_server.range_starts == [3000, 6000, 9000]


@pytest.mark.slow
def test_stalled_download_reconnects(flaky_server, working_directory, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1)
    flaky_server.stalls = True
    flaky_server.max_bytes = 6000
    assert (download.resolve_data_path("COCO2017") / "file").exists()
    assert flaky_server.range_starts == [0, 6000]


def test_free_disk_space_is_checked_before_downloading(flaky_server, working_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.5 * len(flaky_server.content)))
    with pytest.raises(UserError, match="Free some space"):
        download.resolve_data_path("COCO2017")
    assert not flaky_server.range_starts


def test_tar_cannot_write_outside_output_directory(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, member_type in (("link", tarfile.SYMTYPE), ("link/a", tarfile.REGTYPE), ("../b", tarfile.REGTYPE)):
            member = tarfile.TarInfo(name)
            member.type = member_type
            member.linkname = ".."
            tar.addfile(member, io.BytesIO())
    with pytest.raises(tarfile.TarError, match="outside"):
        download.unpack_tar(tmp_path / "a.tar", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "out"]
