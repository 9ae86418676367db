"""`vkq serve`."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vkq.cli import options
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import note
from vkq.errors import InputError
from vkq.extras import install_command

if TYPE_CHECKING:
    from vkq.server import Settings
    from vkq.server.server import BaseServer

_EXTRA = ("starlette", "uvicorn", "prometheus_client", "pydantic")


def _origins(context: object, option: object, values: tuple[str, ...]) -> tuple[str, ...]:
    """The origins, spelled as a browser sends them, or they would never match."""
    origins = tuple(value.rstrip("/").lower() for value in values)
    for origin in origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin, such as http://localhost:3000")
    return origins


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in.")
@click.option("--port", default=8080, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--api-key", envvar="VKQ_API_KEY", show_envvar=True, help="Clients must send this.")
@click.option("--parallel", default=4, help="Requests in a batch, each with its own --context.")
@click.option("--max-queue", default=64, type=click.IntRange(0), help="Requests that may wait.")
@click.option("--max-body", default=2 << 20, type=click.IntRange(1), help="Bytes in a request.")
@click.option(
    "--cors-origin",
    multiple=True,
    callback=_origins,
    help="Let this origin's pages call. Repeatable.",
)
@click.option(
    "--drain-seconds", default=60, type=click.IntRange(0), help="To finish in after SIGTERM."
)
@click.option("--replicas", type=click.IntRange(1), help="Run on Ray Serve, one model to a GPU.")
@click.option("--ray-address", help="The Ray to run replicas on.  [default: a new local one]")
@options.think_option
@options.penalty_options
@options.draft_option
@options.model_options
@options.device_options
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    max_body: int,
    cors_origin: tuple[str, ...],
    drain_seconds: int,
    replicas: int | None,
    ray_address: str | None,
    think: bool | None,
    **loading: Any,
) -> None:
    """Serve MODEL over OpenAI's and Anthropic's HTTP APIs.

    SIGTERM lets the requests in hand finish. Ctrl-C stops at once.
    """
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise InputError(f"serving needs {', '.join(missing)}: {install_command('serve')}")
    from vkq.engine.checks import PENALTIES
    from vkq.server import Settings, listen
    from vkq.server.listening import is_exposed, url

    limits = max_queue, max_body, drain_seconds
    penalties = {name: loading.pop(name) for name in PENALTIES}
    settings = Settings(
        _name(model), api_key, cors_origin, *limits, think=think, penalties=penalties
    )
    with listen(host, port) as listener:
        if api_key is None and is_exposed(listener):
            note(f"Warning: anyone who can reach {url(listener)} can use it: add --api-key")
        if replicas or ray_address:
            started = _replicated(model, settings, loading, replicas or 1, ray_address)
        else:
            started = _alone(model, settings, loading)
        with started as server:
            previous = signal.signal(signal.SIGTERM, lambda *_: server.drain())
            try:
                note(f"Serving {settings.name} at {url(listener)}/v1")
                server.run(listener)
            finally:
                signal.signal(signal.SIGTERM, previous)


@contextmanager
def _alone(model: str, settings: "Settings", loading: dict[str, Any]) -> Iterator["BaseServer"]:
    from vkq.server import Server

    with open_loader(model, **loading) as loader:
        tokenizer = loader.tokenizer
        if not tokenizer.has_chat_template:
            note("This model has no chat template, so it answers only /v1/completions")
        engine = start(loader)
        if engine.scheduler.width < loading["parallel"]:
            note(f"This device's buffers hold a batch of {engine.scheduler.width}, not more")
        yield Server(engine, tokenizer, settings)


@contextmanager
def _replicated(
    model: str, settings: "Settings", loading: dict[str, Any], replicas: int, address: str | None
) -> Iterator["BaseServer"]:
    from vkq.api.options import DRAFT_KINDS, Options
    from vkq.models import open_checkpoint
    from vkq.server.replicas.cluster import deployed
    from vkq.server.replicas.router import Router

    chosen = Options(**loading)
    if chosen.device is not None:
        raise InputError("Ray gives each replica its GPU: drop --device")
    if find_spec("ray") is None:
        raise InputError(f"replicas need Ray: {install_command('ray')}")
    if address is None:
        if chosen.draft not in DRAFT_KINDS:
            open_checkpoint(chosen.draft)
        open_checkpoint(model)  # downloads it once, and finds a wrong name before Ray starts
    if os.path.exists(model):  # noqa: PTH110 (a name may be too long for Path.exists)
        model = str(Path(model).absolute())
    if chosen.draft not in DRAFT_KINDS and os.path.exists(chosen.draft):  # noqa: PTH110
        chosen = replace(chosen, draft=Path(chosen.draft).absolute())
    note(f"Starting on {address or 'a local Ray'}, with --replicas {replicas}")
    with deployed(model, chosen, settings, replicas, address) as deployment:
        yield Router(deployment, settings)


def _name(model: str) -> str:
    """The model's name without its folder: clients need not know where the files are."""
    try:
        return Path(model).absolute().name if Path(model).exists() else model
    except OSError:  # the loader says what is wrong with it
        return model
