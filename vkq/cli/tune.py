"""`vkq tune`: finds the fastest kernels for this device, and keeps them."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from vkq.cli.bench_matmul import FOUR_PIPELINES, open_timed
from vkq.cli.bench_models import random_graph, shape_option, stored_graph
from vkq.cli.options import batch_option, device_options, json_option, precision_options
from vkq.cli.terminal import note, print_json
from vkq.errors import Error, InputError

if TYPE_CHECKING:
    from vkq.graph.graph import Graph


@click.command()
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

    Each candidate is checked before it is timed. Later runs use the winners.
    """
    if model and shape:
        raise InputError("give either a MODEL or --shape")
    with closing(open_timed(backend, device, profile)) as opened:
        from vkq.dispatch.steps import MAX_HEAD_ROWS
        from vkq.quantize import describe
        from vkq.tools.tune.search import distinct_matmuls

        tuner, results = _tuner(opened), []
        for graph in _graphs(model, shape, precision):
            modes = "+".join(describe(graph)[1])
            for op, projection in distinct_matmuls(graph):
                is_head = op.source is graph.hidden
                most = MAX_HEAD_ROWS if is_head else max(batches)
                for batch in dict.fromkeys(min(batch, most) for batch in batches):
                    if not (found := tuner.search(op, projection, batch)):
                        continue
                    problem, outcome = found
                    try:
                        tuner.winners.remember(problem, outcome.best)
                    except OSError as error:
                        raise Error(f"cannot save the results: {error}; set VKQ_CACHE") from None
                    name = f"{'head' if is_head else modes} {projection.rows}x{projection.columns}"
                    for config in outcome.wrong:
                        note(f"Skipped {config}: it does not compile, or is wrong, for {name}")
                    results.append(_report(name, problem.tokens, outcome, as_json))
    if not results:
        raise InputError("this model has no low-bit matrix to tune: give --bits or --mode")
    note(f"Saved to {tuner.winners.path}")
    if as_json:
        print_json({"device": opened.device, "products": results})


def _tuner(backend: Any) -> Any:
    if backend.name == "cuda":
        from vkq.tools.tune.cuda import CudaTuner

        return CudaTuner(backend.gpu)
    from vkq.tools.tune.vulkan import VulkanTuner

    return VulkanTuner(backend)


def _graphs(model: str | None, shape: str | None, precision: dict[str, Any]) -> Iterator["Graph"]:
    if model:
        yield stored_graph(model, precision)
        return
    chosen = precision["mode"] is not None or precision["bits"] is not None
    for mode in [precision["mode"]] if chosen else FOUR_PIPELINES:
        yield random_graph(shape or "llama-8b", precision | {"mode": mode}, context=1, layers=1)


def _report(name: str, batch: int, outcome: Any, as_json: bool) -> dict[str, Any]:
    before, after = outcome.default_seconds * 1e6, outcome.best_seconds * 1e6
    line = f"{name}, batch {batch}: {before:,.1f} µs by default, {after:,.1f} with {outcome.best}"
    click.echo(line, err=as_json)
    return {
        "matrix": name,
        "batch": batch,
        "default": str(outcome.default),
        "default_microseconds": None if outcome.default in outcome.wrong else before,
        "kernel": str(outcome.best),
        "microseconds": after,
        "tried": outcome.tried,
    }
