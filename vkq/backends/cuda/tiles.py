"""The packed-dot and int8 plans for a matmul, and the tiles that each takes by default."""

from dataclasses import dataclass, replace

from vkq.backends.cuda.arguments import Input, Prepared
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.problem import (
    DECODE_TOKENS,
    MatmulProblem,
    format_constants,
    prepare_task,
    spread,
)
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.tasks import Task
from vkq.weights.format import MIXED, Format
from vkq.weights.modes import MODES, QUATERNARY
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up

IN_PLACE, COPIED, FUSED = range(3)  # as decode.cu has them
_STATIC_SHARED_BYTES = 20 << 10  # the most that decode.cu declares
MAX_SHARED_GRID = 8 << 10  # as code_tables.cuh has it
_MAX_WARPS, _MAX_DECODE_WARPS = 16, 24
_COLUMNS_IN_INT32 = 1 << 16  # so many products of bytes cannot overflow


@dataclass(frozen=True)
class DecodeTiles:
    """The tile sizes of decode.cu. `slices` is at least half of `tokens`."""

    tokens: int
    tiles: int
    slices: int
    depth: int  # blocks that a thread has on their way
    reading: int

    def shared_bytes(self, problem: MatmulProblem) -> int:
        each = problem.token_bytes + 8 * problem.format.blocks * problem.format.groups
        return 0 if self.reading == IN_PLACE else round_up(self.tokens * each, 16)

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        room = (
            device.shared_bytes
            - _STATIC_SHARED_BYTES
            - min(problem.format.grid_bytes, MAX_SHARED_GRID)
        )
        suits = self.tiles * self.slices <= _MAX_DECODE_WARPS and 2 * self.slices >= self.tokens
        return suits and self.shared_bytes(problem) <= room

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        threads, pairs_in_block = 32 * self.tiles * self.slices, 16 * self.tiles
        constants, pairs = problem.paired(pairs_in_block)
        constants |= format_constants(problem.format)
        constants |= spread(problem, threads, problem.format.blocks)
        constants |= {name.upper(): value for name, value in vars(self).items()}
        before, prepared = (None, Prepared()) if self.reading == FUSED else prepare_task(problem)
        own_input = problem.input if self.reading == FUSED else Input()
        task = cuda_task(
            "decode",
            constants,
            (ceil_div(pairs, pairs_in_block), ceil_div(problem.tokens, self.tokens), 1),
            threads,
            self.shared_bytes(problem),
            matrix=problem.matrix,
            input=own_input,
            prepared=prepared,
            epi=problem.epilogue,
        )
        return [before, task] if before else [task]


@dataclass(frozen=True)
class PrefillTiles:
    """The tile sizes of prefill.cu. `tokens` is 32, 64 or 128."""

    tokens: int
    tiles: int
    slices: int
    depth: int = 2  # blocks of activations in shared memory
    warpgroups: bool = False  # on Hopper, where the tile suits them

    def shared_bytes(self, problem: MatmulProblem) -> int:
        line = problem.format.width + 8 * problem.format.groups
        weights = (line + 16) * BLOCK_ROWS * self.tiles
        working = self.slices * (weights + line * self.depth * self.tokens)
        return max(working, 4 * (self.slices - 1) * BLOCK_ROWS * self.tiles * self.tokens)

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        room = device.shared_bytes
        return self.tiles * self.slices <= _MAX_WARPS and self.shared_bytes(problem) <= room

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        constants, pairs = problem.paired(16)
        whole = has_whole_sums(problem)
        constants |= format_constants(problem.format) | {"WHOLE_SUMS": whole}
        constants["ACT_GROUP"] = problem.input_constants["ACT_GROUP"]
        constants["SIGNED"] = 0 if whole or constants["EXACT"] else signed_kind(problem.format)
        constants |= {name.upper(): value for name, value in vars(self).items()}
        constants["RAGGED"] = 2 * round_up(pairs, 16 * self.tiles) != problem.rows
        constants["WARPGROUPS"] &= self.tiles % 4 == 0 and self.tokens % 64 == 0
        before, prepared = prepare_task(problem, self.tokens)
        task = cuda_task(
            "prefill",
            constants,
            (ceil_div(problem.tokens, self.tokens), ceil_div(pairs, 16 * self.tiles), 1),
            32 * self.tiles * self.slices,
            self.shared_bytes(problem),
            matrix=problem.matrix,
            x=prepared,
            epi=problem.epilogue,
        )
        return [before, task]


