"""Decoding under a JSON schema, against free decoding of the same model.

    python bench/schema_decode.py MODEL [--parallel N]

A mask's cost grows with the vocabulary, so use a model with a real one.
"""

import json
import time
from statistics import median
from typing import Any

import click

from vkq.backends.base import Sampling
from vkq.cli import options
from vkq.cli.loading import open_loader, start
from vkq.engine import Engine
from vkq.engine.guide import Guide
from vkq.errors import Error
from vkq.text.grammar import Constraint
from vkq.text.turn import ChatOptions, Turn

MESSAGES = [{"role": "user", "content": "List some cities as JSON."}]
CITY = {
    "name": {"type": "string", "maxLength": 40},
    "population": {"type": "integer", "minimum": 0, "maximum": 10**8},
    "climate": {"enum": ["polar", "temperate", "dry", "tropical"]},
    "description": {"type": "string"},
}
ITEM = {"type": "object", "properties": CITY, "required": [*CITY], "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 1000}  # so that no answer ends early


def speed(
    engine: Engine, ids: list[int], constraint: Constraint | None, tokens: int, seed: int
) -> float:
    """Tokens a second of the whole batch, from when each sequence has its first."""
    requests = [
        engine.request(
            ids,
            Sampling(0.8, 40, 0.95, 0.05, seed=seed + index),
            tokens,
            guide=Guide.of(0, 0, {}, constraint and constraint.copy()),
        )
        for index in range(engine.scheduler.width)
    ]
    for request in requests:
        engine.scheduler.add(request)
    while any(len(one.tokens) == len(ids) and not one.done for one in requests):
        engine.step()
    before, begin = sum(len(one.tokens) for one in requests), engine.scheduler.clock()
    while engine.step():
        pass
    seconds = engine.scheduler.clock() - begin
    for request in requests:
        if request.error is not None:
            raise request.error
    return (sum(len(one.tokens) for one in requests) - before) / seconds


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--parallel", default=1, type=click.IntRange(1, 64), help="Sequences in the batch.")
@click.option("--tokens", "-n", default=256, type=click.IntRange(2), help="In each timed answer.")
@click.option("--repeats", "-r", default=5, type=click.IntRange(1), help="For each median.")
@options.model_options
@options.device_options
def main(model: str, tokens: int, repeats: int, **settings: Any) -> None:
    """Prints both speeds and their ratio as JSON. The two take turns, after a round to warm up."""
    try:
        with open_loader(model, **settings) as loader:
            turn = Turn(loader.tokenizer, MESSAGES, ChatOptions(think=False, schema=SCHEMA))
            begin, constraint = time.perf_counter(), turn.constraint()
            setup, engine = time.perf_counter() - begin, start(loader)
            _, *pairs = (
                [speed(engine, turn.ids, one, tokens, 64 * seed) for one in (None, constraint)]
                for seed in range(repeats + 1)
            )
            result = {
                "device": loader.backend.device,
                "vocabulary": engine.vocabulary,
                "first_schema_seconds": setup,
                "free_tokens_per_s": median(free for free, _ in pairs),
                "schema_tokens_per_s": median(held for _, held in pairs),
                "share": median(held / free for free, held in pairs),
            }
    except Error as error:
        raise click.ClickException(str(error)) from None
    click.echo(json.dumps(result))


if __name__ == "__main__":
    main()
