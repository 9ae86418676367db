"""Quantizing with calibration: runs a model's layers on text, and fits low-bit weights to them."""
