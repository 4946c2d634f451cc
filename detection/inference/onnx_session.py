"""Creating an onnxruntime session on the CPU or a CUDA device. It does not import torch."""

import os
import re
import sys
from contextlib import redirect_stdout
from types import ModuleType
from typing import TYPE_CHECKING, Any

from detection.utils import distributed
from detection.utils.errors import UserError
from detection.utils.log import log

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:[0-9]+)?")
CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 rounds fp32 mantissas to 10 bits, which makes a GPU's boxes differ from a CPU's
    "cudnn_conv_algo_search": "HEURISTIC",  # an exhaustive search would benchmark each layer for each batch size
}


def get_thread_count() -> int:
    """Return the thread count from OMP_NUM_THREADS or the CPU affinity, both of which onnxruntime ignores.

    0 means that neither sets a limit, and selects onnxruntime's default.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal():
        return int(requested)
    available_count = os.process_cpu_count() or 0
    return available_count if available_count != os.cpu_count() else 0


def create_session(content: bytes, model_name: str, device: str = "cpu") -> InferenceSession:
    """Create a session from bytes, so that the model cannot refer to external files. `model_name` is for errors.

    The `device` "auto" selects CUDA if onnxruntime has that provider and can initialize it, and otherwise the CPU.
    """
    if not DEVICE_PATTERN.fullmatch(device):
        raise UserError(
            f"The ONNX model {model_name} cannot run on --device {device}. Pass auto, cpu, cuda or cuda:N, or pass the "
            "run directory instead."
        )
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError(f"Running {model_name} needs onnxruntime. Install it with: pip install onnxruntime") from error

    if device != "cpu" and CUDA_PROVIDER in onnxruntime.get_available_providers():
        return _create_cuda_session(onnxruntime, content, model_name, device)
    if device.startswith("cuda"):
        raise UserError(
            f"--device {device} cannot run {model_name}, since the installed onnxruntime has no {CUDA_PROVIDER}. Pass "
            "--device cpu, or run: pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return _create_cpu_session(onnxruntime, content, model_name)


def is_cuda_session(session: InferenceSession) -> bool:
    return CUDA_PROVIDER in session.get_providers()


def _create_cpu_session(runtime: ModuleType, content: bytes, model_name: str) -> InferenceSession:
    try:
        return _open_session(runtime, content, [CPU_PROVIDER])
    except Exception as error:  # onnxruntime has no common exception class
        raise UserError(
            f"onnxruntime cannot load {model_name}, which is corrupt or not an ONNX model ({str(error)[:200]}). "
            "Copy or export it again."
        ) from error


def _create_cuda_session(runtime: ModuleType, content: bytes, model_name: str, device: str) -> InferenceSession:
    """Create a CUDA session. If that fails, return a CPU session for `device` "auto", and otherwise raise UserError."""
    provider_options = CUDA_OPTIONS | {"device_id": str(_select_gpu_index(device))}
    try:
        with redirect_stdout(sys.stderr):  # it prints its failures, and stdout is for results
            runtime.preload_dlls()  # finds the CUDA and cuDNN libraries that pip installed
        session = _open_session(runtime, content, [(CUDA_PROVIDER, provider_options), CPU_PROVIDER])
    except Exception as error:  # onnxruntime has no common exception class
        reason = str(error)[:400]
        session = _create_cpu_session(runtime, content, model_name)  # raises if the cause is the file
    else:
        if is_cuda_session(session):
            return session
        # onnxruntime only logs this failure, and omits the provider.
        reason = "its libraries could not be loaded"
    message = (
        f"onnxruntime cannot initialize {CUDA_PROVIDER} ({reason}). Check the GPU's index and driver, and the CUDA and "
        "cuDNN versions that onnxruntime-gpu requires, or pass --device cpu."
    )
    if device != "auto":
        raise UserError(f"--device {device} cannot run {model_name}: {message}")
    log.warning(f"Running {model_name} on the CPU: {message}")
    return session


def _open_session(runtime: ModuleType, content: bytes, providers: list[Any]) -> InferenceSession:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_thread_count()
    # With its fallback, onnxruntime would switch to the CPU after a provider's error, even for --device cuda.
    return runtime.InferenceSession(content, options, providers, enable_fallback=False)


def _select_gpu_index(device: str) -> int:
    """Return this rank's GPU. A launcher exposes either all of the node's GPUs to a rank, or only its own."""
    if distributed.get_world_size() == 1:
        return int(device.partition(":")[2] or 0)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_count = len(visible_devices.split(",")) if visible_devices else distributed.get_local_world_size()
    return distributed.get_local_rank() % gpu_count