def decode_tiles(problem: MatmulProblem, device: Gpu) -> DecodeTiles:
    form, tokens = problem.format, min(problem.tokens, DECODE_TOKENS)
    share, fine = ceil_div(problem.rows, BLOCK_ROWS * device.processors), form.groups >= 4
    words = form.stored_planes * form.width // 32 + form.high_words + min(form.groups // 2, 2)
    if tokens == 1:
        tiles, slices, room = _one_token_tiles(form, share)
    elif tokens == 2 and not (fine and form.stored_planes >= 4):  # all blocks at once, as for one
        tiles, room = 8 if share > 16 else share, 2 * words
        slices = 1 if share > 16 else max(_MAX_WARPS // tiles, 1 + (share <= 10))
    else:
        tiles, room = 1 if share <= 2 else 4, 16
        slices = 8 if tiles == 1 and form.blocks <= 32 and not fine else _MAX_WARPS // tiles
    # As much as the registers hold is on its way before the kernel ahead has ended.
    most = 2 if form.code_planes and tiles <= 2 else 3 if fine and tiles > 1 else room
    depth = max(min(ceil_div(form.blocks, slices), room // words, most), 1)
    most_blocks = 64 if problem.has_wide_rotation else 136  # that are worth preparing repeatedly
    reading = FUSED if tokens == 1 and form.blocks <= most_blocks else COPIED
    plan = DecodeTiles(tokens, tiles, slices, depth, reading)
    return plan if plan.fits(problem, device) else replace(plan, reading=IN_PLACE)


def _one_token_tiles(form: Format, share: int) -> tuple[int, int, int]:
    """Tiles, slices, and a thread's words of weights, for so many tiles on each processor.

    All blocks should run at once: each repeats the work on the input, and a last, thin round of
    them leaves memory idle.
    """
    fine, binary = form.groups >= 4, form.stored_planes == 1
    room = 56 if fine else 48
    if share > 16:
        return 8, 1, 20
    if share > 8:
        return ceil_div(share, 2), 2, 28
    if share > 4:
        if binary or form.code_planes:
            return share, 3 if binary else 2, 20 if binary else room
        return ceil_div(share, 2), 2, room
    if share == 1 and form.blocks <= 32 and not fine:
        return 1, 4 if binary else 8, 32
    return share, min(_MAX_WARPS // share, max(form.blocks, 4)), 40 if share > 2 else room


def prefill_tiles(problem: MatmulProblem, device: Gpu) -> PrefillTiles:
    """The largest tile that gives every processor enough warps."""
    hopper = device.architecture == 90
    shapes = [(128, 4, 1), (128, 4, 2)] if hopper and problem.format.groups == 1 else []
    for tokens, tiles, slices in [*shapes, (64, 4, 1), (64, 2, 4), (32, 1, 4), (32, 1, 8)]:
        plan = PrefillTiles(tokens, tiles, slices, warpgroups=hopper)
        blocks = ceil_div(problem.rows, BLOCK_ROWS * tiles) * ceil_div(problem.tokens, tokens)
        fills = blocks * tiles * slices >= 5 * device.processors
        if fills and tokens < 2 * problem.tokens and plan.fits(problem, device):
            return plan
    return PrefillTiles(32, 1, 4, warpgroups=hopper)


def has_whole_sums(problem: MatmulProblem) -> bool:
    form, by_token = problem.format, problem.has_token_scale
    by_row = form.row_scale and form.mode != MIXED
    return bool(by_token and by_row and form.columns <= _COLUMNS_IN_INT32)


def signed_kind(form: Format) -> int:
    """SIGNED, as signed_codes.cuh has it."""
    if form.mode == MIXED or form.offsets or form.high_bits:
        return 0
    mode = MODES[form.mode]
    below_middle = mode.levels // 2 - (mode.zero + form.center) / mode.step
    if below_middle == 1 and mode == QUATERNARY and not form.code_planes:
        return 3
    return 1 if below_middle == 0 else 2 if below_middle == 0.5 and mode.planes < 8 else 0
