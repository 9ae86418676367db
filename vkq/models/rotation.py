"""Rotates the inputs of the matrices that a checkpoint stores rotated, in a model of any family."""

from dataclasses import replace

import numpy as np

from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.graph import Block, Graph
from vkq.graph.ops import HADAMARD_BLOCKS, Embed, GatedDelta, Hadamard, Matmul, Op, Value
from vkq.models.qwen3_5 import MERGED, is_of_mtp
from vkq.weights.projection import Projection

_DELTA_OUTPUT = ".linear_attn.out_proj.weight"


def with_rotations(graph: Graph, config: Config, is_mtp: bool = False) -> Graph:
    """The graph with the transforms that the config's `hadamard` section lists."""
    section = config.section("hadamard")
    if not section.values:
        return graph
    listed, size = set(section.texts("matrices", [])), section.count("block_size")
    if size not in HADAMARD_BLOCKS:
        raise ModelError(
            f"block_size in {section.source} must be a power of two "
            f"from {HADAMARD_BLOCKS[0]} to {HADAMARD_BLOCKS[-1]}, not {size}"
        )
    matmuls = [op for block in (*graph.layers, graph.head) for op in block.find(Matmul)]
    left = listed.difference(*(_names(op.projection) for op in matmuls))
    if not is_mtp and (left := {name for name in left if not is_of_mtp(name, config)}):
        raise ModelError(
            f"{section.source} lists {min(left)}, which the model does not multiply by"
        )

    def transform(
        x: Value, out: Value, order: np.ndarray | None = None, inverse: bool = False
    ) -> Op:
        return Hadamard((x,), out, _signs(section, out.width, size), size, order, inverse)

    def rewrite(block: Block) -> Block:
        ops: list[Op] = []
        rotated: dict[Value, Value] = {}
        for op in block.ops:
            if isinstance(op, Embed) and section.flag("embedding", False):
                stored = Value(op.out.width)
                ops += [replace(op, out=stored), transform(stored, op.out, inverse=True)]
            elif isinstance(op, Matmul) and listed & _names(op.projection):
                (source,) = op.inputs
                if source not in rotated:
                    rotated[source] = Value(source.width)
                    ops.append(transform(source, rotated[source], order=_order(section, block, op)))
                ops.append(replace(op, inputs=(rotated[source],)))
            else:
                ops.append(op)
        return Block(tuple(ops))

    return graph.map_blocks(rewrite)


def _names(projection: Projection) -> set[str]:
    """The tensors that a projection may have come from."""
    layer, _, part = projection.name.partition("[")[0].removesuffix(".weight").rpartition(".")
    return {f"{layer}.{name}.weight".lstrip(".") for name in (part, MERGED.get(part, part))}


def _signs(section: Config, width: int, size: int) -> np.ndarray:
    signs = section.section("signs")
    text = signs.text(str(width), "") if signs.values else "+" * width
    if width % size or len(text) != width or set(text) - set("+-"):
        raise ModelError(
            f"{section.source} has no signs for an input of {width} columns in blocks of {size}: "
            "get an undamaged checkpoint"
        )
    return np.where(np.frombuffer(text.encode(), np.uint8) == ord("+"), 1, -1).astype(np.float32)


def _order(section: Config, block: Block, op: Matmul) -> np.ndarray | None:
    """A rotation mixes value heads, so the converter could not put this matrix's in tiled order."""
    if not (
        op.projection.name.endswith(_DELTA_OUTPUT) and section.flag("grouped_value_heads", False)
    ):
        return None
    heads = block.find(GatedDelta)[0].heads
    grouped = np.argsort(heads.key_of_value, kind="stable")
    return np.arange(op.inputs[0].width).reshape(heads.values, -1)[grouped].ravel()
