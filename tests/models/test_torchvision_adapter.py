import re

import pytest
import timm
import torch
from torchvision.models import get_model, get_model_weights

from detection.config import make_config
from detection.config.detectors import TorchvisionConfig
from detection.models.detector import Batch, build_detector
from detection.models.freezing import fuse_conv_bn
from detection.utils.errors import UserError

SSD = "ssdlite320_mobilenet_v3_large"
ARCHITECTURES = ["fasterrcnn_resnet50_fpn_v2", "retinanet_resnet50_fpn_v2", "fcos_resnet50_fpn", SSD]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_coco_weights_keep_their_classes_by_name_and_train(arch, monkeypatch):
    mock_weights = get_model(arch, weights_backbone=None, num_classes=91).state_dict()
    stored = mock_weights
    if arch.startswith("fcos"):  # its published file has the key names of an older torchvision
        stored = {re.sub(r"(_blocks\.\d)\.0\.", r"\1.", key): value for key, value in mock_weights.items()}
        assert stored.keys() != mock_weights.keys()
    published = get_model_weights(arch)["DEFAULT"]
    monkeypatch.setattr(type(published), "get_state_dict", lambda *_, **__: stored)
    config = TorchvisionConfig(arch=arch, img_size=64, pretrained=True)
    network = build_detector(config, ["yeti", "dog"], {}, pretrained=True)
    dog_index = published.meta["categories"].index("dog")
    for key, weights in network.model.state_dict().items():
        if weights.shape == mock_weights[key].shape:
            assert torch.equal(weights, mock_weights[key])
        elif "bbox_pred" in key:
            assert torch.equal(weights[8:], mock_weights[key][4 * dog_index :][:4])
        else:
            assert torch.equal(weights[2::3], mock_weights[key][dog_index::91])

    if arch.startswith("fasterrcnn"):  # fewer proposals make the test faster
        network.model.rpn._post_nms_top_n = {"training": 8, "testing": 8}
    images = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    boxes = torch.tensor([[[4.0, 4, 40, 50], [0, 0, 0, 0]], [[0, 0, 0, 0], [0, 0, 0, 0]]])
    loss_dict = network.train().loss(Batch(images, boxes, torch.tensor([[1, -1], [-1, -1]])))
    assert 0 < sum(loss_dict.values()) < float("inf")
    with torch.no_grad():
        detections = torch.cat(fuse_conv_bn(network.requires_grad_(False)).detect(images))
    assert set(detections[:, 5].tolist()) <= {0, 1}
    assert 0 <= detections[:, :4].min() <= detections[:, :4].max() <= 64


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "name"), [("fcos_resnet50_fpn", "resnet50"), (SSD, "mobilenetv3_large_100")])
def test_timm_weights_compute_the_same_features_in_torchvisions_backbone(arch, name, tmp_path):
    source = timm.create_model(name).eval()
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    network = build_detector(
        TorchvisionConfig(arch=arch, backbone_weights=str(tmp_path / "weights.pt")), ["dog"], {}, True
    ).eval()
    images = torch.randn(1, 3, 64, 64)
    backbone = network.pretrained_part()
    if arch == SSD:
        for norm in (module for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.eps = 1e-5
        expected = source.blocks[:5](source.bn1(source.conv_stem(images)))
        actual = backbone[0][:-1](images)
    else:
        expected = source.forward_features(images)
        actual = list(backbone(images).values())[-1]
    torch.testing.assert_close(actual, expected)


def test_options_of_another_architecture_are_rejected():
    for options in ({"arch": SSD, "head_width": 64}, {"pretrained": True}):
        with pytest.raises(UserError, match="does not apply"):
            make_config(None, options)
