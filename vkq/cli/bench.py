"""`vkq bench`: the speed of a model, or of single matmuls."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vkq.cli.bench_ablation import ablation
from vkq.cli.bench_matmul import matmul
from vkq.cli.bench_models import random_graph, shape_option
from vkq.cli.bench_overlap import overlap
from vkq.cli.loading import open_loader, start
from vkq.cli.options import device_options, json_option, precision_options, step_options
from vkq.cli.tables import print_table
from vkq.cli.terminal import note, print_json
from vkq.cli.tracing import check_tracing, prefer_vulkan, require_timestamps, trace_option
from vkq.errors import ContextError, InputError

if TYPE_CHECKING:
    from vkq.backends.base import Backend
    from vkq.engine import Engine
    from vkq.tools.profile.breakdown import Part
    from vkq.tools.profile.ceilings import Ceilings


@click.group()
def bench() -> None:
    """Measure speed."""


for _command in (matmul, overlap, ablation):
    bench.add_command(_command)


@bench.command("model", short_help="Time prefill and decode.")
@click.argument("model", required=False)
@shape_option
@click.option(
    "--prompt",
    "-p",
    default=512,
    show_default=True,
    type=click.IntRange(0),
    help="Tokens of prefill; 0 skips it.",
)
@click.option(
    "--tokens",
    "-n",
    default=128,
    show_default=True,
    type=click.IntRange(0),
    help="Tokens of decode; 0 skips it.",
)
@click.option(
    "--depth",
    "-d",
    default=0,
    show_default=True,
    type=click.IntRange(0),
    help="Tokens in the cache before decode.",
)
@click.option(
    "--repeats",
    "-r",
    default=5,
    show_default=True,
    type=click.IntRange(1),
    help="Runs to take the median of.",
)
@click.option("--breakdown", is_flag=True, help="Also give the time of each kernel (Vulkan).")
@trace_option
@precision_options
@step_options
@device_options
@json_option
def bench_model(
    model: str | None,
    shape: str | None,
    prompt: int,
    tokens: int,
    depth: int,
    repeats: int,
    breakdown: bool,
    trace: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Tokens a second in prefill and in decode, with sampling, by the wall clock."""
    from vkq.tools.benchmarks.model import Workload

    if (model is None) == (shape is None):
        raise InputError("give either a MODEL or --shape")
    if prompt == tokens == 0:
        raise InputError("-p and -n are both 0, so there is nothing to measure")
    workload = Workload(prompt, tokens, depth)
    settings["context"] = workload.context
    if breakdown or trace:
        prefer_vulkan(settings)
    opened = _real_model(model, settings) if model else _random_model(str(shape), settings)
    with opened as (backend, engine, result):
        if breakdown:
            require_timestamps("--breakdown", backend)
        check_tracing(trace, backend)
        result |= {"backend": backend.name, "device": backend.device}
        result |= workload.measure(backend, engine, repeats)
        if not as_json:
            _print_speeds(result, prompt, tokens, depth)
        timed = workload.time_steps(engine) if breakdown or trace else {}
        if trace:
            from vkq.tools.profile.breakdown import write_steps

            write_steps(trace, backend.device, timed)
        if breakdown:
            ceilings, parts = workload.breakdown(backend, timed, result)
            result["ceilings"] = asdict(ceilings)
            result["breakdown"] = {phase: list(map(asdict, rows)) for phase, rows in parts.items()}
            if not as_json:
                _print_breakdown(ceilings, parts)
    if as_json:
        print_json(result)


_Opened = Iterator[tuple["Backend", "Engine", dict[str, Any]]]


@contextmanager
def _real_model(model: str, settings: dict[str, Any]) -> _Opened:
    with ExitStack() as stack:
        try:
            loader = stack.enter_context(open_loader(model, draft="none", **settings))
        except ContextError as error:
            raise InputError(
                f"this model holds {error.most} tokens: keep -p, and -d plus -n, below that"
            ) from None
        engine = start(loader)
        yield loader.backend, engine, {"bits_per_weight": loader.bits_per_weight}


@contextmanager
def _random_model(shape: str, settings: dict[str, Any]) -> _Opened:
    from vkq.api.options import Options
    from vkq.backends import open_backend
    from vkq.quantize import describe
    from vkq.quantize.options import QuantizeOptions
    from vkq.tools.random_weights import head_bits_per_weight

    # A random model takes modes that a real one does not, so `random_graph` checks those options.
    quantizing = {field.name for field in fields(QuantizeOptions)}
    options = Options(**{key: value for key, value in settings.items() if key not in quantizing})
    with closing(open_backend(options.backend, options.device, options.profile)) as backend:
        graph = random_graph(shape, settings, settings["context"])
        bits, modes = describe(graph)
        head_bits = head_bits_per_weight(graph)
        note(f"Backend: {backend.name} on {backend.device}")
        note(f"Random weights: {bits:.3f} bits each ({', '.join(modes)}), head {head_bits:.3f}")
        engine = options.open_engine(backend, graph, settings["context"])
        with closing(engine):
            yield backend, engine, {"bits_per_weight": bits, "head_bits_per_weight": head_bits}


def _print_speeds(result: dict[str, Any], prompt: int, tokens: int, depth: int) -> None:
    if prompt:
        click.echo(f"Prefill of {prompt}: {result['prefill_tokens_per_s']:,.1f} tokens/s")
    if tokens:
        after = f" after {depth}" if depth else ""
        click.echo(f"Decode of {tokens}{after}: {result['decode_tokens_per_s']:,.1f} tokens/s")
    if "device_bytes" in result:
        click.echo(f"Device memory: {result['device_bytes'] / 1e6:,.0f} MB")


def _print_breakdown(ceilings: "Ceilings", phases: "dict[str, list[Part]]") -> None:
    def rate(amount: int, seconds: float, unit: float, ceiling: float | None) -> list[str]:
        if not amount or not seconds:
            return ["", ""]
        return [
            f"{amount / seconds / unit:,.1f}",
            f"{amount / seconds / ceiling:.0%}" if ceiling else "",
        ]

    tops = f"{ceilings.operations_per_s / 1e12:,.2f}" if ceilings.operations_per_s else "unmeasured"
    click.echo(
        f"\nCeilings: {ceilings.bytes_per_s / 1e9:,.1f} GB/s copied, {tops} int8 TOPS, "
        f"{ceilings.barrier_seconds * 1e6:.1f} µs for a dispatch and its barrier"
    )
    for phase, parts in phases.items():
        total = sum(part.seconds for part in parts)
        rows = [
            [
                part.name,
                str(part.count),
                f"{part.seconds * 1e6:,.0f}",
                f"{part.seconds / total:.0%}",
                *rate(part.bytes_read, part.seconds, 1e9, ceilings.bytes_per_s),
                *rate(part.operations, part.seconds, 1e12, ceilings.operations_per_s),
            ]
            for part in parts
        ]
        click.echo()
        print_table([phase, "count", "µs", "share", "GB/s", "ceiling", "TOPS", "ceiling"], rows)
