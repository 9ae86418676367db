"""`vkq perplexity`."""

from dataclasses import asdict
from itertools import chain
from typing import Any, BinaryIO

import click

from vkq.cli import options
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import decode_pieces, note, print_json, progress_bar


@click.command()
@click.argument("model")
@click.argument("file", type=click.File("rb"))
@click.option("--context", "-c", default=512, show_default=True, help="Tokens in a chunk.")
@click.option("--chunks", type=click.IntRange(min=1), help="Score only the first so many.")
@options.precision_options
@options.step_options
@options.device_options
@options.json_option
def perplexity(
    model: str, file: BinaryIO, chunks: int | None, as_json: bool, **settings: Any
) -> None:
    """Measure perplexity on a text FILE.

    Scores the second half of each chunk, as llama-perplexity does.
    """
    from vkq.engine import perplexity as method
    from vkq.text.long_text import encode_pieces

    text = decode_pieces(file)
    first = next(text)  # a file that is no text is refused before any download
    with open_loader(model, draft="none", **settings) as loader:
        ids = encode_pieces(loader.tokenizer, chain([first], text))
        pieces = method.split(ids, loader.context, chunks, loader.tokenizer.bos_id)
        if chunks is not None and len(pieces) < chunks:
            note(f"The text holds only {len(pieces)} of the {chunks} chunks")
        engine = start(loader)
        with progress_bar("Scoring") as report:
            result = method.perplexity(engine, pieces, report)
    if as_json:
        where = {"backend": loader.backend.name, "device": loader.backend.device}
        print_json({**asdict(result), "bits_per_weight": loader.bits_per_weight, **where})
    else:
        click.echo(
            f"Perplexity: {result.perplexity:.4f} +/- {result.standard_error:.4f} "
            f"({result.scored_tokens} tokens scored, in {result.chunks} x {loader.context})"
        )
