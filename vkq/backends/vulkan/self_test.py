"""Trusts a driver only as far as its kernels give right results, and remembers how far that is."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import Pipeline, modules_digest
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.fallback import DISPATCH_BASE, after_failure
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.errors import DeviceLostError, KernelError
from vkq.files import atomic_write, cache_dir

_VERSION = 6  # raise it when the probes change

Failure = tuple[str, str]  # a kernel, and what is wrong with it


@dataclass(frozen=True)
class Outcome:
    probe: str
    kernels: tuple[str, ...]  # that it recorded
    failure: Failure | None
    suspects: tuple[str, ...] = ()  # if only some models need the kernels that may be at fault


@dataclass(frozen=True)
class Verdict:
    capabilities: Capabilities
    note: str | None = None  # what was given up, and why
    broken: dict[str, str] = field(default_factory=dict)  # kernels not to run, and their faults


def trusted(physical: PhysicalDevice) -> Verdict:
    """The verdict on this device, which is tested if there is none yet."""
    if os.environ.get("VKQ_SELF_TEST") == "0":
        return Verdict(physical.capabilities)
    return remembered(physical) or examine(physical)


def remembered(physical: PhysicalDevice) -> Verdict | None:
    """The stored verdict on this device, if any. A damaged file counts as absent."""
    try:
        stored = json.loads(result_path(physical).read_bytes())
        failures = [(kernel, fault) for kernel, fault in stored["failures"]]
        return _verdict(physical, failures, dict(stored["broken"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def examine(physical: PhysicalDevice) -> Verdict:
    """Gives up one thing after another until every probe passes."""
    failures: list[Failure] = []
    broken: dict[str, str] = {}
    verdict, path = _verdict(physical, failures, broken), result_path(physical)
    while (last := run_probes(physical, verdict.capabilities, broken)[-1]).failure:
        kernel, fault = last.failure
        if last.suspects:
            broken |= dict.fromkeys(last.suspects, fault)
        elif after_failure(verdict.capabilities, kernel):
            failures.append(last.failure)
        else:
            with suppress(OSError):
                path.unlink()
            raise KernelError(kernel, physical.description, fault)
        verdict = _verdict(physical, failures, broken)
    with suppress(OSError), atomic_write(path) as file:  # else it runs again next time
        file.write(json.dumps({"failures": failures, "broken": broken}).encode())
    return verdict


def run_probes(
    physical: PhysicalDevice, caps: Capabilities, broken: Mapping[str, str] | None = None
) -> list[Outcome]:
    """Runs the probes, up to the first that fails. Those that need a broken kernel are left out."""
    from vkq.backends.vulkan.probes import OP_PROBES, probes

    outcomes: list[Outcome] = []
    with closing(VulkanBackend(physical, caps)) as backend, closing(probes(backend)) as each:
        kernels = backend.kernels
        kernels.distrust(broken or {})
        for name, is_right in each:
            kernels.asked_for.clear()
            kernels.may_fall_back = name in OP_PROBES
            blamed = DISPATCH_BASE if name == DISPATCH_BASE else None
            try:
                fault = None if is_right() else "gives wrong results"
            except KernelError as error:
                if error.kernel in kernels.broken:
                    continue
                blamed, fault = blamed or error.kernel, error.fault
            except DeviceLostError:
                if not kernels.asked_for:
                    raise
                fault = "loses the device"
            used = list(kernels.asked_for)
            names = tuple(one.name for one in used)
            if not fault:
                outcomes.append(Outcome(name, names, None))
                continue
            proven = {kernel for outcome in outcomes for kernel in outcome.kernels}
            new = [one for one in used if one.name not in proven and name in OP_PROBES]
            suspects = tuple(one.name for one in [one for one in new if one.features] or new)
            failure = blamed or _likeliest(new or used), fault
            return [*outcomes, Outcome(name, names, failure, suspects)]
    return outcomes


def _likeliest(used: list[Pipeline]) -> str:
    """The kernel that asks most of the driver; of equals, the last."""
    return max(reversed(used), key=lambda one: len(one.features)).name


def _verdict(physical: PhysicalDevice, failures: list[Failure], broken: dict[str, str]) -> Verdict:
    caps, lost = physical.capabilities, []
    for kernel, _ in failures:
        if (lesser := after_failure(caps, kernel)) is None:
            raise ValueError(kernel)
        caps = lesser[0]
        lost.append(lesser[1])
    if not failures and not broken:
        return Verdict(caps)
    faults = " and ".join(f"{kernel} {fault}" for kernel, fault in [*failures, *broken.items()])
    return Verdict(
        caps,
        f"{faults} on {physical.description}, so vkq does without "
        f"{' and '.join([*lost, *broken])}. `vkq devices --check` tests again",
        broken,
    )


def result_path(physical: PhysicalDevice) -> Path:
    caps = replace(physical.capabilities, features=frozenset())
    facts = _VERSION, modules_digest(), sorted(physical.capabilities.features), caps
    digest = hashlib.sha256(repr((facts, physical.driver, physical.queue_family)).encode())
    return cache_dir() / "checked" / f"{physical.identity}-{digest.hexdigest()[:16]}.json"
