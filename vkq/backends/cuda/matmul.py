"""A Linear whose weights are on the device, and its tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vkq.backends.cuda.cache import KVBuffers
from vkq.backends.cuda.dense import DenseWeights, upload_dense
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.launch import Pointer
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.problem import F16, F32, I8, MatmulProblem, Plan, format_constants
from vkq.backends.cuda.tasks import Out, Program, Task, kernel_task
from vkq.backends.spirv.matmul import upload_transform
from vkq.dispatch.epilogues import epilogue_constants, heads_before, operand_of
from vkq.dispatch.tasks import Range, scratch
from vkq.errors import DeviceError
from vkq.graph.ops import Gate, Heads, Linear, Value
from vkq.weights.dense import DenseMatrix
from vkq.weights.layout import format_of, upload_whole
from vkq.weights.modes import Mode
from vkq.weights.packed import BLOCK_ROWS, ceil_div
from vkq.weights.projection import Projection
from vkq.weights.transform import (
    FLOAT_ACTIVATIONS,
    GAUSSIAN_SCALES,
    INT8,
    NO_DYNAMIC_MASKS,
    activation_grid,
)

Chooser = Callable[[MatmulProblem, Gpu], Plan]

_PARTS = "planes", "highs", "ratios", "scales", "offsets", "map"  # as weights.cuh has them
_UNUSED = {"ACTIVATION": 0, "QUERY_HEADS": 0, "KV_HEADS": 0}


@dataclass
class Frame:
    """What the tasks of one step share. Values are [tokens, width], without gaps."""

    tokens: int
    step: Range | None
    places: dict[Value, Range] = field(default_factory=dict)
    source_type: int = F32  # only a lone product has others
    out_type: int = F32
    grid: Mode = INT8  # that integer inputs lie on

    def __getitem__(self, value: Value) -> Range:
        return self.places.setdefault(value, scratch(4 * self.tokens * value.width))


class Weights:
    """Projections of one input, stacked. Those of a gate are packed tile by tile in turn."""

    def __init__(self, projections: Sequence[Projection], heap: Heap, gated: bool = False) -> None:
        self.rows = sum(projection.rows for projection in projections)
        self.format = format_of(*(projection.matrix for projection in projections))
        self.dense: DenseWeights | None = None
        self.parts: dict[str, Range] = {}
        self._heap = heap
        if isinstance(projections[0].matrix, DenseMatrix):
            self.dense = upload_dense(projections, heap)
            self.parts["planes"] = self.dense.at
            if any(p.bias is not None for p in projections):
                biases = [np.zeros(p.rows) if p.bias is None else p.bias for p in projections]
                self.parts["bias"] = heap.upload([bias.astype(np.float32) for bias in biases])
            return
        (shard,) = upload_whole(projections, heap, gated).shards
        for name in (*_PARTS, "bias"):
            if (words := shard.push.get(f"{name}_at")) is not None:
                self.parts[name] = shard.at.part(4 * words, shard.at.size - 4 * words)

    @property
    def structure(self) -> tuple[Any, ...]:
        return *map(self.parts.get, _PARTS), self.format.center, self.rows

    def code_sums(self) -> Range:
        """Only the 1-bit kernels read them, so they are worked out on first use."""
        if "code_sums" not in self.parts:
            sums, blocks = self._heap.allocate(4 * self.rows), (ceil_div(self.rows, 32), 1, 1)
            constants = format_constants(self.format)
            task = kernel_task("bits_sums", constants, blocks, 32, self.structure, Out(sums))
            self._heap.device.run(Program([[task]]).works(Pointer(0), early=False)[0])
            self._heap.device.wait()
            self.parts["code_sums"] = sums
        return self.parts["code_sums"]


class CudaMatmul:
    """With `integers`, the input holds them, and the product is exact if it has no scales."""

    def __init__(
        self, op: Linear, heap: Heap, integers: bool = False, weights: Weights | None = None
    ) -> None:
        self.op, self._device, self._integers = op, heap.device, integers
        self._transform = op.projections[0].transform
        if self._transform.is_narrow and self._transform.wide_in_block:
            raise DeviceError(NO_DYNAMIC_MASKS)
        self._gated = isinstance(op.finish, Gate) and op.finish.gate is None
        self.weights = weights or Weights(op.projections, heap, self._gated)
        self._table = upload_transform(op, self.weights.format, heap)

    def tasks(self, frame: Frame, choose: Chooser, cache: KVBuffers | None = None) -> list[Task]:
        problem = self.problem(frame, cache)
        if cache is None or not (cache.gains or cache.scales):
            return self._plan(problem, choose).tasks(problem)
        # The product is stored as it is, and a kernel that sees whole heads ends it.
        layer, rows = cache.layer, self.weights.rows
        sums, bias = scratch(4 * frame.tokens * rows), self.weights.parts.get("bias")
        plain = replace(
            problem,
            epilogue=(Out(sums), None, bias, None, frame.step, frame.tokens, rows, rows, 0),
            epilogue_constants=problem.epilogue_constants | epilogue_constants(None),
        )
        heads = kernel_task(
            "rope_store",
            problem.epilogue_constants | {"BIAS": False},
            (ceil_div(rows // layer.head_size, 4), frame.tokens, 1),
            128,
            *(sums, cache.gains, float(layer.head_norms[0].eps if layer.head_norms else 0)),
            *(cache.scales and Out(cache.scales), problem.epilogue),
        )
        return [*self._plan(plain, choose).tasks(plain), heads]

    def problem(self, frame: Frame, cache: KVBuffers | None = None) -> MatmulProblem:
        op, weights = self.op, self.weights
        eps, rms_scale = op.norm.eps if op.norm else 0, GAUSSIAN_SCALES.get(self._act_bits, 0.0)
        return MatmulProblem(
            weights.rows,
            weights.format,
            frame.tokens,
            frame.step,
            weights.structure,
            (frame[op.source], self._table, float(eps), rms_scale),
            self._input_constants(frame),
            *self._epilogue(frame, cache),
            frame.grid if self._integers else activation_grid(min(self._act_bits, 8)),
            weights.code_sums,
        )

    def _plan(self, problem: MatmulProblem, choose: Chooser) -> Plan:
        return self.weights.dense or choose(problem, self._device)

    @property
    def _act_bits(self) -> int:
        return 8 if self._integers else self._transform.act_bits

    def _input_constants(self, frame: Frame) -> dict[str, int]:
        norm, transform, inputs = self.op.norm, self._transform, self.op.source.width
        form = F32 if self._act_bits == FLOAT_ACTIVATIONS else I8
        if self.weights.dense:
            form = self.weights.dense.type
        return {
            "INPUTS": inputs,
            "SOURCE_TYPE": frame.source_type,
            "NORM": 0 if norm is None else 1 if norm.bias is None else 2,
            "GAIN": self._table is not None,
            "PERMUTE": transform.permutation is not None,
            "ROTATE": transform.rotate,
            "FORM": form,
            "INTEGERS": self._integers,
            "ACT_BITS": self._act_bits,
            "TOKEN_SCALE": form == F16 or (form == I8 and transform.token_scale),
            "WIDE_BLOCKS": transform.wide_blocks * transform.is_narrow,
        }

    def _epilogue(
        self, frame: Frame, cache: KVBuffers | None
    ) -> tuple[tuple[Any, ...], dict[str, int]]:
        out, finish, weights = self.op.out, self.op.finish, self.weights
        bias, value = weights.parts.get("bias"), operand_of(finish)
        constants = _UNUSED | epilogue_constants(finish) | {"OUT_TYPE": frame.out_type}
        constants |= {
            "BIAS": bias is not None,
            "EXACT": self._integers and not weights.format.scales,
        }
        operand, written, first_head = value and frame[value], None, 0
        if self._gated:
            constants["PAIR_GAP"] = weights.rows // 2 if weights.dense else BLOCK_ROWS
        if cache and isinstance(finish, Heads):
            constants["PAIR_GAP"] = cache.layer.head_size // 2
            operand, first_head = cache.angles, heads_before(finish)
            written = None if finish.part == "q" else Out(cache.data)
        sizes = frame.tokens, weights.rows, out.width if out else 0, first_head
        return (out and Out(frame[out]), operand, bias, written, frame.step, *sizes), constants
