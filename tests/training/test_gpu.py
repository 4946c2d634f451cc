"""The default detector on a CUDA GPU. NCCL is tested in tests/distributed, and YOLOv2 in test_train_step.py."""

import numpy as np
import pytest
import torch

import detection
from detection.config import make_config
from detection.data import read_dataset
from detection.data.synthetic import write_shapes
from detection.models.detector import build_detector
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.interruptions import StopRequest
from detection.training.train_step import TrainStep
from detection.utils.errors import Stopped

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SMALL_MODEL = {"pretrained_backbone": False, "neck_width": 16, "img_size": 96, "start_scale": 0.6, "mosaic": 0.3}


def build_train_step(shapes, **options):
    dataset = read_dataset(shapes)
    config = make_config("fast", SMALL_MODEL | {"batch_size": 4} | options)
    train_step = TrainStep(build_detector(config, dataset.class_names, {}), DeviceContext.from_config(config))
    return train_step, TrainingBatches(dataset, config).load_batch(0)[0].to(train_step.device_context.device)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_moves_between_devices_and_its_model_predicts_the_same_on_both(tmp_path, precision):
    write_shapes(tmp_path / "data", 80)
    options = SMALL_MODEL | {
        "epochs": 24,
        "precision": precision,
        "workers": 1,
        "out": tmp_path / "run",
        "resume": True,
    }
    for device in ("cuda", "cuda", "cpu"):
        stop = StopRequest()
        with pytest.raises(Stopped):
            callbacks = [lambda _, stop=stop: setattr(stop, "signal", 15)]
            detection.train(tmp_path / "data", device=device, stop=stop, callbacks=callbacks, **options)
    run = detection.train(tmp_path / "data", device="cuda", **options)
    assert [record["epoch"] for record in run.history] == list(range(1, 25))
    image_paths = sorted((tmp_path / "data/JPEGImages").iterdir())[:8]
    cpu_model, gpu_model = (detection.load(run.folder, device) for device in ("cpu", "cuda"))
    for path in image_paths:
        np.testing.assert_allclose(gpu_model.predict(path).boxes, cpu_model.predict(path).boxes, atol=0.01)
    assert run.scores["voc_map"] > 0.5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_synchronizes_and_a_non_finite_one_changes_nothing(shapes, precision):
    train_step, batch = build_train_step(shapes, precision=precision)
    for _ in range(20):  # until the fp16 loss scale settles
        train_step.run(batch, 0.1)
    before = [tensor.clone() for tensor in train_step.trainable_parameters + train_step.bn_statistics]
    skipped_count = train_step.count_skipped_steps()
    input_std = train_step.fused_model.backbone.std
    original_std = input_std.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        input_std.fill_(torch.nan)
        train_step.run(batch, 0.1)
        after = [tensor.clone() for tensor in train_step.trainable_parameters + train_step.bn_statistics]
        input_std.copy_(original_std)
        loss = train_step.run(batch, 0.1)["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert train_step.count_skipped_steps() == skipped_count + 1
    assert loss.isfinite()
    assert all(tensor.isfinite().all() for tensor in train_step.trainable_parameters + train_step.ema_tensors)
    assert not torch.equal(train_step.model.pyramid.up[0][0].weight, train_step.ema.pyramid.up[0][0].weight)
