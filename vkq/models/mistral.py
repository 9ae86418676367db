"""Mistral: Llama with a sliding window in every layer."""

from vkq.checkpoints.config import Config
from vkq.graph.graph import Graph
from vkq.models import llama
from vkq.models.layers import (
    Weights,
)
from vkq.models.settings import read_window


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(max_position_embeddings=131072)
    return llama.build(c, w, read_window(c))
