"""Detectors of torchvision and transformers, behind the Detector interface."""
