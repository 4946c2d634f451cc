"""Download the VOC and COCO benchmarks on first use, with resumable transfers."""

import hashlib
import http.client
import shutil
import socket
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

from tqdm import tqdm

from detection.utils.errors import UserError
from detection.utils.files import MIB, rename_with_retry
from detection.utils.log import log
from detection.utils.outputs import lock_directory

BENCHMARKS = ("VOC2007", "VOC2012", "COCO2017")
# COCO's own host name has no valid certificate; this is the same bucket over HTTPS.
COCO_HOST = "https://s3.amazonaws.com/images.cocodataset.org"
COCO_ARCHIVES = ("annotations/annotations_trainval2017.zip", "zips/val2017.zip", "zips/train2017.zip")
TIMEOUT_SECONDS = 15
UNPACKED_SIZE_RATIO = 1.05  # unpacked bytes per archive byte: annotations compress, but JPEG images do not


class Archive(NamedTuple):
    url: str
    path: Path
    md5: str | None = None  # COCO publishes no checksums, but unpacking verifies each member's CRC


def resolve_data_path(data: str) -> Path:
    """Return DATA as a path. If it is a benchmark's name and no such directory exists, download the benchmark."""
    path = Path(data)
    if str(path) in BENCHMARKS and not path.exists():
        _download_benchmark(path)
    return path


def get_benchmark_name(root: Path) -> str | None:
    """Return the benchmark that `root` or its link target is named after, or None."""
    return next((name for name in (root.absolute().name, root.resolve().name) if name in BENCHMARKS), None)


@contextmanager
def set_network_timeout() -> Generator[None]:
    """Set a default socket timeout, since torch's downloaders have none and hang if packets are dropped."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous_timeout)


def unpack_tar(path: Path, output_directory: Path) -> None:
    """Extract the regular files of a tar archive, and reject any path outside `output_directory`."""
    with tarfile.open(path) as tar:
        tar.extractall(output_directory, (member for member in tar if member.isfile()), filter="data")


def _download_benchmark(directory: Path) -> None:
    # The directory is renamed into position last, so it is complete if it exists. After a failure, the archives
    # stay in the staging directory for the next attempt.
    staging_directory = directory.with_name(f"{directory.name}.partial")
    unpacked_directory = staging_directory / "unpacked"
    log.info(f"Downloading {directory} into {directory.absolute()}")
    with lock_directory(staging_directory):
        shutil.rmtree(unpacked_directory, ignore_errors=True)
        archives = _list_archives(directory.name, staging_directory)
        try:
            byte_counts = [_get_byte_count(archive) for archive in archives]
            _require_disk_space(staging_directory, sum(byte_counts))
            for archive, byte_count in zip(archives, byte_counts, strict=True):
                _fetch_archive(archive, byte_count)
                _unpack_archive(archive, unpacked_directory)
        except (OSError, http.client.HTTPException) as error:
            if directory.name == "COCO2017":
                contents = "annotations/, train2017/ and val2017/"
            else:
                contents = "Annotations/, ImageSets/ and JPEGImages/"
            raise UserError(
                f"Could not download {directory} ({error}). Run the command again to resume the download, "
                f"or put {contents} in {directory.absolute()}."
            ) from error
        rename_with_retry(unpacked_directory, directory)
    shutil.rmtree(staging_directory)


def _list_archives(benchmark: str, staging_directory: Path) -> list[Archive]:
    if benchmark == "COCO2017":
        return [Archive(f"{COCO_HOST}/{file}", staging_directory / Path(file).name) for file in COCO_ARCHIVES]
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    year = benchmark.removeprefix("VOC")
    entries = [DATASET_YEAR_DICT[key] for key in (year, f"{year}-test") if key in DATASET_YEAR_DICT]
    return [Archive(entry["url"], staging_directory / entry["filename"], entry["md5"]) for entry in entries]


def _get_byte_count(archive: Archive) -> int:
    """Return the size of `archive`, or 0 if the server sends no Content-Length."""
    if archive.path.exists():
        return archive.path.stat().st_size
    with urlopen(archive.url, timeout=TIMEOUT_SECONDS) as response:
        return response.length or 0


def _require_disk_space(staging_directory: Path, archive_bytes: int) -> None:
    downloaded_bytes = sum(file.stat().st_size for file in staging_directory.iterdir())
    required_bytes = archive_bytes * (1 + UNPACKED_SIZE_RATIO) - downloaded_bytes
    free_bytes = shutil.disk_usage(staging_directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"Downloading and unpacking {staging_directory.stem} needs {required_bytes / 1e9:.1f} GB, but "
            f"{staging_directory.absolute().parent} has {free_bytes / 1e9:.1f} GB free. Free some space, or run the "
            "command in a directory on another disk."
        )


def _fetch_archive(archive: Archive, byte_count: int) -> None:
    """Download `archive`. Reconnect after a dropped or stalled connection, as long as each one makes progress."""
    if archive.path.exists():
        return
    partial_path = archive.path.with_name(f"{archive.path.name}.part")
    partial_path.touch()
    while not byte_count or partial_path.stat().st_size < byte_count:
        previous_size = partial_path.stat().st_size
        try:
            _fetch_remaining_bytes(archive.url, partial_path, byte_count)
            size = partial_path.stat().st_size
            if size >= byte_count:
                break
            raise OSError(f"the connection ended after {size:,} of {byte_count:,} bytes")
        except OSError, http.client.HTTPException:
            if partial_path.stat().st_size <= previous_size:
                raise
    rename_with_retry(partial_path, archive.path)


def _fetch_remaining_bytes(url: str, partial_path: Path, byte_count: int) -> None:
    """Continue the download in `partial_path` with one range request."""
    start = partial_path.stat().st_size if byte_count else 0
    with urlopen(Request(url, headers={"Range": f"bytes={start}-"}), timeout=TIMEOUT_SECONDS) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server ignored the range
            start = 0
        progress_bar = tqdm(
            desc=partial_path.stem, total=byte_count or None, initial=start, unit="B", unit_scale=True, disable=None
        )
        with partial_path.open("ab" if start else "wb") as file, progress_bar:
            while chunk := response.read1(MIB):
                progress_bar.update(file.write(chunk))


def _unpack_archive(archive: Archive, output_directory: Path) -> None:
    """Verify and extract `archive`. If it is corrupt, delete it and raise OSError."""
    try:
        if archive.md5:
            with archive.path.open("rb") as file:
                md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            if md5 != archive.md5:
                raise tarfile.TarError(f"its MD5 checksum is {md5}, not {archive.md5}")
            unpack_tar(archive.path, output_directory)
        else:
            with zipfile.ZipFile(archive.path) as zip_file:
                for member in tqdm(zip_file.infolist(), f"unpacking {archive.path.name}", unit="file", disable=None):
                    zip_file.extract(member, output_directory)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        archive.path.unlink()
        raise OSError(f"{archive.path.name} is corrupt: {error}") from error
