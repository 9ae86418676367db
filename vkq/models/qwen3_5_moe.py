"""Qwen3.5 with a mixture of experts, beside one expert that every token shares."""

from dataclasses import replace

from vkq.checkpoints.config import Config
from vkq.graph.builder import Tensor
from vkq.graph.graph import Drafter, Graph
from vkq.models import experts, qwen3_5
from vkq.models.family import Family
from vkq.models.layers import Weights, gated_mlp
from vkq.models.multimodal import text_config

_SHARED_SIZE = "shared_expert_intermediate_size"


def build(c: Config, w: Weights) -> Graph:
    return qwen3_5.build(c.with_defaults(moe_intermediate_size=512), w, _add_mixture)


def build_mtp(c: Config, w: Weights, model: Graph) -> Drafter | None:
    return qwen3_5.build_mtp(c.with_defaults(moe_intermediate_size=512), w, model, _add_mixture)


def _add_mixture(x: Tensor, h: Tensor, w: Weights, c: Config) -> Tensor:
    """The shared expert is added first, so that it runs in the waves of the others."""
    routing = experts.route(h, w, c)
    shared = gated_mlp(
        h, w["shared_expert"], c.with_values(intermediate_size=c.count(_SHARED_SIZE, 512))
    )
    x = x + shared * experts.scores(h, w["shared_expert_gate"], 1).activate("sigmoid")
    return x + experts.mixture(h, w, c, routing)


_SHARED = {f"ffn_{part}_shexp": f"shared_expert.{part}_proj" for part in ("gate", "up", "down")}
_SHARED["ffn_gate_inp_shexp"] = "shared_expert_gate"
_GGUF = replace(
    qwen3_5.GGUF,
    name="qwen35moe",
    model_type="qwen3_5_moe_text",
    tensors={
        **qwen3_5.GGUF.tensors,
        **experts.gguf_tensors(),
        **{f"blk.N.{stem}": f"model.layers.N.mlp.{name}" for stem, name in _SHARED.items()},
    },
    keys={
        **qwen3_5.GGUF.keys,
        **experts.GGUF_KEYS,
        "expert_shared_feed_forward_length": _SHARED_SIZE,
    },
)
FAMILY = Family(
    {"qwen3_5_moe_text": build, "qwen3_5_moe": lambda c, w: build(text_config(c, tied=False), w)},
    (_GGUF,),
    qwen3_5.FAMILY.safetensors,
    {
        "qwen3_5_moe_text": build_mtp,
        "qwen3_5_moe": lambda c, w, model: build_mtp(text_config(c, tied=False), w, model),
    },
)
