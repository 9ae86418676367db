"""Calibration text, as chunks of token ids: from a file, or written by the model itself."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from vkq.backends.base import NOT_FINITE, PAGE, Backend, CacheShape, Sampling, Step
from vkq.checkpoints import Tokenizer
from vkq.engine import checks, perplexity
from vkq.errors import InputError, ModelError
from vkq.graph.graph import Graph
from vkq.quantize.calibrate.openings import openings
from vkq.weights.packed import ceil_div

TOKENS = {"normal": 18_432, "high": 73_728}  # by effort; a ninth of them is held out
MAX_CHARACTERS = 16 * max(TOKENS.values())  # that are read; text has far fewer to a token
_HELD_OUT = 9
_MIN_CHUNKS = 3  # two halves to calibrate on, and one to hold out
_MIN_TOKENS = 48
_ENOUGH_TOKENS = 2048
_CHUNK = 512
_BATCH = 36  # chunks that are sampled at once
_MIN_P = 0.001  # keeps the text varied, yet spares it the rare token that derails a small model

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Text:
    chunks: np.ndarray  # int32 [chunks, length]

    @property
    def calibration(self) -> np.ndarray:
        return self.chunks[: -max(1, len(self.chunks) // _HELD_OUT)]

    @property
    def held_out(self) -> np.ndarray:
        return self.chunks[len(self.calibration) :]


def from_string(text: str, tokenizer: Tokenizer | None, graph: Graph, tokens: int) -> Text:
    """Calibration chunks from all over a text, of about so many tokens in all."""
    if tokenizer is None:
        raise ModelError("this model has no tokenizer.json to read text: leave out --calibration")
    ids = tokenizer.encode(text[:MAX_CHARACTERS])
    if len(ids) < _MIN_TOKENS:
        raise InputError(
            f"the calibration text has only {len(ids)} tokens: give about {tokens}, "
            "or leave out --calibration"
        )
    if len(ids) < _ENOUGH_TOKENS:
        _log.warning(
            "the calibration text has only %d tokens: %d give a better model, "
            "as may leaving out --calibration",
            len(ids),
            tokens,
        )
    length = min(_CHUNK, graph.max_context, len(ids) // _MIN_CHUNKS)
    chunks = _most_varied(perplexity.split(ids, length, None, tokenizer.bos_id), tokens // length)
    checks.token_ids(chunks.ravel().tolist(), graph.vocabulary)
    return Text(chunks)


def _most_varied(chunks: np.ndarray, count: int) -> np.ndarray:
    """So many chunks, in the text's order, that between them have many different tokens.

    Neighbors share a subject, and a model that is fitted to few subjects does worse on others.
    Each pick is the chunk whose tokens the earlier picks have least often.
    """
    ids = np.sort(chunks, 1)
    distinct = np.diff(ids, prepend=-1) > 0
    seen, left = np.zeros(ids.max() + 1), np.ones(len(chunks), bool)
    for _ in range(min(count, len(chunks))):
        best = ((distinct / (1 + seen[ids])).sum(1) * left).argmax()
        seen[ids[best, distinct[best]]] += 1
        left[best] = False
    return chunks[~left]


def sample(
    graph: Graph,
    backend: Backend,
    tokenizer: Tokenizer | None,
    tokens: int,
    seed: int,
    report: Callable[[int, int], None],
) -> Text:
    """Has the model go on from vkq's openings, or with no tokenizer from random tokens."""
    random, length = np.random.default_rng(seed), min(_CHUNK, graph.max_context)
    if tokenizer:
        prompts = (checks.token_ids(ids, graph.vocabulary) for ids in openings(tokenizer, random))
    else:
        prompts = (random.integers(graph.vocabulary, size=1).tolist() for _ in repeat(None))
    stops, count = tokenizer.stop_ids if tokenizer else (), tokens // _CHUNK
    batches, columns = ceil_div(count, _BATCH), []
    for _ in range(batches):
        seeds = random.integers(2**32, size=min(count, _BATCH)).tolist()
        for column in _write(graph, backend, prompts, stops, seeds, length):
            columns.append(column)
            report(len(columns), batches * length)
    return Text(np.reshape(columns, (batches, length, -1)).swapaxes(1, 2).reshape(-1, length))


def _write(
    graph: Graph,
    backend: Backend,
    prompts: Iterator[Sequence[int]],
    stops: Collection[int],
    seeds: list[int],
    length: int,
) -> Iterator[np.ndarray]:
    """Yields each position's tokens, for one batch. After a stop token comes another prompt."""
    count, pages = len(seeds), ceil_div(length, PAGE)
    sampling = [Sampling(temperature=1, min_p=_MIN_P, seed=each) for each in seeds]
    sequences = np.arange(count, dtype=np.int32)
    table = np.arange(count * pages, dtype=np.int32).reshape(count, pages)
    waiting = [deque(next(prompts)) for _ in seeds]
    with closing(backend.load(graph, CacheShape(count, length, table.size))) as runner:
        for position in range(length):
            column = np.array([queue.popleft() for queue in waiting], np.int32)
            yield column
            runner.forward(Step(column, sequences, np.full_like(sequences, position), table))
            (drawn,) = runner.generate(range(count), sampling, 1)
            if NOT_FINITE in drawn:
                raise ModelError("the logits hold NaN or infinity: get an undamaged checkpoint")
            for queue, token in zip(waiting, drawn, strict=True):
                if not queue:
                    queue += [token, *(next(prompts) if token in stops else ())]
