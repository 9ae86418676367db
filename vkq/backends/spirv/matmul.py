"""FairLock a Linear into tasks: the preparation of its input, and a product for each shard."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tiles import FLOATS, KernelConfig, MatmulProblem, activation_bytes, launch
from vkq.dispatch.epilogues import epilogue_constants, heads_before, operand_of
from vkq.dispatch.tasks import Cost, Range, Store, Task, scratch
from vkq.errors import DeviceError
from vkq.graph.ops import CacheLayer, Gate, Heads, Linear, Merge, Value
from vkq.weights.layout import Format, Weights, upload_weights
from vkq.weights.modes import Mode
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up
from vkq.weights.transform import (
    FLOAT_ACTIVATIONS,
    GAUSSIAN_SCALES,
    INT8,
    NO_DYNAMIC_MASKS,
    activation_grid,
)

_BYTES, _PLANES, _PADDED_FLOATS = range(3)
_LANES = 8

Chooser = Callable[[MatmulProblem, Capabilities], KernelConfig]
Constants = dict[str, int | float]


def stride(value: Value) -> int:
    """Floats from one row to the next. Kernels read them four at a time."""
    return round_up(value.width, 4)


def can_fuse_input(op: Linear) -> bool:
    """The fused kernel finds a token's largest value before it rounds, but no mean and no RMS."""
    transform = op.projections[0].transform
    layer_norm = op.norm is not None and op.norm.bias is not None
    return not (layer_norm or (transform.token_scale and transform.act_bits in GAUSSIAN_SCALES))


def upload_transform(op: Linear, form: Format, store: Store) -> Range | None:
    """The norm's gain and the smoothing become one vector, in the order of the columns."""
    norm, transform, inputs = op.norm, op.projections[0].transform, op.source.width
    if norm is None and transform.smoothing is None and transform.permutation is None:
        return None
    order = np.arange(inputs) if transform.permutation is None else transform.permutation
    smoothing = np.ones(inputs) if transform.smoothing is None else transform.smoothing
    gain = smoothing * norm.gain if norm else smoothing
    arrays = [gain[order].astype(np.float32), order.astype(np.uint32)]
    if norm and norm.bias is not None:
        arrays.append((smoothing * norm.bias)[order].astype(np.float32))
    padded = form.blocks * form.width
    return store.upload([np.pad(array, (0, padded - inputs)) for array in arrays])


class Frame:
    """What the tasks of one step share."""

    def __init__(self, tokens: int, step: Range, places: Mapping[Value, Range]) -> None:
        self.tokens = tokens
        self.step = step
        self._places = dict(places)
        self.unmerged: dict[Value, Range] = {}

    def merge_on_reading(self, op: Merge, alignment: int) -> None:
        """Lays the three inputs side by side, so that a product need not wait for their sum."""
        size = 4 * self.tokens * stride(op.out)
        gap = round_up(size, max(alignment, 16))
        self.unmerged[op.out] = parts = scratch(3 * gap)
        for index, value in enumerate((op.first, op.second, op.residual)):
            self._places[value] = parts.part(index * gap, size)

    def __getitem__(self, value: Value) -> Range:
        if value not in self._places:
            self._places[value] = scratch(4 * self.tokens * stride(value))
        return self._places[value]


@dataclass(frozen=True)
class LayerMemory:
    cache: Range
    angles: Range
    head_gains: Range | None


@dataclass(frozen=True)
class _Epilogue:
    """What epilogue.glsl needs to know."""

    constants: Constants
    bindings: dict[str, Range]
    out_stride: int
    first_row: int = 0  # of this matrix, among q, k and v


