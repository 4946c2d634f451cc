"""Reading text, JSON and YAML with size limits and clear errors, and writing files atomically."""

import codecs
import errno
import glob
import io
import json
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import msgspec
import yaml

from detection.utils.errors import DiskFullError, UserError
from detection.utils.locks import acquire_lock, is_unlocked

MIB = 2**20
MAX_JSON_BYTES = 8192 * MIB
MAX_TEXT_BYTES = 256 * MIB
MAX_YAML_BYTES = MIB
MAX_YAML_DEPTH = 30
# Everything up to the next NaN or Infinity that is not inside a string.
UP_TO_NON_FINITE = re.compile(rb'((?:"(?:[^"\\]++|\\.)*+"|[^"NI-]++|-(?!I))*+)(?:NaN|-?Infinity)')
JSON_ESCAPE = re.compile(rb"(?i)\\(?:ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f]..)|.)")
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PARTIAL_NAME_LENGTH = 40  # a temporary name holds only this prefix of the target's, which may be of maximum length
STAGING_LOCK_NAME = ".lock"
RENAME_RETRY_DELAYS = (0.05, 0.2, 0.5, 1, 2, 4, 8, 15)  # seconds


class _LoneSurrogateError(ValueError):
    """A JSON string holds half of a surrogate pair. The message starts with its line number."""


class _YamlNode(NamedTuple):
    """The size and depth of a YAML node after its aliases are expanded."""

    anchor: str | None = None
    size: int = 0
    depth: int = 0


