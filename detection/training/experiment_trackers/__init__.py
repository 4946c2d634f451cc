"""Logging of a run to MLflow and Weights & Biases. Their libraries are imported only if they are requested."""
