"""Chooses the default kernel and its tile sizes for a matmul."""

import math
from collections.abc import Iterator

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.families import GENERAL
from vkq.backends.spirv.launches import MatmulProblem, launch, pipelines_for
from vkq.backends.spirv.registers import decode_threads
from vkq.dispatch.tuning import KernelConfig
from vkq.weights.format import MIXED, Format
from vkq.weights.packed import ceil_div, round_up

_BUSY_SHARE = 24  # pairs of rows for each processor


def default_config(problem: MatmulProblem, device: Capabilities) -> KernelConfig:
    return next(c for c in _defaults(problem, device) if launch(c, problem, device))


def default_configs(problem: MatmulProblem, device: Capabilities) -> list[KernelConfig]:
    """The default config of each pipeline that can run the matmul, best first."""
    first: dict[str, KernelConfig] = {}
    for config in _defaults(problem, device):
        if config.pipeline not in first and launch(config, problem, device):
            first[config.pipeline] = config
    return list(first.values())


def _defaults(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    """Good configs, best first. The last fits the floor."""
    for name in pipelines_for(problem, device):
        if name == "prefill_matrix":
            yield from _matrix_defaults(problem, device)
        elif name == "prefill_half":
            yield from _half_defaults(problem, device)
        elif name == "decode_matrix":
            yield from _matrix_decode_defaults(problem, device)
        elif name.startswith("prefill"):
            yield from _prefill_defaults(name, problem, device)
        else:
            yield from _decode_defaults(name, problem, device)


def _power_near(value: float, lowest: int, highest: int) -> int:
    return max(lowest, min(1 << max(round(math.log2(value)), 0), highest))


def _decode_defaults(
    name: str, problem: MatmulProblem, device: Capabilities
) -> Iterator[KernelConfig]:
    form, fused = problem.format, "fused" in name
    share = problem.rows / 2 / device.units
    if fused and problem.tokens > 2:
        # Every workgroup quantizes every token, which pays only in a small matmul.
        is_small = problem.tokens <= 4 and 8 < share <= 16 and 16 < form.blocks <= 32
        if is_small and device.is_gpu and device.family == GENERAL:
            yield KernelConfig.of(name, PAIRS=16, SLICES=32, AHEAD=1, LANES=8)
        return
    if not device.is_gpu:  # threads are not free on a CPU, and neither is repeated quantizing
        lanes = {"LANES": 8} if fused else {}
        yield KernelConfig.of(name, PAIRS=min(128, device.threads), SLICES=1, AHEAD=1, **lanes)
        return
    # About one workgroup for each processor, as each repeats the work on the input; then enough
    # slices that memory always has loads to serve. One plane makes for small loads.
    if problem.tokens >= 256:  # a router, whose tiles of tokens fill the device
        yield KernelConfig.of(name, PAIRS=32, SLICES=4, AHEAD=1)
    if problem.tokens > 2:  # bound by loads of activations, so spread as widely as possible
        if share > 2 * _BUSY_SHARE and 32 < form.blocks <= 48:  # 32 slices would idle in round two
            yield KernelConfig.of(name, PAIRS=16, SLICES=8, AHEAD=1)
        slices = min(device.threads // 8, 32, 4 << (form.blocks // 4).bit_length())
        yield KernelConfig.of(name, PAIRS=8, SLICES=slices, AHEAD=1)
    narrow = form.max_planes <= 2 and not form.high_bits
    long_rows = fused and share > 24 and form.blocks > 64 and narrow
    most = decode_threads(form, device.family, min(device.threads, 1024 if long_rows else 512))
    fewest = 16 if form.mode == MIXED or share > 8 else 8
    widest = 128 if form.max_planes == 1 else 64
    pairs = _power_near(0.8 * share, fewest, min(widest, most // 4))
    wanted = (1024 if form.max_planes == 1 or long_rows else 600) / share
    slices = _power_near(wanted, min(256, most) // pairs, most // pairs)
    slices = max(min(slices, 1 << (form.blocks - 1).bit_length()), 32 // pairs)
    if problem.tokens == 1 and most >= 512 and device.family == GENERAL:
        pairs, slices = _for_one_token(pairs, slices, share, form.blocks)
        if fused and narrow and pairs == 16 and 8 < share <= 16 and 64 < form.blocks <= 128:
            slices = min(
                ceil_div(form.blocks, 4) * 2, device.threads // pairs
            )  # two passes, and two rounds
    # More lanes for each block pay only if they need no more passes over the input.
    wide = device.subgroup >= 16 and (form.blocks > 16 or share >= _BUSY_SHARE)
    wide = wide and pairs * slices >= 16 * form.blocks
    # Twice the lanes also halve the part of the input that a thread holds.
    wide = wide or (device.subgroup >= 16 and device.family.registers <= 64)
    lanes = {"LANES": 16 if wide else 8} if fused else {}
    for fewer in slices, max(slices // 2, 1):
        yield KernelConfig.of(name, PAIRS=pairs, SLICES=fewer, AHEAD=1, **lanes)


def _for_one_token(pairs: int, slices: int, share: float, blocks: int) -> tuple[int, int]:
    """Mends the cases that powers of two suit badly. A processor has this `share` of the pairs."""
    if share > 400:  # a head, or a batch's experts
        return (128, 4) if blocks > 4 else (pairs, slices)
    if share >= _BUSY_SHARE and blocks in (4, 8, 16):  # a block for each thread
        return max(16, 128 // blocks), blocks
    rounds = share / pairs
    if 2 < rounds < 2.3 or (1 < rounds < 1.3 and blocks > 32):  # the last would be nearly empty
        wider = round_up(math.ceil(share / int(rounds)), max(pairs // 4, 8))
        return wider, max(pairs * slices // wider // 4 * 4, 4)
    return pairs, slices


def _matrix_decode_defaults(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    form, pairs = problem.format, max(device.subgroup // 2, device.int8_unit[1])
    tiles = ceil_div(problem.rows, 2 * pairs) * ceil_div(problem.tokens, device.int8_unit[0])
    share = tiles / device.units
    # Twice the rows halve the loads of activations, which pays once tiles are plentiful.
    plenty = device.is_gpu and share > 3.7 and problem.tokens > 32
    if plenty and pairs <= 16 and form.blocks >= 32 and form.mode != MIXED:
        yield KernelConfig.of("decode_matrix", PAIRS=2 * pairs, SLICES=4)
    slices = _matrix_slices(share, form) if device.is_gpu else min(form.blocks, 2)
    for fewer in 1, 2, 4:
        yield KernelConfig.of("decode_matrix", PAIRS=pairs, SLICES=max(slices // fewer, 1))


def _matrix_slices(share: float, form: Format) -> int:
    """The slices that fill a processor with this `share` of tiles, while each has blocks to do."""
    if share > 5 and form.blocks < 16:
        return min(form.blocks, 2)
    slices = 16 if share <= 1 else 8 if share <= 2 and form.groups < 4 else 4
    while slices > max(form.blocks // 2, min(form.blocks, 4)):
        slices //= 2
    return slices


def _prefill_defaults(
    name: str, problem: MatmulProblem, device: Capabilities
) -> Iterator[KernelConfig]:
    if not device.is_gpu:
        # Loads are what costs there, and a large square tile makes the fewest. But it takes
        # seconds to compile, which a small matrix never earns back. Nor do mixed ones, of which a
        # model has dozens of kinds, or a kernel that gathers, which loads as much in any tile.
        large = problem.rows * problem.format.columns >= 1 << 18 and problem.format.mode != MIXED
        if large and name != "prefill_popcount" and not problem.format.high_bits:
            yield KernelConfig.of(name, PAIRS=64, PAIR_UNITS=4, SLICES=4, TOKENS=8)
        yield KernelConfig.of(name, PAIRS=32, PAIR_UNITS=1, SLICES=2, TOKENS=2)
    for slices in 4, 2:
        yield KernelConfig.of(name, PAIRS=32, PAIR_UNITS=1, SLICES=slices, TOKENS=8)


def _matrix_defaults(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    if not device.is_gpu:  # a CPU gains nothing from a larger tile for its longer compile
        yield _matrix_tile(16, 32, 1)
        return
    # The largest tile of which each processor gets about two, so that one can unpack while the
    # other multiplies. Short rows need more, as finishing is more of their work.
    form = problem.format
    enough = 1.4 if form.blocks >= 16 else 3
    sizes = [(64, 64, 4, enough), (32, 32, 2, enough)]
    if form.mode == MIXED or form.max_planes > 4 or form.high_bits:
        # Slow to unpack, so more tokens share that work, if small groups leave them the registers.
        deep = [(64, 128, 8, enough), (32, 128, 4, enough)] * (form.groups <= 2)
        sizes = [*deep, sizes[0], (32, 64, 2, 0.9), sizes[1]]
    if device.family.token_units == 1:  # the same tiles, with more subgroups to share them
        sizes = [(64, 64, 1, enough), (64, 32, 1, enough), (32, 32, 1, 0)]
    for pairs, tokens, units, share in sizes:
        tiles = ceil_div(problem.rows, 2 * pairs) * ceil_div(problem.tokens, tokens)
        fits = tokens <= max(problem.tokens, 32) and units <= device.family.token_units
        if fits and tiles >= share * device.units:
            yield _matrix_tile(pairs, tokens, units)
    yield _matrix_tile(16, 32, 2)
    yield _matrix_tile(16, 32, 1)


def _half_defaults(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    """Yields the tiles that fill the device, the largest first."""
    if device.family.token_units == 1:
        yield _half_tile(64, 32, 1, 1)
    elif device.is_gpu:
        # Of 128 rows by 128 tokens, for each processor. One of them leaves no room for a second,
        # unless it has half the threads; and a taller one may save a nearly empty round.
        share = ceil_div(problem.rows, 128) * ceil_div(problem.tokens, 128) / device.units
        if problem.tokens >= 128 and share > 0.7:
            if share > 1.5:
                yield _half_tile(64, 128, 2, 4, buffers=2)
            yield _half_tile(96 if 1 < share <= 1.5 else 64, 128, 1, 4)
        if problem.tokens >= 128 and share > 0.35:
            yield _half_tile(32, 128, 1, 4)
        if problem.tokens >= 64 and share > 0.15:
            yield _half_tile(32, 64, 1, 2)
        if share > 8:  # experts, which have many rows and few tokens
            yield _half_tile(64, 32, 1, 2)
    yield _half_tile(16, 32, 1, 2)
    yield _half_tile(16, 32, 1, 1)


def _half_tile(
    pairs: int, tokens: int, pair_units: int, token_units: int, buffers: int = 1
) -> KernelConfig:
    units = {"PAIR_UNITS": pair_units, "TOKEN_UNITS": token_units}
    return KernelConfig.of("prefill_half", PAIRS=pairs, TOKENS=tokens, BUFFERS=buffers, **units)


def _matrix_tile(pairs: int, tokens: int, units: int) -> KernelConfig:
    return KernelConfig.of(
        "prefill_matrix", PAIRS=pairs, TOKENS=tokens, PAIR_UNITS=1, TOKEN_UNITS=units
    )
