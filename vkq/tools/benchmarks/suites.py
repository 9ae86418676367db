"""Sets of matmuls that answer one question, each with the times to set it against."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vkq.tools.random_weights import MIXED, Recipe

_SPARSITIES = (0.5, 0.75, 0.875)


@dataclass(frozen=True)
class Case:
    name: str
    mode: str  # as `Recipe.named` takes it
    act_bits: int
    act_sparsity: float | None = None
    # For each ratio to report, the cases whose times are summed to divide by, with their shares.
    against: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


def sq_suite() -> list[Case]:
    """SQ-format beside the two uniform formats that its paper compares it with."""
    against = {name: {name: 1.0} for name in ("W8A8", "W4A8")}
    return [
        Case("W8A8", "bipolar8", 8, None, against),
        Case("W4A8", "bipolar4", 8, None, against),
        *(Case(f"sq:{share}", f"sq:{share}", 8, None, against) for share in _SPARSITIES),
        Case("W4A4", "bipolar4", 4, None, against),
        Case("W4A-sq:0.75", "bipolar4", 4, 0.75, against),
    ]


def mixed_suite(act_bits: int) -> list[Case]:
    """Each mixed matrix beside uniform ones of its modes, in its shares: so, of the same bytes."""
    mixed: list[Case] = []
    uniform: dict[str, Case] = {}
    for name in MIXED, "calibrated:2", "calibrated:3", "calibrated:4":
        recipe = Recipe.named(name)
        shares = recipe.shares or [1 / len(recipe.modes)] * len(recipe.modes)
        parts = {mode.name: share for mode, share in zip(recipe.modes, shares, strict=True)}
        mixed.append(Case(name, name, act_bits, None, {"uniform": parts}))
        uniform |= {mode: Case(mode, mode, act_bits) for mode in parts}
    return [*uniform.values(), *mixed]


def time_ratios(case: Case, times: Mapping[str, float]) -> dict[str, float]:
    """The case's time over that of each of its baselines. `times` is by the cases' names."""
    return {
        label: times[case.name] / sum(share * times[name] for name, share in parts.items())
        for label, parts in case.against.items()
    }
