"""Train, evaluate and run object detectors.

    run = detection.train("my-export", time_limit=600)
    metrics = detection.evaluate("my-export", checkpoint=run.folder)
    detections = run.model.predict("image.jpg")

Each name is imported on first use, so that checking, splitting and evaluating predictions never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detection.api.check import check as check
    from detection.api.convert import convert as convert
    from detection.api.evaluate import evaluate as evaluate
    from detection.api.export import export as export
    from detection.api.review import review as review
    from detection.api.split import split as split
    from detection.api.threshold import choose_threshold as choose_threshold
    from detection.api.train import Run as Run
    from detection.api.train import train as train
    from detection.config.options import Config as Config
    from detection.inference.counting import ObjectCounter as ObjectCounter
    from detection.inference.detections import Detections as Detections
    from detection.inference.loading import load as load
    from detection.inference.model import Model as Model
    from detection.models.detector import Batch as Batch
    from detection.models.detector import Detector as Detector
    from detection.models.detector import register as register
    from detection.utils.errors import UserError as UserError

__version__ = "0.4.0"
_MODULE_BY_NAME = {
    "evaluate": "api.evaluate",
    "convert": "api.convert",
    "check": "api.check",
    "choose_threshold": "api.threshold",
    "export": "api.export",
    "train": "api.train",
    "Run": "api.train",
    "Batch": "models.detector",
    "Config": "config.options",
    "Detector": "models.detector",
    "register": "models.detector",
    "Detections": "inference.detections",
    "ObjectCounter": "inference.counting",
    "Model": "inference.model",
    "load": "inference.loading",
    "review": "api.review",
    "split": "api.split",
    "UserError": "utils.errors",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'detection' has no attribute {name!r}")
    return getattr(import_module(f"detection.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
