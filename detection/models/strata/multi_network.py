"""The model of --keep-classes: a trainable network for the dataset's classes, and frozen networks for the kept ones.

The kept classes have no labels in the dataset, so any trained layer that they shared with the new classes would drift.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detection.data.classes import match_classes
from detection.models.dense import DenseDetector
from detection.models.detector import Batch, Detector, ParameterGroup
from detection.models.ops import gather_rows
from detection.models.strata import CANDIDATES_PER_DETECTION, Strata
from detection.structures.instances import Instances


class MultiNetworkDetector(DenseDetector):
    """Merges the detections of networks that have disjoint classes. Only the first network is trained.

    `network_labels` lists, for each network, the model's label of each of its classes.
    """

    trained_labels: Tensor  # by the model's label plus 1: the first network's label, or -1 as for padding

    def __init__(
        self, config: Any, class_names: Sequence[str], pretrained: bool, network_labels: list[list[int]]
    ) -> None:
        super().__init__(config, class_names)
        self.networks = [Strata(config, [class_names[label] for label in labels]) for labels in network_labels]
        self.trained = self.networks[0]
        self.kept = nn.ModuleList(self.networks[1:]).requires_grad_(False)
        self.network_labels = network_labels
        trained_labels = _invert_labels(network_labels[0], len(class_names), fill_value=-1)
        self.register_buffer("trained_labels", torch.tensor([-1, *trained_labels]), persistent=False)

    @property
    def backbone(self) -> nn.Module:
        return self.trained.backbone

    def forward(self, images: Tensor) -> Tensor:
        """Return all networks' head outputs, batch × points × outputs. Conv-BatchNorm fusion is verified on them."""
        return torch.cat([network(images)[0] for network in self.networks], 2)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.trained.loss(batch._replace(labels=self.trained_labels[batch.labels + 1]))

    def detect_instances(self, images: Tensor, threshold: float | None = None) -> list[Instances]:
        return self.apply_nms(self.predict_candidates(images, threshold), threshold)

    def predict_candidates(self, images: Tensor, threshold: float | None = None) -> Tensor:
        network_candidates = []
        for network, labels in zip(self.networks, self.network_labels, strict=True):
            candidates = network.predict_candidates(images, threshold)
            model_labels = candidates.new_tensor(labels)[candidates[..., 5:].long()]
            network_candidates.append(torch.cat([candidates[..., :5], model_labels], 2))
        candidates = torch.cat(network_candidates, 1)
        count = min(CANDIDATES_PER_DETECTION * self.config.max_detections, candidates.shape[1])
        return gather_rows(candidates, candidates[..., 4].topk(count).indices)

    def predict_all_boxes(self, images: Tensor) -> Tensor:
        """Return the boxes of all networks. A box has the score 0 for the classes of the other networks."""
        network_outputs = []
        for network, labels in zip(self.networks, self.network_labels, strict=True):
            boxes, scores = network.predict_all_boxes(images).split([4, len(labels)], 2)
            columns = _invert_labels(labels, len(self.class_names), fill_value=len(labels))
            scores = F.pad(scores, (0, 1)).index_select(2, torch.tensor(columns, device=images.device))
            network_outputs.append(torch.cat([boxes, scores], 2))
        return torch.cat(network_outputs, 1)

    def pretrained_part(self) -> nn.Module:
        return self.trained.pretrained_part()

    def get_parameter_groups(self) -> list[ParameterGroup]:
        return self.trained.get_parameter_groups()


def transfer_weights(model: Detector, source: Detector) -> None:
    """Start each network of `model` from the network of `source` that has the most of its classes."""
    for network in list_networks(model):
        network.take_over(select_source_network(source, network.class_names))


def list_networks(model: Detector) -> Sequence[Detector]:
    """Return the networks of `model` from the newest to the oldest. Most models are a single network."""
    return model.networks if isinstance(model, MultiNetworkDetector) else [model]


def select_source_network(model: Detector, class_names: Sequence[str]) -> Detector:
    """Return the network of `model` that has the most of `class_names`. The oldest, most general one wins a tie."""

    def count_matches(network: Detector) -> tuple[int, int]:
        # Two networks may have synonyms, such as sofa and couch, so exact names break a tie first.
        return len(match_classes(class_names, network.class_names)), len(set(class_names) & set(network.class_names))

    return max(reversed(list_networks(model)), key=count_matches)


def _invert_labels(labels: list[int], class_count: int, fill_value: int) -> list[int]:
    """Return the index in `labels` of each label below `class_count`, or `fill_value` if it is not there."""
    index_by_label = {label: index for index, label in enumerate(labels)}
    return [index_by_label.get(label, fill_value) for label in range(class_count)]
