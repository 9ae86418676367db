"""The bits of a model's weights and activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vkq.checkpoints.checkpoint import Origin
from vkq.checkpoints.finite import require_finite_weights
from vkq.engine import checks
from vkq.errors import InputError
from vkq.graph.graph import Graph
from vkq.quantize import quantize_graph
from vkq.quantize.small_weights import lift_float_weights
from vkq.weights.dense import DenseMatrix
from vkq.weights.modes import mode_named
from vkq.weights.projection import Projection
from vkq.weights.transform import check_act_bits

Progress = Callable[[int, int], None]  # (done, total)


@dataclass(frozen=True)
class QuantizeOptions:
    """How to run a model's weights and activations. The default is as stored."""

    bits: float | None = None
    mode: str | None = None
    head_bits: int | None = None  # 8 with `bits` or `mode`, else as stored
    act_bits: int | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.mode is not None:
            raise InputError("give bits (a budget) or mode (one format), not both")
        if self.bits is not None:
            checks.positive(self.bits, "bits")
        if self.mode is not None:
            mode_named(self.mode)
        head_bits = 16 if self.head_bits is None else self.head_bits
        if checks.whole_number(head_bits, "head_bits", 1) not in (*range(1, 9), 16):
            raise InputError(f"head_bits must be 1 to 8, or 16 as stored, not {self.head_bits}")
        if self.act_bits is not None:
            check_act_bits(self.act_bits)

    def quantize(
        self,
        graph: Graph,
        fingerprint: str,
        progress: Progress | None = None,
        origin: Origin = Origin(),
    ) -> Graph:
        graph = quantize_graph(
            graph,
            fingerprint=fingerprint,
            bits=self.bits,
            mode=self.mode,
            head_bits=self.head_bits,
            report=progress,
            origin=origin,
        )
        # Only what will run is read: a cached quantized model never touches its float original.
        require_finite_weights(projection for projection, _ in graph.block_projections())
        require_finite_weights(graph.vocabulary_projections())
        graph = lift_float_weights(graph)
        return graph if self.act_bits is None else with_act_bits(graph, int(self.act_bits))


def with_act_bits(graph: Graph, bits: int) -> Graph:
    """The graph with activations of so many bits.

    Dense layers keep floats. The head keeps at least 8 bits, as its error reaches the logits.
    """
    vocabulary = graph.vocabulary_projections()

    def change(projection: Projection) -> Projection:
        if isinstance(projection.matrix, DenseMatrix):
            return projection
        act_bits = max(bits, 8) if projection in vocabulary else bits
        return replace(projection, transform=replace(projection.transform, act_bits=act_bits))

    return graph.map_projections(change)
