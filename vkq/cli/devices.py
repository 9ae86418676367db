"""`vkq devices`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from vkq.backends import check_choice, check_device, is_named, list_devices
from vkq.cli import options
from vkq.cli.terminal import print_json
from vkq.errors import DeviceError, InputError

if TYPE_CHECKING:
    from vkq.backends.base import DeviceInfo

_PASSED = "passed"


@click.command()
@click.option("--check", is_flag=True, help="Test and time each device, and print a report.")
@options.device_option
@options.profile_option
@options.json_option
def devices(check: bool, device: int | str | None, profile: str | None, as_json: bool) -> None:
    """List backends and devices, with their kernel tiers."""
    check_choice("auto", device, profile)
    if profile is not None and not check:
        raise InputError("--profile says how to test a device here: add --check")
    found = [info for info in list_devices() if is_named(info, device)]
    if not found:
        raise DeviceError(f"no device matches {device!r}: `vkq devices` lists them")
    system, results = _system() if check else None, []
    if system and not as_json:
        click.echo(system + f", profile {profile}" * bool(profile))
    for info in found:
        if not as_json:  # before the test, which a bad driver may not survive
            click.echo("\n    ".join([_heading(info), *info.notes]))
        lines: list[str] = []
        result = None
        if check and info.usable:
            lines, fault = check_device(info, profile)
            if info.backend == "vulkan" and not fault:
                from vkq.tools.profile.bandwidth import bandwidth_report

                lines += bandwidth_report(info.index, profile)
            result = f"failed: {fault}" if fault else _PASSED
            for line in [] if as_json else [*lines, f"self-test {result}"]:
                click.echo(f"    {line}")
        results.append({**asdict(info), "check": result, "report": lines})
    if as_json:
        print_json({"system": system, "profile": profile, "devices": results})
    if any(result["check"] not in (None, _PASSED) for result in results):
        raise DeviceError("a device failed the self-test: update its driver, or use another")


def _heading(info: "DeviceInfo") -> str:
    if not info.name:
        return f"{info.backend}: unavailable"
    facts = ["GPU" if info.is_gpu else "no GPU"]
    if not info.usable:
        facts.append("unavailable")
    if info.tiers:
        facts.append(f"tiers: {', '.join(info.tiers)}")
    return f"{info.backend} {info.index}: {info.name} ({'; '.join(facts)})"


def _system() -> str:
    import platform
    from importlib.metadata import distributions

    def version(name: str) -> str:  # a checkout may never have been installed
        return next((found.version for found in distributions(name=name)), "(not installed)")

    versions = ", ".join(f"{name} {version(name)}" for name in ("vkq", "numpy", "vulkan"))
    return f"{versions}, Python {platform.python_version()}, {platform.platform()}"
