"""Tunes every distinct matmul of a model, for `vkq tune`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vkq.dispatch.steps import MAX_HEAD_ROWS
from vkq.errors import Error
from vkq.graph.graph import Graph
from vkq.quantize.summary import describe_matrices
from vkq.tools.tune.search import Outcome, Tuner, distinct_matmuls


class Tuned(NamedTuple):
    name: str  # the matrix's modes and size
    batch: int
    outcome: Outcome


def tune_model(tuner: Tuner, graph: Graph, batches: Sequence[int]) -> Iterator[Tuned]:
    """Searches each matmul at each batch. Results are saved one by one, so Ctrl-C loses none."""
    for op, projection in distinct_matmuls(graph):
        modes = "+".join(describe_matrices([(projection, op.source.width)])[1])
        is_head = op.source is graph.hidden
        name = f"{'head' if is_head else modes} {projection.rows}x{projection.columns}"
        max_batch = MAX_HEAD_ROWS if is_head else max(batches)
        for batch in dict.fromkeys(min(batch, max_batch) for batch in batches):
            if not (found := tuner.search(op, projection, batch)):
                continue
            problem, outcome = found
            try:
                tuner.cache.remember(problem, outcome.best)
            except OSError as error:
                raise Error(f"cannot save the results: {error}; set VKQ_CACHE") from None
            yield Tuned(name, problem.tokens, outcome)
