"""Random packed weights that keep activations finite, and models of real shapes made from them."""

from dataclasses import dataclass, replace

import numpy as np

from vkq.errors import InputError
from vkq.graph.builder import Builder, Tensor
from vkq.graph.graph import Graph
from vkq.graph.ops import Rotary
from vkq.quantize.options import with_act_bits
from vkq.quantize.outliers import Outliers
from vkq.quantize.plan import head_group, plan_for_budget, uniform_mode
from vkq.weights.dense import DenseMatrix
from vkq.weights.modes import (
    BINARY,
    MODES,
    PLANES_BY_ID,
    QUATERNARY,
    TERNARY,
    Mode,
    bipolar,
    mode_named,
)
from vkq.weights.packed import (
    BLOCK_ROWS,
    PackedMatrix,
    block_width,
    ceil_div,
    round_up,
    stack_packed,
)
from vkq.weights.projection import Projection
from vkq.weights.sq import SqFormat, pack_sq
from vkq.weights.transform import InputTransform, check_act_bits

MIXED = "mixed"  # each block takes one of these at random: 2.25 planes on average
_MIXED_MODES = (BINARY, TERNARY, QUATERNARY, bipolar(4))
# Of the blocks in a matrix that `vkq quantize` gave SmolLM2, about these shares have one plane
# fewer than most, as many, and one more.
_CALIBRATED_SHARES = (0.06, 0.8, 0.14)
_SQ_PATTERN_ROWS = 7 * BLOCK_ROWS  # marks are slow to draw, so they repeat after this many rows


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        d, kv = self.hidden, self.hidden // self.heads * self.kv_heads
        attention = {"q": (d, d), "k": (kv, d), "v": (kv, d), "out": (d, d)}
        return attention | {"gate": (self.inner, d), "up": (self.inner, d), "down": (d, self.inner)}


SHAPES = {
    "llama-8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "bitnet-2b": Shape(30, 2560, 6912, 20, 5, 128256),
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 49152),
}


@dataclass(frozen=True)
class Recipe:
    modes: tuple[Mode, ...]
    group: int | None = None  # None is one scale for each row of a block
    shares: tuple[float, ...] | None = None  # of the modes; None is even
    sq: SqFormat | None = None

    @staticmethod
    def named(mode: str, group: int | None = None) -> "Recipe":
        """The recipe for a mode's name, "mixed", "calibrated:PLANES" or "sq:SPARSITY"."""
        kind, _, setting = mode.partition(":")
        if kind == "calibrated":
            if setting not in map(str, range(2, 8)):
                raise InputError(f"{mode!r} needs planes from 2 to 7, as in calibrated:4")
            modes = [
                bipolar(n) if n > 1 else BINARY for n in range(int(setting) - 1, int(setting) + 2)
            ]
            return Recipe(tuple(modes), group, _CALIBRATED_SHARES)
        if kind == "sq":
            if not setting.replace(".", "", 1).isdecimal():
                raise InputError(f"{mode!r} needs a sparsity, as in sq:0.75")
            sq = SqFormat.of(sparsity=float(setting))
            return Recipe((bipolar(sq.low_bits),), sq=sq)
        return Recipe(_MIXED_MODES if mode == MIXED else (mode_named(mode),), group)


