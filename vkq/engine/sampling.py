"""A batch's tokens and scores, under each request's guide.

The built-in GPU backends mask and score on the device. The plugin protocol has no such calls, so
for other runners the logits come to the host, a step at a time.
"""

from collections.abc import Generator, Sequence
from functools import partial

import numpy as np

from vkq.backends.base import NOT_FINITE, Runner
from vkq.backends.numpy.sampler import adjusted, sample
from vkq.dispatch.adjustments import Adjustment
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.speculation import Cycles, Speculation, Speculator
from vkq.engine.request import Request, Score
from vkq.errors import Error, InputError

Steps = Generator[list[int], None, None]
_HOST_ROWS = 64  # whose logits the host holds at once


def open_steps(
    runner: Runner, requests: list[Request], rows: Sequence[int], run_ahead: bool
) -> tuple[Steps, int]:
    """The steps that follow these rows of the last forward, and how many there are.

    The caller appends each step's tokens to the requests before it takes the next.
    """
    count = max(min(one.end - len(one.tokens) for one in requests), 1) if run_ahead else 1
    sampling = [request.sampling for request in requests]
    guided = any(request.guide for request in requests)
    scored = any(request.logprobs is not None for request in requests)
    if isinstance(runner, DeviceRunner):
        adjust = partial(_adjustments, requests) if guided else None
        take_scores = partial(_take_scores, requests) if scored else None
        return runner.generate(rows, sampling, count, adjust, take_scores), count
    if guided or scored:
        return _step_on_host(runner, requests, rows), 1
    return runner.generate(rows, sampling, count), count


def open_cycles(runner: Runner, speculation: Speculation) -> Cycles:
    if isinstance(runner, Speculator):
        return runner.speculate(speculation)
    return _verify_on_host(runner, speculation)


def score_rows(runner: Runner, tokens: list[int], alternatives: int) -> list[Score] | None:
    """The scores of tokens that follow the last forward's first rows. None if one is not finite."""
    if isinstance(runner, DeviceRunner):
        records = runner.score(range(len(tokens)), tokens)
        finite = not np.isnan(records["logprob"]).any()
        return [Score.of_record(one, alternatives) for one in records] if finite else None
    scores = []
    for start in range(0, len(tokens), _HOST_ROWS):
        part = tokens[start : start + _HOST_ROWS]
        logits = runner.logits(range(start, start + len(part)))
        if not np.isfinite(logits).all():
            return None
        scores += [Score.of(*pair, alternatives) for pair in zip(part, logits, strict=True)]
    return scores


def _take_scores(requests: list[Request], records: np.ndarray) -> None:
    for request, record in zip(requests, records, strict=True):
        if request.logprobs is not None:
            request.scores[len(request.tokens)] = Score.of_record(record, request.logprobs)


def _step_on_host(runner: Runner, requests: list[Request], rows: Sequence[int]) -> Steps:
    wanting = [i for i, one in enumerate(requests) if one.guide or one.logprobs is not None]
    all_logits = runner.logits([rows[index] for index in wanting])
    (tokens,) = runner.generate(rows, [request.sampling for request in requests], 1)
    for index, logits in zip(wanting, all_logits, strict=True):
        request = requests[index]
        if adjustment := _adjustment(request):
            history = np.array(request.tokens)
            tokens[index] = sample(adjusted(logits, adjustment), history, request.sampling)
        if request.logprobs is not None and tokens[index] != NOT_FINITE:
            request.scores[len(request.tokens)] = Score.of(tokens[index], logits, request.logprobs)
    yield tokens


def _verify_on_host(runner: Runner, speculation: Speculation) -> Cycles:
    runner.forward(speculation.step)
    rows = speculation.rows
    (drawn,) = runner.generate(range(rows), [speculation.sampling] * rows, 1)
    yield speculation.accepted(speculation.step, drawn)


def _adjustments(requests: list[Request]) -> list[Adjustment | None]:
    return list(map(_adjustment, requests))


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
