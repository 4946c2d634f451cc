"""Construction of transformers' networks and image processors. No code from a model repository is ever run."""

import json
from collections.abc import Generator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detection.models.adapters.hub_families import require_supported_family
from detection.models.backbones import summarize_exception
from detection.utils.errors import UserError
from detection.utils.files import read_json
from detection.utils.log import suppress_logger

CODE_KEY_PARTS = ("auto_map", "_implementation", "quantization_config")  # transformers may import these keys' values
JsonDict = dict[str, Any]


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise UserError("A hub detector needs transformers. Install it with: pip install 'transformers>=5.24,<6'")


def read_model_directory(directory: Path, model_name: str) -> tuple[JsonDict, JsonDict, dict[str, Tensor]]:
    """Return the network's config, the image processor's config, and the weights. `model_name` is for messages."""
    import transformers

    stored_config = read_json(directory / "config.json", JsonDict, "a model's config")
    options = {"local_files_only": True, "trust_remote_code": False}
    try:
        with _suppress_transformers_output(), torch.random.fork_rng(devices=[]):
            config = _build_config(stored_config)
            processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
            network, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
                directory, config=config, dtype=torch.float32, output_loading_info=True, **options
            )
        if loading_info["missing_keys"]:  # transformers would initialize them randomly
            raise ValueError(f"it has no weights for {min(loading_info['missing_keys'])}")
        network_config = json.loads(config.to_json_string(use_diff=False))
        processor_config = json.loads(processor.to_json_string())
        build_processor(processor_config)  # validates it
    except UserError as error:
        raise UserError(f"{model_name}: {error}") from error
    except Exception as error:  # the file readers share no base class
        raise UserError(
            f"{model_name} is not a complete detector ({summarize_exception(error)}). Pass a model that has "
            "config.json, preprocessor_config.json and model.safetensors, as written by save_pretrained of the model "
            "and of its image processor."
        ) from error
    return network_config, processor_config, network.state_dict()


def build_network(network_config: JsonDict) -> Any:
    """Build a transformers detector with random weights."""
    require_transformers()
    from transformers import AutoModelForObjectDetection

    with _suppress_transformers_output():
        config = _build_config(network_config)
        return AutoModelForObjectDetection.from_config(config, dtype=torch.float32, trust_remote_code=False)


def build_processor(processor_config: JsonDict) -> Any:
    import transformers

    class_name = str(processor_config.get("image_processor_type"))
    processor_class = getattr(transformers, class_name, None)
    if processor_class is None or not hasattr(processor_class, "post_process_object_detection"):
        raise UserError(
            f"image_processor_type {class_name!r} is not an object detection processor of transformers. "
            "Choose another model."
        )
    return processor_class.from_dict(processor_config)


def _build_config(network_config: JsonDict) -> Any:
    from transformers.models.auto import CONFIG_MAPPING

    family = str(network_config.get("model_type"))
    require_supported_family(family)
    return CONFIG_MAPPING[family].from_dict(_remove_code_keys(network_config))


def _remove_code_keys(config: JsonDict) -> JsonDict:
    """Return `config` without the keys that could make transformers import code, at any depth."""
    return {
        key: _remove_code_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(part in str(key) for part in CODE_KEY_PARTS)
    }


@contextmanager
def _suppress_transformers_output() -> Generator[None]:
    """Disable transformers' log messages and progress bars."""
    from transformers.utils import logging

    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        with suppress_logger("transformers"):
            yield
    finally:
        logging.set_tqdm_hook(previous_hook)
