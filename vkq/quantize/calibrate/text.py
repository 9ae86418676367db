"""Calibration text, as chunks of token ids: from a file, or written by the model itself."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from vkq.backends.base import NOT_FINITE, PAGE, Backend, CacheShape, Sampling, Step
from vkq.checkpoints import Tokenizer
from vkq.engine import checks, perplexity
from vkq.errors import InputError, ModelError
from vkq.graph.graph import Graph
from vkq.weights.packed import ceil_div

_TOKENS = 9216  # a ninth of them is held out
MAX_CHARACTERS = 64 * _TOKENS  # that are read of a corpus; no token is this long on average
_HELD_OUT = 9
_MIN_CHUNKS = 3  # two halves to calibrate on, and one to hold out
_MIN_TOKENS = 48
_ENOUGH_TOKENS = 2048
_FILE_CHUNK = 512
_SAMPLED_CHUNK = 256  # more and shorter texts make a wider batch, and cover more subjects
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


def from_string(text: str, tokenizer: Tokenizer | None, graph: Graph) -> Text:
    """Calibration chunks from the start of a text."""
    if tokenizer is None:
        raise ModelError("this model has no tokenizer.json to read text: leave out --calibration")
    ids = checks.token_ids(tokenizer.encode(text[:MAX_CHARACTERS])[:_TOKENS], graph.vocabulary)
    if len(ids) < _MIN_TOKENS:
        raise InputError(
            f"the calibration text has only {len(ids)} tokens: give about {_TOKENS}, "
            "or leave out --calibration"
        )
    if len(ids) < _ENOUGH_TOKENS:
        _log.warning(
            "the calibration text has only %d tokens: %d give a better model, "
            "as may leaving out --calibration",
            len(ids),
            _TOKENS,
        )
    length = min(_FILE_CHUNK, graph.max_context, len(ids) // _MIN_CHUNKS)
    return Text(perplexity.split(ids, length, None, tokenizer.bos_id))


def sample(
    graph: Graph, backend: Backend, bos: int | None, seed: int, report: Callable[[int, int], None]
) -> Text:
    """Has the model write the chunks, all in one batch, each from a random first token."""
    length = min(_SAMPLED_CHUNK, graph.max_context)
    count, pages = _TOKENS // _SAMPLED_CHUNK, ceil_div(length, PAGE)
    random = np.random.default_rng(seed)
    columns = [] if bos is None else [np.full(count, bos, np.int32)]
    columns.append(random.integers(graph.vocabulary, size=count, dtype=np.int32))
    seeds = random.integers(2**32, size=count).tolist()
    sampling = [Sampling(temperature=1, min_p=_MIN_P, seed=each) for each in seeds]
    sequences = np.arange(count, dtype=np.int32)
    table = np.arange(count * pages, dtype=np.int32).reshape(count, pages)
    with closing(backend.load(graph, CacheShape(count, length, table.size))) as runner:
        for position, tokens in enumerate(columns):
            runner.forward(Step(tokens, sequences, np.full_like(sequences, position), table))
        with closing(runner.generate(range(count), sampling, length - len(columns))) as steps:
            for drawn in steps:
                if NOT_FINITE in drawn:
                    raise ModelError("the logits hold NaN or infinity: get an undamaged checkpoint")
                columns.append(np.array(drawn, np.int32))
                report(len(columns), length)
    return Text(np.stack(columns, 1))
