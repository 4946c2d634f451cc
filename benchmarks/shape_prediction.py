"""Time a model of --task obb or mask on decoded images, with and without its shape head, at a fixed object count.

python benchmarks/shape_prediction.py RUN IMAGE...
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np

from detection.inference.checkpoint import Checkpoint
from detection.inference.inputs import decode_image
from detection.inference.predictor import ImageReader, Predictor
from detection.inference.torch_network import build_predictor
from detection.runtime.device import DeviceContext

ROUND_COUNT = 5


def time_prediction(predictor: Predictor, reader: ImageReader, threshold: float) -> float:
    start_time = time.process_time()
    list(predictor.stream([reader], threshold, live=True))
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--objects", type=int, default=20)
    options = parser.parse_args()
    model = Checkpoint.load(options.run).build_model(device="cpu")
    device_context = DeviceContext.from_config(model.config, for_training=False)
    model = device_context.move_to_device(model).requires_grad_(False)
    plain_model = copy.deepcopy(model)
    plain_model.shape_head = None
    predictors = [build_predictor(detector, device_context) for detector in (plain_model, model)]

    seconds = []
    for path in options.images:
        image = decode_image(path, None)
        reader = ImageReader(image.shape[1::-1], image.view)
        (detections,) = predictors[1].stream([reader])
        if len(detections) >= options.objects:
            threshold = detections.scores[options.objects - 1]
            rounds = [[time_prediction(item, reader, threshold) for item in predictors] for _ in range(ROUND_COUNT)]
            seconds.append(np.min(rounds, axis=0))
    plain_ms, shape_ms = 1000 * np.mean(seconds, axis=0)
    print(f"{len(seconds)} images with {options.objects} detections, input size {model.config.input_size}")
    print(f"boxes {plain_ms:.1f} ms, {model.config.task} {shape_ms:.1f} ms, ratio {shape_ms / plain_ms:.2f}")


if __name__ == "__main__":
    main()
