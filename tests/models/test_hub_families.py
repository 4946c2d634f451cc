"""Every family in transformers' object-detection mapping trains, resumes and predicts, or is rejected by name."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import detection
from detection.data import Dataset, Instances
from detection.inference.checkpoint import Checkpoint
from detection.models.adapters.hub import HubDetector
from detection.models.detector import Batch, build_detector
from detection.models.freezing import apply_freezing, set_training_mode
from detection.runtime.device import DeviceContext
from detection.training.train_step import TrainStep
from detection.utils.errors import UserError

transformers = pytest.importorskip("transformers")
MAPPINGS = pytest.importorskip("transformers.models.auto.modeling_auto")
pytestmark = pytest.mark.slow

QUERY_COUNT = 140  # more than the cells of a 64 × 96 input, in every family that takes its queries from cells
RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 16, "num_queries": QUERY_COUNT}
ENCODER_DECODER = DECODER | {"encoder_layers": 1, "encoder_ffn_dim": 16}
DETR = ENCODER_DECODER | {"backbone_config": RESNET | {"model_type": "resnet"}}
RT_DETR = ENCODER_DECODER | {
    "backbone_config": RESNET | {"model_type": "rt_detr_resnet"},
    "encoder_in_channels": [8] * 3,
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
    "decoder_layers": 2,
    "num_denoising": 4,
}
D_FINE = RT_DETR | {"depth_mult": 0.34}
GROUPED = DECODER | {"group_detr": 2, "c2f_num_blocks": 1}
READING_ORDER = VIT | {"intermediate_size": 16, "coordinate_size": 3, "shape_size": 2}
ALL_STAGES = RT_DETR["backbone_config"] | {"out_indices": [1, 2, 3, 4]}
# The image processor and the config of each family.
TRAINABLE = {
    "detr": ("Detr", DETR),
    "table-transformer": ("Detr", DETR),
    "yolos": ("Yolos", VIT | {"intermediate_size": 16, "image_size": [64, 96], "num_detection_tokens": 10}),
    "conditional_detr": ("ConditionalDetr", DETR),
    "dab-detr": ("ConditionalDetr", DETR | {"hidden_size": 32}),
    "deformable_detr": (
        "DeformableDetr",
        DETR | {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": QUERY_COUNT},
    ),
    "rt_detr": ("RTDetr", RT_DETR),
    "rt_detr_v2": ("RTDetr", RT_DETR | {"anchor_image_size": [96, 96]}),
    "d_fine": ("RTDetr", D_FINE),
    "deimv2": ("RTDetr", D_FINE),
    "lw_detr": (
        "DeformableDetr",
        GROUPED
        | {
            "projector_scale_factors": [1.0],
            "backbone_config": VIT | {"model_type": "lw_detr_vit", "out_indices": [2]},
        },
    ),
    "rf_detr": ("RfDetr", GROUPED | {"backbone_config": VIT | {"model_type": "rf_detr_dinov2", "out_indices": [2]}}),
}
INFERENCE_ONLY = {
    "pp_doclayout_v2": (
        "PPDocLayoutV2",
        RT_DETR | {"class_thresholds": [0.5, 0.5], "class_order": [0, 1], "reading_order_config": READING_ORDER},
    ),
    "pp_doclayout_v3": ("PPDocLayoutV3", RT_DETR | {"backbone_config": ALL_STAGES, "x4_feat_dim": 8}),
    "pp_doclayout_v4": ("PPDocLayoutV4", RT_DETR | {"hidden_size": 32, "num_queries": 8}),
}
SOFTMAX_FAMILIES = ("detr", "table-transformer", "yolos")
CLASS_NAMES = ("new", "dog")
IMAGES = torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
BATCH = Batch(IMAGES, torch.tensor([[[8.0, 8, 40, 56]], [[0, 0, 0, 0]]]), torch.tensor([[0], [-1]]))


def load_tiny_checkpoint(directory, family):
    processor_name, options = (TRAINABLE | INFERENCE_ONLY)[family]
    config = transformers.AutoConfig.for_model(family, id2label={0: "cat", 1: "dog"}, **copy.deepcopy(options))
    torch.manual_seed(0)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(size={"height": 128, "width": 128})
    processor.save_pretrained(directory)
    return Checkpoint.load(directory)


def build_fine_tuning_model(published):
    """Start a short run on one known and one new class, with a frozen backbone."""
    config = replace(published.config, init="source", freeze_backbone=True, img_size=96, aspect=1.5)
    columns = np.zeros(1, object), np.array(["a.jpg"]), np.ones((1, 2)), Instances.from_rows(1, [], [], [])
    dataset = Dataset(None, "arrays", CLASS_NAMES, (0, 1), *columns)
    source = published.build_model()
    model = build_detector(config, CLASS_NAMES, HubDetector.fit(dataset, config, source))
    model.take_over(source)
    return model


def predict_scores(path):
    return detection.load(path, "cpu").predict(IMAGES[0].permute(1, 2, 0).numpy(), 0).scores


@pytest.mark.parametrize("family", TRAINABLE)
def test_a_family_trains_resumes_and_predicts(family, tmp_path):
    published = load_tiny_checkpoint(tmp_path, family)
    model = build_fine_tuning_model(published)
    initial = copy.deepcopy(model.state_dict())
    if family not in SOFTMAX_FAMILIES:
        biases = [values for name, values in initial.items() if name.endswith(".bias") and len(values) == 3]
        assert [bias[2].sigmoid().item() for bias in biases] == pytest.approx([0.01] * max(len(biases), 1))
    device_context = DeviceContext.from_config(replace(model.config, device="cpu", precision="fp32"))
    train_step = TrainStep(apply_freezing(model), device_context)
    assert train_step.run(BATCH, 1.0)["loss"].isfinite()
    changed = [name for name, values in model.named_parameters() if not torch.equal(values, initial[name])]
    assert changed
    assert not any(".backbone." in name or ".conv_encoder." in name for name in changed)

    stored = {"config": model.config, "class_names": CLASS_NAMES, "fitted": model.fitted}
    replace(published, **stored, weights=train_step.ema.state_dict(), state=train_step.state_dict()).save(
        tmp_path / "a.pt"
    )
    loaded = Checkpoint.load(tmp_path / "a.pt")
    resumed = TrainStep(apply_freezing(loaded.build_model()), device_context)
    resumed.load_state_dict(loaded.state)
    assert resumed.run(BATCH, 1.0)["loss"] == train_step.run(BATCH, 1.0)["loss"]
    torch.testing.assert_close(resumed.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert predict_scores(tmp_path / "a.pt").max() > 0


@pytest.mark.parametrize("family", INFERENCE_ONLY)
def test_a_family_without_a_loss_predicts_and_rejects_fine_tuning(family, tmp_path):
    published = load_tiny_checkpoint(tmp_path, family)
    assert predict_scores(tmp_path).max() > 0
    with pytest.raises(UserError, match=f"'{family}' cannot be fine-tuned"):
        build_fine_tuning_model(published)


def test_every_other_family_is_rejected_by_name(tmp_path):
    others = MAPPINGS.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.keys() - TRAINABLE.keys() - INFERENCE_ONLY.keys()
    reasons = dict.fromkeys(others, "an OCR text detector") | {"resnet": "not an object detector"}
    reasons |= dict.fromkeys(MAPPINGS.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES, "a zero-shot detector")
    for family, reason in reasons.items():
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
        with pytest.raises(UserError, match=f"'{family}' is {reason}"):
            detection.load(tmp_path)


@pytest.mark.parametrize("family", ["lw_detr", "rf_detr"])
def test_freezing_keeps_the_query_groups_apart(family, tmp_path):
    model = apply_freezing(build_fine_tuning_model(load_tiny_checkpoint(tmp_path, family)))
    set_training_mode(model)
    outputs = []
    model.network.register_forward_hook(lambda _module, _inputs, output: outputs.append(output.logits))
    with torch.no_grad():
        model.loss(BATCH)
        model.network.model.query_feat.weight[QUERY_COUNT:].normal_(std=10)
        model.loss(BATCH)
    torch.testing.assert_close(outputs[0][:, :QUERY_COUNT], outputs[1][:, :QUERY_COUNT], rtol=0, atol=0)
    assert not torch.equal(*outputs)


def test_only_a_stored_conditional_detr_run_adds_other_scores_to_its_new_class(tmp_path):
    model = build_fine_tuning_model(load_tiny_checkpoint(tmp_path, "conditional_detr"))
    stored_fitted = {key: model.fitted[key] for key in ("network", "processor", "published")}
    stored = build_detector(model.config, CLASS_NAMES, stored_fitted)
    stored.load_state_dict(model.state_dict())
    classifier = model.network.class_labels_classifier
    logits = classifier(torch.zeros(32))
    torch.testing.assert_close(logits, classifier.bias)
    expected = torch.stack([torch.tensor(-1e4), logits[1], logits[2] + logits[0]])
    torch.testing.assert_close(stored.network.class_labels_classifier(torch.zeros(32)), expected)
