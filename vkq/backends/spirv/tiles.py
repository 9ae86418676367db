"""Chooses the kernel and its tile sizes for a matrix product."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import pipeline
from vkq.dispatch.tuning import KernelConfig
from vkq.weights.layout import MIXED, Format
from vkq.weights.packed import ceil_div

DECODE_TOKENS = 8  # more than this go to the prefill kernels, or to `decode_matrix`
_MAX_MATRIX_DECODE_TOKENS = 128
FLOATS = 0  # as `act_planes`


@dataclass(frozen=True)
class MatmulProblem:
    """All that the choice depends on."""

    rows: int  # of all the products that run side by side
    format: Format
    tokens: int
    act_planes: int  # of the widest block
    can_fuse_input: bool


@dataclass(frozen=True)
class Launch:
    constants: dict[str, int]
    tile_tokens: int
    shared_bytes: int


def launch(config: KernelConfig, problem: MatmulProblem, device: Capabilities) -> Launch | None:
    """The constants of a choice, or None if it cannot run this product on this device."""
    if config.pipeline not in _pipelines(problem, device):
        return None
    settings = dict(config.settings)
    if config.pipeline == "prefill_matrix":
        found = _matrix_launch(settings, problem.format, device)
    elif config.pipeline == "decode_matrix":
        found = _matrix_decode_launch(settings, problem, device)
    elif config.pipeline.startswith("prefill"):
        found = _prefill_launch(config.pipeline, settings, problem)
    else:
        found = _decode_launch(config.pipeline, settings, problem, device)
    if found is None or found.shared_bytes > device.shared_bytes:
        return None
    return found if found.constants["THREADS"] <= device.threads else None


def candidates(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    """Every choice that can run, best tier first."""
    for name in _pipelines(problem, device):
        tunable = pipeline(name).tunable
        for values in itertools.product(*tunable.values()):
            config = KernelConfig.of(name, **dict(zip(tunable, values, strict=True)))
            if launch(config, problem, device):
                yield config


def default_config(problem: MatmulProblem, device: Capabilities) -> KernelConfig:
    return default_configs(problem, device)[0]


def default_configs(problem: MatmulProblem, device: Capabilities) -> list[KernelConfig]:
    """The default for each pipeline that can run the product, best first."""
    first: dict[str, KernelConfig] = {}
    for config in _defaults(problem, device):
        if config.pipeline not in first and launch(config, problem, device):
            first[config.pipeline] = config
    return list(first.values())


def _pipelines(problem: MatmulProblem, device: Capabilities) -> list[str]:
    decode = problem.tokens <= DECODE_TOKENS
    if problem.act_planes == FLOATS:
        names = ["decode_float" if decode else "prefill_float"]
    elif decode:
        names = ["decode_fused"] * problem.can_fuse_input + ["decode_dot", "decode_popcount"]
    else:
        names = ["prefill_matrix", "prefill_dot", "prefill_popcount"]
    if problem.act_planes != FLOATS and 4 < problem.tokens <= _MAX_MATRIX_DECODE_TOKENS:
        # A prefill tile unpacks less often, which pays once such tiles can fill the device.
        outputs = problem.rows * problem.tokens / device.units
        fills = problem.tokens >= 32 and outputs > (3500 if problem.format.max_planes > 6 else 5000)
        names.insert(int(fills), "decode_matrix")
    return [name for name in names if pipeline(name).features <= device.features]


def activation_bytes(name: str, problem: MatmulProblem) -> int:
    """For one token and block, in the form that this pipeline reads."""
    if name.endswith("popcount"):
        return 16 * problem.act_planes + problem.format.width * (problem.format.high_bits > 0)
    return problem.format.width * (4 if problem.act_planes == FLOATS else 1)


def _decode_launch(
    name: str, settings: dict[str, int], problem: MatmulProblem, device: Capabilities
) -> Launch | None:
    form, tokens = problem.format, problem.tokens
    threads = settings["PAIRS"] * settings.pop("SLICES")
    shared = 8 * tokens * threads
    if name == "decode_fused":
        lanes = settings["LANES"]
        if threads % device.subgroup or lanes > min(device.subgroup, form.width // 4):
            return None
        shared += tokens * (
            form.blocks * (form.width + 8 * form.groups) + 8 * threads // device.subgroup
        )
    return Launch({**settings, "THREADS": threads, "TOKENS": tokens}, tokens, shared)


def _prefill_launch(name: str, settings: dict[str, int], problem: MatmulProblem) -> Launch:
    slices = settings.pop("SLICES")
    tile_tokens = slices * settings["TOKENS"]
    shared = tile_tokens * (activation_bytes(name, problem) + 8 * problem.format.groups)
    threads = slices * settings["PAIRS"] // settings["PAIR_UNITS"]
    return Launch({**settings, "THREADS": threads}, tile_tokens, shared)


def _matrix_launch(settings: dict[str, int], form: Format, device: Capabilities) -> Launch | None:
    m, n, k = device.int8_unit
    rows, tokens = 2 * settings["PAIRS"], settings["TOKENS"]
    across, spare_pairs = divmod(settings["PAIRS"], settings["PAIR_UNITS"] * n)
    down, spare_tokens = divmod(tokens, settings["TOKEN_UNITS"] * m)
    if spare_pairs or spare_tokens or form.group % k:
        return None
    threads = across * down * device.subgroup
    # The shader's arrays for loads in flight hold this much.
    if rows > 2 * threads or tokens * max(form.width // 32, form.groups) > 8 * threads:
        return None
    shared = max((rows + tokens) * (form.width + 16), 8 * across * down * m * n)
    shared += 4 * (form.groups * (2 * rows + tokens) + tokens)
    constants = {**settings, "THREADS": threads, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    return Launch(constants, tokens, shared)


def _matrix_decode_launch(
    settings: dict[str, int], problem: MatmulProblem, device: Capabilities
) -> Launch | None:
    (m, n, k), form = device.int8_unit, problem.format
    rows, slices = 2 * settings["PAIRS"], settings.pop("SLICES")
    if form.high_bits or form.group % k or 32 % k or device.subgroup > 4 * m:
        return None
    if settings["PAIRS"] % n or rows / device.subgroup not in (1, 2) or device.subgroup % m:
        return None
    words = max(rows * max(20, m), m * (form.width // 4 + 4))
    words += form.groups * (2 * rows + m) + m
    constants = {**settings, "THREADS": slices * device.subgroup}
    constants |= {"UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    return Launch(constants, m, 4 * slices * words)


def _defaults(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    """Good choices, best first. The last fits the floor."""
    for name in _pipelines(problem, device):
        if name == "prefill_matrix":
            yield from _matrix_defaults(problem, device)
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
    form, fused = problem.format, name == "decode_fused"
    if fused and problem.tokens > 2:
        return  # every workgroup would quantize every token
    if not device.is_gpu:  # threads are not free on a CPU, and neither is repeated quantizing
        lanes = {"LANES": 8} if fused else {}
        yield KernelConfig.of(name, PAIRS=min(128, device.threads), SLICES=1, AHEAD=1, **lanes)
        return
    # About one workgroup for each processor, as each repeats the work on the input; then enough
    # slices that memory always has loads to serve. One plane makes for small loads.
    if problem.tokens > 2:  # bound by loads of activations, so spread as widely as possible
        slices = min(device.threads // 8, 32, 4 << (form.blocks // 4).bit_length())
        yield KernelConfig.of(name, PAIRS=8, SLICES=slices, AHEAD=1)
    share = problem.rows / 2 / device.units
    narrow = form.max_planes <= 2 and not form.high_bits
    long_rows = fused and share > 24 and form.blocks > 64 and narrow
    most = min(device.threads, 1024 if long_rows else 512)
    fewest = 16 if form.mode == MIXED or share > 8 else 8
    widest = 128 if form.max_planes == 1 else 64
    pairs = _power_near(0.8 * share, fewest, min(widest, most // 4))
    wanted = (1024 if form.max_planes == 1 or long_rows else 600) / share
    slices = _power_near(wanted, min(256, most) // pairs, most // pairs)
    slices = max(min(slices, 1 << (form.blocks - 1).bit_length()), 32 // pairs)
    wide = device.subgroup >= 16 and 16 < form.blocks <= 64
    lanes = {"LANES": 16 if wide else 8} if fused else {}
    for fewer in slices, max(slices // 2, 1):
        yield KernelConfig.of(name, PAIRS=pairs, SLICES=fewer, AHEAD=1, **lanes)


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
    """Enough to fill a processor that has this `share` of tiles, while each has blocks to do."""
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
    for pairs, tokens, units, share in sizes:
        tiles = ceil_div(problem.rows, 2 * pairs) * ceil_div(problem.tokens, tokens)
        if tokens <= max(problem.tokens, 32) and tiles >= share * device.units:
            yield _matrix_tile(pairs, tokens, units)
    yield _matrix_tile(16, 32, 2)
    yield _matrix_tile(16, 32, 1)


def _matrix_tile(pairs: int, tokens: int, units: int) -> KernelConfig:
    return KernelConfig.of(
        "prefill_matrix", PAIRS=pairs, TOKENS=tokens, PAIR_UNITS=1, TOKEN_UNITS=units
    )
