"""Every op has a meaning, a kernel and a conformance case, and one that lacks any is refused."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pytest

from op_cases import CASES, CONTEXT, graph_of
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Step
from vkq.backends.cuda.lowering import CudaLowering
from vkq.backends.spirv.lowering import SpirvLowering
from vkq.dispatch.constants import epilogue_constants, function_constants
from vkq.errors import UnsupportedOpError
from vkq.graph import functions, fused, ops, reference
from vkq.graph.graph import Block
from vkq.graph.passes.fuse import fuse
from vkq.graph.passes.simplify import simplify


def op_types(module):
    classes = [one for one in vars(module).values() if isinstance(one, type)]
    return {c for c in classes if issubclass(c, ops.Op) and c.__module__ == module.__name__}


PRIMITIVE, FUSED = op_types(ops) - {ops.Op, ops.Recurrent, ops.Linear}, op_types(fused)
GRAPHS = [graph_of(name) for name in CASES]


def test_the_reference_has_every_primitive_op_and_no_fused_one():
    assert reference.MEANINGS.keys() == PRIMITIVE
    assert functions.UNARY.keys() == set(get_args(ops.UnaryFunction))
    assert functions.BINARY.keys() == set(get_args(ops.BinaryFunction))


@pytest.mark.parametrize("lowering", [SpirvLowering, CudaLowering])
def test_devices_have_a_kernel_for_every_op(lowering):
    assert lowering.loaders.keys() == PRIMITIVE | FUSED


def test_every_op_function_and_epilogue_has_a_conformance_case():
    plain = [op for graph in GRAPHS for op in graph.body.ops]
    joined = [op for graph in GRAPHS for op in fuse(simplify(graph, CONTEXT)).body.ops]
    assert set(map(type, plain)) == PRIMITIVE
    assert set(map(type, joined)) >= FUSED
    used = {op.function for op in plain if isinstance(op, ops.Unary | ops.Binary)}
    assert used == functions.UNARY.keys() | functions.BINARY.keys()
    assert len({tuple(function_constants(name).values()) for name in used}) == len(used)
    epilogues = {type(op.epilogue) for op in joined if isinstance(op, fused.FusedMatmul)}
    assert epilogues == set(get_args(fused.Epilogue))


@dataclass(frozen=True, eq=False)
class Unheard(ops.Unary):
    """A subclass of a known op, which must not run as its parent."""


@pytest.mark.parametrize("place", ["embedding", "head"])
@pytest.mark.parametrize("name", ["numpy", "vulkan", "cuda"])
def test_an_unknown_op_is_refused(cuda_by_name, name, place):
    graph, row = GRAPHS[0], np.zeros(1, np.int32)
    *before, last = getattr(graph, place).ops
    unheard = Unheard(last.inputs[:1], last.out, "silu")
    graph = replace(graph, **{place: Block((*before, unheard))})
    with closing(open_backend(name)) as backend, pytest.raises(UnsupportedOpError, match="Unheard"):
        runner = backend.load(graph, CacheShape(1, CONTEXT, 2))
        runner.forward(Step(row, row, row, np.zeros((1, 2), np.int32)))
        runner.logits([0])


def test_an_unknown_epilogue_is_refused():
    class SoftCap:
        pass

    with pytest.raises(UnsupportedOpError, match="SoftCap"):
        epilogue_constants(SoftCap())
