"""A model's prefill and decode speed, by the wall clock and through the engine that users get."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vkq.backends.base import Sampling
from vkq.engine import Engine

SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=1)  # as `vkq run`
WARM_UP_SECONDS = 1.5  # an idle GPU runs at a fraction of its clock, and short bursts don't wake it


def warm_median(measure: Callable[[], float], repeats: int, warm_up: float | None = None) -> float:
    """`warm_up` is in seconds. A device that has only just been busy needs none."""
    measure()  # compiles and records
    deadline = time.perf_counter() + (WARM_UP_SECONDS if warm_up is None else warm_up)
    while time.perf_counter() < deadline:
        measure()
    return statistics.median(measure() for _ in range(repeats))


def random_prompt(engine: Engine, length: int) -> list[int]:
    ids: list[int] = np.random.default_rng(length).integers(0, engine.vocabulary, length).tolist()
    return ids


def prefill_speed(engine: Engine, tokens: int, repeats: int, warm_up: float | None = None) -> float:
    """Tokens a second, from an empty cache until the first sampled token has been read."""
    prompt = random_prompt(engine, tokens)

    def measure() -> float:
        engine.reset()
        start = time.perf_counter()
        list(engine.generate(prompt, SAMPLING, 1))
        return tokens / (time.perf_counter() - start)

    return warm_median(measure, repeats, warm_up)


def decode_speed(
    engine: Engine, tokens: int, depth: int, repeats: int, warm_up: float | None = None
) -> float:
    """Tokens a second, with `depth` tokens in the cache. Each is a whole pass, with sampling."""
    prompt = random_prompt(engine, depth + 1)  # all but its last token stay cached between runs

    def measure() -> float:
        start = time.perf_counter()
        made = len(list(engine.generate(prompt, SAMPLING, tokens)))
        return made / (time.perf_counter() - start)

    return warm_median(measure, repeats, warm_up)


def batch_speed(
    engine: Engine,
    sequences: int,
    tokens: int,
    repeats: int,
    warm_up: float | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Tokens a second of all the sequences together. Each has its own first token and seed."""

    def measure() -> float:
        begin = clock()
        requests = [
            engine.request([1 + n], replace(SAMPLING, seed=n), tokens) for n in range(sequences)
        ]
        for request in requests:
            engine.scheduler.add(request)
        while engine.step():
            pass
        return sum(len(request.tokens) - 1 for request in requests) / (clock() - begin)

    return warm_median(measure, repeats, warm_up)
