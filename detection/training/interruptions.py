"""What ends a job early: a stop request, and runtime errors that the user can fix."""

import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from detection.utils.distributed import RANK_FAILURE_MESSAGE
from detection.utils.errors import UserError

MESSAGE_BY_ERROR_PATTERN = {
    r"out of memory\b(?! *[/\\])|can't allocate memory|not enough memory": (
        "Out of memory. Halve -b and double --accumulate, which keeps the effective batch size; "
        "or lower --img-size, or raise --freeze-until."
    ),
    r"(insufficient|out of|allocate|open) shared memory|unable to write to file </torch_|signal: bus error": (
        "The data loader ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size), or lower -j; "
        "-j 0 uses none."
    ),
    r"no working c\+\+ compiler|compiler: cl is not found|find a working triton|failed to find c compiler": (
        "--compile needs a C++ compiler, and on a GPU also Triton. Install them, or remove --compile."
    ),
    r"not currently implemented for the mps device": (
        "This PyTorch version does not implement one of the model's operators on MPS. "
        "Upgrade torch, or pass --device cpu."
    ),
    r"duplicate gpu": "Two ranks use the same GPU. Start at most one rank per GPU on each node.",
    r"dataloader worker \(pid.*(signal: killed|exited unexpectedly$)": (
        "A data loader worker was killed, probably because memory ran out. Lower -j, and resume the run."
    ),
    r"connection (closed|reset) by peer|gloo.*(broken pipe|timed out waiting)": RANK_FAILURE_MESSAGE,
}


@dataclass
class StopRequest:
    """Asks a run to save and stop between two optimizer steps, when `signal` is set to a signal number."""

    signal: int = 0
    is_polled: bool = False  # whether a trainer is currently checking `signal`

    @contextmanager
    def enable_polling(self) -> Generator[None]:
        self.is_polled = True
        try:
            yield
        finally:
            self.is_polled = False


@contextmanager
def translate_runtime_errors() -> Generator[None]:
    """Re-raise known torch errors as a UserError with a hint. All are RuntimeErrors, so they are matched by text."""
    try:
        yield
    except RuntimeError as error:
        for pattern, message in MESSAGE_BY_ERROR_PATTERN.items():
            if re.search(pattern, str(error), re.IGNORECASE):
                last_line = str(error).strip().splitlines()[-1]
                raise UserError(f"{message} ({last_line[:200]})") from error
        raise
