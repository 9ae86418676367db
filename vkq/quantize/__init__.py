"""Quantizes float weights to low-bit ones."""

from vkq.quantize.rtn import quantize_graph
from vkq.quantize.summary import describe

__all__ = ["describe", "quantize_graph"]
