"""The plans for a product on 1-bit tensor cores, and the tiles that each takes by default."""

from dataclasses import dataclass, replace
from typing import Any

from vkq.backends.cuda.gpu import Device
from vkq.backends.cuda.memory import pointer_to
from vkq.backends.cuda.problem import DECODE_TOKENS, Product, format_constants, spread
from vkq.backends.cuda.tasks import Out, Task, kernel_task
from vkq.dispatch.epilogues import finish_constants
from vkq.dispatch.tasks import scratch
from vkq.weights.layout import MIXED
from vkq.weights.packed import ceil_div, round_up

_RUN = 128  # the fewest columns that an instruction spans
_CHUNK = 4  # runs that a warp of bits_few.cu takes at once
_MOST_COLUMNS = 1 << 15  # so many products of 8-bit codes fit int32
_HOPPER = 90
_HOPPERS_SHARED_BYTES = 228 << 10  # in a processor


def takes_bits(product: Product) -> bool:
    """One mode, one width of activations, and no scale that changes within a run."""
    form = product.format
    if product.has_floats or product.input_constants["WIDE_BLOCKS"]:
        return False
    if form.mode == MIXED or form.high_bits or form.columns > _MOST_COLUMNS:
        return False
    return form.group == _RUN or not is_grouped(product)


def is_grouped(product: Product) -> bool:
    """Floats enter after each run, not once for a row."""
    return not (product.format.row_scale and product.has_token_scale)


