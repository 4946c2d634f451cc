"""Process-wide settings that only a command may change: signal handlers, the allocator and resource limits."""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from detection.training.interruptions import StopRequest
from detection.utils.errors import Terminated

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


@contextmanager
def interrupt_on_sigterm() -> Generator[None]:
    """Raise `Terminated` on the first SIGTERM. `timeout` and launchers repeat it, which must not abort the cleanup."""
    if threading.current_thread() is not threading.main_thread():  # only that thread may set a handler
        yield
        return
    command_pid = os.getpid()
    is_terminating = False

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_terminating
        if os.getpid() != command_pid:  # a forked worker inherits the handler, but has no outputs to keep
            os._exit(128 + signal_number)
        if not is_terminating:
            is_terminating = True
            raise Terminated

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handle_sigterm:
            signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def stop_on_signals() -> Generator[StopRequest]:
    """Record STOP_SIGNALS in the yielded request, so that training can save a checkpoint before it stops.

    SIGINT and SIGTERM interrupt immediately until training polls the request, and so does a second SIGINT.
    """

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT and (stop_request.signal == signal_number or not stop_request.is_polled):
            raise KeyboardInterrupt
        outer_handler = previous_handlers[signal_number]  # for SIGTERM, the handler of interrupt_on_sigterm
        if (
            signal_number == signal.SIGTERM
            and not stop_request.is_polled
            and not stop_request.signal
            and callable(outer_handler)
        ):
            outer_handler(signal_number, frame)
        stop_request.signal = signal_number

    stop_request = StopRequest()
    previous_handlers: dict[int, Any] = {
        signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS
    }
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, record_signal)
    try:
        yield stop_request
    finally:
        for signal_number, handler in previous_handlers.items():
            # A launcher may forward the signal again, and that must not kill a rank that is about to exit.
            signal.signal(signal_number, signal.SIG_IGN if stop_request.signal else handler)


def tune_process() -> None:
    """On Linux with glibc, set the start method, the allocator and the open-file limit for training and inference."""
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return
    import resource

    # Under Python 3.14's default, tqdm's lock starts a helper process, which a scheduler's SIGUSR1 would kill.
    if multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")
    # By default glibc returns large blocks to the kernel, so each step would page-fault on all its activations.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    # Some versions of torch leak the pipes of each DataLoader, and cross-validation creates many.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
