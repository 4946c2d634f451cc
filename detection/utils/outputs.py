"""Validation of output paths, which every command runs before its slow work, and management of output directories.

An existing file is overwritten only if it is an earlier output of the same type, and is not an input or part of a run.
"""

import os
import re
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from detection.utils.errors import UserError
from detection.utils.files import create_staging_directory, remove_stale_temp_files, rename_with_retry
from detection.utils.locks import lock_exclusively

StrPath = str | os.PathLike[str]
SIGNATURE_SAMPLE_BYTES = 2**16  # read from each end of a file
MAX_NAME_BYTES = 255
# For each type of output file, a pattern that matches the first and last bytes of an earlier output.
FILE_SIGNATURES = {
    "metrics": rb'\A\{\s*"(source|results)":.*"det_err":',
    "statistics": rb'\A\{\s*"format": "\w+",.*"problems": |\A\{\s*"format": "\w+",.*"refusal": ',
    "predictions": rb'\A\[\]\s*\Z|\A\[\s*\{\s*"image_id":[^{]*"file_name":[^{]*"category_name":',
    "counts": rb'\A\{\s*"videos": ?\[\s*(\]|\{\s*"file_name":.*"tracks":)',
    "tracks": rb"\A\d+,\d+(,-?\d+\.\d\d){4},\d\.\d{4},-1,-1,-1\n",
    "label_issues": rb'\A\[\]\s*\Z|\A\[\s*\{\s*"file_name":.*"kind":',
    "thresholds": rb'\A\{\s*"threshold":.*"best_possible":',
    "report": rb'\A\s*<!DOCTYPE html>.*(<meta name="generator" content="stratadet|--ink: #1c2430)',
    "review": rb"\A\s*<!DOCTYPE html>.{0,200}<title>Review of ",
    "curve": rb"\Athreshold,[\w,]*det_err",
    "per_image": rb"\Asource,file_name,image_id,[\w,]*true_positives",
    "leaderboard": rb"\A\xef\xbb\xbfData,[^\n]*,Arguments,",
    "image": rb"\A(\xff\xd8|\x89PNG).{0,200}stratadet",
    "onnx": rb"\A\x08.*(stratadet|class_names)",
}
# For each type of output directory, a glob for the files written there, and their signature. Other files are ignored.
DIRECTORY_SIGNATURES = {
    "voc_results": ("comp4_det_*.txt", rb"\A[^\n]+( [-+.\de]+){5}\n"),
    "drawings": ("**/*.boxes.[jm]p[g4]", rb"\A(\xff\xd8|....ftyp)"),
}
RUN_MARKER_NAMES = ("jobs.jsonl", "last.pt", "best.pt", "candidate0-fold0")  # any of these identifies a run directory
RESERVED_RUN_NAMES = re.compile(
    r"(best|last)\.pt|(jobs|metrics|timings)\.jsonl|(summary|split|out_of_fold)\.json|config\.yaml|report\.html"
    r"|requeue|tensorboard|refit|candidate\d+-fold\d+",
    re.IGNORECASE,
)


def check_outputs(inputs: Iterable[StrPath | None] = (), **outputs: StrPath | None) -> None:
    """Raise UserError if an output is not writable or would destroy data, then remove stale temporary files.

    Args:
        inputs: Files that must not be overwritten, and directories that must not be written into.
        **outputs: A path for each output type: a key of FILE_SIGNATURES or DIRECTORY_SIGNATURES, `new_directory` for a
            directory that must be new or empty, or `directory` for one whose contents the caller validates.
    """
    output_paths = {output_type: Path(path) for output_type, path in outputs.items() if path is not None}
    if not output_paths:
        return
    inputs_by_id = {_get_file_id(Path(path)): path for path in inputs if path is not None}
    real_paths = [Path(os.path.realpath(path)) for path in output_paths.values()]
    for (output_type, path), real_path in zip(output_paths.items(), real_paths, strict=True):
        if real_paths.count(real_path) > 1:
            raise UserError(f"{path} was passed for two outputs. Pass a separate path for each.")
        _require_outside_inputs(path, real_path, inputs_by_id)
        _require_writable(path, real_path, is_file=output_type in FILE_SIGNATURES)
        is_reserved = RESERVED_RUN_NAMES.fullmatch(real_path.name) and _is_run_directory(real_path.parent)
        if is_reserved and output_type not in ("directory", "review"):
            raise UserError(
                f"{path} is part of the run {real_path.parent} and cannot be overwritten. Pass another path."
            )
        if output_type == "new_directory" and any(real_path.glob("[!.]*")):
            raise UserError(f"{path} exists and is not empty. Pass a new or empty directory.")
        if output_type in DIRECTORY_SIGNATURES:
            file_pattern, signature = DIRECTORY_SIGNATURES[output_type]
            for file_path in path.glob(file_pattern):
                _require_signature(file_path, signature)
        if output_type in FILE_SIGNATURES and real_path.exists():
            _require_signature(path, FILE_SIGNATURES[output_type])
    for output_type, path in output_paths.items():
        _remove_output_temp_files(output_type, path)


