"""Building a Predictor around a PyTorch Detector."""

import numpy as np
import torch

from detection.inference.predictor import BATCH_PIXELS, Predictor
from detection.models.adapters.hub import HubDetector
from detection.models.dense import DenseDetector
from detection.models.detector import Detector
from detection.models.freezing import fuse_conv_bn
from detection.runtime.device import DeviceContext
from detection.structures.instances import Instances
from detection.transforms.geometry import IdentityResizePolicy, InputBatch

GPU_BATCH_PIXELS = 4 * BATCH_PIXELS
HUB_GPU_BATCH_PIXELS = 2 * BATCH_PIXELS  # published hub models need more memory per pixel than the built-in detectors


def build_predictor(model: Detector, device_context: DeviceContext) -> Predictor:
    """Return a Predictor for the current weights of `model`. Build a new one after the weights change."""
    fused_model = fuse_conv_bn(model)

    def move_images(images: np.ndarray) -> torch.Tensor:
        """Copy channels-last images to the device, and return a channels-first view."""
        return torch.from_numpy(images).to(device_context.device).movedim(-1, -3)

    def run_network(inputs: InputBatch, threshold: float) -> list[Instances]:
        with device_context.enable_inference():
            if isinstance(inputs, list):
                assert isinstance(fused_model, HubDetector)
                outputs = fused_model.detect_unstacked([move_images(image) for image in inputs])
            elif isinstance(fused_model, DenseDetector):
                return fused_model.detect_instances(move_images(inputs), threshold)
            else:
                outputs = fused_model.detect(move_images(inputs))
        return [Instances.from_detector_output(rows.float().cpu().numpy().reshape(-1, 6)) for rows in outputs]

    is_cpu = device_context.device.type == "cpu"
    resize_policy = model.geometry()
    batch_pixels = BATCH_PIXELS if is_cpu else GPU_BATCH_PIXELS
    if isinstance(resize_policy, IdentityResizePolicy):
        batch_pixels = 0 if is_cpu else HUB_GPU_BATCH_PIXELS  # 0 gives one image per batch
    return Predictor(
        run_network,
        resize_policy,
        model.config.nms_iou,
        thread_count=torch.get_num_threads() if is_cpu else max(1, device_context.workers),
        prefetch=not is_cpu,
        batch_pixels=batch_pixels,
    )
