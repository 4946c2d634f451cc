"""Jobs in real processes: several ranks, signals, kills and exact resumption."""

import json
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from detection.utils.distributed import get_launcher_environment
from tests.processes import get_forkserver_context

pytestmark = pytest.mark.slow
PROJECT = Path(__file__).parents[2]
# 26 training images make six batches and three optimizer steps per epoch.
YOLOV2_FLAGS = shlex.split("--config yolov2-demo --img-size 64 -b 4 --accumulate 2 --epochs 4 --device cpu")
STRATA_FLAGS = shlex.split(
    "--config fast --backbone test_resnet --no-pretrained-backbone --neck-width 16 --img-size 96 --start-scale 0.6"
)


def find_free_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        return bound_socket.getsockname()[1]


class Job:
    """The processes of one job, each of which calls `function_name` of ranks.py."""

    def __init__(self, log_path, function_name, arguments, world_size, on_gpu):
        import ranks

        context = get_forkserver_context()
        environment = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
        environment |= {"NCCL_IB_DISABLE": "1"} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        self.log_path = log_path
        arguments = list(map(str, arguments))
        # NCCL lets two ranks share a GPU only if they seem to be on two hosts.
        rank_environments = [
            environment | {"RANK": str(rank), "NCCL_HOSTID": f"host{rank}"} for rank in range(world_size)
        ]
        self.ranks = [
            context.Process(target=ranks.run_rank, args=(function_name, arguments, rank_environment, log_path))
            for rank_environment in rank_environments
        ]
        for process in self.ranks:
            process.start()

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.ranks[0].is_alive() and time.monotonic() < deadline, self.log_path.read_text()
            time.sleep(0.001)

    def send_signal(self, signal_number, ranks=slice(None)):
        for process in self.ranks[ranks]:
            if process.is_alive():
                os.killpg(process.pid, signal_number)

    def wait_for_exit(self, status):
        """Assert that every rank exits with `status`, and return the job's output."""
        for process in self.ranks:
            process.join(120)
        assert [process.exitcode for process in self.ranks] == [status] * len(self.ranks), self.log_path.read_text()
        return self.log_path.read_text()


