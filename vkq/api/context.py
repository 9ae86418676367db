"""How long a context is, when the user does not say."""

from bisect import bisect_right

from vkq.backends.base import CacheShape
from vkq.dispatch.footprint import footprint, state_bytes
from vkq.graph.graph import Graph
from vkq.graph.ops import Rope

SHORTEST, LONGEST = 4096, 32768  # unless the model's own is shorter
_STRIDE = 1024  # so that a small change in free memory seldom changes the context
_CACHE_SHARE = 4  # the KV cache may take this fraction of what the rest of the model leaves


def shortest_context(graph: Graph) -> int:
    return min(graph.max_context, SHORTEST)


def default_context(
    graph: Graph,
    free: int,
    sequences: int,
    kv_bits: int,
    *,
    with_weights: bool = True,
    ring_rows: int = 0,
) -> int:
    """The model's own context, as far as `free` bytes allow.

    Without the weights it is an upper bound, for a model that has yet to be quantized.
    """

    def shape_for(context: int) -> CacheShape:
        return CacheShape.for_engine(sequences, context, kv_bits, ring_rows)

    shape = shape_for(_STRIDE)
    need, states = footprint(graph, shape), state_bytes(graph, shape)
    left = free - states - (need.total - need.cache if with_weights else 0)
    fitting = _STRIDE * bisect_right(
        range(_STRIDE, LONGEST + 1, _STRIDE),
        left // _CACHE_SHARE,
        key=lambda context: footprint(graph, shape_for(context)).cache - states,
    )
    return max(shortest_context(graph), min(fitting, _longest_context(graph)))


def _longest_context(graph: Graph) -> int:
    """LongRoPE's factors for a long context also apply to short texts, and make them worse.

    So a longer default never changes which factors are used.
    """
    switches = (op.rotary.extended[0] for op in graph.body.find(Rope) if op.rotary.extended)
    return min(graph.max_context, LONGEST, *(n for n in switches if n >= shortest_context(graph)))
