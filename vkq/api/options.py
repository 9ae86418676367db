"""Options that change what a model computes, to gain speed or memory."""

import logging
from dataclasses import dataclass

from vkq.engine import checks
from vkq.errors import InputError
from vkq.graph.ops import Graph
from vkq.graph.passes.dense_precision import precision_rules, with_dense_precision
from vkq.graph.passes.parallel_layers import layer_range, side_by_side


@dataclass(frozen=True)
class Variant:
    parallel_layers: str | None = None
    kv_bits: int = 16
    precision: str | None = None  # of dense layers

    def __post_init__(self) -> None:
        if checks.whole_number(self.kv_bits, "kv_bits", 1) not in (8, 16):
            raise InputError(f"kv_bits must be 8 or 16, not {self.kv_bits}")
        if self.precision is not None:
            precision_rules(self.precision)

    def check_backend(self, name: str) -> None:
        if self.precision is not None and name != "cuda":
            raise InputError("precision chooses among cuBLAS's products: use the cuda backend")

    def pairs(self, graph: Graph) -> range:
        """The layers that run side by side."""
        if self.parallel_layers is None:
            return range(0)
        return layer_range(self.parallel_layers, len(graph.cache_layers))

    def apply(self, graph: Graph) -> Graph:
        if span := self.pairs(graph):
            logging.getLogger("vkq").warning(
                f"Layers {span.start} to {span[-1]} run side by side in pairs: "
                "this changes the model, and makes it worse"
            )
            graph = side_by_side(graph, span)
        if self.precision is not None:
            graph = with_dense_precision(graph, self.precision)
        return graph.with_cache_bits(int(self.kv_bits))
