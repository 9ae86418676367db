"""`--trace`: a model's steps, run again with a timestamp after each wave."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from vkq.errors import InputError

if TYPE_CHECKING:
    from vkq.backends.base import Backend
    from vkq.engine import Engine
    from vkq.tools.profile.breakdown import Timed

trace_option = click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write waves and dispatches to this file, for Perfetto (Vulkan).",
)


def check_tracing(path: Path | None, backend: "Backend") -> None:
    if path:
        from vkq.tools.profile.trace import check_trace

        check_trace(path)
        if backend.name != "vulkan":
            raise InputError("--trace needs device timestamps: add --backend vulkan")


def time_steps(engine: "Engine", prompt: int, position: int | None) -> "dict[str, list[Timed]]":
    """The prefill of so many tokens, if any, and the decode of one token at `position`."""
    from vkq.tools.profile.breakdown import time_decode, time_prefill

    timed = {"prefill": time_prefill(engine, prompt)} if prompt else {}
    return timed if position is None else timed | {"decode": time_decode(engine, position)}


def write_steps(path: Path, backend: "Backend", timed: "dict[str, list[Timed]]") -> None:
    from vkq.tools.profile.trace import write_trace

    runs = {phase: [(one.wave, one.seconds) for one in waves] for phase, waves in timed.items()}
    write_trace(path, backend.device, runs)