@dataclass(frozen=True)
class FewTiles:
    """See bits_few.cu."""

    tokens: int
    rows: int
    slices: int
    depth: int

    def fits(self, product: Product, device: Device) -> bool:
        planes, across = product.format.max_planes, ceil_div(self.tokens * _slots(product), 8)
        held = planes + is_grouped(product) * (1 + product.format.offsets)
        registers = self.depth * (self.rows // 2 * held + 4 * across) + self.rows // 4 * across
        return (
            self.tokens * self.rows <= 64 * self.slices
            and registers <= min(160, 1400 // self.slices)
            and self.slices * (self.tokens + 7) * self.rows <= 8 << 10  # in shared memory
        )

    def tasks(self, product: Product) -> list[Task]:
        return _tasks("bits_few", self, product, 32 * self.slices, *product.paired(8))


@dataclass(frozen=True)
class ManyTiles:
    """See bits_many.cu."""

    tokens: int
    rows: int
    token_warps: int
    row_warps: int
    depth: int  # runs in a stage
    ahead: int
    warpgroups: int
    processors: int = 0  # of a GPU on which kernels start early

    def shared_bytes(self, product: Product) -> int:
        form = product.format
        run = 16 * (self.rows * form.max_planes + self.tokens * product.grid.planes)
        if is_grouped(product):
            run += 8 * self.tokens + 2 * form.scales * (1 + form.offsets) * self.rows
        stages = min(self.ahead + 1 + self.warpgroups, ceil_div(_runs(product), self.depth))
        needed = stages * self.depth * run + 16 * self.rows + 8 * self.tokens
        # Thread blocks that start early crowd onto the first processors to come free, unless
        # each has room for no more than its share.
        blocks = _blocks(product, self.tokens, self.rows)
        share = ceil_div(blocks, self.processors) if self.processors else 0
        return max(needed, _HOPPERS_SHARED_BYTES // (share + 1)) if 0 < share <= 4 else needed

    def fits(self, product: Product, device: Device) -> bool:
        warps, warp_rows = self.token_warps * self.row_warps, self.rows // self.row_warps
        if self.warpgroups and (
            device.architecture != _HOPPER or is_grouped(product) or self.token_warps % 4
        ):
            return False
        return (
            self.tokens >= 16 * self.token_warps
            and 32 <= warp_rows <= 128
            and max(self.rows, self.tokens) <= 32 * warps <= 512
            and self.rows * self.tokens <= 4096 * min(warps, 8)  # 128 sums a thread
            and product.paired(8)[0]["PAIR_GAP"] % 8 == 0
            and self.shared_bytes(product) <= device.shared_bytes
        )

    def tasks(self, product: Product) -> list[Task]:
        wide, threads = _stores_wide(product), 32 * self.token_warps * self.row_warps
        constants, pairs = product.paired(8)
        constants |= {"WIDE_STORES": wide}
        size = self.shared_bytes(product)
        return _tasks("bits_many", self, product, threads, constants, pairs, size)


def few_tiles(product: Product, device: Device) -> FewTiles | None:
    tokens = min(1 << (product.tokens - 1).bit_length(), 64 // _slots(product), 16)
    plans = [FewTiles(tokens, 16 if tokens <= DECODE_TOKENS else 32, 8, 1)]
    if tokens <= 2 and product.rows >= 64 * device.processors:
        plans.insert(0, FewTiles(tokens, 16, 4, 1 + is_grouped(product)))
    elif _runs(product) > 8 * _CHUNK:
        plans.insert(0, replace(plans[0], depth=2))
    return next((plan for plan in plans if plan.fits(product, device)), None)


def many_tiles(product: Product, device: Device) -> ManyTiles | None:
    """The largest tile that keeps the processors busy, with the deepest stages that fit."""
    hopper = device.architecture == _HOPPER
    warpgroups = int(hopper and not is_grouped(product))
    if warpgroups:
        shapes = [(256, 128, 8, 1), (128, 128, 8, 1), (64, 128, 4, 1), (64, 64, 4, 1)]
    else:
        shapes = [(128, 64 if is_grouped(product) else 128, 2, 2)]

    def fills(tokens: int, rows: int) -> bool:
        wanted = device.processors * (0.75 if warpgroups else 1.5)  # warps need more company
        return tokens < 2 * max(product.tokens, 64) and _blocks(product, tokens, rows) >= wanted

    for shape in [*(shape for shape in shapes if fills(*shape[:2])), (64, 32, 4, 1)]:
        # With one tile for each processor, nothing else hides the wait for its first stages.
        lone = shape[1] == 32 and _blocks(product, 64, 32) <= device.processors
        for depth, ahead in [(8, 4)] * lone + [(4, 2), (2, 2), (2, 1)]:
            plan = ManyTiles(*shape, depth, ahead, warpgroups, hopper * device.processors)
            if plan.fits(product, device):
                return plan
    return None


def _blocks(product: Product, tokens: int, rows: int) -> int:
    return ceil_div(product.tokens, tokens) * ceil_div(product.rows, rows)


def _runs(product: Product) -> int:
    return ceil_div(product.format.columns, _RUN)


def _slots(product: Product) -> int:
    return 1 << (product.grid.planes - 1).bit_length()


def _stores_wide(product: Product) -> bool:
    """Nothing follows the product, and runs of 8 outputs are whole and aligned."""
    own = product.ending_constants
    if own["FINISH"] != finish_constants(None)["FINISH"] or own["BIAS"] or "PAIR_GAP" in own:
        return False
    out = product.ending[0].at
    start = out.offset if out.buffer.place is None else pointer_to(out).address
    return product.rows % 8 == start % 16 == 0


def _tasks(
    name: str,
    plan: Any,
    product: Product,
    threads: int,
    constants: dict[str, int],
    pairs: int,
    shared_bytes: int = 0,
) -> list[Task]:
    before, packed = _pack_task(product, 0 if isinstance(plan, FewTiles) else plan.tokens)
    constants |= format_constants(product.format) | _act_constants(product)
    constants |= {setting.upper(): value for setting, value in vars(plan).items()}
    blocks = ceil_div(2 * pairs, plan.rows), ceil_div(product.tokens, plan.tokens), 1
    code_sums = None if is_grouped(product) else product.code_sums()
    arguments = product.matrix, code_sums, packed, product.ending
    task = kernel_task(name, constants, blocks, threads, *arguments, shared_bytes=shared_bytes)
    return [before, task]


def _act_constants(product: Product) -> dict[str, int]:
    grid, grouped = product.grid, is_grouped(product)
    return {
        "ACT_PLANES": grid.planes,
        "ACT_STEP": grid.step,
        "ACT_ZERO": grid.zero,
        "GROUPED": grouped,
    }


def _pack_task(product: Product, tile: int) -> tuple[Task, tuple[Any, ...]]:
    """The task that packs the input, and the `Prepared` that it leaves."""
    runs, tokens, own = round_up(_runs(product), _CHUNK), product.tokens, product.input_constants
    planes = scratch(16 * runs * product.grid.planes * round_up(tokens, tile or 1))
    summaries = scratch(8 * tokens * (runs if is_grouped(product) else 1))
    if own["NORM"] or product.has_token_scale:  # a thread block must see the whole token
        span, blocks = runs, product.format.blocks
        threads = min(round_up((8 if tokens > 128 else 16) * blocks, 32), 1024)
    else:
        span = blocks = _CHUNK if tokens <= DECODE_TOKENS else 16
        threads = 128
    constants = spread(product, threads, blocks) | _act_constants(product)
    task = kernel_task(
        "bits_pack",
        constants | {"SPAN_RUNS": span, "TILE": tile},
        (tokens, ceil_div(runs, span), 1),
        threads,
        *(product.input, (Out(planes), Out(summaries), tokens), product.step),
    )
    return task, (planes, summaries, tokens)
