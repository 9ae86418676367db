"""`--trace`: a model's steps, run again with a timestamp after each wave."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vkq.backends import choose_backend
from vkq.errors import InputError
from vkq.tools.profile import can_profile

if TYPE_CHECKING:
    from vkq.backends.base import Backend

trace_option = click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write waves and dispatches to this file, for Perfetto (Vulkan).",
)


def prefer_vulkan(settings: dict[str, Any]) -> None:
    """Keeps `--backend auto` from CUDA, which has no timestamps for waves."""
    if settings["backend"] == "auto" and settings["profile"] is None:
        settings["backend"] = choose_backend(settings["device"], cuda_first=False)


def check_tracing(path: Path | None, backend: "Backend") -> None:
    if path:
        from vkq.tools.profile.trace import check_trace

        check_trace(path)
        require_timestamps("--trace", backend)


def require_timestamps(option: str, backend: "Backend") -> None:
    if not can_profile(backend):
        raise InputError(f"{option} needs device timestamps: add --backend vulkan")
