"""The metadata of an ONNX export, as documented in docs/prediction.md."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np

from detection.config.options import TaskName
from detection.data.dataset import SourceId
from detection.data.intensity import decode_scaling
from detection.inference.provenance import ExportedProvenance
from detection.inference.scale_search import ImageSides
from detection.inference.thresholds import Threshold, get_class_thresholds
from detection.models.nms import MIN_SCORE
from detection.transforms.geometry import ResizePolicy
from detection.utils.errors import UserError
from detection.utils.files import check_format_version

FORMAT_VERSION = 2
MIN_SCORE_INPUT = "min_score"  # the second input of an export whose task is not box


class OnnxMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """Each field name is a stored metadata key, whose value is JSON. Never rename a field."""

    format_version: int = FORMAT_VERSION
    class_names: tuple[str, ...]
    class_ids: tuple[SourceId, ...]
    threshold: float  # with a per-class --score-threshold, the minimum of `class_thresholds`
    class_thresholds: dict[str, float] | None = None
    drops_below_threshold: bool = False
    input_size: tuple[int, int]
    resize: Literal["stretch", "letterbox"]
    min_scale: float
    tile_overlap: int
    image_sides: ImageSides | None
    scale_search_threshold: float  # the checkpoint's tuned threshold, regardless of --score-threshold
    intensity_scaling: dict[str, float | None] | None
    has_nms: bool
    nms_iou: float
    max_candidates: int
    max_detections: int
    task: TaskName = "box"
    provenance: bytes

    @property
    def output_count(self) -> int:
        """The number of rows per image after NMS."""
        return min(self.max_detections, self.max_candidates)

    @property
    def resize_policy(self) -> ResizePolicy:
        return ResizePolicy(self.input_size, self.resize == "letterbox", self.min_scale)

    @property
    def min_scores(self) -> np.ndarray:
        """The minimum score that the export returns, for each label."""
        if not self.drops_below_threshold:
            return np.full(len(self.class_names), MIN_SCORE, np.float32)
        thresholds = get_class_thresholds(self.class_thresholds or self.threshold, self.class_names)
        return np.maximum(thresholds, MIN_SCORE).astype(np.float32)

    def replace_threshold(self, threshold: Threshold) -> Self:
        """Return the metadata of an export that drops the detections below `threshold`."""
        return msgspec.structs.replace(
            self,
            threshold=float(get_class_thresholds(threshold, self.class_names).min()),
            class_thresholds=threshold if isinstance(threshold, dict) else None,
            drops_below_threshold=True,
        )

    def to_properties(self) -> dict[str, str]:
        """Encode the fields as ONNX metadata properties."""
        return {key: json.dumps(value) for key, value in msgspec.to_builtins(self).items()}


def parse_metadata(properties: Mapping[str, str], path: Path) -> tuple[OnnxMetadata, ExportedProvenance]:
    """Decode the metadata properties of the export at `path`, which may have any supported format version."""
    try:
        values = {key: json.loads(properties[key]) for key in OnnxMetadata.__struct_fields__ if key in properties}
        check_format_version(path, values["format_version"], FORMAT_VERSION)
        if values["format_version"] == 1:
            values["intensity_scaling"] = {"white_level": json.loads(properties["white_level"])}
            values["image_sides"] = None
            values["scale_search_threshold"] = values["threshold"]
        metadata = msgspec.convert(values, OnnxMetadata)
        decode_scaling(metadata.intensity_scaling)  # raises KeyError if it is incomplete
        provenance = ExportedProvenance.unpack(
            metadata.provenance, threshold=metadata.threshold, has_explicit_threshold=metadata.drops_below_threshold
        )
    except (KeyError, TypeError, ValueError, msgspec.MsgspecError, zlib.error) as error:
        raise UserError(
            f"{path} has missing or invalid stratadet metadata. Create the ONNX model with `stratadet export`."
        ) from error
    return metadata, replace(provenance, config=replace(provenance.config, task=metadata.task))
