"""--vit-adapter: input sizes, pretrained weights, learning rates, freezing and tracing."""

from dataclasses import replace

import pytest
import timm
import torch

from detection.config.detectors import StrataConfig
from detection.models.detector import build_detector
from detection.models.freezing import apply_freezing
from detection.models.vit import get_vit_options, replace_position_embedding
from detection.training.optimizers import build_optimizer
from detection.utils.errors import UserError

CONFIG = StrataConfig(arch="strata", backbone="test_vit", vit_adapter=True, neck_width=16, img_size=64)


def build_model(**options):
    return build_detector(replace(CONFIG, **options), ("a", "b"), {})


@pytest.mark.parametrize("finest_stride", [4, 8])
def test_one_model_accepts_any_input_size(finest_stride):
    model = build_model(finest_stride=finest_stride, crop_size=32, start_scale=0.5).eval()
    for width, height in [(64, 64), (96, 32), (32, 224)]:
        images = model.probe((width, height))
        expected = [(height // stride, width // stride) for stride in (4, *model.strides)]
        assert [features.shape[2:] for features in model.extract_features(images)] == expected
        assert model.predict_all_boxes(images).isfinite().all()


@pytest.mark.parametrize("options", [{}, {"no_embed_class": True}, {"reg_tokens": 2}, {"class_token": False}])
def test_the_replaced_position_embedding_preserves_the_pretrained_features(options):
    transformer = timm.create_model("test_vit", dynamic_img_size=True, global_pool="avg", **options).eval()
    images = torch.randn(1, 3, 160, 160)
    expected = transformer.forward_features(images)
    replace_position_embedding(transformer)
    torch.testing.assert_close(transformer.forward_features(images), expected)


def test_a_patch_size_of_14_becomes_16_and_keeps_the_position_grid():
    options = get_vit_options("vit_small_patch14_dinov2.lvd142m")
    assert (options["patch_size"], options["img_size"]) == (16, (37 * 16, 37 * 16))
    assert options["out_indices"] == (2, 5, 8, 11)


@pytest.mark.parametrize("backbone", ["test_resnet", "darknet19"])
def test_a_convolutional_backbone_is_rejected(backbone):
    with pytest.raises(UserError, match=f"plain vision transformer, but backbone={backbone}"):
        build_model(backbone=backbone)
    with pytest.raises(UserError, match=r"--layer-decay 0\.5 requires"):
        build_model(backbone=backbone, vit_adapter=False, layer_decay=0.5)


def test_the_learning_rate_decays_by_layer_and_the_adapter_has_the_full_rate():
    model = build_model(lr=1.0, backbone_lr_scale=0.1, layer_decay=0.5)
    groups = build_optimizer(model).param_groups
    peak_lrs = {parameter: group["peak_lr"] for group in groups for parameter in group["params"]}
    assert set(peak_lrs) == set(model.parameters())
    transformer = model.backbone.body.model
    layers = [transformer.patch_embed, *transformer.blocks]
    for distance, layer in enumerate(reversed(layers)):
        assert {peak_lrs[parameter] for parameter in layer.parameters()} == {0.1 * 0.5**distance}
    assert {peak_lrs[parameter] for parameter in model.backbone.adapter.parameters()} == {1.0}


@pytest.mark.parametrize(("options", "frozen_count"), [({"freeze_blocks": 2}, 2), ({"freeze_backbone": True}, 6)])
def test_freezing_excludes_the_adapter(options, frozen_count):
    backbone = apply_freezing(build_model(**options)).backbone
    transformer = backbone.body.model
    assert not any(parameter.requires_grad for parameter in transformer.patch_embed.parameters())
    is_frozen = [not block.attn.qkv.weight.requires_grad for block in transformer.blocks]
    assert is_frozen == [index < frozen_count for index in range(6)]
    assert all(parameter.requires_grad for parameter in backbone.adapter.parameters())


def test_the_backbone_traces_as_one_graph_and_every_parameter_has_a_gradient():
    model = build_model()
    feature_maps = torch.compile(model.extract_features, fullgraph=True, backend="eager")(model.probe((96, 64)))
    sum(features.square().mean() for features in feature_maps).backward()
    assert [name for name, parameter in model.backbone.named_parameters() if parameter.grad is None] == []
