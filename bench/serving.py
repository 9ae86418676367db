"""Batching, the cost of HTTP, speculation, and a soak of the server. Needs the `serve` extra.

    python bench/serving.py MODEL [--bits B]
    python bench/serving.py --shape llama-8b --mode quaternary

docs/results.md has the results.
"""

import json
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import click
import serving_clients
import tokenizers

from vkq.backends import open_backend
from vkq.backends.base import Sampling
from vkq.checkpoints import Tokenizer
from vkq.cli import options
from vkq.cli.bench_models import random_graph, shape_option
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import note
from vkq.engine import Engine
from vkq.errors import Error
from vkq.server import Server, Settings, listen
from vkq.text.chat_template import ChatTemplate
from vkq.tools.speed import SAMPLING, batch_speed, warm_median

PARTS = ("batch", "http", "speculation", "soak")
CONTEXT = 1024
PASSAGE = (
    "The lighthouse on Karn Point was built in 1871, after three ships were lost on the reef in a "
    "single winter. Its keeper, Anna Berg, climbed the 112 steps every evening to light the lamp, "
    "and wrote down the weather in a green notebook. Supplies came by boat once a month, unless "
    "the sea was too rough. When the lamp was made electric in 1934, the keeper's house became a "
    "school for the children of the fishing village."
)
CODE = """def total_price(items, tax):
    result = 0
    for item in items:
        if item["count"] > 0:
            result += item["count"] * item["price"]
        else:
            print("skipping", item["name"])
    result += result * tax
    return round(result, 2)
"""
TASKS = {
    "rewriting": [
        f"Repeat this text, but change 1871 to 1882:\n\n{PASSAGE}",
        f"Fix the spelling in this text:\n\n{PASSAGE.replace('the ', 'teh ', 3)}",
        f"Rewrite this code with the variable result renamed to total:\n\n```python\n{CODE}```",
    ],
    "chat": [
        "Why is the sky blue?",
        "What should I cook for a friend who is visiting tomorrow?",
        "Tell me a short story about a fox.",
        "How do vaccines work?",
    ],
}

Clock = Callable[[], float]


@contextmanager
def serving(engine: Engine, tokenizer: Tokenizer, settings: Settings) -> Iterator[int]:
    """A server on a free loopback port."""
    server = Server(engine, tokenizer, settings)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.drain()
            thread.join()


def client_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def http_speeds(
    engine: Engine, tokenizer: Tokenizer, tokens: int, repeats: int
) -> dict[str, float]:
    """One stream, in turn from the engine as bare ids and from the server as text."""
    endless = Tokenizer(tokenizer.copy_of_core(), tokenizer.bos_id, frozenset(), None)
    body = {"prompt": [1], "max_tokens": tokens, **asdict(SAMPLING)}

    def direct() -> float:
        """The seed gives both ways the same drafts."""
        begin = time.perf_counter()
        request = engine.request([1], SAMPLING, tokens, speculate=True, repeatable=True)
        return len(list(engine.stream(request))) / (time.perf_counter() - begin)

    pairs = []
    with client_process() as client:
        client.submit(int).result()
        warm_median(direct, 1)
        for _ in range(repeats):
            with serving(engine, endless, Settings("bench")) as port:
                for count in (min(tokens, 16), tokens):  # the first wakes the server and the GPU
                    asked = body | {"max_tokens": count}
                    speed = client.submit(serving_clients.stream_speed, port, asked).result()
            list(engine.generate([1], SAMPLING, min(tokens, 16)))
            pairs.append((direct(), speed))
    return {
        "direct_tokens_per_s": median(direct for direct, _ in pairs),
        "http_tokens_per_s": median(http for _, http in pairs),
        "share": median(http / direct for direct, http in pairs),
    }


@dataclass(frozen=True)
class Run:
    answer: list[int]
    seconds: float  # after the first token


def greedy(
    engine: Engine, tokenizer: Tokenizer, prompt: str, tokens: int, speculate: bool, clock: Clock
) -> Run:
    ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
    request = engine.request(ids, Sampling(), tokens, tokenizer.stop_ids, speculate=speculate)
    stream = engine.stream(request)
    first, begin = next(stream), clock()
    return Run([first, *stream], clock() - begin)


def speculation(
    engine: Engine,
    tokenizer: Tokenizer,
    prompts: list[str],
    tokens: int,
    repeats: int,
    clock: Clock,
) -> dict[str, float]:
    """Each prompt without drafts and with them, in alternating order."""

    def speed(runs: list[Run]) -> float:
        return sum(len(run.answer) - 1 for run in runs) / sum(run.seconds for run in runs)

    batch, rounds, same, made = engine.scheduler, [], 0, 0
    drafted, accepted = batch.drafted, batch.accepted
    for repeat in range(repeats):
        runs: dict[bool, list[Run]] = {False: [], True: []}
        for index, prompt in enumerate(prompts):
            for speculate in (False, True) if (repeat + index) % 2 else (True, False):
                runs[speculate].append(greedy(engine, tokenizer, prompt, tokens, speculate, clock))
            same += runs[False][-1].answer == runs[True][-1].answer
            made += len(runs[True][-1].answer)
        rounds.append((speed(runs[False]), speed(runs[True])))
    gains = [drafting / plain for plain, drafting in rounds]
    return {
        "plain_tokens_per_s": median(plain for plain, _ in rounds),
        "speed_up": median(gains),
        "least_speed_up": min(gains),
        "most_speed_up": max(gains),
        "generated": made,
        "drafted": batch.drafted - drafted,
        "accepted": batch.accepted - accepted,
        "same_answers": same,
        "answers": repeats * len(prompts),
    }


