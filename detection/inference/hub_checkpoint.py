"""Loading a Hugging Face detector as a Checkpoint, so that other modules need not distinguish the two."""

from pathlib import Path
from typing import Any

import torch

from detection.config.detectors import HubConfig
from detection.data.classes import match_classes
from detection.data.dataset import get_class_key
from detection.inference.hub_download import fetch_model_directory
from detection.models.adapters.hub_loading import read_model_directory, require_transformers
from detection.partitions.manifest import Manifest

SCORE_THRESHOLD = 0.5  # the default of transformers' object-detection pipeline
COCO_CLASS_COUNT = 80


def load_hub_checkpoint_fields(checkpoint: Path) -> dict[str, Any]:
    """Return the arguments of a Checkpoint. Its split is empty, and its class ids are the model's output indices."""
    require_transformers()
    directory = fetch_model_directory(checkpoint)

    from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

    from detection.models.adapters.hub import (
        UNUSED_CLASS_NAME,
        derive_input_options,
        get_output_names,
        replace_output_names,
    )

    network_config, processor_config, weights = read_model_directory(directory, str(checkpoint))
    output_names = get_output_names(network_config)
    coco_names = [UNUSED_CLASS_NAME, *FCOS_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:]]  # by category id
    matches = match_classes([name for name in coco_names if name != UNUSED_CLASS_NAME], output_names)
    saw_coco = len(matches) == COCO_CLASS_COUNT
    if saw_coco and len(output_names) == len(coco_names) and output_names[1] == coco_names[1]:
        # Some models name the category ids that COCO does not use, although those outputs were never trained.
        output_names = [
            UNUSED_CLASS_NAME if coco_name == UNUSED_CLASS_NAME else name
            for name, coco_name in zip(output_names, coco_names, strict=True)
        ]
    index_by_key = {get_class_key(name): index for index, name in enumerate(output_names) if name != UNUSED_CLASS_NAME}
    class_ids = sorted(index_by_key.values())
    return {
        "config": HubConfig(arch="hub", **derive_input_options(processor_config)),
        "class_names": tuple(output_names[index] for index in class_ids),
        "class_ids": tuple(class_ids),
        "split": Manifest(partitions={}),
        "trained_on": torch.zeros(0, dtype=torch.int64),
        "data": {},
        "weights": {f"network.{name}": tensor for name, tensor in weights.items()},
        "fitted": {
            "network": replace_output_names(network_config, output_names),
            "processor": processor_config,
            "published": len(output_names),
        },
        "saw_coco": saw_coco,
        "threshold": SCORE_THRESHOLD,
    }
