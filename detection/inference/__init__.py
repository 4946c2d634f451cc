"""Checkpoints, and prediction on images and videos with a PyTorch or ONNX model."""
