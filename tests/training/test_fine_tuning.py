"""Fine-options with --init."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from torch.utils._pytree import tree_leaves

import detection
from detection.api.train import create_partitions
from detection.config import make_config
from detection.data import Instances, read_dataset
from detection.data.synthetic import write_shapes
from detection.models.detector import build_detector
from detection.training.configuration import ConfigRequest, resolve_config
from detection.training.start import create_initial_checkpoint
from detection.training.validation import Validator
from detection.utils.errors import UserError

SMALL_MODEL = {"backbone": "test_resnet", "img_size": 64}
DETECTORS = {
    "yolov2": (SMALL_MODEL | {"head": "light", "head_width": 32}, {"anchors": [[9, 9], [30, 20]]}),
    "strata": (SMALL_MODEL | {"neck_width": 16}, {}),
}


def compute_head_outputs(model):
    """Return the box outputs and the logits of a model with three classes, for a dummy input."""
    outputs = tree_leaves(model(model.probe()))[0].detach()
    return outputs.split([outputs.shape[2] - 3, 3], 2)


@pytest.mark.parametrize("arch", DETECTORS)
def test_shared_classes_keep_their_outputs_by_name(arch):
    options, fitted = DETECTORS[arch]
    source, model = (
        build_detector(make_config(None, options | {"arch": arch, "seed": seed}), names, fitted).eval()
        for seed, names in enumerate([("cat", "dog", "owl"), ("Owl", "yeti", "cat")])
    )
    for weights in source.parameters():
        weights.data += torch.randn(weights.shape, generator=torch.Generator().manual_seed(0)) / 50
    model.take_over(source)
    source_boxes, source_logits = compute_head_outputs(source)
    boxes, logits = compute_head_outputs(model)
    torch.testing.assert_close(boxes, source_boxes)
    torch.testing.assert_close(logits[..., [0, 2]], source_logits[..., [2, 0]])
    assert not torch.allclose(logits[..., 1], source_logits[..., 1])


@pytest.mark.parametrize("planned", [{}, {"chosen": ["grid_stride", "flip"]}])
def test_fine_tuning_on_a_few_images_keeps_the_accuracy(shapes, yolov2_run, tmp_path, planned):
    content = torch.load(yolov2_run.folder / "best.pt")
    torch.save(content | planned | {"config": content["config"] | {"flip": 0.0}}, tmp_path / "start.pt")
    write_shapes(tmp_path / "more", 20, seed=1)
    options = {"init": tmp_path / "start.pt", "epochs": 1, "epoch_repeats": 1, "lr": 1e-4}
    run = detection.train(tmp_path / "more", out=tmp_path / "run", **options)
    assert (run.config.grid_stride, run.config.flip) == (16, 0)
    before = detection.evaluate(shapes, checkpoint=yolov2_run.folder)["voc_map"]
    after = detection.evaluate(shapes, checkpoint=run.folder)["voc_map"]
    assert after > before - 0.1 > 0.3


def test_fine_tuning_takes_new_classes_and_validates_on_no_earlier_training_image(shapes, yolov2_run, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for annotation_path in (data / "Annotations").iterdir():
        annotation_path.write_text(
            annotation_path.read_text().replace("square", "angular").replace("triangle", "angular")
        )
    options = {"init": yolov2_run.folder, "freeze_backbone": True, "epochs": 1, "epoch_repeats": 1, "seed": 1}
    run = detection.train(data, out=tmp_path / "run", **options)
    before = yolov2_run.model.checkpoint
    after = run.model.checkpoint
    dataset = read_dataset(data)
    assert not before.training_image_hashes.match_images(dataset)[after.split.resolve(dataset)["val"]].any()
    assert (after.class_names, run.config.img_size, run.scores["images_trained_on"]) == (("angular", "circle"), 64, 0)
    assert all(torch.equal(after.weights[key], value) for key, value in before.weights.items() if "backbone" in key)
    with pytest.raises(detection.UserError, match="has backbone=test_resnet"):
        detection.train(data, out=tmp_path / "other", backbone="test_convnext", **options)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_options_are_planned_again_for_another_dataset(shapes, tmp_path, backbone):
    def create_checkpoint(dataset, **flags):
        request = ConfigRequest("fast", flags)
        return create_initial_checkpoint(create_partitions(dataset, request), request)

    earlier = create_checkpoint(
        read_dataset(shapes), backbone=backbone, pretrained_backbone=False, flip=0, vit_adapter=False
    )
    replace(earlier, trained_on=earlier.trained_on[:0]).save(tmp_path / "start.pt")
    dataset = read_dataset(shapes)
    image_indices = np.arange(len(dataset)).repeat(400)
    top_left = np.random.default_rng(0).uniform(0, 1000, (len(image_indices), 2))
    tiny_boxes = Instances.from_rows(
        len(dataset), image_indices, np.hstack([top_left, top_left + 10]), np.zeros(len(image_indices), int)
    )
    crowded = replace(dataset, class_names=("x", "y", "z"), sizes=dataset.sizes * 10, boxes=tiny_boxes)
    config = create_checkpoint(crowded, init=tmp_path / "start.pt", split="random").config
    assert (config.max_detections, config.flip) == (600, 0)
    if backbone == "test_vit":
        assert config.input_size == earlier.config.input_size
        with pytest.raises(UserError, match="fixed input size"):
            create_checkpoint(
                crowded, init=tmp_path / "start.pt", split="random", img_size=earlier.config.img_size + 32
            )
    else:
        assert 0 < config.crop_size < config.img_size / 2


def test_fine_tuning_that_only_degrades_the_model_keeps_the_starting_weights_and_names_dropped_classes(
    shapes, yolov2_run, tmp_path, stratadet
):
    options = ("--epochs", 1, "--epoch-repeats", 1, "--lr", 0.5, "--map-classes", "triangle=")
    output = stratadet("train", shapes, "--init", yolov2_run.folder, "--out", tmp_path / "run", *options)
    assert "will not detect triangle" in output
    assert "no epoch beat the starting weights" in output
    source, best = (torch.load(directory / "best.pt") for directory in (yolov2_run.folder, tmp_path / "run"))
    assert best["epoch"] == 0
    backbone_keys = [key for key in source["weights"] if key.startswith("backbone.")]
    assert all(torch.equal(best["weights"][key], source["weights"][key]) for key in backbone_keys)
    assert detection.evaluate(shapes, checkpoint=tmp_path / "run", partition="val")["voc_map"] > 0.3


def test_an_epoch_that_wins_only_on_the_validation_subset_loses_to_the_starting_weights(
    shapes, yolov2_run, tmp_path, monkeypatch
):
    validate_epoch = Validator.validate_epoch
    metric = yolov2_run.config.best_metric

    def report_perfect_epochs(validator, epoch, **arguments):
        record = validate_epoch(validator, epoch, **arguments)
        return record | {metric: 1.0} if epoch else record

    monkeypatch.setattr(Validator, "validate_epoch", report_perfect_epochs)
    options = {"epochs": 1, "epoch_repeats": 1, "lr": 0.5, "val_images": 2}
    run = detection.train(shapes, out=tmp_path / "run", init=yolov2_run.folder, **options)
    assert run.scores["best_epoch"] == torch.load(run.folder / "best.pt")["epoch"] == 0
    assert run.scores[metric] == pytest.approx(yolov2_run.scores[metric], abs=1e-3)
    assert not (run.folder / "initial.pt").exists()


def test_a_transformer_that_is_frozen_by_stride_resumes_with_the_same_flags(shapes, tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    flags = {"backbone": "test_vit", "backbone_weights": str(tmp_path / "vit.pt"), "freeze_until": 8, "img_size": 64}
    request = ConfigRequest("fast", flags)
    config = create_initial_checkpoint(create_partitions(read_dataset(shapes), request), request).config
    assert (config.freeze_blocks, config.frozen_stride) == (3, 0)
    assert resolve_config(request, stored_config=config).config == config
