"""Joining the process group under torchrun and srun."""

import os
from datetime import timedelta

import pytest

from detection.utils import distributed
from detection.utils.errors import UserError


def test_a_command_in_an_interactive_shell_runs_alone():
    environment = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1"}
    environment |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1", "SLURM_PTY_PORT": "4000"}
    assert distributed.get_launcher_environment(environment | {"SLURM_TASK_PID": str(os.getppid())}) == {}
    assert distributed.get_launcher_environment(environment | {"SLURM_TASK_PID": str(os.getpid())})["WORLD_SIZE"] == "4"


def test_ranks_that_cannot_connect_get_a_hint(monkeypatch):
    def raise_connection_error(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused, remote=[127.0.1.1]:14215\nframe #0")

    monkeypatch.setattr("torch.distributed.init_process_group", raise_connection_error)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"GLOO_SOCKET_IFNAME.*14215\)$"), distributed.join_process_group():
        pass
    assert (distributed.get_world_size(), distributed.is_main_process()) == (1, True)


def test_only_the_wait_for_the_main_rank_is_long(monkeypatch):
    timeouts = []
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(f"torch.distributed.{name}", lambda *_, **__: None)
    monkeypatch.setattr("torch.distributed.new_group", lambda backend, timeout: timeout)
    for name in ("all_reduce", "all_gather_object", "broadcast_object_list"):
        monkeypatch.setattr(f"torch.distributed.{name}", lambda *_, group, **__: timeouts.append(group))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with distributed.join_process_group():
        distributed.all_reduce_max(1)
        distributed.all_gather(1)
        distributed.run_on_main_process(int)
        assert timeouts == [timedelta(minutes=30), timedelta(minutes=30), timedelta(days=1)]
