"""The packed-dot and int8 plans for a product, and the tiles that each takes by default."""

from dataclasses import dataclass, replace

from vkq.backends.cuda.device import Device
from vkq.backends.cuda.product import (
    DECODE_TOKENS,
    Plan,
    Product,
    format_constants,
    prepare_task,
    spread,
)
from vkq.backends.cuda.tasks import Task, kernel_task
from vkq.dispatch.layout import MIXED
from vkq.planes.packed import BLOCK_ROWS, ceil_div

IN_PLACE, COPIED, FUSED = range(3)  # as decode.cu has them
_STATIC_SHARED_BYTES = 20 << 10  # the most that decode.cu declares
_COLUMNS_IN_INT32 = 1 << 16  # so many products of bytes cannot overflow


@dataclass(frozen=True)
class DecodeTiles:
    """See decode.cu. `slices` is at least half of `tokens`."""

    tokens: int
    tiles: int
    slices: int
    depth: int  # blocks that a thread has on their way
    reading: int
    ahead: int = 0  # further blocks that L2 is asked for
    resident: int = 1  # thread blocks whose registers must fit a processor
    trigger: int = 1

    def shared_bytes(self, product: Product) -> int:
        each = product.token_bytes + 8 * product.format.blocks * product.format.groups
        return 0 if self.reading == IN_PLACE else self.tokens * each

    def tasks(self, product: Product) -> list[Task]:
        threads, pairs_in_block = 32 * self.tiles * self.slices, 16 * self.tiles
        constants, pairs = product.paired(pairs_in_block)
        constants |= format_constants(product.format)
        constants |= spread(product, threads, product.format.blocks)
        constants |= {name.upper(): value for name, value in vars(self).items()}
        before, prepared = (
            (None, (None, None, 0)) if self.reading == FUSED else prepare_task(product)
        )
        own_input = product.input if self.reading == FUSED else (None, None, 0, 0)
        task = kernel_task(
            "decode",
            constants,
            (ceil_div(pairs, pairs_in_block), ceil_div(product.tokens, self.tokens), 1),
            threads,
            *(product.matrix, own_input, prepared, product.ending),
            shared_bytes=self.shared_bytes(product),
        )
        return [before, task] if before else [task]


@dataclass(frozen=True)
class PrefillTiles:
    """See prefill.cu. `tokens` is a multiple of 32."""

    tokens: int
    tiles: int
    slices: int
    depth: int = 2  # blocks of activations in shared memory
    resident: int = 1

    def shared_bytes(self, product: Product) -> int:
        line = product.format.width + 16 + 8 * product.format.groups
        working = line * self.slices * (BLOCK_ROWS * self.tiles + self.depth * self.tokens)
        return max(working, 4 * (self.slices - 1) * BLOCK_ROWS * self.tiles * self.tokens)

    def tasks(self, product: Product) -> list[Task]:
        constants, pairs = product.paired(16)
        constants |= format_constants(product.format) | {"WHOLE_SUMS": _has_whole_sums(product)}
        constants |= {name.upper(): value for name, value in vars(self).items()}
        before, prepared = prepare_task(product)
        task = kernel_task(
            "prefill",
            constants,
            (ceil_div(product.tokens, self.tokens), ceil_div(pairs, 16 * self.tiles), 1),
            32 * self.tiles * self.slices,
            *(product.matrix, prepared, product.ending),
            shared_bytes=self.shared_bytes(product),
        )
        return [before, task]


def default_plan(product: Product, device: Device) -> Plan:
    if product.has_floats or product.tokens <= DECODE_TOKENS:
        return decode_tiles(product, device)
    return prefill_tiles(product, device)


def decode_tiles(product: Product, device: Device) -> DecodeTiles:
    form, tokens = product.format, min(product.tokens, DECODE_TOKENS)
    tiles = min(ceil_div(product.rows, BLOCK_ROWS * device.processors), 4)
    slices = max(min(16 // tiles, form.blocks), 4)
    words = form.max_planes * form.width // 32 + form.high_words
    depth = max(min(ceil_div(form.blocks, slices), 16 // words), 1)
    reading = FUSED if tokens == 1 else COPIED
    plan = DecodeTiles(tokens, tiles, slices, depth, reading, ahead=64, resident=1 + (tokens == 1))
    fits = plan.shared_bytes(product) + _STATIC_SHARED_BYTES <= device.shared_bytes
    return plan if fits else replace(plan, reading=IN_PLACE)


def prefill_tiles(product: Product, device: Device) -> PrefillTiles:
    def blocks(plan: PrefillTiles) -> int:
        across = ceil_div(product.rows, BLOCK_ROWS * plan.tiles)
        return across * ceil_div(product.tokens, plan.tokens)

    plans = [PrefillTiles(128, 4, 1), PrefillTiles(64, 4, 1), PrefillTiles(64, 2, 4)]
    plans = [plan for plan in plans if plan.tokens < 2 * product.tokens]
    filling = (
        plan
        for plan in plans
        if blocks(plan) * plan.tiles * plan.slices >= 7 * device.processors
        and plan.shared_bytes(product) <= device.shared_bytes
    )
    return next(filling, PrefillTiles(32, 1, 4))


def _has_whole_sums(product: Product) -> bool:
    form, by_token = product.format, product.has_token_scale
    by_row = form.row_scale and form.mode != MIXED
    return bool(by_token and by_row and form.columns <= _COLUMNS_IN_INT32)
