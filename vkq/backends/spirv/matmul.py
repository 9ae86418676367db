"""Turns a fused matmul into tasks: one that prepares its input, and one for each shard."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.epilogue import EpilogueArguments, SpirvRope
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.launches import (
    DECODE_TOKENS,
    FLOATS,
    MatmulProblem,
    activation_bytes,
    launch,
)
from vkq.backends.spirv.tasks import Constants, spirv_task
from vkq.dispatch.constants import epilogue_constants
from vkq.dispatch.repack import Repacker
from vkq.dispatch.tasks import Cost, Memory, Range, Task, scratch
from vkq.dispatch.tuning import KernelConfig
from vkq.dispatch.upload import Shard, Weights, upload_transform, upload_weights
from vkq.errors import DeviceError
from vkq.graph import fused
from vkq.graph.fused import FusedMatmul, GatePair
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

_BYTES, _PLANES, _PADDED_FLOATS, _HALVES = 0, 1, 2, 4  # as prepare.comp has them
_LANES = 8
MAX_SHARD_BYTES = 512 << 20  # a shard is one allocation
_MIN_ROWS_IN_A_GROUP = 8

Chooser = Callable[[MatmulProblem, Capabilities], KernelConfig]


def can_fuse_input(op: FusedMatmul) -> bool:
    """Whether the matmul's own kernel can prepare its input.

    The fused kernel finds a token's largest value before it rounds, but no mean and no RMS.
    """
    transform = op.projections[0].transform
    layer_norm = op.norm is not None and op.norm.bias is not None
    return not (layer_norm or (transform.token_scale and transform.act_bits in GAUSSIAN_SCALES))


def upload_for(
    projections: Sequence[Projection],
    memory: Memory,
    caps: Capabilities,
    pair_gap: int = BLOCK_ROWS,
    interleave: bool = False,
    repacker: Repacker | None = None,
) -> Weights:
    """Uploads the projections, in shards that this device can bind and dispatch."""
    limits = min(caps.binding_bytes, MAX_SHARD_BYTES), caps.groups * _MIN_ROWS_IN_A_GROUP
    return upload_weights(projections, memory, *limits, pair_gap, interleave, repacker)


class SpirvMatmul:
    """A fused matmul whose weights are on the device.

    With a `grid`, the input holds integers on it, and the result is exact if it has no scales.
    """

    def __init__(
        self,
        op: FusedMatmul,
        memory: Memory,
        caps: Capabilities,
        grid: Mode | None = None,
        rope: SpirvRope | None = None,
        repacker: Repacker | None = None,
        weights: Weights | None = None,
    ) -> None:
        self.op, self._rope = op, rope
        self.rows_beside = 0  # of the matmuls that share its waves
        self._transform = op.projections[0].transform
        if self._transform.is_narrow and self._transform.wide_in_block:
            raise DeviceError(NO_DYNAMIC_MASKS)
        self._wide_blocks = self._transform.wide_blocks * self._transform.is_narrow
        self._integers = grid is not None
        self._act_group = 0 if self._integers else op.projections[0].act_group
        self._layer_norm = op.norm is not None and op.norm.bias is not None
        if grid is None and self._transform.act_bits != FLOAT_ACTIVATIONS:
            grid = activation_grid(self._transform.act_bits)
        self._grid = grid
        self._gate_pairs = isinstance(op.epilogue, GatePair)
        self._gap = rope.epilogue.cache.head_size // 2 if rope else BLOCK_ROWS
        self.weights = weights or self._upload(memory, caps, repacker)
        self._table = upload_transform(op, self.weights.format, memory)

    def problem(self, tokens: int) -> MatmulProblem:
        widest = INT8 if self._wide_blocks else self._grid
        rows = self.weights.shards[0].push["rows"]
        # In decode, a small matmul keeps its small workgroups, which fit between a large one's.
        if (tokens > DECODE_TOKENS and widest) or 2 * rows >= self.rows_beside:
            rows += self.rows_beside
        return MatmulProblem(
            rows=rows,
            format=self.weights.format,
            tokens=tokens,
            act_planes=widest.planes if widest else FLOATS,
            can_fuse_input=not self._integers and can_fuse_input(self.op),
            act_group=self._act_group,
        )

    def tasks(self, frame: SpirvFrame, choose: Chooser) -> list[Task]:
        op, rope, problem = self.op, self._rope, self.problem(frame.tokens)
        run = partial(self._tasks, frame, choose(problem, frame.caps), problem, tokens=frame.tokens)
        if rope is None:
            bindings = {"result": frame[op.out]}
            bindings |= {"operand": frame[op.operand]} if op.operand else {}
            constants: Constants = {**epilogue_constants(op.epilogue)}
            stride = frame.tokens if isinstance(op.epilogue, fused.Split) else frame.stride(op.out)
            return run(EpilogueArguments(constants, bindings, frame.step, stride))
        epilogue = rope.arguments(frame, op.out)
        if not rope.gains:
            return run(epilogue)
        # A thread holds two elements of a head: too few for its norm, so another kernel follows.
        sums, constants = scratch(4 * frame.tokens * op.rows), {**epilogue_constants(fused.Store())}
        plain = EpilogueArguments(constants, {"result": sums}, epilogue.step, op.rows)
        return [*run(plain), rope.task(frame, sums, op.rows, op.out)]

    def _upload(self, memory: Memory, caps: Capabilities, repacker: Repacker | None) -> Weights:
        return upload_for(self.op.projections, memory, caps, self._gap, self._gate_pairs, repacker)

    def _work(self, shard: Shard, tokens: int) -> tuple[int, Cost]:
        """The rows that the grid covers, and the cost."""
        rows = shard.push["rows"]
        return rows, Cost(tokens, rows * self.weights.format.columns, shard.at.size)

    def _tasks(
        self,
        frame: SpirvFrame,
        config: KernelConfig,
        problem: MatmulProblem,
        epilogue: EpilogueArguments,
        tokens: int,
    ) -> list[Task]:
        op, form = self.op, self.weights.format
        plan = launch(config, problem, frame.caps)
        assert plan is not None
        bindings = dict(epilogue.bindings)
        constants = epilogue.constants | self._input_constants(frame) | plan.constants
        constants |= {"BIAS": self.weights.has_bias, "EXACT": self._integers and not form.scales}
        pairs = plan.constants["PAIRS"]
        # A narrow workgroup whose rows are free to pair up covers one tile, not halves of two.
        free = not (self._gate_pairs or self._rope)
        gap = constants["PAIR_GAP"] = BLOCK_ROWS // 2 if free and pairs < BLOCK_ROWS else self._gap

        tasks = []
        if "fused" in config.pipeline:
            # More lanes would leave fewer of a rotation's blocks within a shuffle's reach.
            if op.rotated_blocks > 1 and not frame.caps.family.has_few_registers:
                constants["LANES"] = _LANES
            bindings |= self._source_bindings(frame)
        else:
            tasks.append(
                self._prepare(
                    frame, epilogue.step, config.pipeline, replace(problem, tokens=tokens)
                )
            )
            bindings |= {name: tasks[0].arguments[name] for name in ("prepared", "act_scales")}
        for shard in self.weights.shards:
            rows, cost = self._work(shard, frame.tokens)
            push: Constants = {**shard.push, "eps": op.norm.eps if op.norm else 0.0}
            push["first_row"] += epilogue.first_row
            push |= {"out_stride": epilogue.out_stride, "values_at": epilogue.values_at}
            across = ceil_div(ceil_div(rows, 2 * gap) * gap, pairs)
            down = ceil_div(tokens, plan.tile_tokens)
            tasks.append(
                spirv_task(
                    config.pipeline,
                    constants,
                    bindings | {"weights": shard.at, "step": epilogue.step},
                    (down, across, 1) if config.pipeline == "prefill_half" else (across, down, 1),
                    push,
                    label=f"{config.pipeline} {rows}x{form.columns}",
                    cost=cost,
                )
            )
        return tasks

    def _source_bindings(self, frame: SpirvFrame) -> dict[str, Range]:
        table = {"transform": self._table} if self._table else {}
        return {"source": frame.unmerged.get(self.op.source) or frame[self.op.source], **table}

    def _input_constants(self, frame: SpirvFrame) -> Constants:
        parts = frame.unmerged.get(self.op.source)
        constants = self.weights.format.constants() | {
            "UNMERGED": parts.size // 3 // 16 if parts else 0,
            "INPUTS": self.op.input_width,
            "NORM": self.op.norm is not None and not self._layer_norm,
            "LAYER_NORM": self._layer_norm,
            "GAIN": self._table is not None,
            "PERMUTE": self._transform.permutation is not None,
            "ROTATE": self._transform.rotate,
            "TOKEN_SCALE": self._transform.token_scale,
            "WIDE_BLOCKS": self._wide_blocks,
            "ACT_GROUP": self._act_group,
        }
        if self.op.rotated_blocks > 1:
            constants["ROTATED_BLOCKS"] = self.op.rotated_blocks
        if grid := self._grid:
            constants |= {"ACT_PLANES": grid.planes, "ACT_STEP": grid.step, "ACT_ZERO": grid.zero}
            constants["RMS_SCALE"] = GAUSSIAN_SCALES.get(grid.planes, 0.0)
        return constants

    def _prepare(
        self, frame: SpirvFrame, step: Range, consumer: str, problem: MatmulProblem
    ) -> Task:
        form = self.weights.format
        threads = min(frame.caps.threads, 256, _LANES << (form.blocks - 1).bit_length())
        # A CPU's barriers cost little, and its narrow subgroups reach less of a rotation.
        caps = frame.caps
        shuffles = caps.is_gpu and "subgroups" in caps.features and caps.subgroup >= _LANES
        threads = max(threads, caps.subgroup * shuffles)
        kind = _PLANES if consumer.endswith("popcount") else _BYTES
        runs = ceil_div(form.blocks * _LANES, threads)
        if consumer == "prefill_half":
            kind, runs = _HALVES, 1
        constants = self._input_constants(frame) | {
            "THREADS": threads,
            "LANES": _LANES,
            "FORM": kind if self._grid else _PADDED_FLOATS,
            "INTEGERS": self._integers,
        }
        blocks = problem.tokens * form.blocks
        bindings = self._source_bindings(frame) | {
            "step": step,
            "prepared": scratch(blocks * activation_bytes(consumer, problem)),
            "act_scales": scratch(blocks * form.groups * 8),
        }
        return spirv_task(
            "prepare_subgroup" if shuffles else "prepare",
            constants,
            bindings,
            (runs, problem.tokens, 1),
            {"eps": self.op.norm.eps if self.op.norm else 0.0},
            label=f"prepare {form.columns}",
        )
