"""--find-lr: the learning-rate range test, which trains briefly at an exponentially increasing learning rate."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from detection.data import Dataset
from detection.models.detector import Detector
from detection.models.freezing import apply_freezing
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.loader import load_batches
from detection.training.train_step import TrainStep

LEARNING_RATES = np.geomspace(1e-6, 10, 140)
SMOOTHING_WINDOW = 9  # in batches
DIVERGENCE_FACTOR = 2.0  # the test ends once the loss exceeds its initial values by this factor
LR_DIVISOR = 10  # the loss is lowest just before it diverges, at a rate that is too high for a whole run


def find_lr(training: Dataset, model: Detector, plot_path: Path) -> float:
    """Plot the loss against the learning rate, and return a suggestion for --lr. `model` is not changed."""
    losses = _record_losses(training, model)
    smoothed_losses = np.convolve(losses, np.ones(SMOOTHING_WINDOW) / SMOOTHING_WINDOW, "valid")
    window_rates = LEARNING_RATES[SMOOTHING_WINDOW // 2 :][: len(smoothed_losses)]
    suggested_lr = float(f"{window_rates[smoothed_losses.argmin()] / LR_DIVISOR:.0e}")

    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
    axes.plot(LEARNING_RATES[: len(losses)], losses, color="lightgray", label="per batch")
    axes.plot(window_rates, smoothed_losses, label=f"moving average of {SMOOTHING_WINDOW} batches")
    axes.axvline(suggested_lr, color="black", linestyle="--", label=f"suggested: {suggested_lr:g}")
    axes.legend()
    plot_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot_path, metadata={"Software": "stratadet"})  # lets check_outputs recognize it as replaceable
    return suggested_lr


def _record_losses(training: Dataset, model: Detector) -> list[float]:
    """Train a copy of `model` for one batch at each of LEARNING_RATES, until the loss diverges."""
    model = copy.deepcopy(model)
    model.config = replace(model.config, lr=1.0, accumulate=1)
    device_context = DeviceContext.from_config(model.config)
    train_step = TrainStep(apply_freezing(model), device_context)
    requests = ((batch_index, 1.0) for batch_index in range(len(LEARNING_RATES)))
    batches = load_batches(TrainingBatches(training, model.config), requests, device_context)
    learning_rates = tqdm(LEARNING_RATES, "testing learning rates", leave=False, disable=None)
    losses: list[float] = []
    for lr, (batch, _) in zip(learning_rates, batches, strict=True):
        loss = float(train_step.run(batch, float(lr))["loss"])
        # "not <" is also true for NaN.
        if len(losses) >= SMOOTHING_WINDOW and not loss < DIVERGENCE_FACTOR * max(losses[:SMOOTHING_WINDOW]):
            break
        losses.append(loss)
    return losses
