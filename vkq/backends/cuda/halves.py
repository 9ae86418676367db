"""The plans that unpack a matmul's weights to f16, and the tiles that each takes by default."""

from dataclasses import dataclass

from vkq.backends.cuda.arguments import Prepared
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.problem import F16, MatmulProblem, format_constants, prepare_task
from vkq.backends.cuda.tasks import cuda_task
from vkq.backends.cuda.tiles import MAX_SHARED_GRID
from vkq.dispatch.tasks import Task
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up

HALF_DECODE_TOKENS = 16
_PREFILL_WARPS, _DECODE_WARPS = 8, 16
_FOR_PREFILL, _FOR_DECODE = 1, 2  # the orders of activations, as input.cuh has them


@dataclass(frozen=True)
class DecodeHalfTiles:
    """See decode_half.cu."""

    tiles: int
    slices: int

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        return self.tiles * self.slices <= _DECODE_WARPS

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        constants, pairs = problem.paired(16)
        constants |= format_constants(problem.format)
        constants |= {name.upper(): value for name, value in vars(self).items()}
        before, prepared = _prepare_halves(problem, HALF_DECODE_TOKENS, _FOR_DECODE)
        task = cuda_task(
            "decode_half",
            constants,
            (ceil_div(pairs, 16 * self.tiles), 1, 1),
            32 * self.tiles * self.slices,
            matrix=problem.matrix,
            x=prepared,
            epi=problem.epilogue,
        )
        return [before, task]


@dataclass(frozen=True)
class HalfTiles:
    """See prefill_half.cu. `tokens` is 64 or 128."""

    tokens: int
    tiles: int
    slices: int
    depth: int = 3  # blocks of activations in shared memory

    @property
    def shared_bytes(self) -> int:
        return 256 * self.tokens * self.depth * self.slices

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        room = device.shared_bytes - MAX_SHARED_GRID
        return self.tiles * self.slices <= _PREFILL_WARPS and self.shared_bytes <= room

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        constants, pairs = problem.paired(16)
        constants |= format_constants(problem.format)
        constants |= {name.upper(): value for name, value in vars(self).items()}
        constants["RAGGED"] = 2 * round_up(pairs, 16 * self.tiles) != problem.rows
        before, prepared = _prepare_halves(problem, self.tokens, _FOR_PREFILL)
        task = cuda_task(
            "prefill_half",
            constants,
            (ceil_div(problem.tokens, self.tokens), ceil_div(pairs, 16 * self.tiles), 1),
            32 * self.tiles * self.slices,
            self.shared_bytes,
            matrix=problem.matrix,
            x=prepared,
            epi=problem.epilogue,
        )
        return [before, task]


def takes_halves(problem: MatmulProblem) -> bool:
    form = problem.format
    suits = form.fits_halves and form.width == 128 and form.zero_code is not None
    return suits and bool(problem.input_constants["ACT_GROUP"])


def half_tiles(problem: MatmulProblem, device: Gpu) -> HalfTiles:
    """The largest tile that fills the GPU. A processor's only tile has two slices."""
    tiles = ceil_div(problem.rows, 4 * BLOCK_ROWS) * ceil_div(problem.tokens, 128)
    if tiles > device.processors:
        return HalfTiles(128, 4 if tiles > 2 * device.processors else 8, 1)
    return HalfTiles(128 if 2 * tiles > device.processors else 64, 4, 2)


def decode_half_tiles(problem: MatmulProblem, device: Gpu) -> DecodeHalfTiles:
    """As few rows for each block as let all blocks run at once."""
    share = ceil_div(problem.rows, BLOCK_ROWS * device.processors)
    if share > 4:
        return DecodeHalfTiles(min(ceil_div(share, 2), 8), 1 if share > 16 else 2)
    return DecodeHalfTiles(share, min(_DECODE_WARPS // share, problem.format.blocks))


def _prepare_halves(problem: MatmulProblem, tile: int, order: int) -> tuple[Task, Prepared]:
    halves = problem.with_input(FORM=F16, TOKEN_SCALE=True, ACT_GROUP=0, BY_QUAD=order)
    return prepare_task(halves, tile)