def create_run_directory(dataset_name: str, inputs: Iterable[StrPath | None] = ()) -> Path:
    """Create runs/DATASET-N with the lowest unused N. Concurrent calls get different directories."""
    try:
        check_outputs(inputs, directory="runs")
    except UserError as error:
        raise UserError(f"{error} Use --out to set the run directory.") from error
    for number in count(1):
        path = Path("runs", f"{dataset_name}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@contextmanager
def stage_directory(directory: Path) -> Generator[Path]:
    """Yield a hidden staging directory, and on success move its contents into `directory`.

    After a failure, `directory` has no partial output that would block a retry.
    """
    with create_staging_directory(directory) as staging_directory:
        yield staging_directory
        for path in sorted(staging_directory.iterdir()):
            rename_with_retry(path, directory / path.name)


@contextmanager
def lock_directory(directory: Path) -> Generator[None]:
    """Create and lock `directory`, and delete the partial files that a killed job left in it."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as file, lock_exclusively(file, directory):
        for partial_path in directory.glob(".*.partial"):
            partial_path.unlink()
        yield


def _remove_output_temp_files(output_type: str, path: Path) -> None:
    if output_type in FILE_SIGNATURES:
        remove_stale_temp_files(path.parent, path.name)
    elif output_type == "drawings":  # these mirror the subdirectories of the inputs
        for directory, _, _ in path.walk():
            remove_stale_temp_files(directory)
    elif output_type != "directory":  # the caller cleans that one while it holds the lock
        remove_stale_temp_files(path)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which identify a file across links and case-insensitive names, or None."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino


def _is_run_directory(directory: Path) -> bool:
    return any((directory / name).exists() for name in RUN_MARKER_NAMES)


def _require_outside_inputs(path: Path, real_path: Path, inputs_by_id: dict[tuple[int, int] | None, StrPath]) -> None:
    for ancestor in (real_path, *real_path.parents):
        file_id = _get_file_id(ancestor)
        if file_id is None or file_id not in inputs_by_id:
            continue
        if ancestor.is_file():
            raise UserError(f"{path} is also an input, and inputs are never written to. Pass another output path.")
        raise UserError(
            f"{path} is inside the dataset {inputs_by_id[file_id]}, which is never written to. Pass a path outside it."
        )


def _require_writable(path: Path, real_path: Path, is_file: bool) -> None:
    if max(len(os.fsencode(part)) for part in real_path.parts) > MAX_NAME_BYTES:
        raise UserError(f"{path} cannot be written: a file name is limited to {MAX_NAME_BYTES} bytes. Shorten it.")
    if real_path.exists():
        expected_type = "file" if is_file else "directory"
        actual_type = "device or a pipe"
        if real_path.is_dir():
            actual_type = "directory"
        elif real_path.is_file():
            actual_type = "file"
        if actual_type != expected_type:
            raise UserError(f"{path} is a {actual_type}, but this output is a {expected_type}. Pass another path.")
    directories = real_path.parents if is_file else (real_path, *real_path.parents)
    existing_directory = next(directory for directory in directories if directory.exists())
    if not existing_directory.is_dir() or not os.access(existing_directory, os.W_OK | os.X_OK):
        raise UserError(
            f"{path} cannot be written: {existing_directory} is not a writable directory. Pass another path."
        )


def _require_signature(path: Path, signature: bytes) -> None:
    """Raise UserError unless the file is empty or matches `signature`."""
    with path.open("rb") as file:
        sample = file.read(SIGNATURE_SAMPLE_BYTES)
        file.seek(max(len(sample), path.stat().st_size - SIGNATURE_SAMPLE_BYTES))
        sample += file.read()
    if sample and not re.match(signature, sample, re.DOTALL):
        raise UserError(
            f"{path} exists and is not an earlier output of this type, so it is not overwritten. "
            "Pass another path, or delete the file first."
        )
