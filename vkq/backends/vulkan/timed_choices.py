"""Times a device's choices on first use, and keeps the winners beside the self-test's result."""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from vkq.backends.spirv.tuned import TunedConfigs
from vkq.backends.vulkan import self_test
from vkq.backends.vulkan.choices import Choices, as_used
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.backends.vulkan.timing import Timing, time_choices
from vkq.errors import DeviceError, InputError
from vkq.files import atomic_write, locked

FIRST_USE_SECONDS = 5.0
_PATIENCE_SECONDS = 60.0  # with another process that is timing the device
_UNTIMED = Timing(Choices())


def is_timed(physical: PhysicalDevice) -> bool:
    """A CPU's times say more about its other work than about the choices."""
    if setting := os.environ.get("VKQ_TIMING"):
        return setting != "0"
    return physical.capabilities.is_gpu and os.environ.get("VKQ_SELF_TEST") != "0"


def remembered(physical: PhysicalDevice) -> Timing | None:
    """The stored timing of this device, if it was finished. A damaged file counts as absent."""
    try:
        stored = json.loads(_path(physical).read_bytes())
        timing = Timing(Choices(**stored["choices"]), tuple(map(str, stored["lines"])))
        as_used(physical, None, timing.choices)  # which refuses what the device does not offer
    except (OSError, ValueError, KeyError, TypeError, InputError):
        return None
    return timing


def on_first_use(physical: PhysicalDevice) -> Timing:
    """The stored timing, or else a new one. Of several processes, one times and the others wait.

    Where nothing can be stored, nothing is timed: every run would pay for it.
    """
    if timing := remembered(physical):
        return timing
    path = _path(physical)
    with suppress(OSError), locked(path, _PATIENCE_SECONDS):
        if _marker(path).exists():
            return _store(path, Timing(Choices(), ("a run ended while it was timing the device",)))
        return remembered(physical) or _time(physical, FIRST_USE_SECONDS)
    return _UNTIMED


def afresh(physical: PhysicalDevice) -> Timing:
    """Times every choice, however long that takes, and replaces the stored timing."""
    try:
        with locked(_path(physical), _PATIENCE_SECONDS):
            return _time(physical, math.inf)
    except OSError as error:
        return Timing(Choices(), (f"not timed, as the result cannot be kept: {error}",))


def _time(physical: PhysicalDevice, seconds: float) -> Timing:
    path, start = _path(physical), Choices()
    fixed: tuple[str, ...] = ()
    if not TunedConfigs(physical.identity).is_empty:  # what `vkq tune` found depends on these two
        kept = (remembered(physical) or _UNTIMED).choices
        start = Choices(matrix_units=kept.matrix_units, subgroup=kept.subgroup)
        fixed = "matrix_units", "subgroup"
    # A choice may crash the driver, and the process with it. The next run finds this, and goes on.
    _marker(path).touch()
    try:
        timing = time_choices(physical, partial(as_used, physical, None), start, fixed, seconds)
        if timing.choices != start and (note := _self_test(physical, timing.choices)):
            timing = Timing(start, (*timing.lines, f"nothing is chosen, since {note}"))
    except DeviceError as error:
        timing = Timing(start, (f"not timed: {error}",))
    finally:
        _marker(path).unlink(missing_ok=True)
    return _store(path, timing)


def _self_test(physical: PhysicalDevice, choices: Choices) -> str | None:
    """What is wrong with these choices. An earlier verdict may be why the user is timing again."""
    if os.environ.get("VKQ_SELF_TEST") == "0":
        return None
    return self_test.examine(as_used(physical, None, choices)).note


def _store(path: Path, timing: Timing) -> Timing:
    with atomic_write(path) as file:
        file.write(json.dumps(asdict(timing)).encode())
    _marker(path).unlink(missing_ok=True)
    return timing


def _path(physical: PhysicalDevice) -> Path:
    return self_test.result_path(as_used(physical, None)).with_suffix(".timing.json")


def _marker(path: Path) -> Path:
    return path.with_suffix(".begun.json")
