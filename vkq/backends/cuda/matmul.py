"""A fused matmul whose weights are on the device, and its tasks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from vkq.backends.cuda.arguments import Epilogue, Input, Matrix, Out
from vkq.backends.cuda.dense import DenseWeights, upload_dense
from vkq.backends.cuda.epilogue import CudaRope, all_constants
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.launch import Pointer
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.problem import F16, F32, I8, MatmulProblem, Plan, format_constants
from vkq.backends.cuda.tasks import Program, cuda_task
from vkq.dispatch.constants import epilogue_constants
from vkq.dispatch.repack import Repacker
from vkq.dispatch.tasks import Range, Task, scratch
from vkq.dispatch.upload import upload_transform, upload_whole
from vkq.errors import DeviceError
from vkq.graph import fused
from vkq.weights.dense import DenseMatrix
from vkq.weights.layout import format_of
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up
from vkq.weights.projection import Projection
from vkq.weights.transform import (
    FLOAT_ACTIVATIONS,
    GAUSSIAN_SCALES,
    NO_DYNAMIC_MASKS,
    activation_grid,
)

Chooser = Callable[[MatmulProblem, Gpu], Plan]

_PARTS = "planes", "highs", "ratios", "scales", "offsets", "map"


class CudaWeights:
    """Projections of one input, stacked. Those of a gate are packed tile by tile in turn."""

    def __init__(
        self,
        projections: Sequence[Projection],
        heap: Heap,
        gated: bool = False,
        repacker: Repacker | None = None,
    ) -> None:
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
        (shard,) = upload_whole(projections, heap, gated, repacker).shards
        if self.format.table:
            self._make_nibbles(shard.at)
        for name in (*_PARTS, "bias"):
            if (words := shard.push.get(f"{name}_at")) is not None:
                self.parts[name] = shard.at.part(4 * words, shard.at.size - 4 * words)

    @property
    def argument(self) -> Matrix:
        parts = {name: self.parts.get(name) for name in _PARTS}
        return Matrix(**parts, center=self.format.center, rows=self.rows)

    def _make_nibbles(self, planes: Range) -> None:
        words = self.format.width // 32
        count = round_up(self.rows, BLOCK_ROWS) * self.format.blocks * words
        grid = ceil_div(count, 256), 1, 1
        self._run(
            cuda_task("nibbles", {"WORDS": words}, grid, 256, planes=Out(planes), count=count)
        )

    def _run(self, task: Task) -> None:
        self._heap.device.run(Program([[task]]).works(Pointer(0), early=False)[0])
        self._heap.device.wait()

    def code_sums(self) -> Range:
        """The sums of the codes.

        Only the 1-bit kernels read them, so they are made on first use.
        """
        if "code_sums" not in self.parts:
            sums, blocks = self._heap.allocate(4 * self.rows), (ceil_div(self.rows, 32), 1, 1)
            constants = format_constants(self.format)
            task = cuda_task(
                "bits_sums", constants, blocks, 32, matrix=self.argument, code_sums=Out(sums)
            )
            self._run(task)
            self.parts["code_sums"] = sums
        return self.parts["code_sums"]


class CudaMatmul:
    """A fused matmul whose weights are on the device.

    With `integers`, the input holds them, and the result is exact if it has no scales.
    """

    def __init__(
        self,
        op: fused.FusedMatmul,
        heap: Heap,
        integers: bool = False,
        weights: CudaWeights | None = None,
        rope: CudaRope | None = None,
        repacker: Repacker | None = None,
    ) -> None:
        self.op, self._device, self._integers, self._rope = op, heap.device, integers, rope
        self._transform = op.projections[0].transform
        if self._transform.is_narrow and self._transform.wide_in_block:
            raise DeviceError(NO_DYNAMIC_MASKS)
        self._gated = isinstance(op.epilogue, fused.GatePair)
        self.weights = weights or CudaWeights(op.projections, heap, self._gated, repacker)
        self._table = upload_transform(op, self.weights.format, heap)

    def tasks(self, frame: CudaFrame, choose: Chooser) -> list[Task]:
        problem, rope = self.problem(frame), self._rope
        if rope is None or not rope.needs_whole_heads(frame):
            tasks = self._plan(problem, choose).tasks(problem)
            return [rope.with_own_half(frame, task) for task in tasks] if rope else tasks
        rows, bias = self.weights.rows, self.weights.parts.get("bias")
        sums = scratch(4 * frame.tokens * rows)
        plain = replace(
            problem,
            epilogue=Epilogue(Out(sums), None, bias, None, frame.step, frame.tokens, rows, rows),
            epilogue_constants=problem.epilogue_constants | epilogue_constants(fused.Store()),
        )
        return [*self._plan(plain, choose).tasks(plain), rope.task(frame, sums, problem.epilogue)]

    def problem(self, frame: CudaFrame) -> MatmulProblem:
        op, weights = self.op, self.weights
        eps, rms_scale = op.norm.eps if op.norm else 0, GAUSSIAN_SCALES.get(self._act_bits, 0.0)
        return MatmulProblem(
            weights.rows,
            weights.format,
            frame.tokens,
            frame.step,
            weights.argument,
            Input(frame[op.source], self._table, float(eps), rms_scale),
            self._input_constants(frame),
            *self._epilogue(frame),
            frame.grid if self._integers else activation_grid(min(self._act_bits, 8)),
            weights.code_sums,
        )

    def _plan(self, problem: MatmulProblem, choose: Chooser) -> Plan:
        return self.weights.dense or choose(problem, self._device)

    @property
    def _act_bits(self) -> int:
        return 8 if self._integers else self._transform.act_bits

    def _input_constants(self, frame: CudaFrame) -> dict[str, int]:
        norm, transform, inputs = self.op.norm, self._transform, self.op.input_width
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
            "ACT_GROUP": 0 if self._integers else self.op.projections[0].act_group,
            "BY_QUAD": False,
        } | ({"ROTATED_BLOCKS": self.op.rotated_blocks} if self.op.rotated_blocks > 1 else {})

    def _epilogue(self, frame: CudaFrame) -> tuple[Epilogue, dict[str, int]]:
        op, weights, bias = self.op, self.weights, self.weights.parts.get("bias")
        constants = all_constants(op.epilogue, frame)
        constants["BIAS"] = bias is not None
        constants["EXACT"] = self._integers and not weights.format.scales
        if self._rope:
            return self._rope.arguments(frame, weights.rows, op.out, bias), constants
        if self._gated:
            constants["PAIR_GAP"] = weights.rows // 2 if weights.dense else BLOCK_ROWS
        operand, sizes = (
            frame[op.operand] if op.operand else None,
            (frame.tokens, weights.rows, op.out.width),
        )
        return Epilogue(Out(frame[op.out]), operand, bias, None, frame.step, *sizes), constants