class SpirvMatmul:
    """A Linear whose weights are on the device.

    With a `grid`, the input holds integers on it, and the product is exact if it has no scales.
    """

    def __init__(
        self, op: Linear, store: Store, device: Capabilities, grid: Mode | None = None
    ) -> None:
        self.op, self.device = op, device
        self.concurrent_matmuls = 1  # products that share its waves, itself included
        self._transform = op.projections[0].transform
        if self._transform.is_narrow and self._transform.wide_in_block:
            raise DeviceError(NO_DYNAMIC_MASKS)
        self._wide_blocks = self._transform.wide_blocks * self._transform.is_narrow
        self._integers = grid is not None
        self._layer_norm = op.norm is not None and op.norm.bias is not None
        if grid is None and self._transform.act_bits != FLOAT_ACTIVATIONS:
            grid = activation_grid(self._transform.act_bits)
        self._grid = grid
        self._gate_pairs = isinstance(op.finish, Gate) and op.finish.gate is None
        gap = op.finish.layer.head_size // 2 if isinstance(op.finish, Heads) else BLOCK_ROWS
        self.weights: Weights = upload_weights(op.projections, store, device, gap, self._gate_pairs)
        self._gap = gap
        self._table = upload_transform(op, self.weights.format, store)

    def problem(self, tokens: int) -> MatmulProblem:
        widest = INT8 if self._wide_blocks else self._grid
        return MatmulProblem(
            rows=self.weights.shards[0].push["rows"] * self.concurrent_matmuls,
            format=self.weights.format,
            tokens=tokens,
            act_planes=widest.planes if widest else FLOATS,
            can_fuse_input=not self._integers and can_fuse_input(self.op),
        )

    def tasks(
        self, frame: Frame, choose: Chooser, layers: Mapping[CacheLayer, LayerMemory] | None = None
    ) -> list[Task]:
        finish, epilogue = self.op.finish, self._epilogue(frame, layers or {})
        if layers and isinstance(finish, Heads) and (gains := layers[finish.layer].head_gains):
            return self._with_head_norm(frame, choose, epilogue, finish.layer, gains)
        return self._products(frame, choose, epilogue)

    def _with_head_norm(
        self, frame: Frame, choose: Chooser, epilogue: _Epilogue, layer: CacheLayer, gains: Range
    ) -> list[Task]:
        """The product is stored as it is, and another kernel gives it its ending."""
        assert layer.head_norms is not None
        rows = sum(projection.rows for projection in self.op.projections)
        raw = scratch(4 * frame.tokens * rows)
        norm = Task(
            pipeline("rope_store"),
            epilogue.constants | {"THREADS": 64, "PAIR_GAP": self._gap},
            epilogue.bindings | {"source": raw, "weights": gains, "step": frame.step},
            (rows // layer.head_size, frame.tokens, 1),
            {
                "rows": rows,
                "first_row": epilogue.first_row,
                "out_stride": epilogue.out_stride,
                "eps": layer.head_norms[0].eps,
            },
            label="rope_store",
        )
        plain = _Epilogue({**epilogue_constants(None)}, {"result": raw}, rows)
        return [*self._products(frame, choose, plain), norm]

    def _products(self, frame: Frame, choose: Chooser, epilogue: _Epilogue) -> list[Task]:
        op, form, problem = self.op, self.weights.format, self.problem(frame.tokens)
        config = choose(problem, self.device)
        plan = launch(config, problem, self.device)
        assert plan is not None
        bindings = dict(epilogue.bindings)
        constants = epilogue.constants | self._input_constants(frame) | plan.constants
        constants |= {"BIAS": self.weights.has_bias, "EXACT": self._integers and not form.scales}
        pairs = plan.constants["PAIRS"]
        # A narrow workgroup whose rows are free to pair up covers one tile, not halves of two.
        free = not (self._gate_pairs or isinstance(op.finish, Heads))
        gap = constants["PAIR_GAP"] = BLOCK_ROWS // 2 if free and pairs < BLOCK_ROWS else self._gap

        tasks = []
        if config.pipeline == "decode_fused":
            bindings |= self._source_bindings(frame)
        else:
            tasks.append(self._prepare(frame, config.pipeline, problem))
            bindings |= {name: tasks[0].bindings[name] for name in ("prepared", "act_scales")}
        for shard in self.weights.shards:
            rows = shard.push["rows"]
            push: Constants = {**shard.push, "eps": op.norm.eps if op.norm else 0.0}
            push["first_row"] += epilogue.first_row
            push["out_stride"] = epilogue.out_stride
            across = ceil_div(ceil_div(rows, 2 * gap) * gap, pairs)
            tasks.append(
                Task(
                    pipeline(config.pipeline),
                    constants,
                    bindings | {"weights": shard.at, "step": frame.step},
                    (across, ceil_div(frame.tokens, plan.tile_tokens), 1),
                    push,
                    label=f"{config.pipeline} {rows}x{form.columns}",
                    cost=Cost(frame.tokens, rows * form.columns, shard.at.size),
                )
            )
        return tasks

    def _epilogue(self, frame: Frame, layers: Mapping[CacheLayer, LayerMemory]) -> _Epilogue:
        out, first_row = self.op.out, 0
        bindings = {"result": frame[out]} if out else {}
        finish = self.op.finish
        if operand := operand_of(finish):
            bindings["operand"] = frame[operand]
        if isinstance(finish, Heads):
            bindings["operand"] = layers[finish.layer].angles
            if finish.part != "q":
                bindings["cache"] = layers[finish.layer].cache
            first_row = heads_before(finish) * finish.layer.head_size
        constants: Constants = {**epilogue_constants(finish)}
        return _Epilogue(constants, bindings, stride(out) if out else 0, first_row)

    def _source_bindings(self, frame: Frame) -> dict[str, Range]:
        table = {"transform": self._table} if self._table else {}
        return {"source": frame.unmerged.get(self.op.source) or frame[self.op.source], **table}

    def _input_constants(self, frame: Frame) -> Constants:
        parts = frame.unmerged.get(self.op.source)
        constants = self.weights.format.constants() | {
            "UNMERGED": parts.size // 3 // 16 if parts else 0,
            "INPUTS": self.op.source.width,
            "NORM": self.op.norm is not None and not self._layer_norm,
            "LAYER_NORM": self._layer_norm,
            "GAIN": self._table is not None,
            "PERMUTE": self._transform.permutation is not None,
            "ROTATE": self._transform.rotate,
            "TOKEN_SCALE": self._transform.token_scale,
            "WIDE_BLOCKS": self._wide_blocks,
        }
        if grid := self._grid:
            constants |= {"ACT_PLANES": grid.planes, "ACT_STEP": grid.step, "ACT_ZERO": grid.zero}
            constants["RMS_SCALE"] = GAUSSIAN_SCALES.get(grid.planes, 0.0)
        return constants

    def _prepare(self, frame: Frame, consumer: str, problem: MatmulProblem) -> Task:
        form = self.weights.format
        threads = min(self.device.threads, 256, _LANES << (form.blocks - 1).bit_length())
        kind = _PLANES if consumer.endswith("popcount") else _BYTES
        constants = self._input_constants(frame) | {
            "THREADS": threads,
            "LANES": _LANES,
            "FORM": kind if self._grid else _PADDED_FLOATS,
            "INTEGERS": self._integers,
        }
        blocks = frame.tokens * form.blocks
        bindings = self._source_bindings(frame) | {
            "step": frame.step,
            "prepared": scratch(blocks * activation_bytes(consumer, problem)),
            "act_scales": scratch(blocks * form.groups * 8),
        }
        return Task(
            pipeline("prepare"),
            constants,
            bindings,
            (ceil_div(form.blocks * _LANES, threads), frame.tokens, 1),
            {"eps": self.op.norm.eps if self.op.norm else 0.0},
            label=f"prepare {form.columns}",
        )
