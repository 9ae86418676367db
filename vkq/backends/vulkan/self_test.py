"""Trusts a driver only as far as its kernels give right results, and remembers how far that is."""

import hashlib
import json
import logging
import os
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import Pipeline, modules_digest
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.fallback import DISPATCH_BASE, after_failure
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.errors import DeviceLostError, KernelError
from vkq.files import atomic_write, cache_dir

_VERSION = 4  # raise it when the probes change

_log = logging.getLogger(__name__)

Failure = tuple[str, str]  # a kernel, and what is wrong with it


@dataclass(frozen=True)
class Outcome:
    probe: str
    kernels: tuple[str, ...]  # that it recorded
    failure: Failure | None


@dataclass(frozen=True)
class Verdict:
    capabilities: Capabilities
    note: str | None  # what was given up, and why


def trusted(physical: PhysicalDevice) -> Capabilities:
    """The device's capabilities, less those that fail the self-test."""
    if os.environ.get("VKQ_SELF_TEST") == "0":
        return physical.capabilities
    verdict = remembered(physical) or examine(physical)
    if verdict.note:
        _log.warning("%s", verdict.note)
    return verdict.capabilities


def remembered(physical: PhysicalDevice) -> Verdict | None:
    """The stored verdict on this device, if any. A damaged file counts as absent."""
    try:
        failures = json.loads(_path(physical).read_bytes())["failures"]
        return _verdict(physical, [(kernel, fault) for kernel, fault in failures])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def examine(physical: PhysicalDevice) -> Verdict:
    """Gives up one thing after another until every probe passes."""
    failures: list[Failure] = []
    verdict = _verdict(physical, failures)
    while failure := run_probes(physical, verdict.capabilities)[-1].failure:
        if after_failure(verdict.capabilities, failure[0]) is None:
            with suppress(OSError):
                _path(physical).unlink()
            raise KernelError(failure[0], physical.description, failure[1])
        failures.append(failure)
        verdict = _verdict(physical, failures)
    with suppress(OSError), atomic_write(_path(physical)) as file:  # else it runs again next time
        file.write(json.dumps({"failures": failures}).encode())
    return verdict


def run_probes(physical: PhysicalDevice, caps: Capabilities) -> list[Outcome]:
    """Runs the probes, up to the first that fails."""
    from vkq.backends.vulkan.probes import probes

    outcomes = []
    with closing(VulkanBackend(physical, caps)) as backend, closing(probes(backend)) as each:
        backend.kernels.may_fall_back = False
        for name, is_right in each:
            backend.kernels.asked_for.clear()
            blamed = DISPATCH_BASE if name == DISPATCH_BASE else None
            try:
                fault = None if is_right() else "gives wrong results"
            except KernelError as error:
                blamed, fault = blamed or error.kernel, error.fault
            except DeviceLostError:
                if not backend.kernels.asked_for:
                    raise
                fault = "loses the device"
            used = list(backend.kernels.asked_for)
            failure = (blamed or _likeliest(used), fault) if fault else None
            outcomes.append(Outcome(name, tuple(one.name for one in used), failure))
            if failure:
                break
    return outcomes


def _likeliest(used: list[Pipeline]) -> str:
    """The kernel that asks most of the driver; of equals, the last."""
    return max(reversed(used), key=lambda one: len(one.features)).name


def _verdict(physical: PhysicalDevice, failures: list[Failure]) -> Verdict:
    caps, lost = physical.capabilities, []
    for kernel, _ in failures:
        if (lesser := after_failure(caps, kernel)) is None:
            raise ValueError(kernel)
        caps = lesser[0]
        lost.append(lesser[1])
    if not failures:
        return Verdict(caps, None)
    faults = " and ".join(f"{kernel} {fault}" for kernel, fault in failures)
    return Verdict(
        caps,
        f"{faults} on {physical.description}, so vkq does without {' and '.join(lost)}. "
        "`vkq devices --check` tests again",
    )


def _path(physical: PhysicalDevice) -> Path:
    caps = replace(physical.capabilities, features=frozenset())
    facts = _VERSION, modules_digest(), sorted(physical.capabilities.features), caps
    digest = hashlib.sha256(repr((facts, physical.driver)).encode()).hexdigest()
    return cache_dir() / "checked" / f"{physical.identity}-{digest[:16]}.json"
