"""Simulations of other machines: GPUs that PyTorch cannot use, Apple's MPS, macOS and Windows."""

import logging
import multiprocessing
import ntpath
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detection import cli
from detection.config import make_config
from detection.data import read_dataset
from detection.data.discovery.file_index import FileIndex
from detection.models.detector import Detector, build_detector, get_registered_detector
from detection.runtime import gpu_check
from detection.runtime.device import DeviceContext, select_device
from detection.training import loader
from detection.training.batches import TrainingBatches
from detection.training.interruptions import translate_runtime_errors
from detection.training.train_step import TrainStep
from detection.utils.errors import UserError
from detection.utils.log import log

CPU = DeviceContext(torch.device("cpu"), "fp32", 0)
BASE_OPTIONS = {"img_size": 64, "batch_size": 2, "pretrained_backbone": False}
STRATA_OPTIONS = {"arch": "strata", "backbone": "test_efficientnet", "neck_width": 16}
CUDA_13_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu_check.get_default_device.cache_clear()
    yield messages
    gpu_check.get_default_device.cache_clear()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine where PyTorch finds no GPU")
@pytest.mark.parametrize(
    ("build", "driver", "capability", "hint"),
    [
        (None, "581.29", "8.6", "built for CUDA 13:"),
        (None, "581.29", "6.1", "built for CUDA 12.6:"),
        (None, "560.94", "8.6", "built for CUDA 12.6:"),
        ("13.0", "550.54.15", "9.0", "built for CUDA 12.6:"),
        ("13.0", "575.57.08", "12.0", "Update the driver"),
        ("12.6", "470.256.02", "not a valid field", "Update the driver"),
        ("13.0", "580.65.06", "8.6", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_pytorch_does_not_detect_warns_once(build, driver, capability, hint, logged_warnings, monkeypatch):
    gpu_fields = {"name": "NVIDIA GeForce RTX 3060", "driver_version": driver, "compute_cap": capability}
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(subprocess, "check_output", lambda query, **_: f"{gpu_fields[query[1].split('=')[1]]}\n" * 2)
    assert select_device("auto") == select_device("auto") == torch.device("cpu")
    [warning] = logged_warnings
    assert "RTX 3060" in warning and hint in warning
    with pytest.raises(UserError, match=hint):
        select_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_check.describe_undetected_gpu() is None


@pytest.mark.parametrize(
    ("capability", "targets", "suggested_cuda"),
    [
        ((6, 1), CUDA_13_TARGETS, "12.6"),
        ((7, 0), CUDA_13_TARGETS, "12.6"),
        ((12, 0), CUDA_13_TARGETS[:4], "13"),
        ((8, 9), CUDA_13_TARGETS, None),
        ((13, 0), CUDA_13_TARGETS, None),
    ],
)
def test_a_gpu_without_kernels_falls_back_to_the_cpu(capability, targets, suggested_cuda, logged_warnings, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    assert select_device("auto").type == ("cpu" if suggested_cuda else "cuda")
    suggestions = [re.search(r"for CUDA (\S+):", warning)[1] for warning in logged_warnings]
    assert suggestions == ([suggested_cuda] if suggested_cuda else [])


@cache
def read_operator_entries():
    """Return PyTorch's native_functions.yaml entries by operator. Each lists the devices that have kernels for it."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    return dict(re.findall(r"^- func: ([\w.]+)\((.*\n(?:  .*\n)*)", text, re.M))


def is_supported_on_mps(operator_name):
    entry = read_operator_entries()[operator_name]
    delegate = re.search(r"structured_delegate: (\S+)", entry)
    if delegate:
        return "MPS" in entry or is_supported_on_mps(delegate[1])
    return "dispatch:" not in entry or "MPS" in entry or "Composite" in entry


class MpsOperatorRecorder(TorchDispatchMode):
    """Records the operators that are called, and those whose kernel or dtype MPS does not support."""

    def __init__(self):
        super().__init__()
        self.called = set()
        self.unsupported = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        name = operator.name().removeprefix("aten::")
        dtypes = {value.dtype for value in tree_leaves((arguments, result)) if torch.is_tensor(value)}
        self.called.add(name)
        if name in read_operator_entries() and not is_supported_on_mps(name):
            self.unsupported.add(name)
        if torch.float64 in dtypes or (name.startswith("scatter_reduce") and not result.is_floating_point()):
            self.unsupported.add(f"{name} of {dtypes}")
        return result


def build_step_and_batch(shapes, options, device_context=CPU):
    config = make_config(BASE_OPTIONS, options)
    dataset = read_dataset(shapes)
    model = build_detector(config, dataset.class_names, get_registered_detector(config.arch).fit(dataset, config, None))
    return TrainStep(model, device_context), TrainingBatches(dataset, config).load_batch(0)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({**STRATA_OPTIONS, "opt": opt} for opt in ("muon", "adamw", "sgd", "radam", "tadam", "adamp", "adabelief")),
        {"arch": "yolov2", "backbone": "test_resnet", "head_width": 16, "grid_stride": 16},
        {"arch": "ssdlite320_mobilenet_v3_large"},
    ],
    ids=lambda options: options.get("opt", options["arch"]),
)
def test_training_and_prediction_use_only_operators_that_mps_supports(shapes, options):
    assert is_supported_on_mps("add.Tensor") and not is_supported_on_mps("_cudnn_rnn")
    train_step, batch = build_step_and_batch(shapes, options)
    with MpsOperatorRecorder() as recorder:
        train_step.run(batch, 1)
        train_step.ema.detect(batch.images)
    assert "convolution_backward" in recorder.called
    assert not recorder.unsupported


class FakeMpsDevice(str):
    type = "mps"


@pytest.mark.slow
def test_mps_gets_contiguous_batch_norm_inputs_and_skips_a_nan_step(shapes, monkeypatch):
    monkeypatch.setattr(DeviceContext, "set_seed", lambda *_: None)
    train_step, batch = build_step_and_batch(shapes, STRATA_OPTIONS, DeviceContext(FakeMpsDevice("cpu"), "fp32", 0))
    contiguous = []
    steps = set()
    for layer in train_step.fused_model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, inputs: contiguous.append(inputs[0].is_contiguous()))
    train_step.optimizer.register_step_pre_hook(lambda *_: steps.add(train_step.batch_count))
    train_step.run(batch, 1)
    train_step.run(batch._replace(images=batch.images * torch.nan), 1)
    assert contiguous and all(contiguous)
    assert (steps, train_step.count_skipped_steps()) == ({1}, 1)


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        (NotImplementedError("The operator 'aten::x' is not currently implemented for the MPS device."), "device cpu"),
        (RuntimeError("InvalidCxxCompiler: Compiler: cl is not found."), "--compile needs"),
        (RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms for recv"), "--resume"),
    ],
)
def test_platform_errors_become_user_errors_with_a_hint(error, hint):
    with pytest.raises(UserError, match=hint), translate_runtime_errors():
        raise error


def test_compile_is_rejected_for_a_detector_without_forward():
    class DetectorWithoutForward(Detector):
        loss = detect = None

    with pytest.raises(UserError, match="--compile acts on"):
        TrainStep(DetectorWithoutForward(make_config({"compile": True}, {})), CPU)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("system", "method"), [("win32", None), ("linux", "spawn"), ("linux", "forkserver")])
@pytest.mark.parametrize("transform", [None, lambda image, boxes, labels, rng: (255 - image, boxes, labels)])
def test_workers_give_the_same_batches_and_exit_with_any_start_method(shapes, system, method, transform, monkeypatch):
    monkeypatch.setattr(loader, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)
    samples = TrainingBatches(read_dataset(shapes), make_config(BASE_OPTIONS, {"mosaic": 0.5}), transform)
    children = set(multiprocessing.active_children())
    device_context = DeviceContext(CPU.device, "fp32", 2)
    batches = loader.load_batches(samples, ((number, 0.0) for number in range(10**6)), device_context)
    for number in range(6):
        torch.testing.assert_close(next(batches)[0], samples.load_batch(number, 0.0)[0], atol=0, rtol=0)
    assert len(set(multiprocessing.active_children()) - children) == (2 if method == "forkserver" else 0)
    batches.close()
    assert set(multiprocessing.active_children()) <= children
    assert not any(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate())
    assert len(list(loader.load_batches(samples, [(0, 0.0), (1, 0.0)], device_context))) == 2


@pytest.mark.slow
def test_a_command_starts_no_resource_tracker_with_the_forkserver_default():
    program = """
from multiprocessing import context, resource_tracker
context._default_context._default_context = context.ForkServerContext()
from detection.cli.process import tune_process
from tqdm import tqdm
tune_process()
tqdm.get_lock()
print(resource_tracker._resource_tracker._pid)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "None"


def test_a_directory_containing_all_images_is_not_a_partition_with_windows_separators(shapes, tmp_path, monkeypatch):
    shutil.copytree(shapes / "JPEGImages", tmp_path / "export/test/images")
    with monkeypatch.context() as windows:
        windows.setattr(os, "path", SimpleNamespace(**vars(os.path) | {"commonpath": ntpath.commonpath}))
        partitions = FileIndex(tmp_path).directory_partitions
    assert partitions["export/test/images"] is None


def test_arguments_are_expanded_and_quoted_for_windows_shells(tmp_path, monkeypatch):
    for name in ("b", "a"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "platform", "win32")
    assert cli.expand_wildcards(["leaderboard", "*", r"^(\d*)_"]) == ["leaderboard", "a", "b", r"^(\d*)_"]
    assert cli.format_shell_command(["--out", r"runs\a", "my data"]) == r'--out runs\a "my data"'


@pytest.mark.slow
def test_a_command_prints_its_error_and_suppresses_library_output_at_exit(tmp_path):
    exit_hook = "import atexit, os; atexit.register(os.write, 2, b'leaked types')"
    program = f"{exit_hook}; from detection.cli import script; script('leaderboard', {str(tmp_path)!r})"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, "error:" in process.stderr, "leaked" in process.stderr) == (1, True, False)


@pytest.mark.slow
def test_the_wheel_has_two_packages_and_finds_its_recipes(tmp_path):
    project = Path(__file__).parents[1]
    wheel = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))["tool"]["hatch"]["build"]["targets"]["wheel"]
    for source, target in ({name: name for name in wheel["packages"]} | wheel["force-include"]).items():
        shutil.copytree(project / source, tmp_path / target)
    assert {path.name for path in tmp_path.iterdir()} == {"detection", "splits"}
    program = "from detection.config import recipes; print(recipes.RECIPES, recipes.read_recipe('fast')['arch'])"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.strip() == f"{tmp_path / 'detection/configs'} strata"