def read_bytes(path: Path | str, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Read a regular file. Raise UserError for any other type of file, or if it is larger than `max_bytes`."""
    # Creating a Path or a buffered reader takes longer than reading a small file.
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
        file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise UserError(f"{path} is {file_type}, but a regular file is expected. Replace or remove it.")
    if status.st_size > max_bytes:
        raise UserError(f"{path} exceeds the limit of {max_bytes // MIB:,} MiB for this file type. Use a smaller file.")
    with io.FileIO(path) as file:
        return file.read()


def read_text(path: Path | str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_json[T](path: Path, schema: type[T], description: str) -> T:
    """Decode a JSON file as the msgspec type `schema`. Undeclared fields, such as polygons, take no memory.

    `description` names the expected content in error messages, such as "a COCO annotation file".
    """
    content = read_bytes(path, MAX_JSON_BYTES)
    start = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
    try:
        return _decode_json(memoryview(content)[start:], schema)
    except _LoneSurrogateError as error:
        raise UserError(f"{path}, {error}. Correct the name that contains it.") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not {description} in UTF-8 JSON: {error}. Correct it, or export it again."
        ) from error


def _decode_json[T](content: memoryview, schema: type[T]) -> T:
    """Decode JSON with two extensions that Python writes: NaN and Infinity (read as null), and lone surrogates."""
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except msgspec.DecodeError as error:
        # msgspec reports truncated input if the missing half of a surrogate pair would lie past the end.
        if "surrogate" in str(error) or ("truncated" in str(error) and b"\\ud" in bytes(content[-12:]).lower()):
            return _decode_with_surrogates(bytes(content), schema)
        if "malformed" not in str(error) or not UP_TO_NON_FINITE.match(content):
            raise
    sanitized = bytearray()
    position = 0
    while match := UP_TO_NON_FINITE.match(content, position):
        sanitized += content[position : match.end(1)]
        sanitized += b"null"
        position = match.end()
    sanitized += content[position:]
    return _decode_json(memoryview(sanitized), schema)


def _decode_with_surrogates[T](content: bytes, schema: type[T]) -> T:
    """Decode with Python's parser, which accepts lone surrogates. It cannot fill a `msgspec.Raw` field."""
    try:
        return msgspec.convert(json.loads(content), schema, strict=False)
    except msgspec.ValidationError as error:
        match = next((match for match in JSON_ESCAPE.finditer(content) if match["lone"]), None)
        if not match or "`raw`" not in str(error):
            raise
        line_number = content.count(b"\n", 0, match.start()) + 1
        raise _LoneSurrogateError(
            f"line {line_number}: {match[0].decode()} is a lone surrogate, an invalid character"
        ) from error


def read_yaml(path: Path) -> Any:
    """Read YAML with every scalar as a string, since implicit typing reads the class `no` as False, and 010 as 8."""
    text = read_text(path, MAX_YAML_BYTES)
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        if not _is_within_yaml_limits(yaml.parse(text, loader)):
            raise UserError(
                f"{path} is nested more than {MAX_YAML_DEPTH} levels deep, or its aliases (*name) expand to more than "
                f"{MAX_YAML_BYTES // MIB} MiB. Reduce the nesting, and remove the aliases."
            )
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from error


def _is_within_yaml_limits(events: Iterator[yaml.Event]) -> bool:
    """Return whether the document is within MAX_YAML_BYTES and MAX_YAML_DEPTH once its aliases are expanded."""
    anchored_nodes: dict[str | None, _YamlNode] = {}
    open_collections = [_YamlNode()]
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            node = _YamlNode(event.anchor)
            open_collections.append(node)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = open_collections.pop()
        elif isinstance(event, yaml.AliasEvent):
            node = anchored_nodes.get(event.anchor, _YamlNode())._replace(anchor=None)
        else:
            node = _YamlNode(getattr(event, "anchor", None), size=len(getattr(event, "value", "")))
        anchored_nodes[node.anchor] = node
        parent = open_collections[-1]
        if parent.size + node.size > MAX_YAML_BYTES or len(open_collections) + node.depth > MAX_YAML_DEPTH:
            return False
        open_collections[-1] = parent._replace(
            size=parent.size + max(node.size, 1), depth=max(parent.depth, node.depth + 1)
        )
    return True


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise UserError if the file's format `version` is newer than this release can read."""
    if version > max_version:
        raise UserError(
            f"{path} was written by a later stratadet (format version {version}; this release reads up to "
            f"{max_version}). Upgrade stratadet to read it."
        )


@contextmanager
def open_atomic(path: Path) -> Generator[IO[bytes]]:
    """Open a temporary file that replaces `path` on success. A crash or a full disk leaves the previous file intact."""
    if path.is_dir():
        raise UserError(f"{path} is a directory, but this output is a file. Pass another path.")
    partial_path = path.with_name(f".{path.name[:PARTIAL_NAME_LENGTH]}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            if sys.platform != "win32":  # Windows cannot delete an open file anyway
                with suppress(OSError):
                    acquire_lock(file)  # so that remove_stale_temp_files skips it
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename_with_retry(partial_path, path)
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            raise DiskFullError(
                f"Could not write {path}: {error.strerror}. Free some space on the disk, and try again."
            ) from error
        raise
    finally:
        with suppress(OSError):
            partial_path.unlink()


@contextmanager
def create_staging_directory(parent: Path) -> Generator[Path]:
    """Yield an empty, hidden directory inside `parent`, which is deleted on exit, or by `remove_stale_temp_files`."""
    parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(".unfinished", ".", parent) as temporary,
        Path(temporary, STAGING_LOCK_NAME).open("w") as lock,
    ):
        with suppress(OSError):
            acquire_lock(lock)
        staging_directory = Path(temporary, "files")
        staging_directory.mkdir()
        yield staging_directory


def remove_stale_temp_files(directory: Path, file_name: str | None = None) -> None:
    """Delete the temporary files that killed processes left in `directory`, or only those of the output `file_name`.

    The files of a running process are locked, and are kept.
    """
    name_pattern = glob.escape(file_name[:PARTIAL_NAME_LENGTH]) if file_name else "*"
    for partial_path in directory.glob(f".{name_pattern}.{'[0-9a-f]' * 8}.partial"):
        if is_unlocked(partial_path):
            with suppress(OSError):
                partial_path.unlink()
    if file_name is None:
        for temporary in directory.glob(".????????.unfinished"):
            if is_unlocked(temporary / STAGING_LOCK_NAME):
                shutil.rmtree(temporary, ignore_errors=True)


def rename_with_retry(source: Path, target: Path) -> None:
    """Rename `source` to `target`, replacing it. Retry on Windows, where a virus scanner may hold either file open."""
    for delay in RENAME_RETRY_DELAYS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


def encode_json(content: Any, indent: int | None = None) -> bytes:
    """Encode as UTF-8 JSON. A file name in another encoding gets surrogate escapes, which `json` reads back."""
    try:
        encoded = msgspec.json.encode(content, enc_hook=_to_builtin)
        return encoded if indent is None else msgspec.json.format(encoded, indent=indent)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(content, enc_hook=_to_builtin), indent=indent, ensure_ascii=False)
        return text.encode(errors="backslashreplace")


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array to Python values."""
    return value.tolist()


def write_json(path: Path, content: Any) -> None:
    with open_atomic(path) as file:
        file.write(encode_json(content, indent=1) + b"\n")
