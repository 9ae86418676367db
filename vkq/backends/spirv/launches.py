"""Which kernels and tile sizes can run a matmul on a device, and the constants for each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.registers import weights_in_flight
from vkq.dispatch.tuning import KernelConfig
from vkq.weights.format import Format

DECODE_TOKENS = 8  # more than this go to the prefill kernels, or to `decode_matrix`
_MAX_MATRIX_DECODE_TOKENS = 128
_MAX_SHORT_ROWS = 512
_MAX_SHARED_GRID = 8 << 10
FLOATS = 0  # as `act_planes`


@dataclass(frozen=True)
class MatmulProblem:
    """All that the choice of a matmul's kernel depends on."""

    rows: int  # of all the matmuls that run side by side
    format: Format
    tokens: int
    act_planes: int  # of the widest block
    can_fuse_input: bool
    act_group: int = 0


@dataclass(frozen=True)
class Launch:
    constants: dict[str, int]
    tile_tokens: int
    shared_bytes: int


def launch(config: KernelConfig, problem: MatmulProblem, device: Capabilities) -> Launch | None:
    """The constants of a config, or None if it cannot run this matmul on this device."""
    if config.pipeline not in pipelines_for(problem, device):
        return None
    return _launch(config, problem, device)


def _launch(config: KernelConfig, problem: MatmulProblem, device: Capabilities) -> Launch | None:
    settings = dict(config.settings)
    if config.pipeline == "prefill_matrix":
        found = _matrix_launch(settings, problem, device)
    elif config.pipeline == "prefill_half":
        found = _half_launch(settings, problem.format, device)
    elif config.pipeline == "decode_matrix":
        found = _matrix_decode_launch(settings, problem, device)
    elif config.pipeline.startswith("prefill"):
        found = _prefill_launch(config.pipeline, settings, problem, device)
    else:
        found = _decode_launch(config.pipeline, settings, problem, device)
    if found is None or found.shared_bytes > device.shared_bytes:
        return None
    return found if found.constants["THREADS"] <= device.threads else None


def candidates(problem: MatmulProblem, device: Capabilities) -> Iterator[KernelConfig]:
    """Every config that can run, best tier first."""
    for name in pipelines_for(problem, device):
        tunable = pipeline(name).tunable
        for values in itertools.product(*tunable.values()):
            config = KernelConfig.of(name, **dict(zip(tunable, values, strict=True)))
            if _launch(config, problem, device):
                yield config


def pipelines_for(problem: MatmulProblem, device: Capabilities) -> list[str]:
    decode, family = problem.tokens <= DECODE_TOKENS, device.family
    by_popcount = problem.format.max_planes <= family.popcount_planes
    by_popcount = by_popcount or "integer_dot" not in device.features
    if problem.act_planes == FLOATS:
        # A router has too few rows for prefill tiles to fill a device.
        is_short = problem.rows <= _MAX_SHORT_ROWS and problem.tokens % DECODE_TOKENS == 0
        names = ["decode_float_fused"] * (decode and problem.can_fuse_input)
        names += ["decode_float"] * (decode or is_short) + ["prefill_float"] * (not decode)
    elif decode:
        dot = ["decode_fused"] * problem.can_fuse_input + ["decode_dot"]
        if family.unrolls_late and problem.tokens == 1 and problem.can_fuse_input:
            dot.insert(0, "decode_fused_written_out")
        popcount = ["decode_fused_popcount"] * problem.can_fuse_input + ["decode_popcount"]
        names = popcount + dot if by_popcount else dot + popcount[-1:]
    else:
        names = ["prefill_matrix", "prefill_dot", "prefill_popcount"]
        if by_popcount:
            names.append(names.pop(1))
        if problem.act_group and problem.format.fits_halves:
            # A CPU emulates both kinds of matrix unit, and its int8 is no slower.
            names.insert(0 if device.is_gpu else 2, "prefill_half")
    # A subgroup of `decode_matrix` holds two blocks of all its rows, besides its matrices.
    is_small_batch = 4 < problem.tokens <= _MAX_MATRIX_DECODE_TOKENS
    if problem.act_planes != FLOATS and is_small_batch and not family.has_few_registers:
        # A prefill tile unpacks less often, which pays once such tiles can fill the device.
        outputs = problem.rows * problem.tokens / device.units
        fills = problem.tokens >= 32 and outputs > (3500 if problem.format.max_planes > 6 else 5000)
        names.insert(int(fills), "decode_matrix")
    return [name for name in names if pipeline(name).features <= device.features]


