"""The plan for one token on 1-bit tensor cores, and the tiles that it takes by default."""

from dataclasses import dataclass, replace

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.problem import MatmulProblem, format_constants, spread
from vkq.backends.cuda.small_batch import staged_bytes
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.tasks import Task
from vkq.weights.format import MIXED, Scales
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up

_MAX_WARPS, _MAX_DEPTH = 32, 6


@dataclass(frozen=True)
class OneTokenTiles:
    """The tile sizes of decode_bits.cu."""

    tiles: int  # even, if a pair of rows spans two
    slice_blocks: int
    depth: int  # tiles that a warp has on their way to shared memory
    ahead: int = 0  # and to L2; together at most `tiles`

    def warps(self, problem: MatmulProblem) -> int:
        return ceil_div(problem.format.blocks, self.slice_blocks)

    def shared_bytes(self, problem: MatmulProblem) -> int:
        return self.warps(problem) * self.depth * self.slice_blocks * staged_bytes(problem.format)

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        warps = self.warps(problem)
        static = round_up(warps * (4 * BLOCK_ROWS * self.tiles + 8 * self.depth + 4), 1024)
        return (
            self.tiles <= 2 * warps <= 2 * _MAX_WARPS
            and static <= 48 << 10
            and static + self.shared_bytes(problem) <= device.shared_bytes
        )

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        constants, pairs = problem.paired(16)
        constants |= format_constants(problem.format) | spread(problem, 32, 1)
        constants |= {name.upper(): value for name, value in vars(self).items()}
        task = cuda_task(
            "decode_bits",
            constants,
            (ceil_div(pairs, 16 * self.tiles), 1, 1),
            32 * self.warps(problem),
            self.shared_bytes(problem),
            matrix=problem.matrix,
            input=problem.input,
            epi=problem.epilogue,
        )
        return [task]


def takes_one_token(problem: MatmulProblem) -> bool:
    form, own, gap = problem.format, problem.input_constants, problem.paired(16)[0]["PAIR_GAP"]
    return (
        problem.tokens == 1
        and not (problem.has_floats or problem.has_token_scale or own["ACT_GROUP"])
        and not problem.has_wide_rotation
        and own["ACT_BITS"] == 8
        and own["NORM"] < 2
        and "EXPERT_ROWS" not in problem.epilogue_constants
        and (gap % BLOCK_ROWS == 0 or 16 % gap == 0)
        and form.mode < MIXED
        and form.max_planes <= 2
        and form.scales == Scales.HALF
        and not (form.row_scale or form.offsets or form.scale_shift or form.high_bits)
        and not (form.code_planes or form.grid_columns)
        and form.width == 128
        and form.groups <= 2
        and form.columns % form.width == 0
    )


def one_token_tiles(problem: MatmulProblem, device: Gpu) -> OneTokenTiles | None:
    """All blocks run at once, and leave shared memory for the kernels before and after."""
    form, pair = problem.format, _tiles_in_a_pair(problem)
    share = ceil_div(problem.rows, BLOCK_ROWS * device.processors)
    tiles, warps, room, ahead = round_up(share, pair), 16, 150 << 10, 0
    if share > 12:  # a head
        tiles, warps, room = 4, 8, 110 << 10
    elif share > 4 and form.max_planes == 2:  # two blocks, as one of them fits sooner
        tiles, warps, room, ahead = round_up(ceil_div(share, 2), pair), 8, 75 << 10, 1
    elif tiles == 1:
        warps = min(max(form.blocks // 8, 4), 8)
    plan = OneTokenTiles(tiles, ceil_div(form.blocks, warps), 1)
    depth = max(1, min(tiles, _MAX_DEPTH, room // plan.shared_bytes(problem)))
    plan = replace(plan, depth=depth, ahead=min(ahead, tiles - depth))
    return plan if plan.fits(problem, device) else None


def is_worth_staging(problem: MatmulProblem, device: Gpu) -> bool:
    """Whether this kernel beats decode.cu, as measured on an H100.

    Small matrices gain nothing by an early fetch, and long rows of two planes take too much room.
    """
    form = problem.format
    fills = problem.rows >= 0.9 * BLOCK_ROWS * device.processors
    suits = form.blocks >= 16 if form.max_planes == 1 else form.blocks == 32
    return fills and suits and takes_one_token(problem) and bool(one_token_tiles(problem, device))


def _tiles_in_a_pair(problem: MatmulProblem) -> int:
    return 1 if problem.paired(16)[0]["PAIR_GAP"] < BLOCK_ROWS else 2
