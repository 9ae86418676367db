"""Mixtral: Mistral with a mixture of experts in every layer. In GGUF it is llama."""

from vkq.checkpoints import Layout
from vkq.checkpoints.config import Config
from vkq.graph.builder import Tensor
from vkq.graph.graph import Graph
from vkq.models import experts, llama
from vkq.models.family import Family
from vkq.models.layers import Weights
from vkq.models.settings import read_window


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6)
    window = read_window(c, default=None)

    def mlp(x: Tensor, w: Weights) -> Tensor:
        return experts.mixture(x, w, c, experts.route(x, w, c))

    return llama.build(c, w, lambda index: window, mlp)


FAMILY = Family(
    {"mixtral": build},
    safetensors=Layout(renames={".block_sparse_moe.": ".mlp.", **experts.NUMBERED}),
)