def activation_bytes(name: str, problem: MatmulProblem) -> int:
    """The bytes of one token's block of activations, in the form that this pipeline reads."""
    if name.endswith("popcount"):
        return 16 * problem.act_planes + problem.format.width * (problem.format.high_bits > 0)
    if name == "prefill_half":
        return 2 * problem.format.width
    return problem.format.width * (4 if problem.act_planes == FLOATS else 1)


def _decode_launch(
    name: str, settings: dict[str, int], problem: MatmulProblem, device: Capabilities
) -> Launch | None:
    form, tokens = problem.format, min(problem.tokens, DECODE_TOKENS)
    threads = settings["PAIRS"] * settings.pop("SLICES")
    shared = 8 * tokens * threads
    if "fused" in name:
        lanes = settings["LANES"]
        if threads % device.subgroup or lanes > min(device.subgroup, form.width // 4):
            return None
        block = activation_bytes(name, problem) + 8 * form.groups
        shared += tokens * (form.blocks * block + 8 * threads // device.subgroup)
    constants = {**settings, "THREADS": threads, "TOKENS": tokens}
    if settings["AHEAD"] == 1:
        constants |= weights_in_flight(name, form, tokens, device.family)
    return _with_grid(Launch(constants, tokens, shared), form, device)


def _with_grid(plan: Launch, form: Format, device: Capabilities) -> Launch:
    """Puts a small vector table in shared memory, where scattered reads cost less."""
    before = plan.shared_bytes + 16  # the array is never empty, and may be padded
    fits = form.grid_bytes <= min(_MAX_SHARED_GRID, device.shared_bytes - before)
    size = form.grid_bytes * fits
    return Launch(plan.constants | {"SHARED_GRID": size // 8}, plan.tile_tokens, before + size)


def _prefill_launch(
    name: str, settings: dict[str, int], problem: MatmulProblem, device: Capabilities
) -> Launch:
    slices = settings.pop("SLICES")
    tile_tokens = slices * settings["TOKENS"]
    shared = tile_tokens * (activation_bytes(name, problem) + 8 * problem.format.groups)
    threads = slices * settings["PAIRS"] // settings["PAIR_UNITS"]
    held = weights_in_flight(name, problem.format, settings["TOKENS"], device.family)
    return Launch({**settings, **held, "THREADS": threads}, tile_tokens, shared)


def _half_launch(settings: dict[str, int], form: Format, device: Capabilities) -> Launch | None:
    m, n, k = device.half_unit
    rows, tokens = 2 * settings["PAIRS"], settings["TOKENS"]
    across, spare_pairs = divmod(settings["PAIRS"], settings["PAIR_UNITS"] * n)
    down, spare_tokens = divmod(tokens, settings["TOKEN_UNITS"] * m)
    threads = across * down * device.subgroup
    words, spare_threads = divmod(threads, rows)  # of a row, in a round
    if spare_pairs or spare_tokens or spare_threads or k not in (8, 16) or n % 4:
        return None
    # The shader's array for loads in flight holds this many tokens.
    if words not in (1, 2, form.width // 32) or tokens > 2 * rows:
        return None
    operands = settings["BUFFERS"] * (rows + tokens) * (64 * words + 16)
    shared = max(operands, 8 * across * down * m * n)
    constants = {**settings, "THREADS": threads, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    return _with_grid(Launch(constants, tokens, shared), form, device)


def _matrix_launch(
    settings: dict[str, int], problem: MatmulProblem, device: Capabilities
) -> Launch | None:
    (m, n, k), form = device.int8_unit, problem.format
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
    shared += 4 * (form.groups * (2 * rows + tokens) + tokens * _token_scales(problem))
    constants = {**settings, "THREADS": threads, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    return Launch(constants, tokens, shared)


def _matrix_decode_launch(
    settings: dict[str, int], problem: MatmulProblem, device: Capabilities
) -> Launch | None:
    (m, n, k), form = device.int8_unit, problem.format
    rows, slices = 2 * settings["PAIRS"], settings.pop("SLICES")
    if form.high_bits or 32 % k or device.subgroup > 4 * m:
        return None
    if settings["PAIRS"] % n or rows / device.subgroup not in (1, 2) or device.subgroup % m:
        return None
    words = max(rows * max(20, m), m * ((3 if form.group < k else 2) * form.width // 8 + 4))
    words += form.groups * (2 * rows + m) + m * _token_scales(problem)
    constants = {**settings, "THREADS": slices * device.subgroup}
    constants |= {"UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    return Launch(constants, m, 4 * slices * words)


def _token_scales(problem: MatmulProblem) -> int:
    """Counts those of one block."""
    return problem.format.groups if problem.act_group else 1
