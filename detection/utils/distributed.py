"""Communication between the ranks of a torchrun or srun job. With one process, nothing here imports torch."""

import math
import os
import subprocess
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detection.utils.errors import Stopped, UserError

if TYPE_CHECKING:
    from torch import Tensor

# A dead process is detected at once, but an unreachable node only when a timeout expires.
STEP_TIMEOUT = timedelta(minutes=30)
MAIN_PROCESS_TIMEOUT = timedelta(hours=24)  # for work that the main process does alone, such as a download
RENDEZVOUS_FAILURE_MESSAGE = (
    "The ranks could not connect to each other. If a node's hostname resolves to loopback, set GLOO_SOCKET_IFNAME to "
    "the network interface that connects the nodes, such as eth0. `ip addr` lists the interfaces."
)
RANK_FAILURE_MESSAGE = (
    "Another rank has failed, or its node is unreachable. See its output, then run the command again with --resume."
)


@dataclass(frozen=True)
class _ProcessState:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    # Gloo groups, whose collectives run on the host and so do not wait for the GPU.
    control_group: Any = None
    long_timeout_group: Any = None


_state = _ProcessState()


def get_rank() -> int:
    return _state.rank


def get_world_size() -> int:
    return _state.world_size


def get_local_rank() -> int:
    return _state.local_rank


def get_local_world_size() -> int:
    return _state.local_world_size


def is_main_process() -> bool:
    return _state.rank == 0


@contextmanager
def join_process_group() -> Generator[None]:
    """Initialize torch.distributed if a launcher started several ranks. Only the main process keeps its stdout."""
    global _state
    environment = get_launcher_environment(dict(os.environ))
    if int(environment.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    added_variables = {name: value for name, value in environment.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        _state = _init_process_groups(environment)
        with ExitStack() as exit_stack:
            if not is_main_process():
                exit_stack.enter_context(redirect_stdout(exit_stack.enter_context(Path(os.devnull).open("w"))))
            # After any other exception, this rank exits without waiting for the others.
            try:
                yield
            except Stopped:
                _destroy_process_groups()
                raise
            _destroy_process_groups()
    finally:
        _state = _ProcessState()
        for name in added_variables:
            os.environ.pop(name, None)


def get_launcher_environment(environment: dict[str, str]) -> dict[str, str]:
    """Return `environment` with torchrun's variables, which under srun are derived from SLURM's.

    The result is empty if no launcher started this process, as in the shell of a batch script.
    """
    if "RANK" in environment:
        return environment
    world_size = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if world_size == 1:
        return {}
    # A command typed in `srun --pty bash` runs in the first task only. An srun typed there also inherits
    # SLURM_PTY_PORT, but it starts this process directly as a task.
    is_task = environment.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" in environment and environment["SLURM_PROCID"] == "0" and not is_task:
        return {}
    if "MASTER_ADDR" not in environment:
        command = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
        environment["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    return {
        "MASTER_PORT": str(20_000 + int(environment["SLURM_JOB_ID"]) % 10_000),
        **environment,
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(math.ceil(world_size / int(environment["SLURM_STEP_NUM_NODES"]))),
    }


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on the main process only, and broadcast its result, or its UserError or OSError, to all ranks."""
    if _state.world_size == 1:
        return function()
    from torch import distributed

    result: list[Any] = [None]
    if is_main_process():
        try:
            result[0] = function()
        except (UserError, OSError) as error:
            result[0] = error
    with _translate_errors(RANK_FAILURE_MESSAGE):
        distributed.broadcast_object_list(result, src=0, group=_state.long_timeout_group)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


def all_gather[T](value: T) -> list[T]:
    """Return the picklable `value` of every rank, in rank order."""
    values = [value] * _state.world_size
    if _state.world_size > 1:
        from torch import distributed

        with _translate_errors(RANK_FAILURE_MESSAGE):
            distributed.all_gather_object(values, value, group=_state.control_group)
    return values


def all_reduce_max(*values: float) -> list[float]:
    """Return the maximum of each value over all ranks, without synchronizing the GPU."""
    if _state.world_size == 1:
        return list(values)
    import torch

    maxima = torch.tensor(values, dtype=torch.float64)
    with _translate_errors(RANK_FAILURE_MESSAGE):
        torch.distributed.all_reduce(maxima, torch.distributed.ReduceOp.MAX, group=_state.control_group)
    return maxima.tolist()


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over all ranks, on its device. With several ranks, the result is detached."""
    if _state.world_size == 1:
        return tensor
    from torch import distributed

    total = tensor.detach().clone()
    distributed.all_reduce(total)
    return total


def get_rank_shard(indices: range) -> range:
    """Return this rank's part of `indices`. Shards are not padded, so their lengths may differ by one."""
    return indices[_state.rank :: _state.world_size]


def _init_process_groups(environment: dict[str, str]) -> _ProcessState:
    import torch
    from torch import distributed

    rank = int(environment["RANK"])
    world_size = int(environment["WORLD_SIZE"])
    with _translate_errors(RENDEZVOUS_FAILURE_MESSAGE):
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
        distributed.init_process_group(backend, rank=rank, world_size=world_size)
        return _ProcessState(
            rank=rank,
            world_size=world_size,
            local_rank=int(environment.get("LOCAL_RANK", 0)),
            local_world_size=int(environment.get("LOCAL_WORLD_SIZE", 1)),
            control_group=distributed.new_group(backend="gloo", timeout=STEP_TIMEOUT),
            long_timeout_group=distributed.new_group(backend="gloo", timeout=MAIN_PROCESS_TIMEOUT),
        )


def _destroy_process_groups() -> None:
    """Wait for all ranks first, since a launcher may kill the others as soon as one exits."""
    from torch import distributed

    with _translate_errors(RANK_FAILURE_MESSAGE):
        distributed.all_gather_object([None] * _state.world_size, None, group=_state.long_timeout_group)
    distributed.destroy_process_group()


@contextmanager
def _translate_errors(message: str) -> Generator[None]:
    """Convert a RuntimeError from torch.distributed into a UserError with `message`."""
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise UserError(f"{message} ({first_line})") from error
