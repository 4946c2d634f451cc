"""--cache-features: a frozen backbone's features, computed once, so that an epoch runs only the head."""

from collections.abc import Generator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from detection.data import Dataset
from detection.inference.predictor import Predictor
from detection.inference.torch_network import build_predictor
from detection.models.dense import DenseDetector
from detection.models.detector import Batch, Detector
from detection.models.freezing import fuse_conv_bn
from detection.models.yolov2 import Yolo
from detection.runtime.device import DeviceContext
from detection.structures.instances import Instances
from detection.training.batches import LoadedBatch, TrainingBatches, pad_targets
from detection.transforms.augment import flip_boxes
from detection.transforms.geometry import InputBatch
from detection.utils.errors import UserError

MAX_CACHE_BYTES = 6 * 2**30  # per partition


class FeatureCache(nn.Module):
    """A replacement for the backbone whose input is cache rows instead of images.

    Row i holds the features of image i. With flips, row 2 * i does, and row 2 * i + 1 holds its mirror image's.
    """

    def __init__(
        self, model: Detector, dataset: Dataset, device_context: DeviceContext, with_flips: bool = False
    ) -> None:
        super().__init__()
        assert isinstance(model, Yolo)
        self.dataset = dataset
        self.rows_per_image = 2 if with_flips else 1
        self.tables: list[Tensor] = []  # one per stride: rows × height × width × channels
        backbone = fuse_conv_bn(model).backbone
        cached_count = 0

        def cache_features(inputs: InputBatch, threshold: float) -> list[Instances]:
            nonlocal cached_count
            images = torch.from_numpy(np.asarray(inputs)).to(device_context.device).permute(0, 3, 1, 2)
            for row_offset in range(self.rows_per_image):
                with torch.no_grad(), device_context.autocast():
                    feature_maps = backbone(images.flip(3) if row_offset else images, model.head.strides)
                if not self.tables:
                    self.tables = _allocate_tables(feature_maps, len(dataset) * self.rows_per_image)
                for table, features in zip(self.tables, feature_maps, strict=True):
                    rows = table[row_offset :: self.rows_per_image]
                    rows[cached_count : cached_count + len(images)] = features.movedim(1, 3)
            cached_count += len(images)
            return [Instances.create_empty()] * len(images)

        # The predictor decodes and resizes the images exactly as inference does.
        predictor = replace(build_predictor(model, device_context), network=cache_features)
        for _ in predictor.stream(predictor.iter_readers(dataset, range(len(dataset)))):
            pass

    def forward(self, rows: Tensor, strides: tuple[int, ...]) -> list[Tensor]:
        return [table[rows].movedim(3, 1).float() for table in self.tables]

    def build_predictor(self, model: Detector, device_context: DeviceContext) -> Predictor:
        """Return a predictor that is valid for one `predict_dataset` call on the cached dataset."""
        assert isinstance(model, Yolo)
        predictor = build_predictor(model, device_context)
        cached_model: DenseDetector = fuse_conv_bn(model)
        cached_model.backbone = self  # ty: ignore[invalid-assignment]
        image_indices = iter(predictor.get_rank_images(self.dataset))

        def detect(inputs: InputBatch, threshold: float) -> list[Instances]:
            rows = torch.tensor(list(islice(image_indices, len(inputs))))
            with torch.no_grad(), device_context.autocast():
                return cached_model.detect_instances(rows)

        return replace(predictor, network=detect)

    def iter_batches(self, batches: TrainingBatches, batch_indices: range) -> Generator[LoadedBatch]:
        """Yield the run's batches with cache rows as their images, and with flips as the only augmentation."""
        config = batches.config
        for batch_index in batch_indices:
            pass_index, positions = batches.get_positions(batch_index)
            rows, boxes, labels = [], [], []
            for position in positions:
                image_index = batches.get_image_index(pass_index, position)
                is_flipped = batches.create_sample_rng(pass_index, position).random() < config.flip
                normalized_boxes, image_labels = batches.get_targets(image_index)
                if is_flipped:
                    normalized_boxes = flip_boxes(normalized_boxes)
                rows.append(image_index * self.rows_per_image + is_flipped)
                boxes.append(normalized_boxes * (config.input_size * 2))
                labels.append(image_labels)
            yield Batch(torch.tensor(rows), *pad_targets(boxes, labels, batches.target_capacities)), []


def _allocate_tables(feature_maps: list[Tensor], row_count: int) -> list[Tensor]:
    """Allocate a channels-last bf16 table of `row_count` rows for each of a batch's feature maps."""
    required_bytes = row_count * sum(features[0].numel() for features in feature_maps) * torch.bfloat16.itemsize
    if required_bytes > MAX_CACHE_BYTES:
        raise UserError(
            f"The feature cache would take {required_bytes / 2**30:.1f} GiB, and the limit is "
            f"{MAX_CACHE_BYTES / 2**30:.0f} GiB. Pass --flip 0, a smaller --img-size or --grid-stride 32, "
            "or remove --cache-features."
        )
    return [
        features.new_empty((row_count, *features.shape[2:], features.shape[1]), dtype=torch.bfloat16)
        for features in feature_maps
    ]
