"""Selecting the device and the precision that a model runs with."""
