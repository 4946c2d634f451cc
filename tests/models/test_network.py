import numpy as np
import pytest
import timm
import torch

from detection.config.detectors import YoloConfig
from detection.models.backbones import build_backbone
from detection.models.detector import Batch
from detection.models.freezing import apply_freezing, fuse_conv_bn, set_training_mode
from detection.models.pylocron import holocron
from detection.models.yolov2 import Yolo
from detection.models.yolov2.anchors import PAPER_ANCHORS, choose_anchors, choose_grid_stride
from detection.utils.errors import UserError

CLASSES = "abcdefghijklmnopqrst"


def build_small_yolo(backbone, **options):
    config = YoloConfig(backbone=backbone, head="light", head_width=32, img_size=64, **options)
    return Yolo(config, "abc", anchors=[[9, 9], [60, 70], [200, 200]])


@pytest.mark.slow
def test_the_paper_network_matches_holocron():
    model = Yolo(YoloConfig(), CLASSES, anchors=(PAPER_ANCHORS * 416).tolist())
    reference = holocron.models.detection.yolov2(pretrained_backbone=False)
    size = model.size()
    assert size["parameters"] == 50_655_389
    assert round(size["macs"] / 1e9, 2) == 14.68
    assert [parameter.shape for parameter in model.parameters()] == [
        parameter.shape for parameter in reference.parameters()
    ]
    assert model(model.probe()).shape == (1, 13 * 13 * 5, 25)


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"])
@pytest.mark.parametrize("stride", [32, 8])
def test_timm_families_give_the_requested_grid(backbone, stride):
    network = build_small_yolo(backbone, grid_stride=stride).eval()
    assert network(network.probe()).shape == (1, {32: 3 * 4, 8: 64 + 16 + 4}[stride], 8)


@pytest.mark.parametrize("name", ["test_resnet", "mobilenetv3_small_050"])
def test_a_weights_file_loads_only_if_it_matches_the_backbone(tmp_path, name):
    source = timm.create_model(name).state_dict()
    torch.save(source, tmp_path / "right.pt")
    torch.save({"other.weight": torch.ones(2, 2)}, tmp_path / "wrong.pt")
    loaded = build_backbone(name, YoloConfig(backbone_weights=str(tmp_path / "right.pt")), True)
    assert all(torch.equal(tensor, source[key]) for key, tensor in loaded.body.state_dict().items())
    with pytest.raises(UserError, match=r"wrong\.pt does not contain weights"):
        build_backbone(name, YoloConfig(backbone_weights=str(tmp_path / "wrong.pt")), True)


def test_freezing_ends_at_the_stride():
    network = apply_freezing(build_small_yolo("test_resnet", freeze_until=8))
    set_training_mode(network)
    body = network.backbone.body
    trainable_layers = {name.split(".")[0] for name, weights in body.named_parameters() if weights.requires_grad}
    assert trainable_layers == {"layer3", "layer4"}
    assert (body.layer2[0].bn1.training, body.layer3[0].bn1.training) == (False, True)


@pytest.mark.parametrize(
    ("backbone", "is_fully_fused"), [("darknet19", True), ("test_efficientnet", True), ("resnetv2_18", None)]
)
def test_conv_bn_fusion_changes_neither_the_output_nor_the_original_network(backbone, is_fully_fused):
    network = build_small_yolo(backbone, freeze_backbone=True)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
    images = torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)
    network(images)
    apply_freezing(network)
    keys = list(network.state_dict())
    fused_network = fuse_conv_bn(network)
    torch.testing.assert_close(fused_network(images), network(images), atol=1e-2, rtol=1e-2)
    assert list(network.state_dict()) == keys
    assert fused_network.head.predictors["32"].weight is network.head.predictors["32"].weight
    if is_fully_fused:
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused_network.backbone.modules())


def test_anchors_are_fitted_only_if_the_paper_anchors_have_a_low_iou():
    jitter = np.random.default_rng(0).uniform(0.9, 1.1, (500, 2))
    paper_anchors = PAPER_ANCHORS * 416
    assert np.array_equal(choose_anchors(YoloConfig(), np.tile(paper_anchors, (100, 1)) * jitter), paper_anchors)
    small_objects = np.array([[4, 4], [12, 5], [7, 16], [20, 20], [60, 15]])
    np.testing.assert_allclose(
        choose_anchors(YoloConfig(), np.tile(small_objects, (100, 1)) * jitter), small_objects, 0.03
    )


@pytest.mark.slow
def test_a_step_has_no_graph_break_and_no_host_synchronization():
    network = Yolo(YoloConfig(img_size=64), CLASSES, anchors=(PAPER_ANCHORS * 64).tolist()).to("meta")
    batch = torch.empty(2, 3, 64, 64, dtype=torch.uint8), torch.empty(2, 3, 4), torch.empty(2, 3, dtype=torch.long)
    loss_dict = torch.compile(network.loss, fullgraph=True, backend="eager")(Batch(*batch).to(torch.device("meta")))
    sum(loss_dict.values()).backward()
    assert all(weights.grad is not None for weights in network.parameters())


def test_a_rare_small_class_gets_a_fine_grid():
    sizes = np.array([[60, 60]] * 99 + [[20, 20]])
    labels = np.array([0] * 99 + [1])
    assert (choose_grid_stride(sizes, labels), choose_grid_stride(sizes, 0 * labels)) == (8, 16)
