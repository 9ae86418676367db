"""What 8-bit activations cost on unrotated weights, by the columns that share a scale.

\b
    python bench/activation_scales.py model-q8_0.gguf wikitext2-test.txt
    python bench/activation_scales.py MODEL wikitext2-test.txt --round 4 128 --round 4 64

It runs on NumPy. kl_divergence is from the same weights with float activations. With --round, the
figures that end in from_stored are KL divergences from the float model.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TextIO

import click
import numpy as np

from vkq.backends import open_backend
from vkq.engine import Engine
from vkq.engine.perplexity import split
from vkq.graph.graph import Graph
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.comparison import Chunks, Divergence, divergence, scored_logits
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection, converted
from vkq.weights.transform import FLOAT_ACTIVATIONS, InputTransform

CONTEXT = 512


@dataclass(frozen=True, eq=False)
class GroupedProjection(Projection):
    """A projection whose activations share scales as it is told, whatever its weights are."""

    scale_columns: int = 0

    @property
    def act_group(self) -> int:
        return self.scale_columns


def with_scale_columns(graph: Graph, columns: int) -> Graph:
    return graph.map_projections(lambda p: GroupedProjection(**vars(p), scale_columns=columns))


def with_float_activations(graph: Graph) -> Graph:
    floats = InputTransform(FLOAT_ACTIVATIONS)
    return graph.map_projections(lambda p: replace(p, transform=floats))


def round_to_nearest(weights: np.ndarray, bits: int, group: int) -> np.ndarray:
    """The nearest weights on GPTQ's and AWQ's grid: a scale and a zero point for each group."""
    rows, columns = weights.shape
    groups = np.pad(weights, ((0, 0), (0, -columns % group))).reshape(rows, -1, group)
    low, high = (pick(groups, 2, keepdims=True, initial=0) for pick in (np.min, np.max))
    top = 2**bits - 1
    scales = np.maximum((high - low) / top, np.finfo(np.float32).tiny)
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(groups / scales) + zeros, 0, top)
    return ((codes - zeros) * scales).reshape(rows, -1)[:, :columns]


def with_rounded_layers(graph: Graph, bits: int, group: int) -> Graph:
    """The embedding and the head stay as stored, as they do in GPTQ and AWQ files."""
    vocabulary = graph.vocabulary_projections()

    def change(projection: Projection) -> Projection:
        if projection in vocabulary:
            return projection
        matrix = DenseMatrix(round_to_nearest(projection.matrix.to_float(), bits, group))
        return replace(projection, matrix=matrix, transform=InputTransform(act_bits=8))

    return graph.map_projections(change)


def logits_of(graph: Graph, chunks: Chunks) -> list[np.ndarray]:
    with closing(Engine(open_backend("numpy"), graph, CONTEXT)) as engine:
        return list(scored_logits(engine, chunks))


def measure(
    graph: Graph, chunks: Chunks, scale_columns: Sequence[int], stored: list[np.ndarray] | None
) -> Iterator[dict[str, Any]]:
    """A row for each size of activation group. `stored` is the logits before weights' rounding."""

    def between(a: list[np.ndarray], b: list[np.ndarray]) -> Divergence:
        return divergence(a, b, chunks, lambda done, total: None)

    floats = logits_of(with_float_activations(graph), chunks)
    shared = {"weights_kl_from_stored": between(stored, floats).kl_divergence} if stored else {}
    for columns in scale_columns:
        logits = logits_of(with_scale_columns(graph, columns), chunks)
        added = between(floats, logits)
        row = {
            "scale_columns": columns,
            "kl_divergence": added.kl_divergence,
            "top1_agreement": added.top1_agreement,
            "perplexity": added.perplexity_b,
            "float_perplexity": added.perplexity_a,
        }
        total = {"kl_from_stored": between(stored, logits).kl_divergence} if stored else {}
        yield row | shared | total


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("text", type=click.File(encoding="utf-8"))
@click.option("--chunks", type=click.IntRange(min=1), default=4, help="Of 512 tokens each.")
@click.option(
    "--round",
    "roundings",
    type=(click.IntRange(2, 8), click.IntRange(min=1)),
    multiple=True,
    metavar="BITS GROUP",
    help="Round a float model's layers to the nearest weights of so many bits.",
)
@click.option(
    "--columns",
    type=click.IntRange(min=1),
    multiple=True,
    default=(128, 64, 32),
    help="That share an activation scale.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(
    model: str,
    text: TextIO,
    chunks: int,
    roundings: tuple[tuple[int, int], ...],
    columns: tuple[int, ...],
    as_json: bool,
) -> None:
    checkpoint = open_checkpoint(model)
    tokenizer = checkpoint.tokenizer
    if tokenizer is None:
        raise click.ClickException(f"{model} has no tokenizer")
    pieces = split(tokenizer.encode(text.read()), CONTEXT, chunks, tokenizer.bos_id).tolist()
    graph = build_graph(checkpoint)
    layers = [projection for projection, _ in graph.block_projections()]
    if any(p.transform.rotate or p.transform.token_scale for p in layers):
        raise click.ClickException(f"{model} is rotated, or has one activation scale for a token")
    if all(isinstance(p.matrix, DenseMatrix) for p in layers) != bool(roundings):
        raise click.UsageError("give a quantized model, or a float one with --round")
    rows = []
    if roundings:
        stored = logits_of(graph, pieces)
        for bits, group in roundings:
            measured = measure(with_rounded_layers(graph, bits, group), pieces, columns, stored)
            rows += [{"bits": bits, "group": group} | row for row in measured]
    else:
        # Converted once, and not again for each run.
        graph = graph.map_projections(lambda p: replace(p, matrix=converted(p.matrix)))
        rows += measure(graph, pieces, columns, None)
    if as_json:
        click.echo(json.dumps({"rows": rows}))
        return
    for row in rows:
        click.echo(", ".join(f"{key} {value:.5g}" for key, value in row.items()))


if __name__ == "__main__":
    main()
