"""The plans for a matmul on 1-bit tensor cores, and the tiles that each takes by default."""

from dataclasses import dataclass, replace
from typing import Any

from vkq.backends.cuda.arguments import Out, Prepared
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.memory import pointer_to
from vkq.backends.cuda.problem import DECODE_TOKENS, MatmulProblem, format_constants, spread
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.constants import epilogue_constants
from vkq.dispatch.tasks import Task, scratch
from vkq.graph import fused
from vkq.weights.format import MIXED, Scales
from vkq.weights.packed import ceil_div, round_up

_RUN = 128  # the fewest columns that an instruction spans
_CHUNK = 4  # runs that a warp of bits_few.cu takes at once
_MAX_COLUMNS = 1 << 15  # so many products of 8-bit codes fit int32
_HOPPER = 90
_HOPPERS_SHARED_BYTES = 228 << 10  # in a processor


def takes_bits(problem: MatmulProblem) -> bool:
    """Whether the 1-bit kernels can run a matmul.

    They need one mode, one width of activations, and no scale that changes within a run.
    """
    form = problem.format
    if problem.has_floats or problem.input_constants["WIDE_BLOCKS"]:
        return False
    if form.mode == MIXED or form.high_bits or form.columns > _MAX_COLUMNS:
        return False
    if form.code_planes or form.scale_shift or form.scales > Scales.FULL:
        return False
    return form.group == _RUN or not is_grouped(problem)


def is_grouped(problem: MatmulProblem) -> bool:
    """Whether scales apply after each run of columns, and not once for a row."""
    return not (problem.format.row_scale and problem.has_token_scale)


