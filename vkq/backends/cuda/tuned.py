"""Chooses among the 1-bit, int8 and packed-dot plans: by `vkq tune`'s winners, or else by rule."""

import hashlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vkq.backends.cuda.bits import few_tiles, is_grouped, many_tiles, takes_bits
from vkq.backends.cuda.compiler import fingerprint
from vkq.backends.cuda.gpu import Device
from vkq.backends.cuda.problem import DECODE_TOKENS, Plan, Product
from vkq.backends.cuda.tiles import decode_tiles, prefill_tiles
from vkq.backends.spirv.tiles import Choice
from vkq.backends.spirv.tuned import Key, Tunable, Winners

_FEW_TOKENS = 64  # with more, a kernel that reads the weights again for every few cannot win
# The pairs of planes up to which a 1-bit kernel wins, by whether sums end with each group, and by
# the most tokens.
_MOST_PAIRS = {False: {8: 32, 16: 16, math.inf: 12}, True: {8: 8, 64: 4, math.inf: 2}}
_DEFAULTS: dict[str, Callable[[Product, Device], Any]] = {
    "bits_few": few_tiles,
    "bits_many": many_tiles,
    "decode": decode_tiles,
    "prefill": prefill_tiles,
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
    "decode": {"tiles": range(1, 9), "slices": range(4, 17), "depth": range(1, 33)},
    "prefill": {"tokens": (32, 64, 128), "tiles": (1, 2, 4, 8), "slices": (1, 2, 4, 8)},
}


class TunedPlans(Winners):
    def __init__(self, device: Device) -> None:
        identity = hashlib.sha256(device.identity.encode()).hexdigest()[:16]
        super().__init__(f"cuda-{identity}", fingerprint(), _TUNABLE.__getitem__)

    def choose(self, product: Product, device: Device) -> Plan:
        plan = plan_of(self.choice(product, device), product, device)
        assert plan is not None
        return plan

    def choice(self, product: Product, device: Device) -> Choice:
        """The nearest entry of the product's kind and batch that can run, or else the default."""
        found = self.nearest(key_of(product), lambda choice, _: plan_of(choice, product, device))
        return found or default_choices(product, device)[0]

    def remember(self, product: Product, choice: Choice) -> None:
        self.store(key_of(product), choice)


def default_choices(product: Product, device: Device) -> list[Choice]:
    """One for each kernel that can run the product. The first is likely to be the fastest."""
    plans = {name: _DEFAULTS[name](product, device) for name in _kernels(product)}
    # Later GPUs compile the 1-bit instruction to four times the code, so they seem to emulate it.
    first = _likely_fastest(product) if device.architecture <= 90 else None
    return [
        Choice.of(name, **{setting: getattr(plans[name], setting) for setting in _TUNABLE[name]})
        for name in sorted(plans, key=lambda name: name != first)
        if plans[name]
    ]


def plan_of(choice: Choice, product: Product, device: Device) -> Plan | None:
    """None if the choice cannot run this product on this device."""
    if choice.pipeline not in _kernels(product):
        return None
    default = _DEFAULTS[choice.pipeline](product, device)
    plan = default and replace(default, **dict(choice.settings))
    return plan if plan == default or plan.fits(product, device) else None


def neighbours(choice: Choice, product: Product, device: Device) -> list[Choice]:
    """Those that can run, with one or two settings halved or doubled."""
    settings, tunable = dict(choice.settings), _TUNABLE[choice.pipeline]
    moves = [
        {name: moved}
        for name, value in settings.items()
        for moved in (value // 2, 2 * value or 1)
        if moved != value and moved in tunable[name]
    ]
    pairs = itertools.combinations_with_replacement(moves, 2)
    near = dict.fromkeys(Choice.of(choice.pipeline, **settings | a | b) for a, b in pairs)
    return [other for other in near if plan_of(other, product, device)]


def key_of(product: Product) -> Key:
    form, own = product.format, product.input_constants
    group = "rows" if form.row_scale else form.group
    planes = "floats" if product.has_floats else product.grid.planes
    kind = (
        f"mode {form.mode}/{form.max_planes}/{form.high_bits}, group {group}, activations {planes}"
    )
    kind += " by token" * product.has_token_scale + ", some wide" * bool(own["WIDE_BLOCKS"])
    kind += f", {product.tokens} tokens"  # tiles that suit one batch waste work on another
    return kind, (product.rows, form.columns, product.tokens)


def _kernels(product: Product) -> list[str]:
    """Those that are worth trying. The first can run any product."""
    few, bits = product.tokens <= _FEW_TOKENS, takes_bits(product)
    usable = {
        "prefill": not product.has_floats and product.tokens > DECODE_TOKENS,
        "decode": product.has_floats or few,
        "bits_many": bits and product.tokens > DECODE_TOKENS,
        "bits_few": bits and few,
    }
    return [name for name in usable if usable[name]]


def _likely_fastest(product: Product) -> str | None:
    """A 1-bit kernel, where it wins on an H100. Its time grows with the pairs of planes."""
    tokens, grouped = product.tokens, is_grouped(product)
    most_pairs = next(pairs for most, pairs in _MOST_PAIRS[grouped].items() if tokens <= most)
    if not takes_bits(product) or product.format.max_planes * product.grid.planes > most_pairs:
        return None
    # The packed-dot kernel rounds one token itself, which saves a launch.
    if tokens == 1 and (grouped or product.rows * product.format.columns < 1 << 25):
        return None
    return "bits_few" if tokens <= 16 else "bits_many"
