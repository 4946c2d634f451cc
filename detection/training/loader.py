"""Prefetching training batches: in forked worker processes on Linux, and in threads elsewhere.

Other start methods are not used. Their workers would import torch and the user's script again, and would need the
transform pickled, which fails for a lambda. A fork server is also killed by a scheduler's warning signal.
"""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader

from detection.inference.predictor import limit_opencv_threads
from detection.models.detector import Batch
from detection.runtime.device import DeviceContext
from detection.training.batches import LoadedBatch, TrainingBatches
from detection.utils.errors import UserError

BatchRequest = tuple[int, float]  # the batch index, and the run's progress at that batch
PREFETCHED_BATCHES = 3


def load_batches(
    batches: TrainingBatches, requests: Iterable[BatchRequest], device_context: DeviceContext
) -> Generator[LoadedBatch]:
    """Return a generator of the requested batches, in order. Closing it shuts the workers down."""
    if not device_context.workers:
        return (batches.load_batch(*request) for request in requests)
    # A program that has selected the spawn start method may be unsafe to fork.
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn":
        return _load_in_processes(batches, requests, device_context)
    return _load_in_threads(batches, requests, device_context)


def _load_in_threads(
    batches: TrainingBatches, requests: Iterable[BatchRequest], device_context: DeviceContext
) -> Generator[LoadedBatch]:
    def load_pinned_batch(request: BatchRequest) -> LoadedBatch:
        batch, undecodable_paths = batches.load_batch(*request, thread_count=device_context.workers)
        if device_context.device.type == "cuda":
            with torch.cuda.device(device_context.device):
                batch = Batch(*(tensor.pin_memory() for tensor in batch))
        return batch, undecodable_paths

    executor = ThreadPoolExecutor(1)
    futures = (executor.submit(load_pinned_batch, request) for request in requests)
    # The limit is held throughout, since two threads that set and restore it concurrently could leave it changed.
    with limit_opencv_threads():
        try:
            pending = deque(islice(futures, PREFETCHED_BATCHES))
            while pending:
                pending.extend(islice(futures, 1))
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)


def _load_in_processes(
    batches: TrainingBatches, requests: Iterable[BatchRequest], device_context: DeviceContext
) -> Generator[LoadedBatch]:
    is_exiting = multiprocessing.RawValue("b", False)
    set_exiting = Finalize(None, setattr, (is_exiting, "value", True), exitpriority=0)
    loader: DataLoader[Any] = DataLoader(
        _BatchDataset(batches),
        batch_size=None,
        sampler=requests,
        num_workers=device_context.workers,
        multiprocessing_context="fork",
        pin_memory=device_context.device.type == "cuda",
        worker_init_fn=partial(_install_worker_signal_handlers, is_exiting),
        generator=torch.Generator(),  # keeps the global random state unchanged
    )
    try:
        for result in loader:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        set_exiting()


class _BatchDataset(torch.utils.data.Dataset[Any]):
    """Load a batch per request. A UserError is returned, since DataLoader would add a traceback to its message."""

    def __init__(self, batches: TrainingBatches) -> None:
        self.batches = batches

    def __getitem__(self, request: Any) -> LoadedBatch | UserError:
        try:
            return self.batches.load_batch(*request)
        except UserError as error:
            return error


def _install_worker_signal_handlers(is_exiting: Any, worker_id: int) -> None:
    """Ignore a scheduler's signals, since the main process needs its workers until it has saved.

    SIGTERM is obeyed once `is_exiting` is set: Python sends it to the workers at exit, and waits for them.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: is_exiting.value and os._exit(0))
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
