"""The plan for a small batch on int8 tensor cores, and the tiles that it takes by default."""

from dataclasses import dataclass

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.problem import MatmulProblem, format_constants, prepare_task
from vkq.backends.cuda.tasks import cuda_task
from vkq.backends.cuda.tiles import MAX_SHARED_GRID, has_whole_sums
from vkq.dispatch.tasks import Task
from vkq.weights.format import MIXED, Format, Scales
from vkq.weights.packed import BLOCK_ROWS, ceil_div

_MAX_WARPS, _MAX_TOKENS = 24, 16
_MAX_SETS = 4  # more would not fit in the registers


@dataclass(frozen=True)
class SmallBatchTiles:
    """The tile sizes of decode_matrix.cu."""

    tiles: int
    slices: int
    depth: int  # blocks that a warp has on their way

    def shared_bytes(self, problem: MatmulProblem) -> int:
        own = max(self.depth * staged_bytes(problem.format), 4 * BLOCK_ROWS * _tokens(problem))
        return self.tiles * self.slices * own

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        room = device.shared_bytes - MAX_SHARED_GRID
        return self.tiles * self.slices <= _MAX_WARPS and self.shared_bytes(problem) <= room

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        constants, pairs = problem.paired(16)
        constants |= format_constants(problem.format) | {"TOKENS": _tokens(problem)}
        constants |= {name.upper(): value for name, value in vars(self).items()}
        before, prepared = prepare_task(problem, _tokens(problem))
        task = cuda_task(
            "decode_matrix",
            constants,
            (ceil_div(pairs, 16 * self.tiles), 1, 1),
            32 * self.tiles * self.slices,
            self.shared_bytes(problem),
            matrix=problem.matrix,
            x=prepared,
            epi=problem.epilogue,
        )
        return [before, task]


def can_stage(problem: MatmulProblem) -> bool:
    """Whether staged_weights.cuh can copy the matrix, and the sums are floats."""
    form = problem.format
    if problem.has_floats or problem.epilogue_constants["EXACT"] or has_whole_sums(problem):
        return False
    in_runs = problem.paired(16)[0]["PAIR_GAP"] % 8 == 0
    fits_a_warp = form.width == 128 and form.scale_halves <= 8
    return in_runs and fits_a_warp and form.mode < MIXED and not form.high_bits


def staged_bytes(form: Format) -> int:
    """What one block of a warp's rows takes in shared memory."""
    two_level = form.scales == Scales.TWO_LEVEL
    offset_halves = 1 + form.offsets if two_level else form.offsets * form.scale_halves
    return BLOCK_ROWS * (16 * form.stored_planes + 2 * (form.scale_halves + offset_halves))


def takes_small_batch(problem: MatmulProblem) -> bool:
    return 1 < problem.tokens <= _MAX_TOKENS and _sets(problem) <= _MAX_SETS and can_stage(problem)


def small_batch_tiles(problem: MatmulProblem, device: Gpu) -> SmallBatchTiles:
    """One block for each processor, with as many warps as the registers allow."""
    form = problem.format
    share = ceil_div(problem.rows, BLOCK_ROWS * device.processors)
    sets, depth = _sets(problem), 3 if form.stored_planes <= 2 else 2
    if share > 16:  # a head
        return SmallBatchTiles(8 if sets < _MAX_SETS else 4, 1, depth)
    if share > 8:
        return SmallBatchTiles(share, 2 if share <= 10 and sets < _MAX_SETS else 1, depth)
    if share > 4:
        light = sets == 1 and form.stored_planes <= 2
        return SmallBatchTiles(share, 3, 2) if light else SmallBatchTiles(share, 2, depth)
    warps = 16 if sets < _MAX_SETS else 8
    return SmallBatchTiles(share, min(warps // share, form.blocks), depth)


def _sets(problem: MatmulProblem) -> int:
    """The sets of tokens that each take an instruction's 8 columns."""
    return ceil_div(_tokens(problem) * min(problem.format.groups, 4), 8)


def _tokens(problem: MatmulProblem) -> int:
    return 1 << (problem.tokens - 1).bit_length()
