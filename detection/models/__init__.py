"""Detectors and their parts: backbones, heads, box decoding and losses."""