def soak(engine: Engine, tokenizer: Tokenizer, requests: int) -> dict[str, Any]:
    settings, clients = Settings("bench"), engine.scheduler.width + 8  # so that some always wait
    with serving(engine, tokenizer, settings) as port, client_process() as client:
        limits = tokenizer.has_chat_template, engine.context, settings.max_body
        return client.submit(serving_clients.soak, port, requests, clients, *limits).result()


def numbered_words(vocabulary: int) -> Tokenizer:
    """For random weights. Tokens are words, a prompt is spelled out, and no text ever ends."""
    words = {f"▁w{token}": token for token in range(vocabulary)}
    words = {("▁" + chr(t) if 32 < t < 127 else word): t for word, t in words.items()}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="▁w0"))
    core.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"(?<=\S)(?=\S)"), " ")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    template = ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {})
    return Tokenizer(core, None, frozenset(), template)


@contextmanager
def opened(
    model: str | None, shape: str | None, parallel: int, settings: dict[str, Any]
) -> Iterator[tuple[Engine, Tokenizer, str]]:
    with ExitStack() as stack:
        if model is not None:
            loader = stack.enter_context(open_loader(model, parallel=parallel, **settings))
            backend, engine, tokenizer = loader.backend, start(loader), loader.tokenizer
        else:
            backend = open_backend(settings["backend"], settings["device"], settings["profile"])
            stack.enter_context(closing(backend))
            context = settings["context"]
            graph = random_graph(str(shape), settings, context)
            engine = stack.enter_context(
                closing(Engine(backend, graph, context, "overlap", parallel))
            )
            tokenizer = numbered_words(engine.vocabulary)
        yield engine, tokenizer, f"{backend.name} on {backend.device}"


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@shape_option
@click.option("--only", multiple=True, type=click.Choice(PARTS), help="Repeatable.")
@click.option("--parallel", default=16, type=click.IntRange(1, 64), help="The largest batch.")
@click.option("--tokens", "-n", default=256, type=click.IntRange(2), help="In each timed answer.")
@click.option("--repeats", "-r", default=5, type=click.IntRange(1), help="For each median.")
@click.option("--requests", default=500, type=click.IntRange(1), help="In the soak.")
@click.option("--context", "-c", default=CONTEXT, type=click.IntRange(64), help="Of a sequence.")
@click.option("--cpu-time", is_flag=True, help="For batches and speculation on a busy CPU.")
@options.precision_options
@options.device_options
@options.json_option
def main(
    model: str | None,
    shape: str | None,
    only: tuple[str, ...],
    parallel: int,
    tokens: int,
    repeats: int,
    requests: int,
    cpu_time: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measures MODEL, or random weights of a --shape. It fails if the soak finds a fault."""
    if (model is None) == (shape is None):
        raise click.UsageError("give either a MODEL or --shape")
    if cpu_time and settings["backend"] != "numpy":
        raise click.UsageError("--cpu-time needs --backend numpy")
    parts, say = only or PARTS, note if as_json else click.echo
    try:
        with opened(model, shape, parallel, settings) as (engine, tokenizer, device):
            result: dict[str, Any] = {"device": device}
            say(f"{model or shape}: {device}")
            clock = time.process_time if cpu_time else engine.scheduler.clock
            if "batch" in parts:
                speeds = result["batch"] = {}
                for size in sorted({min(2**n, engine.scheduler.width) for n in range(7)}):
                    speeds[size] = speed = batch_speed(engine, size, tokens, repeats, clock=clock)
                    say(f"Batch of {size}: {speed:,.1f} tokens/s, {speed / speeds[1]:.2f}×")
            if "http" in parts:
                got = result["http"] = http_speeds(engine, tokenizer, tokens, repeats)
                say(
                    f"One stream: {got['direct_tokens_per_s']:,.1f} tokens/s direct, "
                    f"{got['http_tokens_per_s']:,.1f} over HTTP, {got['share']:.1%} kept"
                )
            if "speculation" in parts and (shape or not tokenizer.has_chat_template):
                say("Speculation: left out, as it needs a real chat model's text")
            elif "speculation" in parts:
                for task, prompts in TASKS.items():
                    got = result[task] = speculation(
                        engine, tokenizer, prompts, tokens, repeats, clock
                    )
                    say(
                        f"Speculation on {task}: {got['speed_up']:.3f}× "
                        f"({got['least_speed_up']:.3f} to {got['most_speed_up']:.3f}) "
                        f"of {got['plain_tokens_per_s']:,.1f} tokens/s; "
                        f"{got['accepted']} of {got['drafted']} drafted tokens accepted, "
                        f"in {got['generated']}; {got['same_answers']} of {got['answers']} "
                        "answers unchanged"
                    )
            if "soak" in parts:
                report = result["soak"] = soak(engine, tokenizer, requests)
                say("Soak: " + "; ".join(f"{n} {what}" for what, n in report["outcomes"].items()))
                readings = [f"{size / 1e6:,.1f}" for size in report["resident_bytes"] if size]
                say(f"Resident MB, at the start and after each fifth: {' '.join(readings) or '?'}")
    except (Error, serving_clients.Failure, TimeoutError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps(result))


if __name__ == "__main__":
    main()
