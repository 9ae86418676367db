"""The model of a benchmark: a real one, or random weights of a real shape."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from vkq.cli.terminal import progress_bar

if TYPE_CHECKING:
    from vkq.graph.graph import Graph

shape_option = click.option(
    "--shape",
    type=click.Choice(["llama-8b", "bitnet-2b", "smollm2-135m"]),
    help="In place of MODEL, a random Llama of this model's size. "
    "--mode may also be `mixed` or `fp16`.",
)


def stored_graph(model: str, precision: Mapping[str, Any]) -> "Graph":
    """The graph that MODEL and the precision options describe."""
    from vkq.models import build_graph, open_checkpoint
    from vkq.quantize.options import QuantizeOptions

    wanted, checkpoint = QuantizeOptions(**precision), open_checkpoint(model)
    with progress_bar("Quantizing") as report:
        return wanted.quantize(
            build_graph(checkpoint), checkpoint.fingerprint, report, checkpoint.origin
        )


def random_graph(
    shape: str, settings: dict[str, Any], context: int, layers: int | None = None
) -> "Graph":
    """The graph that --shape and the precision options describe."""
    from vkq.tools.random_weights import random_llama

    formats = {name: settings[name] for name in ("mode", "bits", "head_bits", "act_bits")}
    return random_llama(shape, context, layers=layers, **formats)
