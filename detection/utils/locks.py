"""Portable inter-process file locks, with a fallback for file systems that do not support locking."""

import errno
import os
import socket
import sys
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import IO, Any

from detection.utils.errors import UserError

LOCKING_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


def acquire_lock(file: IO[Any]) -> None:
    """Lock `file` until it is closed. Raise OSError if another process holds the lock, or if locking is unsupported."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_unlocked(path: Path) -> bool:
    """Return whether it is certain that no other process holds a lock on the file at `path`."""
    try:
        with path.open("r+b") as file:
            acquire_lock(file)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


@contextmanager
def lock_exclusively(file: IO[str], directory: Path) -> Generator[None]:
    """Lock the open `file`, which guards `directory`. Raise UserError if another job holds the lock.

    The operating system releases the lock however the process ends, and forked loader workers do not inherit it.
    """
    busy_message = f"Another job is writing to {directory}. Wait for it to finish, or pass another output directory."
    fallback: AbstractContextManager[None] = nullcontext()
    try:
        acquire_lock(file)
    except OSError as error:
        if error.errno not in LOCKING_UNSUPPORTED_ERRNOS:
            raise UserError(busy_message) from error
        fallback = _lock_with_pid_file(directory, busy_message)
    with fallback:
        yield


@contextmanager
def _lock_with_pid_file(directory: Path, busy_message: str) -> Generator[None]:
    """Lock by exclusive file creation, the only atomic operation on some Lustre and NFS mounts.

    A killed job leaves its file behind. The next job creates the file with the next number instead of deleting the
    stale one, so that two successors cannot both acquire the lock.
    """
    job_id = os.environ.get("SLURM_JOB_ID", "-")
    restart_count = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    for number in count():
        pid_path = directory / f".owner{number}"
        try:
            with pid_path.open("x") as file:
                file.write(f"{socket.gethostname()} {os.getpid()} {job_id} {restart_count}")
            break
        except FileExistsError as error:
            has_successor = (directory / f".owner{number + 1}").exists()
            if not has_successor and not _is_stale(pid_path, job_id, restart_count):
                raise UserError(f"{busy_message} If that job is no longer running, delete {pid_path}.") from error
    try:
        yield
    finally:
        pid_path.unlink(missing_ok=True)


def _is_stale(pid_path: Path, current_job_id: str, current_restart_count: int) -> bool:
    """Return whether the file's writer has certainly ended: a dead local process, or this job before a requeue."""
    fields = pid_path.read_text().split()
    if len(fields) < 4:  # the file is still being written
        return False
    hostname, pid, job_id, restart_count = fields[:4]
    if job_id == current_job_id and int(restart_count) < current_restart_count:
        return True
    try:
        if hostname == socket.gethostname() and sys.platform != "win32":
            os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