@pytest.fixture
def start_job(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    jobs = []

    def launch(*arguments, world_size=1, function_name="run_command", on_gpu=False):
        jobs.append(Job(tmp_path / f"job{len(jobs)}.log", function_name, arguments, world_size, on_gpu))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.send_signal(signal.SIGKILL)


def count_epochs(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def collect_tensors(content, path=""):
    if isinstance(content, dict):
        return {
            name: tensor for key in content for name, tensor in collect_tensors(content[key], f"{path}/{key}").items()
        }
    return {path: content} if isinstance(content, torch.Tensor) else {}


def assert_same_run(first, second):
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(
            *(collect_tensors(torch.load(run / name)) for run in (first, second)), atol=0, rtol=0
        )
    for name in ("metrics.jsonl", "summary.json"):
        assert (first / name).read_text() == (second / name).read_text()
    assert not (second / "requeue").exists()


@pytest.mark.parametrize(
    ("world_size", "flags"), [(1, YOLOV2_FLAGS), (2, YOLOV2_FLAGS), (2, [*YOLOV2_FLAGS, *STRATA_FLAGS])]
)
def test_a_run_stopped_then_killed_ends_as_an_uninterrupted_one(start_job, shapes, tmp_path, world_size, flags):
    uninterrupted = tmp_path / "uninterrupted"
    run = tmp_path / "run"
    start_job("train", shapes, *flags, "--out", uninterrupted, world_size=world_size).wait_for_exit(0)
    command = ("train", shapes, *flags, "--out", run, "--resume")

    job = start_job(*command, "-j", 1, "--save-every", 1e-6, world_size=world_size)
    job.wait_until(lambda: count_epochs(run) >= 1)
    job.send_signal(signal.SIGTERM, ranks=slice(-1, None))  # one rank is enough
    assert "Stopped by SIGTERM" in job.wait_for_exit(128 + signal.SIGTERM)
    assert (run / "requeue").exists()

    job = start_job(*command, world_size=world_size)
    job.wait_until(lambda: count_epochs(run) >= 3)
    job.send_signal(signal.SIGKILL)
    job.wait_for_exit(-signal.SIGKILL)

    assert "Resuming after batch" in start_job(*command, world_size=world_size).wait_for_exit(0)
    assert_same_run(uninterrupted, run)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [["--sync-bn"], ["--precision", "fp16"]])
def test_two_ranks_learn_through_nccl_and_resume_after_a_stop(start_job, shapes, tmp_path, flags):
    run = tmp_path / "run"
    command = ("train", shapes, *STRATA_FLAGS, *flags, "--epochs", 12, "-j", 1, "--out", run, "--resume")
    job = start_job(*command, world_size=2, on_gpu=True)
    job.wait_until(lambda: count_epochs(run) >= 2)
    job.send_signal(signal.SIGTERM)
    job.wait_for_exit(128 + signal.SIGTERM)
    output = start_job(*command, world_size=2, on_gpu=True).wait_for_exit(0)
    assert "Resuming after batch" in output
    assert f"2 ranks, each with {torch.cuda.get_device_name()}" in output
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < 0.9 * first["loss"]


def test_kills_while_saving_and_a_full_disk_lose_nothing(start_job, shapes, tmp_path):
    uninterrupted = tmp_path / "uninterrupted"
    run = tmp_path / "run"
    rng = random.Random(0)
    flags = (*YOLOV2_FLAGS, "--epochs", 8, "--opt", "tadam", "--mosaic", 0.5)
    start_job("train", shapes, *flags, "--out", uninterrupted).wait_for_exit(0)
    command = ("train", shapes, *flags, "--out", run, "--resume", "--save-every", 1e-6)
    interrupted_saves = 0
    for kill in range(8):
        earlier_files = set(run.glob(".*.partial"))
        job = start_job(*command)
        job.wait_until(lambda earlier_files=earlier_files: set(run.glob(".last.pt.*.partial")) - earlier_files)
        time.sleep(kill % 2 * rng.uniform(0, 0.15))
        job.send_signal(signal.SIGKILL)
        job.ranks[0].join()
        interrupted_saves += any(run.glob(".*.pt.*.partial"))
    assert interrupted_saves
    assert "The previous one is intact" in start_job(*command, function_name="run_command_on_full_disk").wait_for_exit(
        1
    )
    start_job(*command).wait_for_exit(0)
    assert_same_run(uninterrupted, run)
    assert not any(run.glob(".*.partial"))


def test_ctrl_c_saves_and_asks_for_no_requeue_and_a_second_job_is_locked_out(start_job, shapes, tmp_path):
    run = tmp_path / "run"
    command = ("train", shapes, *YOLOV2_FLAGS, "--epochs", 10_000, "--out", run, "--resume")
    job = start_job(*command, "-j", 1)
    job.wait_until(lambda: count_epochs(run) >= 1)
    assert "Another job is writing" in start_job(*command).wait_for_exit(1)
    job.send_signal(signal.SIGINT)
    assert "Traceback" not in job.wait_for_exit(130)
    assert torch.load(run / "last.pt")["state"]["learner"]["batches"] >= 6
    assert not (run / "requeue").exists()

    before = count_epochs(run)
    job = start_job(*command, "-j", 1, world_size=2)  # another world size can resume it
    job.wait_until(lambda: count_epochs(run) > before)
    job.send_signal(signal.SIGUSR1)
    job.wait_for_exit(128 + signal.SIGUSR1)
    assert (run / "requeue").exists()


def test_a_changed_config_or_dataset_is_rejected_and_named(stratadet, shapes, tmp_path):
    data = tmp_path / shapes.name
    run = tmp_path / "run"
    shutil.copytree(shapes, data)
    command = (*YOLOV2_FLAGS, "--epochs", 1, "--out", run, "--resume")
    stratadet("train", data, *command)
    summary = (run / "summary.json").read_text()
    assert "lr was 0.005, and is now 0.1" in stratadet("train", data, *command, "--lr", 0.1, status=1)
    stratadet("train", shapes, *command, "-j", 1)  # the same dataset at another path, and a finished run
    assert ((run / "summary.json").read_text(), count_epochs(run)) == (summary, 1)
    stratadet("train", data, "--out", run, "--resume")  # with the stored config
    annotation_path = data / "Annotations/synthetic_00000.xml"
    annotation_path.write_text(annotation_path.read_text().replace("</xmin>", ".5</xmin>"))
    assert "the data's boxes changed" in stratadet("train", data, *command, status=1)


def test_two_ranks_give_the_gradients_of_one_though_one_has_no_objects(start_job, shapes, tmp_path):
    for world_size in (1, 2):
        start_job(
            shapes, tmp_path / f"{world_size}-", world_size=world_size, function_name="run_one_step"
        ).wait_for_exit(0)
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"2-{rank}"), torch.load(tmp_path / "1-0"), atol=1e-5, rtol=1e-4
        )


