"""The training step: optimizers, accumulation, clipping, the EMA and skipped steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from detection.config import make_config
from detection.data import read_dataset
from detection.inference.torch_network import build_predictor
from detection.metrics.scoring import compute_metrics
from detection.models.detector import build_detector, get_registered_detector
from detection.models.layer_conversion import synchronize_batch_norm
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.schedule import compute_lr_factor
from detection.training.train_step import TrainStep
from detection.utils.errors import UserError

NO_AUGMENTATION = {"flip": 0, "zoom": 1, "shift": 0, "colour": 0}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_train_step(dataset, **options):
    config = make_config("yolov2-demo", {"device": "cpu", "img_size": 64, "batch_size": 4} | options)
    model = build_detector(config, dataset.class_names, get_registered_detector(config.arch).fit(dataset, config, None))
    batches = TrainingBatches(dataset, config)
    return TrainStep(model, DeviceContext.from_config(config)), [batches.load_batch(index)[0] for index in range(2)]


@pytest.mark.slow
def test_the_loss_fits_a_batch_of_real_crowded_images(real_data):
    dataset = read_dataset(real_data / "coco-tiny/annotations/instances_val2017.json")
    sides = np.sqrt(dataset.boxes.area)
    min_sides = np.array(
        [sides[dataset.boxes.get_image_slice(image)].min(initial=999) for image in range(len(dataset))]
    )
    dataset = dataset.select_images(np.flatnonzero((dataset.boxes.counts_per_image >= 3) & (min_sides > 25))[:4])
    assert len(dataset) == 4
    train_step, batches = build_train_step(dataset, img_size=128, **NO_AUGMENTATION)
    for step in range(200):
        train_step.run(batches[0], compute_lr_factor(train_step.config, step / 200))
    predictions = build_predictor(train_step.ema, train_step.device_context).predict_dataset(dataset).boxes
    assert compute_metrics(dataset, predictions, None)["det_err"] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("opt", ["sgd", "adamw", "radam", "tadam", "adamp", "adabelief"])
def test_each_optimizer_lowers_the_loss(shapes, opt, device):
    lr = 0.02 if opt in ("sgd", "radam") else 0.003  # RAdam starts out as SGD
    train_step, batches = build_train_step(read_dataset(shapes), opt=opt, lr=lr, device=device)
    losses = [float(train_step.run(batches[0], 1)["loss"]) for _ in range(60)]
    assert losses[-1] < 0.85 * losses[0]


def test_accumulating_a_batch_twice_is_one_step_on_it(shapes):
    head_weights = []
    for accumulate in (1, 2):
        train_step, batches = build_train_step(read_dataset(shapes), opt="sgd", accumulate=accumulate, precision="fp32")
        for _ in range(accumulate):
            train_step.run(batches[0], 1)
        head_weights.append(train_step.model.head.predictors["16"].weight)
    torch.testing.assert_close(*head_weights)


def test_clipping_bounds_the_step(shapes):
    train_step, batches = build_train_step(read_dataset(shapes), opt="sgd", lr=1, weight_decay=0, clip_grad=0.1)
    before = torch.cat([parameter.detach().flatten() for parameter in train_step.trainable_parameters])
    train_step.run(batches[0], 1)
    after = torch.cat([parameter.detach().flatten() for parameter in train_step.trainable_parameters])
    assert float((after - before).norm()) == pytest.approx(0.1 * (1 + 0.9), rel=1e-3)  # Nesterov's first step


def test_the_ema_follows_the_weights_and_the_batch_norm_statistics(shapes):
    train_step, batches = build_train_step(read_dataset(shapes), ema=0.05)
    history = []
    for index in range(2):
        train_step.run(batches[index], 1)
        history.append({name: tensor.clone() for name, tensor in train_step.model.state_dict().items()})
    for name, averaged in train_step.ema.state_dict().items():
        if averaged.is_floating_point():
            torch.testing.assert_close(averaged, 0.05 * history[0][name] + 0.95 * history[1][name])


def test_onecycle_matches_torch():
    config = replace(make_config(None, {}), sched="onecycle")
    optimizer = torch.optim.SGD([torch.zeros(1)])
    reference = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1, total_steps=1000)
    for step in range(999):
        assert compute_lr_factor(config, step / 1000) == pytest.approx(reference.get_last_lr()[0], abs=0.01)
        optimizer.step()
        reference.step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("opt", ["adamw", "sgd"])
def test_a_step_that_is_not_finite_changes_nothing_and_many_stop_the_run(shapes, opt, device):
    train_step, batches = build_train_step(read_dataset(shapes), opt=opt, batch_size=2, device=device)
    train_step.run(batches[0], 1)
    before = [tensor.clone() for tensor in train_step.trainable_parameters + train_step.bn_statistics]
    nan_hook = train_step.fused_model.backbone.body.conv1.register_forward_hook(
        lambda _, __, output: output * torch.nan
    )
    train_step.run(batches[0], 1)
    torch.testing.assert_close(train_step.trainable_parameters + train_step.bn_statistics, before, atol=0, rtol=0)
    assert train_step.count_skipped_steps() == 1
    for _ in range(24):
        train_step.run(batches[0], 1)
    with pytest.raises(UserError, match="Lower --lr"):
        train_step.count_skipped_steps()
    nan_hook.remove()
    assert train_step.run(batches[0], 1)["loss"].isfinite()
    assert train_step.count_skipped_steps() == 25
    assert all(tensor.isfinite().all() for tensor in train_step.ema_tensors)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_large_depthwise_kernels_learn_with_frozen_batch_norm(shapes, precision):
    options = {"backbone": "mobilenetv3_small_050", "pretrained_backbone": True, "freeze_norm": True, "batch_size": 2}
    train_step, batches = build_train_step(read_dataset(shapes), **options, precision=precision, weight_decay=0)
    kernel = train_step.model.backbone.body.blocks[2][0].conv_dw.weight
    before = kernel.detach().clone()
    assert train_step.run(batches[0], 1)["loss"].isfinite()
    assert kernel.shape[2] == 5
    assert not torch.equal(kernel, before)


def test_synchronized_batch_norm_shares_the_networks_tensors(shapes):
    train_step, _ = build_train_step(read_dataset(shapes))
    synchronize_batch_norm(train_step.fused_model, torch.device("cuda"))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in train_step.fused_model.modules())
    shared = {id(tensor) for tensor in (*train_step.fused_model.parameters(), *train_step.fused_model.buffers())}
    assert shared >= set(map(id, train_step.trainable_parameters + train_step.bn_statistics))
