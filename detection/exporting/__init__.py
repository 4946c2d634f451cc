"""Exporting a checkpoint as an ONNX model."""