@dataclass(frozen=True)
class FewTiles:
    """The tile sizes of bits_few.cu."""

    tokens: int
    rows: int
    slices: int
    depth: int

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        planes, across = problem.format.max_planes, ceil_div(self.tokens * _slots(problem), 8)
        held = planes + is_grouped(problem) * (1 + problem.format.offsets)
        registers = self.depth * (self.rows // 2 * held + 4 * across) + self.rows // 4 * across
        return (
            self.tokens * self.rows <= 64 * self.slices
            and registers <= min(160, 1400 // self.slices)
            and self.slices * (self.tokens + 7) * self.rows <= 8 << 10  # in shared memory
        )

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        return _tasks("bits_few", self, problem, 32 * self.slices, *problem.paired(8))


@dataclass(frozen=True)
class ManyTiles:
    """The tile sizes of bits_many.cu."""

    tokens: int
    rows: int
    token_warps: int
    row_warps: int
    depth: int  # runs in a stage
    ahead: int
    warpgroups: int
    processors: int = 0  # of a GPU on which kernels start early

    def shared_bytes(self, problem: MatmulProblem) -> int:
        form = problem.format
        run = 16 * (self.rows * form.max_planes + self.tokens * problem.grid.planes)
        if is_grouped(problem):
            run += 8 * self.tokens + 2 * form.scales * (1 + form.offsets) * self.rows
        stages = min(self.ahead + 1 + self.warpgroups, ceil_div(_runs(problem), self.depth))
        needed = stages * self.depth * run + 16 * self.rows + 8 * self.tokens
        # Thread blocks that start early crowd onto the first processors to come free, unless
        # each has room for no more than its share.
        blocks = _blocks(problem, self.tokens, self.rows)
        share = ceil_div(blocks, self.processors) if self.processors else 0
        return max(needed, _HOPPERS_SHARED_BYTES // (share + 1)) if 0 < share <= 4 else needed

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        warps, warp_rows = self.token_warps * self.row_warps, self.rows // self.row_warps
        if self.warpgroups and (
            device.architecture != _HOPPER or is_grouped(problem) or self.token_warps % 4
        ):
            return False
        return (
            self.tokens >= 16 * self.token_warps
            and 32 <= warp_rows <= 128
            and max(self.rows, self.tokens) <= 32 * warps <= 512
            and self.rows * self.tokens <= 4096 * min(warps, 8)  # 128 sums a thread
            and problem.paired(8)[0]["PAIR_GAP"] % 8 == 0
            and self.shared_bytes(problem) <= device.shared_bytes
        )

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        wide, threads = _stores_wide(problem), 32 * self.token_warps * self.row_warps
        constants, pairs = problem.paired(8)
        constants |= {"WIDE_STORES": wide}
        size = self.shared_bytes(problem)
        return _tasks("bits_many", self, problem, threads, constants, pairs, size)


def few_tiles(problem: MatmulProblem, device: Gpu) -> FewTiles | None:
    tokens = min(1 << (problem.tokens - 1).bit_length(), 64 // _slots(problem), 16)
    plans = [FewTiles(tokens, 16 if tokens <= DECODE_TOKENS else 32, 8, 1)]
    if tokens <= 2 and problem.rows >= 64 * device.processors:
        plans.insert(0, FewTiles(tokens, 16, 4, 1 + is_grouped(problem)))
    elif _runs(problem) > 8 * _CHUNK:
        plans.insert(0, replace(plans[0], depth=2))
    return next((plan for plan in plans if plan.fits(problem, device)), None)


def many_tiles(problem: MatmulProblem, device: Gpu) -> ManyTiles | None:
    """The largest tile that keeps the processors busy, with the deepest stages that fit."""
    hopper = device.architecture == _HOPPER
    warpgroups = int(hopper and not is_grouped(problem))
    if warpgroups:
        shapes = [(256, 128, 8, 1), (128, 128, 8, 1), (64, 128, 4, 1), (64, 64, 4, 1)]
    else:
        shapes = [(128, 64 if is_grouped(problem) else 128, 2, 2)]

    def fills(tokens: int, rows: int) -> bool:
        wanted = device.processors * (0.75 if warpgroups else 1.5)  # warps need more company
        return tokens < 2 * max(problem.tokens, 64) and _blocks(problem, tokens, rows) >= wanted

    for shape in [*(shape for shape in shapes if fills(*shape[:2])), (64, 32, 4, 1)]:
        # With one tile for each processor, nothing else hides the wait for its first stages.
        lone = shape[1] == 32 and _blocks(problem, 64, 32) <= device.processors
        for depth, ahead in [(8, 4)] * lone + [(4, 2), (2, 2), (2, 1)]:
            plan = ManyTiles(*shape, depth, ahead, warpgroups, hopper * device.processors)
            if plan.fits(problem, device):
                return plan
    return None


def _blocks(problem: MatmulProblem, tokens: int, rows: int) -> int:
    return ceil_div(problem.tokens, tokens) * ceil_div(problem.rows, rows)


def _runs(problem: MatmulProblem) -> int:
    return ceil_div(problem.format.columns, _RUN)


def _slots(problem: MatmulProblem) -> int:
    return 1 << (problem.grid.planes - 1).bit_length()


def _stores_wide(problem: MatmulProblem) -> bool:
    """Whether outputs can be stored 8 at a time: no epilogue, and whole, aligned runs."""
    own = problem.epilogue_constants
    if (
        own["EPILOGUE"] != epilogue_constants(fused.Store())["EPILOGUE"]
        or own["BIAS"]
        or "PAIR_GAP" in own
    ):
        return False
    assert problem.epilogue.out is not None
    out = problem.epilogue.out.at
    start = out.offset if out.buffer.place is None else pointer_to(out).address
    return problem.rows % 8 == start % 16 == 0


def _tasks(
    name: str,
    plan: Any,
    problem: MatmulProblem,
    threads: int,
    constants: dict[str, int],
    pairs: int,
    shared_bytes: int = 0,
) -> list[Task]:
    before, packed = _pack_task(problem, 0 if isinstance(plan, FewTiles) else plan.tokens)
    constants |= format_constants(problem.format) | _act_constants(problem)
    constants |= {setting.upper(): value for setting, value in vars(plan).items()}
    blocks = ceil_div(2 * pairs, plan.rows), ceil_div(problem.tokens, plan.tokens), 1
    code_sums = None if is_grouped(problem) else problem.code_sums()
    task = cuda_task(
        name,
        constants,
        blocks,
        threads,
        shared_bytes,
        matrix=problem.matrix,
        code_sums=code_sums,
        acts=packed,
        epi=problem.epilogue,
    )
    return [before, task]


def _act_constants(problem: MatmulProblem) -> dict[str, int]:
    grid, grouped = problem.grid, is_grouped(problem)
    return {
        "ACT_PLANES": grid.planes,
        "ACT_STEP": grid.step,
        "ACT_ZERO": grid.zero,
        "GROUPED": grouped,
    }


def _pack_task(problem: MatmulProblem, tile: int) -> tuple[Task, Prepared]:
    """The task that packs the input, and the `Prepared` that it leaves."""
    runs, tokens, own = round_up(_runs(problem), _CHUNK), problem.tokens, problem.input_constants
    planes = scratch(16 * runs * problem.grid.planes * round_up(tokens, tile or 1))
    act_scales = scratch(8 * tokens * (runs if is_grouped(problem) else 1))
    if own["NORM"] or problem.has_token_scale:  # a thread block must see the whole token
        span, blocks = runs, problem.format.blocks
        threads = min(round_up((8 if tokens > 128 else 16) * blocks, 32), 1024)
    else:
        blocks, threads = problem.input_part
        span = blocks
    constants = spread(problem, threads, blocks) | _act_constants(problem)
    task = cuda_task(
        "bits_pack",
        constants | {"SPAN_RUNS": span, "TILE": tile},
        (tokens, ceil_div(runs, span), 1),
        threads,
        input=problem.input,
        to=Prepared(Out(planes), Out(act_scales), tokens),
        step=problem.step,
    )
    return task, Prepared(planes, act_scales, tokens)
