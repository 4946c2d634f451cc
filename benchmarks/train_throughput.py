"""The training throughput of the paper's YOLOv2 in images per second, including data loading, against Holocron's.

    python benchmarks/train_throughput.py [--batch-size N] [--seconds S] [--compile]

Runs on the GPU if there is one. It generates its own images and downloads nothing.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

from detection.cli.process import tune_process
from detection.config.detectors import YoloConfig
from detection.data import Dataset, Instances
from detection.models.freezing import apply_freezing
from detection.models.pylocron import holocron
from detection.models.yolov2 import Yolo
from detection.models.yolov2.anchors import PAPER_ANCHORS
from detection.models.yolov2.grid import AnchorGrid
from detection.models.yolov2.loss import compute_yolo_loss
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.feature_cache import FeatureCache
from detection.training.loader import load_batches
from detection.training.train_step import TrainStep

INPUT_SIDE = 416
CLASS_COUNT = 20
IMAGE_COUNT = 4096
FILE_COUNT = 64
OBJECTS_PER_IMAGE = 3
WIDTH = 500
HEIGHT = 375
Step = Callable[[], object]


def write_voc_like_dataset(root: Path) -> Dataset:
    """Write noise images with VOC's image size, file size and number of objects per image."""
    rng = np.random.default_rng(0)
    for index in range(FILE_COUNT):
        coarse = rng.integers(256, size=(HEIGHT // 6, WIDTH // 6, 3), dtype=np.uint8)
        image = cv2.resize(coarse, (WIDTH, HEIGHT))
        cv2.imwrite(str(root / f"{index}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
    top_left = rng.uniform(0, 170, (IMAGE_COUNT * OBJECTS_PER_IMAGE, 2))
    xyxy = np.hstack([top_left, top_left + rng.uniform(30, 200, top_left.shape)])
    boxes = Instances.from_rows(
        IMAGE_COUNT, np.arange(len(xyxy)) // OBJECTS_PER_IMAGE, xyxy, rng.integers(CLASS_COUNT, size=len(xyxy))
    )
    files = np.array([f"{index % FILE_COUNT}.jpg" for index in range(IMAGE_COUNT)])
    names = tuple(map(str, range(CLASS_COUNT)))
    sizes = np.tile([WIDTH, HEIGHT], (IMAGE_COUNT, 1))
    return Dataset(root, "synthetic", names, names, np.arange(IMAGE_COUNT), files, sizes, boxes)


class PillowSamples(torch.utils.data.Dataset):
    """A data pipeline like Holocron's: Pillow decoding, a crop, a flip, color jitter and float tensors."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(INPUT_SIDE, scale=(0.6, 1)),
                v2.RandomHorizontalFlip(),
                v2.ColorJitter(0.3, 0.3, 0.1, 0.02),
                v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample[1]["labels"]),
                v2.PILToTensor(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        boxes = self.dataset.boxes
        rows = boxes.get_image_slice(index)
        xyxy = tv_tensors.BoundingBoxes(boxes.xyxy[rows].astype("f4"), format="XYXY", canvas_size=(HEIGHT, WIDTH))
        target = {"boxes": xyxy, "labels": torch.from_numpy(boxes.labels[rows])}
        image, target = self.transform(Image.open(self.dataset.get_image_path(index)).convert("RGB"), target)
        return image, target | {"boxes": (target["boxes"].data / INPUT_SIDE).clamp(0, 1)}


def collate_samples(samples: list[Any]) -> Any:
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def build_holocron_step(dataset: Dataset, config: YoloConfig, device_context: DeviceContext) -> Step:
    """Return a step of Holocron's network, loss and trainer. It supports mixed precision on CUDA only."""
    cuda = device_context.device.type == "cuda"
    samples = PillowSamples(dataset)
    model = holocron.models.detection.yolov2(pretrained_backbone=False, num_classes=CLASS_COUNT)
    sampler = RandomSampler(samples, num_samples=10**7)
    loader = DataLoader(
        samples,
        config.batch_size,
        sampler=sampler,
        num_workers=device_context.workers,
        collate_fn=collate_samples,
        pin_memory=cuda,
    )
    optimizer = torch.optim.AdamW(model.parameters(), config.lr)
    trainer = holocron.trainer.DetectionTrainer(
        model, loader, loader, None, optimizer, gpu=0 if cuda else None, amp=cuda
    )
    trainer.scaler = torch.GradScaler(enabled=cuda)
    holocron.trainer.utils.freeze_model(model.train(), "backbone" if config.freeze_backbone else None)
    batches = iter(loader)
    return lambda: trainer._backprop_step(trainer._get_loss(*trainer.to_cuda(*next(batches))))


def build_stratadet_step(dataset: Dataset, config: YoloConfig, device_context: DeviceContext) -> Step:
    model = Yolo(config, dataset.class_names, anchors=(PAPER_ANCHORS * INPUT_SIDE).tolist())
    train_step = TrainStep(apply_freezing(model), device_context)
    if config.cache_features:
        subset = dataset.select_images(np.arange(config.batch_size))  # filling the cache is not what is timed
        cache = FeatureCache(train_step.ema, subset, device_context, with_flips=True)
        train_step.fused_model.backbone = cache
        batches = cache.iter_batches(TrainingBatches(subset, config), range(10**7))
    else:
        batches = load_batches(
            TrainingBatches(dataset, config), ((index, 0.0) for index in range(10**7)), device_context
        )
    return lambda: train_step.run(next(batches)[0], 1.0)


def measure_calls_per_second(step: Step, seconds: float, warmup_calls: int = 1) -> float:
    def read_clock() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(warmup_calls):
        step()
    start_time = read_clock()
    call_count = 0
    while time.perf_counter() - start_time < seconds:
        step()
        call_count += 1
    return call_count / (read_clock() - start_time)


def build_loss_steps(dataset: Dataset, device: torch.device) -> tuple[Step, Step]:
    """Return the forward and backward pass of Holocron's loss and of stratadet's, on the head outputs of 64 images."""
    model = holocron.models.detection.yolov2(pretrained_backbone=False, num_classes=CLASS_COUNT).to(device)
    _, boxes, labels = TrainingBatches(dataset, YoloConfig(batch_size=64)).load_batch(0)[0].to(device)
    targets = [
        {"boxes": image_boxes[keep] / INPUT_SIDE, "labels": image_labels[keep]}
        for image_boxes, image_labels, keep in zip(boxes, labels, labels >= 0, strict=True)
    ]
    head_outputs = torch.randn(64, 5 * (5 + CLASS_COUNT), 13, 13, device=device, requires_grad=True)
    grid = AnchorGrid(model.anchors * INPUT_SIDE, torch.full((5,), 32, device=device), INPUT_SIDE, INPUT_SIDE)
    return (
        lambda: sum(model._compute_losses(*model._format_outputs(head_outputs), targets).values()).backward(),
        lambda: sum(
            compute_yolo_loss(head_outputs.view(64, -1, 5 + CLASS_COUNT), grid, boxes, labels).values()
        ).backward(),
    )


def print_comparison(case: str, holocron_throughput: float, stratadet_throughput: float) -> None:
    speedup = stratadet_throughput / holocron_throughput
    throughputs = f"Holocron {holocron_throughput:7.1f}  stratadet {stratadet_throughput:7.1f} images/s"
    print(f"{case:<20} {throughputs}  {speedup:5.1f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=64 if torch.cuda.is_available() else 16)
    parser.add_argument("--seconds", type=float, default=10, help="the duration of each measurement")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true", help="also time the whole network under torch.compile")
    options = parser.parse_args()
    tune_process()
    unfrozen = YoloConfig(batch_size=options.batch_size, lr=1e-5, precision=options.precision)
    frozen = replace(unfrozen, freeze_backbone=True)
    device_context = DeviceContext.from_config(unfrozen)
    print(f"{device_context}; torch {torch.__version__}; batch {unfrozen.batch_size} at {INPUT_SIDE} px")
    with tempfile.TemporaryDirectory() as directory:
        dataset = write_voc_like_dataset(Path(directory))

        def measure_throughput(build: Callable[..., Step], config: YoloConfig) -> float:
            # The warmup drains the workers' queues, so that prefetched batches are not timed.
            step = build(dataset, config, device_context)
            return config.batch_size * measure_calls_per_second(
                step, options.seconds, warmup_calls=2 * device_context.workers + 1
            )

        cases = {
            "whole network": unfrozen,
            "frozen backbone": frozen,
            "cached features": replace(frozen, cache_features=True),
        }
        if options.compile:
            cases["whole, compiled"] = replace(unfrozen, compile=True)
        stratadet_throughput = {
            case: measure_throughput(build_stratadet_step, config) for case, config in cases.items()
        }
        holocron_throughput = {
            config.freeze_backbone: measure_throughput(build_holocron_step, config) for config in (unfrozen, frozen)
        }
        for case, config in cases.items():
            print_comparison(case, holocron_throughput[config.freeze_backbone], stratadet_throughput[case])
        print_comparison(
            "loss alone",
            *(64 * measure_calls_per_second(step, 2) for step in build_loss_steps(dataset, device_context.device)),
        )

        torch.set_num_threads(1)
        cv2.setNumThreads(0)
        pillow_samples = PillowSamples(dataset)
        batches = TrainingBatches(dataset, unfrozen)
        indices = cycle(range(IMAGE_COUNT))
        steps = (lambda: pillow_samples[next(indices)], lambda: batches.load_sample(0, next(indices), 1.0, 0.0, {}))
        print_comparison("data path, one core", *(measure_calls_per_second(step, 2) for step in steps))


if __name__ == "__main__":
    main()
