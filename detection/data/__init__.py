"""Datasets: annotation and prediction formats, images and checks. Only the VOC download imports torchvision."""

from detection.data.dataset import Dataset
from detection.data.discovery.layouts import read_dataset
from detection.structures.instances import Instances

__all__ = ["Dataset", "Instances", "read_dataset"]
