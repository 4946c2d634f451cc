"""The library's logger, `detection`, which writes to stderr on the main process."""

import logging
import sys
from collections.abc import Generator
from contextlib import contextmanager

from tqdm import tqdm

from detection.utils import distributed


class _ConsoleHandler(logging.Handler):
    """Write through tqdm, so that messages do not break progress bars."""

    stream_name = "stderr"  # looked up for each record, since notebooks and tests replace sys.stderr

    def emit(self, record: logging.LogRecord) -> None:
        if not distributed.is_main_process():
            return
        stream = getattr(sys, self.stream_name)
        prefix = "WARNING: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), stream)
        stream.flush()


_console_handler = _ConsoleHandler()
log = logging.getLogger("detection")
log.addHandler(_console_handler)
log.setLevel(log.level or logging.INFO)
log.propagate = False


@contextmanager
def log_to_stdout() -> Generator[None]:
    """Send log messages to stdout, where they are part of a command's output."""
    _console_handler.stream_name = "stdout"
    try:
        yield
    finally:
        _console_handler.stream_name = "stderr"


@contextmanager
def suppress_logger(name: str) -> Generator[None]:
    """Temporarily drop the messages below ERROR from the logger `name`."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