def test_two_ranks_leave_the_kept_network_unchanged(start_job, shapes, trained_run, tmp_path):
    flags = ("--init", trained_run.folder, "--keep-classes", "--epochs", 1, "--epoch-repeats", 1, "--device", "cpu")
    run = tmp_path / "run"
    start_job("train", shapes, *flags, "--map-classes", "circle=", "--out", run, world_size=2).wait_for_exit(0)
    after = torch.load(run / "last.pt")
    assert after["class_names"] == ("square", "triangle", "circle")
    before_weights = torch.load(trained_run.folder / "best.pt")["weights"]
    assert torch.equal(after["weights"]["kept.0.refiner.output.weight"], before_weights["refiner.output.weight"])
    assert not torch.equal(after["weights"]["trained.refiner.output.weight"], before_weights["refiner.output.weight"])


def test_two_compiled_ranks_match_eager_ones_while_the_samples_grow(start_job, shapes, tmp_path):
    start_job(shapes, tmp_path / "rank", world_size=2, function_name="run_compiled_steps").wait_for_exit(0)
    for rank in range(2):
        losses, graphs = torch.load(tmp_path / f"rank{rank}")
        torch.testing.assert_close(losses[True], losses[False])
        assert 0 < graphs[64] < graphs[96]


def test_metrics_are_the_same_at_any_world_size(start_job, stratadet, trained_run, tmp_path):
    stratadet("synthetic", "--images", 53, "--out", tmp_path / "data")
    results = []
    for world_size in (1, 2, 3):
        outputs = ("--partition", "all", "--json", tmp_path / f"{world_size}.json")
        start_job(
            "evaluate", tmp_path / "data", "--checkpoint", trained_run.folder, *outputs, world_size=world_size
        ).wait_for_exit(0)
        results.append(json.loads((tmp_path / f"{world_size}.json").read_text()))
    assert results[0]["images"] == 53
    assert results[0]["voc_map"] > 0
    assert results[0] == results[1] == results[2]


def test_two_torchrun_nodes_train_and_one_ends_when_the_other_dies(shapes, tmp_path):
    run = tmp_path / "run"
    port = str(find_free_port())
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    command = [PROJECT / "train.py", shapes, *YOLOV2_FLAGS, "--epochs", "10000", "--out", run]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    nodes = [
        subprocess.Popen(
            [*launcher, "--master-port", port, "--node-rank", node, *command],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in "01"
    ]
    try:
        deadline = time.monotonic() + 180
        while count_epochs(run) < 2:
            assert nodes[0].poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        os.kill(int(subprocess.check_output(["pgrep", "-P", str(nodes[1].pid)])), signal.SIGKILL)
        assert "Another rank has failed" in nodes[0].communicate(timeout=60)[1]
        assert all(node.wait(60) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()


def test_slurm_variables_are_translated_to_torch_variables():
    step = {"SLURM_JOB_ID": "123456", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "MASTER_ADDR": "127.0.0.1"}
    assert get_launcher_environment(step | {"SLURM_NTASKS": "8"}) == {}
    environment = get_launcher_environment(step | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"})
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
    assert [environment[name] for name in names] == ["5", "8", "1", "4", "23456"]
