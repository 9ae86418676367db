"""Chooses among the 1-bit, int8 and packed-dot plans: as `vkq tune` found, or else by rule."""

import hashlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vkq.backends.cuda.bits import few_tiles, is_grouped, many_tiles, takes_bits
from vkq.backends.cuda.compiler import fingerprint
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.halves import HALF_DECODE_TOKENS, decode_half_tiles, half_tiles, takes_halves
from vkq.backends.cuda.one_token import is_worth_staging, one_token_tiles
from vkq.backends.cuda.problem import DECODE_TOKENS, MatmulProblem, Plan
from vkq.backends.cuda.signed import signed_tiles, takes_signed
from vkq.backends.cuda.small_batch import small_batch_tiles, takes_small_batch
from vkq.backends.cuda.tiles import decode_tiles, prefill_tiles
from vkq.dispatch.tuning import KernelConfig, Key, Tunable, TuningCache

_FEW_TOKENS = 64  # with more, a kernel that reads the weights again for every few cannot win
# The pairs of planes up to which a 1-bit kernel wins, by whether sums end with each group, and by
# the most tokens.
_MAX_PAIRS = {False: {8: 32, 16: 16, math.inf: 12}, True: {64: 4, math.inf: 2}}
_DEFAULTS: dict[str, Callable[[MatmulProblem, Gpu], Any]] = {
    "bits_few": few_tiles,
    "bits_many": many_tiles,
    "decode": decode_tiles,
    "decode_bits": one_token_tiles,
    "decode_half": decode_half_tiles,
    "decode_matrix": small_batch_tiles,
    "prefill": prefill_tiles,
    "prefill_half": half_tiles,
    "prefill_signed": signed_tiles,
}
_TUNABLE: dict[str, Tunable] = {
    "bits_few": {
        "tokens": (1, 2, 4, 8, 16, 32),
        "rows": (16, 32, 64),
        "slices": (2, 4, 8, 16),
        "depth": (1, 2, 4),
    },
    "bits_many": {
        "tokens": (16, 32, 64, 128, 256),
        "rows": (32, 64, 128, 256),
        "token_warps": (1, 2, 4, 8),
        "row_warps": (1, 2, 4),
        "depth": (2, 4, 8, 16),
        "ahead": (1, 2, 3, 4),
        "warpgroups": (0, 1),
    },
    "decode": {"tiles": range(1, 17), "slices": range(1, 17), "depth": range(1, 33)},
    "decode_bits": {},
    "decode_half": {"tiles": range(1, 9), "slices": range(1, 17)},
    "decode_matrix": {"tiles": range(1, 17), "slices": range(1, 17), "depth": range(1, 9)},
    "prefill": {"tokens": (32, 64, 128), "tiles": (1, 2, 4, 8), "slices": (1, 2, 4, 8)},
    "prefill_half": {"tokens": (64, 128), "tiles": (4, 8), "slices": (1, 2), "depth": (3, 6)},
    "prefill_signed": {"tokens": (64, 128), "slices": (1, 2)},
}


class TunedPlans(TuningCache):
    def __init__(self, device: Gpu) -> None:
        identity = hashlib.sha256(device.identity.encode()).hexdigest()[:16]
        super().__init__(f"cuda-{identity}", fingerprint(), _TUNABLE.__getitem__)

    def choose(self, problem: MatmulProblem, device: Gpu) -> Plan:
        plan = plan_of(self.config(problem, device), problem, device)
        assert plan is not None
        return plan

    def config(self, problem: MatmulProblem, device: Gpu) -> KernelConfig:
        """The nearest entry of the matmul's kind and batch that can run, or else the default."""
        found = self.nearest(key_of(problem), lambda config, _: plan_of(config, problem, device))
        return found or default_configs(problem, device)[0]

    def remember(self, problem: MatmulProblem, config: KernelConfig) -> None:
        self.store(key_of(problem), config)


