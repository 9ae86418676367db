"""Lets the clock make the few choices that a driver's claims cannot: each meets the best so far."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vkq.backends.vulkan.choices import Choices, offered
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.backends.vulkan.tolerance import is_close
from vkq.backends.vulkan.trial import Case, Trial, cases_for
from vkq.errors import DeviceError

_ORDER = "matrix_units", "subgroup", "product", "queue_family"  # what may matter most comes first
_ROUNDS, _WINS_NEEDED = 5, 2
_LEAST_GAIN, _MOST_LOSS = 1.1, 1.03
_WARM_SECONDS = 0.05  # for the GPU's clock to rise

Apply = Callable[[Choices], PhysicalDevice]


@dataclass(frozen=True)
class Timing:
    choices: Choices
    lines: tuple[str, ...] = ()  # for the report


def is_clearly_faster(challenger: np.ndarray, holder: np.ndarray) -> bool:
    """Whether decode or prefill gains a tenth, and no case loses. The seconds are [round, case].

    Other work on the GPU can only add time. So the challenger's usual time must beat the holder's
    best, and noise counts against a change.
    """
    best = holder.min(0)
    gains = _by_stage(best / np.median(challenger, 0))
    return bool(gains.max() >= _LEAST_GAIN and (challenger.min(0) <= _MOST_LOSS * best).all())


def time_choices(
    physical: PhysicalDevice, apply: Apply, start: Choices, fixed: Collection[str], seconds: float
) -> Timing:
    """Tries one change after another, while the next is likely to end within `seconds`.

    `apply` gives the device as a set of choices would have it. The `fixed` fields are not tried.
    """
    began, best, lines = time.perf_counter(), start, []
    deadline, changes = began + seconds, list(_changes(physical, apply, start, fixed))
    if not changes:
        return Timing(best)
    cases = cases_for(physical)
    with ExitStack() as holding:
        holder = holding.enter_context(closing(Trial(apply(best), cases)))
        cost = time.perf_counter() - began  # of a trial, which is mostly compiling
        for name, value in changes:
            label, now = f"{name.replace('_', ' ')} {str(value).lower()}", time.perf_counter()
            if now + cost > deadline:
                lines.append(f"{label}: not timed, for lack of time")
                continue
            choices = replace(best, **{name: value})
            with ExitStack() as challenging:
                try:
                    challenger = challenging.enter_context(closing(Trial(apply(choices), cases)))
                    has_won, outcome = _compare(challenger, holder, cases, deadline)
                except DeviceError as error:
                    has_won, outcome = False, f"failed ({error})"
                if has_won:
                    holding.close()
                    holding.push(challenging.pop_all())
                    best, holder = choices, challenger
            lines.append(f"{label}: {outcome}")
            cost = time.perf_counter() - now
    return Timing(best, (*lines, f"that took {time.perf_counter() - began:.1f} s"))


def _changes(
    physical: PhysicalDevice, apply: Apply, start: Choices, fixed: Collection[str]
) -> Iterator[tuple[str, Any]]:
    values, now = offered(physical), apply(start)
    for name in _ORDER:
        for value in () if name in fixed else values[name]:
            if apply(replace(start, **{name: value})) != now:
                yield name, value


def _compare(
    challenger: Trial, holder: Trial, cases: list[Case], deadline: float
) -> tuple[bool, str]:
    """Whether the challenger wins, and a line that says by how much. They alternate."""
    if not all(map(is_close, challenger.results, holder.results)):
        return False, "gives wrong results"

    warm = time.perf_counter() + _WARM_SECONDS
    while time.perf_counter() < warm:
        _round((challenger, holder), cases)
    for _ in range(_WINS_NEEDED):
        own, other = seconds = np.empty((2, _ROUNDS, len(cases)))
        for index in range(_ROUNDS):
            if time.perf_counter() > deadline:
                return False, "not timed, for lack of time"
            order = slice(None, None, -1 if index % 2 else 1)  # so that neither always goes first
            seconds[order, index] = _round([challenger, holder][order], cases)
        if not (has_won := is_clearly_faster(own, other)):
            break
    decode, prefill = _by_stage(other.min(0) / own.min(0))
    speeds = f"decode {decode:.2f} and prefill {prefill:.2f} times as fast"
    return has_won, f"{speeds}, {'chosen' if has_won else 'not chosen'}"


def _round(trials: Sequence[Trial], cases: list[Case]) -> np.ndarray:
    return np.array([[one.seconds(case) for one in trials] for case in range(len(cases))]).T


def _by_stage(ratios: np.ndarray) -> np.ndarray:
    """The geometric means of decode's cases and of prefill's."""
    return np.exp(np.log(ratios).reshape(2, -1).mean(1))
