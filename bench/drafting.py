"""Greedy answers of a real chat model with a drafter and without: speed, and what changes.

\b
    python bench/drafting.py MODEL --draft SMALLER_MODEL

The model is loaded twice, so that plain steps carry no drafter. Where an answer changes, its margin
is the gap between the two tokens' logits at the first difference, by a pass with no drafts. Its
yardstick is how far rounding alone moves such gaps: between that pass and steps of one token.
"""

import json
import time
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np

from serving import TASKS
from vkq.backends.base import Sampling
from vkq.cli import options
from vkq.cli.loading import open_loader, start
from vkq.engine import Engine
from vkq.engine.request import Request
from vkq.errors import Error


class Answer(NamedTuple):
    request: Request
    prompt: int  # tokens
    seconds: float  # after the first new token

    @property
    def timed_tokens(self) -> int:
        return len(self.request.tokens) - self.prompt - 1


def answers(loader: Any, prompts: list[str], tokens: int, cpu_time: bool) -> list[Answer]:
    engine, out = loader.engine, []
    clock = time.process_time if cpu_time else engine.scheduler.clock
    for prompt in prompts:
        ids = loader.encode([{"role": "user", "content": prompt}])
        request = engine.request(ids, Sampling(), tokens, loader.tokenizer.stop_ids, speculate=True)
        stream = engine.stream(request)
        next(stream)
        began = clock()
        list(stream)
        out.append(Answer(request, len(ids), clock() - began))
    return out


def change(engine: Engine, plain: Answer, drafted: Answer) -> dict[str, float] | None:
    """The margin, and for scale the median gap between the two best logits up to there."""
    pairs = list(zip(plain.request.tokens, drafted.request.tokens, strict=False))
    at = next((at for at, (one, other) in enumerate(pairs) if one != other), None)
    if at is None:
        return None
    logits = engine.logits(plain.request.tokens[:at], plain.prompt - 1)
    gaps = np.diff(np.sort(logits)[:, -2:]).ravel().tolist()
    margin = abs(float(np.subtract(*logits[-1, list(pairs[at])])))
    found = {"token": at - plain.prompt, "margin": margin, "median_gap": median(gaps)}
    return found | {"rounding": rounding(engine, plain)}


def rounding(engine: Engine, plain: Answer) -> float:
    """The most that the gap between the two best logits depends on a step's size, in an answer."""
    ids = plain.request.tokens[: plain.prompt]
    request = engine.request(ids, Sampling(), plain.timed_tokens + 1, logprobs=2)
    list(engine.stream(request))
    logits, shifts = engine.logits(request.tokens[:-1], len(ids) - 1), []
    for at, row in enumerate(logits, len(ids)):
        (best, first), (other, second) = request.scores[at].likeliest
        shifts.append(abs(first - second - float(row[best] - row[other])))
    return max(shifts)


def speed(runs: list[Answer]) -> float:
    return sum(run.timed_tokens for run in runs) / sum(run.seconds for run in runs)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--tokens", "-n", default=128, type=click.IntRange(2), help="In each answer.")
@click.option("--prompts", default=4, type=click.IntRange(1), help="Most of each task.")
@click.option("--cpu-time", is_flag=True, help="For NumPy on a busy CPU.")
@options.draft_option
@options.precision_options
@options.device_options
@options.json_option
def main(
    model: str, tokens: int, prompts: int, cpu_time: bool, draft: str, as_json: bool, **rest: Any
) -> None:
    tasks, rows = {task: texts[:prompts] for task, texts in TASKS.items()}, []
    try:
        with open_loader(model, draft=draft, context=1024, **rest) as loader:
            start(loader)
            drafted = {task: answers(loader, own, tokens, cpu_time) for task, own in tasks.items()}
        with open_loader(model, draft="none", context=1024, **rest) as loader:
            engine = start(loader)
            for task, runs in drafted.items():
                plain = answers(loader, tasks[task], tokens, cpu_time)
                changes = [change(engine, *pair) for pair in zip(plain, runs, strict=True)]
                rows.append(
                    {
                        "task": task,
                        "answers": len(runs),
                        "generated": sum(run.timed_tokens + 1 for run in runs),
                        "drafted": sum(run.request.drafted for run in runs),
                        "accepted": sum(run.request.accepted for run in runs),
                        "plain_tokens_per_s": speed(plain),
                        "speed_up": speed(runs) / speed(plain),
                        "changes": [one for one in changes if one],
                    }
                )
    except Error as error:
        raise click.ClickException(str(error)) from None
    result = {"device": loader.backend.device, "rows": rows}
    click.echo(json.dumps(result, indent=None if as_json else 2))


if __name__ == "__main__":
    main()
