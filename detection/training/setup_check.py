"""Checks before a run: a grid of its augmented samples, and whether the model can overfit one batch."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from detection.config import Config
from detection.data import Dataset
from detection.inference.torch_network import build_predictor
from detection.metrics.scoring import compute_metrics
from detection.models.detector import Detector
from detection.models.freezing import apply_freezing
from detection.models.planning import get_training_objects
from detection.reporting.image_grid import MAX_GRID_CELLS, GridCell, save_image_grid
from detection.reporting.tables import format_percent
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.kept_classes import drop_kept_classes
from detection.training.train_step import TrainStep, format_divergence_hint
from detection.transforms.shape_targets import decode_targets
from detection.utils.errors import UserError
from detection.utils.log import log

BATCH_SIZE = 4
MAX_STEPS = 300
WARMUP_STEPS = 10
EVALUATION_INTERVAL = 20  # in steps
TARGET_MAP50 = 0.8
NO_AUGMENTATION = {
    "flip": 0.0,
    "zoom": 1.0,
    "rotate": 0.0,
    "shift": 0.0,
    "colour": 0.0,
    "mosaic": 0.0,
    "multi_scale": 0.0,
    "crops_per_image": 1,
}


def save_samples(training: Dataset, config: Config, path: Path) -> None:
    """Save the run's first augmented samples, with their boxes, as an image grid."""
    batches = TrainingBatches(training, config)
    cells = []
    for index in range(MAX_GRID_CELLS):
        pass_index, position = divmod(index, len(training))
        image, *targets = batches.load_sample(pass_index, position, scale=1.0, progress=0.0, decoded={})
        objects = decode_targets(*targets).rescale(1 / np.array(config.sample_size))
        caption = f"sample {index + 1}, boxes: {len(objects)}"
        cells.append(GridCell(image, objects.xyxy, objects.labels, caption, objects))
    save_image_grid(cells, training.class_names, path)


def fit_one_batch(training: Dataset, model: Detector) -> None:
    """Overfit a copy of `model` to a few unaugmented images. Raise UserError if inference cannot find their objects."""
    model = copy.deepcopy(model)
    config = replace(model.config, **NO_AUGMENTATION, batch_size=BATCH_SIZE, accumulate=1)
    model.config = config
    device_context = DeviceContext.from_config(config)
    objects, _ = get_training_objects(training)
    image_indices = np.random.default_rng(config.seed).permutation(np.flatnonzero(objects.counts_per_image))
    subset = training.select_images(image_indices[:BATCH_SIZE])
    batches = TrainingBatches(subset, config)
    train_step = TrainStep(apply_freezing(model), device_context)
    log.info(
        f"Overfitting one batch of {len(subset)} images and {len(subset.get_objects())} objects on {device_context}"
    )
    for step in range(1, MAX_STEPS + 1):
        batch, _ = batches.load_batch(step)
        lr_factor = min(step / WARMUP_STEPS, 1 - step / (MAX_STEPS + 1))
        loss = train_step.run(batch, lr_factor)["loss"].item()
        if not math.isfinite(loss):
            raise UserError(f"The loss became {loss} at step {step} {format_divergence_hint(config, device_context)}")
        if step == 1 or step % EVALUATION_INTERVAL == 0:
            predictions = build_predictor(train_step.ema, device_context).predict_dataset(subset)
            boxes = drop_kept_classes(predictions, subset).boxes
            map50 = compute_metrics(subset, boxes, None, with_coco=False)["voc_map"] or 0.0
            log.info(f"  step {step:>3}  loss {loss:.3f}  mAP50 {format_percent(map50)}")
            if map50 >= TARGET_MAP50:
                log.info("The setup works: the model detects the objects of the batch that it was trained on.")
                return
    raise UserError(
        f"The model did not overfit one batch in {MAX_STEPS} steps: mAP50 stayed below {TARGET_MAP50:.0%}. "
        "Check the boxes with --show-samples; then try another --lr, or for small objects a larger --img-size."
    )
