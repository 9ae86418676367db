"""`vkq tune`: finds the fastest kernels for this device, and keeps them."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from vkq.cli.bench_backends import open_timed
from vkq.cli.bench_models import random_graph, shape_option, stored_graph
from vkq.cli.options import batch_option, device_options, json_option, precision_options
from vkq.cli.terminal import note, print_json
from vkq.errors import InputError
from vkq.tools.benchmarks import FOUR_PIPELINES

if TYPE_CHECKING:
    from vkq.graph.graph import Graph
    from vkq.tools.tune.search import Outcome


@click.command(short_help="Find the fastest kernels for this device.")
@click.argument("model", required=False)
@shape_option
@batch_option(1, 8, 64, 512)
@precision_options
@device_options
@json_option
def tune(
    model: str | None,
    shape: str | None,
    batches: tuple[int, ...],
    backend: str,
    device: int | str | None,
    profile: str | None,
    as_json: bool,
    **precision: Any,
) -> None:
    """Search kernel settings for MODEL's matrices, or by default Llama 8B's in four modes.

    Each candidate is checked before it is timed. Later runs use the fastest.
    """
    if model and shape:
        raise InputError("give either a MODEL or --shape")
    with closing(open_timed(backend, device, profile)) as opened:
        from vkq.tools.timers import timers_for
        from vkq.tools.tune.model import tune_model

        tuner = timers_for(opened).new_tuner()
        results = [
            _report(*tuned, as_json)
            for graph in _graphs(model, shape, precision)
            for tuned in tune_model(tuner, graph, batches)
        ]
    if not results:
        raise InputError("this model has no low-bit matrix to tune: give --bits or --mode")
    note(f"Saved to {tuner.cache.path}")
    if as_json:
        print_json({"device": opened.device, "products": results})


def _graphs(model: str | None, shape: str | None, precision: dict[str, Any]) -> Iterator["Graph"]:
    if model:
        yield stored_graph(model, precision)
        return
    chosen = precision["mode"] is not None or precision["bits"] is not None
    for mode in [precision["mode"]] if chosen else FOUR_PIPELINES:
        yield random_graph(shape or "llama-8b", precision | {"mode": mode}, context=1, layers=1)


def _report(name: str, batch: int, outcome: "Outcome", as_json: bool) -> dict[str, Any]:
    """Prints a search's outcome as soon as it is known, and returns its JSON."""
    for config in outcome.wrong:
        note(f"Skipped {config}: it does not compile, or is wrong, for {name}")
    before, after = outcome.default_seconds * 1e6, outcome.best_seconds * 1e6
    line = f"{name}, batch {batch}: {before:,.1f} µs by default, {after:,.1f} with {outcome.best}"
    (note if as_json else click.echo)(line)
    return {
        "matrix": name,
        "batch": batch,
        "default": str(outcome.default),
        "default_microseconds": None if outcome.default in outcome.wrong else before,
        "kernel": str(outcome.best),
        "microseconds": after,
        "tried": outcome.tried,
    }
