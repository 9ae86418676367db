"""Mistral: Llama with a sliding window in every layer. Ministral: in the layers that it lists."""

from vkq.checkpoints.config import Config
from vkq.graph.graph import Graph
from vkq.models import llama
from vkq.models.family import Family
from vkq.models.layers import Weights
from vkq.models.settings import read_sliding, read_window


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(max_position_embeddings=131072)
    window, slides = read_window(c), read_sliding(c, lambda index: True)
    return llama.build(c, w, lambda index: window if slides(index) else None)


FAMILY = Family({"mistral": build, "ministral": build})  # in GGUF, both are llama
