"""The record of a model's training data, with which evaluation detects leakage. It does not import torch."""

import base64
import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec
import numpy as np

from detection.config import Config
from detection.data import Dataset
from detection.data.dataset import SourceId
from detection.data.discovery.file_index import get_file_name, get_stem
from detection.data.images import ExifMode
from detection.partitions.fingerprint import TrainingImageHashes
from detection.partitions.group_names import is_group_table
from detection.partitions.manifest import Manifest
from detection.utils.files import MAX_TEXT_BYTES

STORED_METRIC_NAMES = ("coco_ap", "voc_map", "loc_err", "clf_err", "det_err", "det_precision", "det_recall")


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The fields that checkpoints and ONNX exports have in common."""

    config: Config  # including the options that the plan set
    split: Manifest
    trained_on: Any  # the signatures of the training images, including those of the initial weights
    trained_on_groups: Any = ()  # the hashes of those images' group names
    trained_on_hashes: Any = ()  # those images' perceptual hashes, as an (N, 2) array
    saw_coco: bool = False  # whether the initial weights were trained on COCO
    threshold: float = 0.0  # the score threshold that was tuned on the validation partition
    metrics: dict[str, float] = field(default_factory=dict)  # of these weights on validation; empty in older files

    @property
    def detector_description(self) -> str:
        backbone = getattr(self.config, "backbone", None)
        return f"{self.config.arch} on {backbone}" if backbone else self.config.arch

    @property
    def training_image_hashes(self) -> TrainingImageHashes:
        group_by = self.config.group_by or self.split.group_by
        return TrainingImageHashes(
            self.trained_on, self.saw_coco, self.trained_on_groups, self.trained_on_hashes, group_by
        )

    @property
    def is_published(self) -> bool:
        """Whether this is strata-coco or an unmodified Hugging Face model, which have no split."""
        return not self.split.partitions

    @property
    def is_tuned(self) -> bool:
        """Whether `threshold` was tuned on the run's validation partition."""
        return not self.is_published

    @property
    def keeps_classes(self) -> bool:
        """Whether the run had --keep-classes, so that no single dataset has labels for all of its classes."""
        return self.config.keep_classes

    @property
    def class_map(self) -> tuple[str, ...]:
        """The run's --map-classes, as evaluation applies it to a dataset."""
        return self.config.map_classes

    def pack(self) -> bytes:
        """Serialize the provenance for an ONNX export. Exports are shared, so file and directory names are hashed."""
        group_by = self.training_image_hashes.group_by
        content = _PackedProvenance(
            exif=self.config.exif,
            map_classes=self.class_map,
            split=HashedManifest.from_manifest(self.split),
            trained_on=np.asarray(self.trained_on).tolist(),
            saw_coco=self.saw_coco,
            trained_on_groups=np.asarray(self.trained_on_groups).tolist(),
            trained_on_hashes=np.asarray(self.trained_on_hashes).tolist(),
            group_by=None if group_by is None or is_group_table(group_by) else group_by,
            keep_classes=self.keeps_classes,
            metrics=self.metrics,
            detector_description=self.detector_description,
        )
        return zlib.compress(msgspec.msgpack.encode(content))


class _PackedProvenance(msgspec.Struct, array_like=True):
    """The serialized form, stored by position. Append new fields, with a default for older exports."""

    exif: ExifMode | None
    map_classes: tuple[str, ...]
    split: HashedManifest
    trained_on: list[int]
    saw_coco: bool
    trained_on_groups: list[int] = []
    trained_on_hashes: list[tuple[int, int]] = []
    group_by: str | None = None
    keep_classes: bool = False
    metrics: dict[str, float] = {}
    detector_description: str = ""


@dataclass(frozen=True, kw_only=True)
class ExportedProvenance(Provenance):
    """The provenance of an ONNX export. Its `config` has only the options that affect how a dataset is read."""

    has_explicit_threshold: bool  # whether it was exported with --score-threshold
    has_kept_classes: bool = False
    stored_description: str = ""

    @property
    def detector_description(self) -> str:
        return self.stored_description

    @property
    def is_tuned(self) -> bool:
        return not self.has_explicit_threshold

    @property
    def keeps_classes(self) -> bool:
        return self.has_kept_classes

    @classmethod
    def unpack(cls, content: bytes, **other_fields: Any) -> Self:
        """Deserialize the result of `pack`."""
        stored = msgspec.msgpack.decode(
            zlib.decompressobj().decompress(content, MAX_TEXT_BYTES), type=_PackedProvenance
        )
        return cls(
            config=Config(exif=stored.exif, map_classes=stored.map_classes, group_by=stored.group_by),
            split=stored.split,
            trained_on=stored.trained_on,
            trained_on_groups=stored.trained_on_groups,
            trained_on_hashes=stored.trained_on_hashes,
            saw_coco=stored.saw_coco,
            has_kept_classes=stored.keep_classes,
            metrics=stored.metrics,
            stored_description=stored.detector_description,
            **other_fields,
        )


class HashedManifest(Manifest, frozen=True, kw_only=True):
    """A split manifest with hashed names: it can be matched against a dataset, but reveals no file names."""

    @classmethod
    def from_manifest(cls, split: Manifest) -> Self:
        return cls(
            method=split.method,
            partitions={name: _hash_names(keys) for name, keys in split.partitions.items()},
            files={_hash_name(key): _hash_file_path(file) for key, file in split.files.items()},
            groups=split.groups and [_hash_names(keys) for keys in split.groups],
        )

    def _find_images(self, dataset: Dataset, key_lists: Iterable[list[SourceId]]) -> list[np.ndarray]:
        image_ids = np.array(_hash_names(dataset.get_image_keys()))
        files = np.array([_hash_file_path(file) for file in dataset.files])
        return super()._find_images(replace(dataset, image_ids=image_ids, files=files), key_lists)


def _hash_name(name: SourceId) -> str:
    digest = hashlib.sha256(str(name).encode(errors="replace")).digest()
    return base64.urlsafe_b64encode(digest[:6]).decode()


def _hash_names(names: Iterable[SourceId]) -> list[SourceId]:
    return [_hash_name(name) for name in names]


def _hash_file_path(path: str) -> str:
    """Hash the directory and the stem separately, so that the file still matches after a move or a format change."""
    name = get_file_name(path)
    stem = get_stem(path)
    return f"{_hash_name(path.removesuffix(name))}/{_hash_name(stem)}{name.removeprefix(stem)}"
