"""`--trace`: a model's steps, run again with a timestamp after each wave."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from vkq.errors import InputError
from vkq.tools.profile import can_profile

if TYPE_CHECKING:
    from vkq.backends.base import Backend

trace_option = click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write waves and dispatches to this file, for Perfetto (Vulkan).",
)


def check_tracing(path: Path | None, backend: "Backend") -> None:
    if path:
        from vkq.tools.profile.trace import check_trace

        check_trace(path)
        require_timestamps("--trace", backend)


def require_timestamps(option: str, backend: "Backend") -> None:
    if not can_profile(backend):
        raise InputError(f"{option} needs device timestamps: add --backend vulkan")
