"""An adapter for transformers' detectors. Each model's own image processor preprocesses and postprocesses for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.ops import box_convert

from detection.config.detectors import HubConfig
from detection.config.options import STRIDE
from detection.data import Dataset
from detection.data.classes import ClassIndex, match_classes
from detection.models.adapters.hub_families import SOFTMAX_FAMILIES, get_input_constraints, require_trainable_family
from detection.models.adapters.hub_loading import JsonDict, build_network, build_processor
from detection.models.detector import Batch, Detector
from detection.models.nms import MIN_SCORE
from detection.models.planning import Plan
from detection.transforms.geometry import IdentityResizePolicy, ResizePolicy
from detection.utils import distributed
from detection.utils.errors import UserError

UNUSED_CLASS_NAME = "N/A"
BACKBONE_NAMES = ("backbone", "conv_encoder")
PRIOR_BIAS = -math.log(99)  # a sigmoid score of 0.01, as in focal-loss training
DEFAULT_ASPECT_RATIO = 4 / 3
# Budgets are in seconds of one CPU core. A run of REFERENCE_SECONDS can train at REFERENCE_IMG_SIZE.
REFERENCE_SECONDS = 450
REFERENCE_IMG_SIZE = 320
LONG_RUN_SECONDS = 20_000


class HubDetector(Detector):
    """Keeps an output for every class that the network ever had, since removing one would renormalize the softmax.

    A fine-tuned model therefore starts with exactly the boxes of the published one. Only `class_names` are reported.
    """

    Options = HubConfig

    def __init__(
        self,
        config: HubConfig,
        class_names: Sequence[str],
        _pretrained: bool,
        network: JsonDict,
        processor: JsonDict,
        published: int,
        has_sigmoid_scores: bool = False,
    ) -> None:
        """The arguments after `_pretrained` are stored in checkpoints under these names.

        `network` and `processor` are transformers configs. `published` is the number of outputs of the published model:
        later outputs were added by fine-tuning, for which `fit` sets `has_sigmoid_scores`.
        """
        super().__init__(config, class_names)
        self.network = build_network(network)
        self.processor = build_processor(processor)
        self.network.loss_function = partial(_compute_loss_in_fp32, self.network.loss_function)
        output_names = get_output_names(network)
        output_by_label = list(match_classes(class_names, output_names).values())
        class_index = ClassIndex(output_names[output] for output in output_by_label)
        label_by_output = [-1 if label is None else label for label in map(class_index.find, output_names)]
        self.register_buffer("output_by_label", torch.tensor(output_by_label), persistent=False)
        self.register_buffer("label_by_output", torch.tensor(label_by_output), persistent=False)
        published_policy = ResizePolicy.from_config(HubConfig(**derive_input_options(processor)))
        self.uses_processor_resize = ResizePolicy.from_config(config) == published_policy
        self.added_outputs = [output for output in output_by_label if output >= published]
        self.has_sigmoid_scores = has_sigmoid_scores
        self.input_constraints = get_input_constraints(self.network.config)
        # Stored Conditional DETR runs without `has_sigmoid_scores` were trained with the logit transfer, and keep it.
        has_classifier = hasattr(self.network, "class_labels_classifier")
        self.uses_logit_transfer = bool(self.added_outputs) and has_classifier and not has_sigmoid_scores
        if self.uses_logit_transfer:
            unused_outputs = [output for output, label in enumerate(label_by_output) if label < 0]
            hook = partial(_transfer_unused_logits, unused_outputs, self.added_outputs)
            self.network.class_labels_classifier.register_forward_hook(hook)

    @classmethod
    def plan(cls, plan: Plan) -> None:
        """Reduce the published input size and recipe for a short run, in which they would learn no new class."""
        time_limit = plan.config.time_limit
        budget_seconds = (time_limit or 1000) * plan.speed
        if plan.is_fine_tuning or budget_seconds >= LONG_RUN_SECONDS:
            return
        img_size = STRIDE * round(REFERENCE_IMG_SIZE * (budget_seconds / REFERENCE_SECONDS) ** 0.2 / STRIDE)
        plan.choose(
            f"the compute budget is {budget_seconds:,.0f} CPU core-seconds, and the published input size needs "
            f"{LONG_RUN_SECONDS:,}",
            img_size=max(min(img_size, plan.config.img_size), 2 * STRIDE),
            resize="stretch",
        )
        plan.choose(
            "a short run learns most from many small batches with weak augmentation",
            freeze_backbone=True,
            batch_size=2 * distributed.get_world_size(),
            lr=2e-4,
            zoom=1.2,
            colour=0.1,
        )
        if time_limit and not plan.config.epochs:
            epoch_repeats = 15 * plan.validation_images // len(plan.training)
            if epoch_repeats > 1:
                plan.choose(
                    f"an epoch should have about 15 training samples for each of the {plan.validation_images:,} "
                    "validation images, to limit the time spent on validation",
                    epoch_repeats=epoch_repeats,
                )

    @classmethod
    def fit(cls, training: Dataset, config: HubConfig, source: Detector | None) -> dict[str, Any]:
        """Append an output for each class of `training` that the network of `source` does not have."""
        if not isinstance(source, HubDetector):
            raise UserError("--arch hub needs a pretrained hub model to start from. Pass --init hf:OWNER/NAME.")
        family = source.network.config.model_type
        require_trainable_family(family)
        output_names = get_output_names(source.fitted["network"])
        matched_labels = match_classes(training.class_names, output_names)
        output_names += [name for label, name in enumerate(training.class_names) if label not in matched_labels]
        return source.fitted | {
            "network": replace_output_names(source.fitted["network"], output_names),
            "has_sigmoid_scores": family not in SOFTMAX_FAMILIES and not source.uses_logit_transfer,
        }

    def geometry(self) -> ResizePolicy:
        """At the published input size, leave the resizing to the image processor."""
        return IdentityResizePolicy(self.config.input_size) if self.uses_processor_resize else super().geometry()

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        height, width = batch.images.shape[2:]
        image_extent = batch.boxes.new_tensor([width, height, width, height])
        output_indices = self.get_buffer("output_by_label")[batch.labels]
        targets = [
            {"boxes": box_convert(xyxy[is_object] / image_extent, "xyxy", "cxcywh"), "class_labels": outputs[is_object]}
            for xyxy, outputs, is_object in zip(batch.boxes, output_indices, batch.labels >= 0, strict=True)
        ]
        if hasattr(self.network.config, "group_detr"):
            # Frozen layers are in eval mode, where self-attention would not separate the groups of queries.
            for layer in self.network.base_model.decoder.layers:
                layer.self_attn.training = self.network.training
        return {"total": self.network(**self._preprocess_images(batch.images, resize=False), labels=targets).loss}

    def detect(self, images: Tensor) -> list[Tensor]:
        inputs = self._preprocess_images(images, self.uses_processor_resize)
        return self._detect_preprocessed(inputs, [images.shape[2:]] * len(images))

    def detect_unstacked(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return what `detect` returns for each 3 × H × W image alone. The sizes of the images may differ.

        Only images whose network inputs have equal sizes share a forward pass, since padding would change the boxes.
        """
        inputs = [self._preprocess_images(image[None], self.uses_processor_resize) for image in images]
        indices_by_shape = defaultdict(list)
        for index, image_inputs in enumerate(inputs):
            indices_by_shape[image_inputs["pixel_values"].shape].append(index)
        detections_by_index: dict[int, Tensor] = {}
        for indices in indices_by_shape.values():
            batch_inputs = {name: torch.cat([inputs[index][name] for index in indices]) for name in inputs[0]}
            detections = self._detect_preprocessed(batch_inputs, [images[index].shape[1:] for index in indices])
            detections_by_index.update(zip(indices, detections, strict=True))
        return [detections_by_index[index] for index in range(len(images))]

    def _detect_preprocessed(self, inputs: dict[str, Tensor], image_sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Run one forward pass, and scale each image's boxes to its (height, width) in `image_sizes`."""
        outputs = self.network(**inputs)
        outputs.logits = outputs.logits.float()
        outputs.pred_boxes = outputs.pred_boxes.float()
        target_sizes = torch.tensor(image_sizes, dtype=torch.float32)
        pixel_mask = inputs.get("pixel_mask")
        if pixel_mask is not None:  # if the processor pads, the boxes are relative to the padded size
            unpadded_sizes = torch.stack([pixel_mask[:, :, 0].sum(1), pixel_mask[:, 0].sum(1)], 1).cpu()
            target_sizes *= torch.tensor(pixel_mask.shape[1:]) / unpadded_sizes

        label_by_output = self.get_buffer("label_by_output")
        postprocess = self.processor.post_process_object_detection
        # With sigmoid scores, the processor keeps the top k pairs of query and output, and k is 100 by default.
        if self.has_sigmoid_scores and "top_k" in signature(postprocess).parameters:
            postprocess = partial(postprocess, top_k=max(self.config.max_detections, outputs.logits.shape[1]))
        # Unreported outputs would otherwise displace the low scores of a new class from the top k.
        if self.has_sigmoid_scores and self.added_outputs:
            outputs.logits = outputs.logits.masked_fill(label_by_output < 0, -torch.inf)

        detections = []
        for result in postprocess(outputs, MIN_SCORE, target_sizes):
            labels = label_by_output[result["labels"]]
            is_reported = labels >= 0
            order = result["scores"][is_reported].argsort(descending=True, stable=True)[: self.config.max_detections]
            detections.append(torch.column_stack([result["boxes"], result["scores"], labels])[is_reported][order])
        return detections

    def pretrained_part(self) -> nn.Module:
        """Return the backbone, which for YOLOS is all but the heads. --freeze-backbone adds the transformer layers."""
        base_model = self.network.base_model
        parts = [next((getattr(base_model, name) for name in BACKBONE_NAMES if hasattr(base_model, name)), base_model)]
        if self.config.freeze_backbone:
            parts += [part for name, part in base_model.named_modules() if name in ("encoder.layers", "decoder.layers")]
        return nn.ModuleList(parts)

    def quick_part(self) -> nn.Module:
        """Return the input projection if there are new classes, which DETR has learned to treat as background."""
        if not self.added_outputs:
            return nn.Identity()
        return getattr(self.network.base_model, "input_projection", nn.Identity())

    def take_over(self, source: Detector) -> None:
        """Copy the weights of `source`. Rows for new classes are inserted before trailing ones, such as "no object"."""
        source_class_count = len(get_output_names(source.fitted["network"]))
        source_state = source.state_dict()
        for name, weights in self.state_dict().items():
            source_weights = source_state[name]
            if weights.shape == source_weights.shape:
                weights.copy_(source_weights)
                continue
            class_count = source_class_count + len(weights) - len(source_weights)
            weights[:source_class_count] = source_weights[:source_class_count]
            weights[class_count:] = source_weights[source_class_count:]
            if self.has_sigmoid_scores and name.endswith(".bias"):
                weights[source_class_count:class_count] = PRIOR_BIAS

    def _preprocess_images(self, images: Tensor, resize: bool) -> dict[str, Tensor]:
        """Convert uint8 batch × 3 × H × W images to the network's keyword arguments, at a size that it accepts."""
        options = {} if resize else {"do_resize": False, "do_pad": False}
        with torch.autocast(images.device.type, enabled=False):
            inputs = self.processor(images, input_data_format="channels_first", return_tensors="pt", **options)
            inputs = dict(inputs.to(images.device))
            # The network's boxes are normalized, so stretching the input changes neither targets nor predictions.
            size = self.input_constraints.compute_valid_size(*inputs["pixel_values"].shape[2:])
            if size != inputs["pixel_values"].shape[2:]:
                inputs["pixel_values"] = interpolate(inputs["pixel_values"], size, mode="bilinear", antialias=True)
                if "pixel_mask" in inputs:
                    mask = inputs["pixel_mask"]
                    inputs["pixel_mask"] = interpolate(mask[None].float(), size, mode="nearest-exact")[0].to(mask.dtype)
        return inputs


def get_output_names(network_config: JsonDict) -> list[str]:
    """Return the class name of each output of a transformers config."""
    names = {int(output): str(name) for output, name in network_config["id2label"].items()}
    return [names.get(output, UNUSED_CLASS_NAME) for output in range(len(names))]


def replace_output_names(network_config: JsonDict, names: Sequence[str]) -> JsonDict:
    return network_config | {
        "id2label": {str(output): name for output, name in enumerate(names)},
        "label2id": {name: output for output, name in enumerate(names)},
    }


def derive_input_options(processor_config: JsonDict) -> dict[str, Any]:
    """Return the `img_size`, `aspect` and `resize` that give a 4:3 image the size that the image processor would."""
    size = {key: value for key, value in processor_config["size"].items() if value}
    height = size.get("height", size.get("max_height"))
    width = size.get("width", size.get("max_width"))
    if not height or not width:
        longest_edge = size.get("longest_edge", torch.inf)
        height = width = min(DEFAULT_ASPECT_RATIO * size.get("shortest_edge", longest_edge), longest_edge)
    return {
        "img_size": STRIDE * max(2, round(max(height, width) / STRIDE)),
        "aspect": width / height,
        "resize": "stretch" if "height" in size else "letterbox",
    }


def _transfer_unused_logits(
    unused_outputs: list[int], added_outputs: list[int], _layer: nn.Module, _inputs: Any, logits: Tensor
) -> Tensor:
    """Move the softmax probability of the classes that the dataset lacks to the added classes, as a forward hook.

    Otherwise a new output starts near a score of 0.0005, and needs thousands of steps to compete with "no object".
    """
    logits = logits.to(torch.float32, copy=True)
    if unused_outputs:
        unused_logit = logits[..., unused_outputs].logsumexp(-1, keepdim=True)
        logits[..., added_outputs] += unused_logit - math.log(len(added_outputs))
        logits[..., unused_outputs] = -1e4
    return logits


def _compute_loss_in_fp32(loss_function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call transformers' loss on finite fp32 tensors, since it raises on a non-finite box.

    The gradient of such a box stays non-finite, so the training step is skipped.
    """

    def to_finite_fp32(value: Any) -> Any:
        return value.float().nan_to_num() if isinstance(value, Tensor) and value.is_floating_point() else value

    with torch.autocast(arguments[0].device.type, enabled=False):
        return loss_function(
            *map(to_finite_fp32, arguments), **{name: to_finite_fp32(value) for name, value in options.items()}
        )
