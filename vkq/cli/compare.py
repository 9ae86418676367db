"""`vkq compare`."""

from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from vkq.cli import options
from vkq.cli.tables import print_table
from vkq.cli.terminal import decode_pieces, note, print_json, progress_bar
from vkq.errors import InputError, ModelError

if TYPE_CHECKING:
    from vkq.checkpoints import Tokenizer


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--text", type=click.File("rb"), help="Also compare predictions on this text.")
@click.option("--context", "-c", type=int, help="Tokens in a chunk.  [default: up to 512]")
@click.option("--chunks", type=click.IntRange(min=1), help="Score only the first so many.")
@options.device_options
@options.json_option
def compare(
    a: str,
    b: str,
    text: BinaryIO | None,
    context: int | None,
    chunks: int | None,
    as_json: bool,
    **placement: Any,
) -> None:
    """Show how far model B is from model A, matrix by matrix.

    With --text, also the KL divergence and how often both predict the same token.
    """
    from vkq.backends import open_backend
    from vkq.engine import Engine
    from vkq.models import build_graph, open_checkpoint
    from vkq.quantize import comparison
    from vkq.quantize.options import QuantizeOptions

    if not text and (context is not None or chunks is not None):
        raise InputError("--context and --chunks say how to score a text: add --text FILE")
    sources = open_checkpoint(a), open_checkpoint(b)
    graphs = [
        QuantizeOptions().quantize(build_graph(source), source.fingerprint) for source in sources
    ]
    pieces = None
    if text:
        limit = min(graph.max_context for graph in graphs)
        if context is not None and context > limit:
            raise InputError(f"a context of {context} is more than {limit}: use {limit} or less")
        size = min(512, limit) if context is None else context
        pieces = _split(text, size, chunks, [s.tokenizer for s in sources if s.tokenizer])
    with sources[0].watched(), sources[1].watched():
        differences, scores = comparison.differences(*graphs), None
    if pieces:
        with (
            sources[0].watched(),
            sources[1].watched(),
            closing(
                open_backend(placement["backend"], placement["device"], placement["profile"])
            ) as backend,
            closing(Engine(backend, graphs[0], len(pieces[0]))) as first,
            closing(Engine(backend, graphs[1], len(pieces[0]))) as second,
            progress_bar("Scoring") as report,
        ):
            note(f"Backend: {backend.name} on {backend.device}")
            ours, theirs = (comparison.scored_logits(engine, pieces) for engine in (first, second))
            checked = sources[0].watching(sources[1].watching(report))
            scores = comparison.divergence(ours, theirs, pieces, checked)
    if as_json:
        print_json(
            {"tensors": list(map(asdict, differences)), **(asdict(scores) if scores else {})}
        )
        return
    rows = [
        (
            d.name.replace(".weight", ""),
            f"{d.cosine:.5f}",
            f"{d.relative_l2:.5f}",
            f"{d.largest_difference:.4g}",
        )
        for d in differences
    ]
    print_table(("Matrix", "Cosine", "Relative L2", "Largest difference"), rows)
    if scores:
        click.echo(
            f"\nKL divergence: {scores.kl_divergence:.4f} ({scores.scored_tokens} tokens scored)\n"
            f"Top-1 agreement: {scores.top1_agreement:.1%}\n"
            f"Perplexity: {scores.perplexity_a:.4f} for A, {scores.perplexity_b:.4f} for B"
        )


def _split(
    text: BinaryIO, size: int, limit: int | None, tokenizers: "list[Tokenizer]"
) -> list[list[int]]:
    """The text in chunks of token ids. Both models get the same ids, from the first tokenizer."""
    from vkq.engine.perplexity import split
    from vkq.text.long_text import encode_pieces

    if not tokenizers:
        raise ModelError("neither model has a tokenizer.json: leave out --text")
    ids = encode_pieces(tokenizers[0], decode_pieces(text))
    chunks: list[list[int]] = split(ids, size, limit, tokenizers[0].bos_id).tolist()
    return chunks
