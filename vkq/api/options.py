"""Everything that a user can choose about how a model is loaded."""

import logging
import os
from dataclasses import dataclass
from typing import get_args

from vkq.backends.base import Backend, DispatchOrder
from vkq.engine import Engine, checks
from vkq.engine.engine import Drafting
from vkq.errors import InputError
from vkq.graph.graph import Graph
from vkq.graph.passes.dense_precision import precision_rules, with_dense_precision
from vkq.graph.passes.parallel_layers import layer_range, side_by_side
from vkq.quantize.options import QuantizeOptions

DRAFT_KINDS = ("auto", "none", "lookup", "mtp")  # any other `draft` is a model


@dataclass(frozen=True)
class Options(QuantizeOptions):
    """The keywords of `vkq.load`, checked as far as they can be without the model."""

    precision: str | None = None  # of dense layers
    backend: str = "auto"
    device: int | str | None = None
    profile: str | None = None
    context: int | None = None
    parallel: int = 1
    kv_bits: int = 16
    parallel_layers: str | None = None
    dispatch: DispatchOrder = "overlap"
    draft: str | os.PathLike[str] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dispatch not in get_args(DispatchOrder):
            raise InputError(f'dispatch must be "overlap" or "serial", not {self.dispatch!r}')
        if not isinstance(self.draft, str | os.PathLike) or not self.draft:
            kinds = ", ".join(DRAFT_KINDS)
            raise InputError(f"draft must be {kinds} or a model, not {self.draft!r}")
        if self.context is not None:
            checks.whole_number(self.context, "context", 1)
        checks.parallel(self.parallel)
        if checks.whole_number(self.kv_bits, "kv_bits", 1) not in (8, 16):
            raise InputError(f"kv_bits must be 8 or 16, not {self.kv_bits}")
        if self.precision is not None:
            precision_rules(self.precision)
            if self.backend != "cuda":
                raise InputError("precision chooses among cuBLAS's matmuls: use the cuda backend")

    def paired_layers(self, graph: Graph) -> range:
        """The layers that run side by side."""
        if self.parallel_layers is None:
            return range(0)
        return layer_range(self.parallel_layers, len(graph.layers))

    def rewrite(self, graph: Graph) -> Graph:
        """Applies the options that change what a model computes, quantization aside."""
        if span := self.paired_layers(graph):
            logging.getLogger("vkq").warning(
                f"Layers {span.start} to {span[-1]} run side by side in pairs: "
                "this changes the model, and makes it worse"
            )
            graph = side_by_side(graph, span)
        return graph if self.precision is None else with_dense_precision(graph, self.precision)

    def open_engine(self, backend: Backend, graph: Graph, context: int) -> Engine:
        """Rewrites the graph, and puts it on the backend."""
        sizes = int(self.parallel), int(self.kv_bits)
        kinds: dict[object, Drafting] = {"auto": "while it pays", "none": "never"}
        drafting = kinds.get(self.draft, "always")
        return Engine(backend, self.rewrite(graph), context, self.dispatch, *sizes, drafting)