def default_configs(problem: MatmulProblem, device: Gpu) -> list[KernelConfig]:
    """A config for each kernel that can run the matmul. The first is likely to be the fastest."""
    plans = {name: _DEFAULTS[name](problem, device) for name in _kernels(problem, device)}
    # Later GPUs compile the 1-bit instruction to four times the code, so they seem to emulate it.
    may_use_bits = device.architecture <= 90 and "prefill_signed" not in plans
    first = _likely_fastest(problem) if may_use_bits else None
    return [
        KernelConfig.of(
            name, **{setting: getattr(plans[name], setting) for setting in _TUNABLE[name]}
        )
        for name in sorted(plans, key=lambda name: name != first)
        if plans[name]
    ]


def plan_of(config: KernelConfig, problem: MatmulProblem, device: Gpu) -> Plan | None:
    """The config's plan, or None if it cannot run this matmul on this device."""
    if config.pipeline not in _kernels(problem, device):
        return None
    default = _DEFAULTS[config.pipeline](problem, device)
    plan = default and replace(default, **dict(config.settings))
    return plan if plan == default or plan.fits(problem, device) else None


def neighbours(config: KernelConfig, problem: MatmulProblem, device: Gpu) -> list[KernelConfig]:
    """The configs that can run, with one or two of this one's settings halved or doubled."""
    settings, tunable = dict(config.settings), _TUNABLE[config.pipeline]
    moves = [
        {name: moved}
        for name, value in settings.items()
        for moved in (value // 2, 2 * value or 1)
        if moved != value and moved in tunable[name]
    ]
    pairs = itertools.combinations_with_replacement(moves, 2)
    near = dict.fromkeys(KernelConfig.of(config.pipeline, **settings | a | b) for a, b in pairs)
    return [other for other in near if plan_of(other, problem, device)]


def key_of(problem: MatmulProblem) -> Key:
    form, own = problem.format, problem.input_constants
    group = "rows" if form.row_scale else form.group
    planes = "floats" if problem.has_floats else problem.grid.planes
    kind = (
        f"mode {form.mode}/{form.max_planes}/{form.high_bits}, group {group}, activations {planes}"
    )
    kind += " by token" * problem.has_token_scale + ", some wide" * bool(own["WIDE_BLOCKS"])
    kind += f", table of {form.code_planes} planes" * bool(form.code_planes)
    kind += ", fine activations" * bool(own["ACT_GROUP"])
    kind += f", {problem.tokens} tokens"  # tiles that suit one batch waste work on another
    return kind, (problem.rows, form.columns, problem.tokens)


def _kernels(problem: MatmulProblem, device: Gpu) -> list[str]:
    """The kernels that are worth trying. The first is the default."""
    # Its gain comes from sharing processors with other matmuls, which timing it alone cannot show.
    if device.architecture == 90 and is_worth_staging(problem, device):
        return ["decode_bits"]
    few, bits = problem.tokens <= _FEW_TOKENS, takes_bits(problem)
    usable = {
        "prefill_half": not few and takes_halves(problem) and device.architecture == 90,
        "prefill_signed": not few and takes_signed(problem) and device.architecture == 90,
        "decode_matrix": takes_small_batch(problem),
        "decode_half": takes_halves(problem)
        and DECODE_TOKENS < problem.tokens <= HALF_DECODE_TOKENS,
        "prefill": not problem.has_floats and problem.tokens > DECODE_TOKENS,
        "decode": problem.has_floats or few,
        "bits_many": bits and problem.tokens > DECODE_TOKENS,
        "bits_few": bits and few,
    }
    return [name for name in usable if usable[name]]


def _likely_fastest(problem: MatmulProblem) -> str | None:
    """Another kernel than the default, where it wins on Hopper.

    A 1-bit kernel's time grows with the pairs of planes.
    """
    tokens, grouped = problem.tokens, is_grouped(problem)
    most_pairs = next(pairs for most, pairs in _MAX_PAIRS[grouped].items() if tokens <= most)
    if not takes_bits(problem) or problem.format.max_planes * problem.grid.planes > most_pairs:
        return "decode" if tokens == 2 and problem.format.stored_planes < 4 else None
    # The packed-dot kernel rounds one token itself, which saves a launch.
    if tokens == 1 and (grouped or problem.rows * problem.format.columns < 1 << 25):
        return None
    return "bits_few" if tokens <= 16 else "bits_many"
