"""Augmentation, and the geometric transforms between an image and a network's input."""
