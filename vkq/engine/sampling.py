"""Opens the runner's stream of tokens for a batch, with each request's guide and scores."""

from collections.abc import Generator, Sequence

import numpy as np

from vkq.backends.base import NOT_FINITE, Runner
from vkq.backends.numpy.sampler import adjusted, sample
from vkq.dispatch.adjustments import Adjustment
from vkq.dispatch.runner import DeviceRunner
from vkq.engine.request import Request, Score
from vkq.errors import Error, InputError

Steps = Generator[list[int], None, None]


def open_steps(
    runner: Runner, requests: list[Request], rows: Sequence[int], run_ahead: bool
) -> tuple[Steps, int]:
    """The steps that follow these rows of the last forward, and how many there are.

    The caller appends each step's tokens to the requests before it takes the next.
    """
    count = max(min(one.end - len(one.tokens) for one in requests), 1) if run_ahead else 1
    if any(_needs_logits(runner, request) for request in requests):
        return _step_with_logits(runner, requests, rows), 1
    return _generate(runner, requests, rows, count), count


def _needs_logits(runner: Runner, request: Request) -> bool:
    return request.logprobs is not None or _guided_on_host(runner, request)


def _guided_on_host(runner: Runner, request: Request) -> bool:
    """The plugin protocol has no masks, so only the built-in GPU backends apply them."""
    return request.guide is not None and not isinstance(runner, DeviceRunner)


def _generate(runner: Runner, requests: list[Request], rows: Sequence[int], count: int) -> Steps:
    sampling = [request.sampling for request in requests]
    if isinstance(runner, DeviceRunner) and any(request.guide for request in requests):
        return runner.generate(rows, sampling, count, lambda: list(map(_adjustment, requests)))
    return runner.generate(rows, sampling, count)


def _step_with_logits(runner: Runner, requests: list[Request], rows: Sequence[int]) -> Steps:
    wanting = [index for index, request in enumerate(requests) if _needs_logits(runner, request)]
    all_logits = runner.logits([rows[index] for index in wanting])
    (tokens,) = _generate(runner, requests, rows, 1)
    for index, logits in zip(wanting, all_logits, strict=True):
        request = requests[index]
        if _guided_on_host(runner, request) and (adjustment := _adjustment(request)):
            history = np.array(request.tokens)
            tokens[index] = sample(adjusted(logits, adjustment), history, request.sampling)
        if request.logprobs is not None and tokens[index] != NOT_FINITE:
            request.scores[len(request.tokens)] = Score.of(tokens[index], logits, request.logprobs)
    yield tokens


def _adjustment(request: Request) -> Adjustment | None:
    """A grammar that fails does so for its own request alone."""
    try:
        return request.guide.adjustment(request.tokens) if request.guide else None
    except Error as error:
        request.fail(error)
    except KeyboardInterrupt:  # the guide may have missed a token
        request.fail(InputError("Ctrl-C interrupted this answer's grammar: ask again"))
        raise
    return None