def random_matrix(
    rng: np.random.Generator, rows: int, columns: int, recipe: Recipe
) -> PackedMatrix:
    """A matrix of whole blocks, as a rotated one is, with outputs about the size of its inputs."""
    if recipe.sq:
        return _random_sq(rng, rows, columns, recipe.sq)
    width = block_width(columns, recipe.group or 0)
    group, columns = recipe.group or width, round_up(columns, width)
    ids = np.array([mode.id for mode in recipe.modes], np.uint8)
    modes = rng.choice(ids, (ceil_div(rows, BLOCK_ROWS), columns // width), p=recipe.shares)
    words = rng.bit_generator.random_raw(int(PLANES_BY_ID[modes].sum()) * width // 2).view(
        np.uint32
    )
    spread = np.array([mode.step * np.sqrt((mode.levels**2 - 1) / 12) for mode in MODES])
    sizes = (1 / (spread[modes] * np.sqrt(columns))).astype(np.float16)
    scales = sizes.repeat(width // group, 1).repeat(BLOCK_ROWS, 0)[:rows]
    # Random signs and low bits, set directly because float16 arithmetic is slow in NumPy.
    noise = rng.integers(0, 1 << 16, scales.shape, np.uint16) & np.uint16(0x80FF)
    scales = (scales.view(np.uint16) ^ noise).view(np.float16)
    center = 1.5 if recipe.modes == (QUATERNARY,) else 0.0
    return PackedMatrix((rows, columns), width, modes, words, group, scales, center=center)


def _random_sq(rng: np.random.Generator, rows: int, columns: int, sq: SqFormat) -> PackedMatrix:
    width = block_width(columns)
    shape = _SQ_PATTERN_ROWS, round_up(columns, width)
    bank = np.arange(sq.bank) < sq.kept
    is_high = rng.permuted(np.tile(bank, (shape[0], shape[1] // sq.bank, 1)), axis=2).reshape(shape)
    high, low = (rng.integers(-top, top + 1, shape, np.int8) for top in (sq.high_top, sq.low_top))
    ratios = rng.integers(1, sq.most_ratio + 1, (shape[0], shape[1] // width), np.uint8)
    pattern = pack_sq(np.where(is_high, high, low), is_high, ratios, None, sq)
    matrix = stack_packed([pattern] * ceil_div(rows, shape[0])).row_slice(0, rows)
    size = 1 / (pattern.values().std() * np.sqrt(shape[1]))
    scales = rng.uniform(0.8 * size, 1.2 * size, (rows, ratios.shape[1])).astype(np.float16)
    return replace(matrix, scales=scales)


def _random_dense(rng: np.random.Generator, rows: int, columns: int) -> DenseMatrix:
    """A matrix whose rows are windows on one vector, so that it fills memory only on the device."""
    vector = rng.normal(0, columns**-0.5, rows + columns - 1).astype(np.float16)
    return DenseMatrix(np.lib.stride_tricks.sliding_window_view(vector, columns))


def random_transform(
    rng: np.random.Generator,
    inputs: int,
    act_bits: int = 8,
    sq: SqFormat | None = None,
    act_sparsity: float | None = None,
) -> InputTransform:
    """An input transform like the quantizer's: smoothed, and rotated unless for `sq` weights."""
    smoothing = rng.uniform(0.7, 1.3, inputs).astype(np.float32)
    transform = InputTransform(act_bits, rotate=not sq or act_bits < 8, smoothing=smoothing)
    if act_sparsity is None:
        return transform
    wide = Outliers(act_sparsity).wide_blocks(inputs, block_width(inputs))
    return replace(transform, permutation=rng.permutation(inputs), wide_blocks=wide)


def recipe_for(shape: Shape, mode: str | None, bits: float | None) -> Recipe | None:
    """The format that `--mode` or `--bits` would give a real model of this shape. None is f16."""
    if mode is not None and bits is None:
        return None if mode == "fp16" else Recipe.named(mode)
    if bits is None or mode is not None:
        raise InputError("random weights need a format: give one of --mode and --bits")
    plan = plan_for_budget(bits, list(shape.matrices.values()))
    return Recipe((plan.mode,), plan.group or None)


def random_model(shape: Shape, recipe: Recipe | None, head: Recipe | None, context: int) -> Graph:
    """A Llama with different weights in every layer."""
    rng, d = np.random.default_rng(0), shape.hidden
    size = d // shape.heads
    rotary = Rotary(500000.0 ** -(np.arange(0, size, 2) / size))

    def norm(x: Tensor) -> Tensor:
        return x.norm(rng.uniform(0.8, 1.2, d).astype(np.float32), 1e-5)

    def layers(*names: str) -> list[Projection]:
        if recipe is None:
            return [Projection(name, _random_dense(rng, *shape.matrices[name])) for name in names]
        transform = random_transform(rng, shape.matrices[names[0]][1], sq=recipe.sq)
        return [
            Projection(name, random_matrix(rng, *shape.matrices[name], recipe), transform)
            for name in names
        ]

    def vocabulary(name: str) -> Projection:
        if head is None:
            return Projection(name, _random_dense(rng, shape.vocabulary, d))
        matrix = random_matrix(rng, shape.vocabulary, d, head)
        return Projection(name, matrix, InputTransform(rotate=True))

    g = Builder()
    x = g.embed(vocabulary("embedding"), d)
    for _ in g.layers(shape.layers):
        projections, h = layers("q", "k", "v"), norm(x)
        q, k, v = map(h.matmul, projections)
        x = x + q.rope(rotary, size).attend(k.rope(rotary, size), v, size).matmul(*layers("out"))
        projections, h = layers("gate", "up"), norm(x)
        gate, up = map(h.matmul, projections)
        x = x + (gate.activate("silu") * up).matmul(*layers("down"))
    output = vocabulary("head")
    return g.graph(norm(x).matmul(output), context)


def head_recipe(bits: int) -> Recipe | None:
    if bits not in (*range(1, 9), 16):
        raise InputError(f"a random head takes 1 to 8 bits, or 16, not {bits}")
    return None if bits == 16 else Recipe((uniform_mode(bits),), head_group(bits))


def random_llama(
    name: str,
    context: int,
    *,
    mode: str | None,
    bits: float | None,
    head_bits: int | None,
    act_bits: int | None,
    layers: int | None = None,
) -> Graph:
    """A random model of a shape in `SHAPES`, in the formats that these options give a real one."""
    shape, act_bits = SHAPES[name], 8 if act_bits is None else act_bits
    check_act_bits(act_bits)
    recipe, head = recipe_for(shape, mode, bits), head_recipe(8 if head_bits is None else head_bits)
    sized = replace(shape, layers=layers or shape.layers)
    return with_act_bits(random_model(sized, recipe, head, context), act_bits)


def head_bits_per_weight(graph: Graph) -> float:
    head = graph.vocabulary_projections()[-1]
    return 8 * head.matrix.nbytes / (head.rows * graph.hidden.width)
