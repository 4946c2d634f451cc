"""Diagnosing an NVIDIA GPU that the installed PyTorch build cannot use, and naming a build that can."""

import os
import re
import subprocess
from functools import cache

import torch

from detection.utils.log import log

CUDA_13_HINT = "Reinstall torch and torchvision, built for CUDA 13: see https://pytorch.org/get-started/locally/"
CUDA_12_HINT = (
    "Install torch 2.14, the last built for CUDA 12.6: see https://pytorch.org/get-started/previous-versions/"
)
CUDA_13_MIN_DRIVER = 580
CUDA_12_MIN_DRIVER = 525
CUDA_13_MIN_CAPABILITY = 7.5
CUDA_12_MAX_CAPABILITY = 9.0


@cache  # so that the warning is logged once
def get_default_device() -> torch.device:
    """Return the accelerator if it is usable, and otherwise the CPU. Warn if a GPU is present but unusable."""
    device = torch.accelerator.current_accelerator(check_available=True)
    reason = describe_missing_kernels(device) if device else describe_undetected_gpu()
    if reason:
        log.warning(f"Running on the CPU, which is far slower than the GPU. {reason}")
    return device if device and not reason else torch.device("cpu")


def describe_missing_kernels(device: torch.device) -> str | None:
    """Return a message if PyTorch has no CUDA kernels for `device`, and otherwise None."""
    if device.type != "cuda" or not torch.version.cuda:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:
        return None
    for code_type, target_major, target_minor in targets:
        # A binary (sm) runs on later GPUs of its major version, and PTX code (compute) runs on all later GPUs.
        is_new_enough = (major, minor) >= (int(target_major), int(target_minor))
        if is_new_enough and (code_type == "compute" or int(target_major) == major):
            return None
    hint = CUDA_12_HINT if major + minor / 10 < CUDA_13_MIN_CAPABILITY else CUDA_13_HINT
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, whose compute "
        f"capability is {major}.{minor}. {hint}"
    )


def describe_undetected_gpu() -> str | None:
    """Return a message if nvidia-smi lists a GPU that PyTorch does not detect, unless it was hidden on purpose."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    try:
        gpu_name = _query_nvidia_smi("name")
        driver_version = _query_nvidia_smi("driver_version")
        driver_major = int(driver_version.partition(".")[0])
        # An older driver has no compute_cap field.
        capability = float(_query_nvidia_smi("compute_cap")) if driver_major >= CUDA_12_MIN_DRIVER else 0
    except OSError, subprocess.SubprocessError, ValueError:
        return None
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"PyTorch {torch.__version__}, built {build}, cannot use the {gpu_name} with driver {driver_version}. "
        f"{_suggest_fix(driver_major, capability)}"
    )


def _suggest_fix(driver_major: int, capability: float) -> str:
    """Return the action that lets PyTorch use a GPU with this driver version and compute capability."""
    min_driver = CUDA_13_MIN_DRIVER if capability > CUDA_12_MAX_CAPABILITY else CUDA_12_MIN_DRIVER
    if driver_major < min_driver:
        return f"Update the driver to {CUDA_13_MIN_DRIVER} or later."
    supports_cuda_13 = driver_major >= CUDA_13_MIN_DRIVER
    if torch.version.cuda and (supports_cuda_13 or torch.version.cuda.startswith("12")):
        return "This build and this driver are compatible, so check CUDA_VISIBLE_DEVICES, or restart the machine."
    return CUDA_13_HINT if supports_cuda_13 and capability >= CUDA_13_MIN_CAPABILITY else CUDA_12_HINT


def _query_nvidia_smi(field: str) -> str:
    """Return one field of the first GPU."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10).partition("\n")[0]
