"""Ways to get a graph, and to run one."""

from contextlib import closing

import numpy as np

from tiny_models import VOCABULARY
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Step
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.options import QuantizeOptions


def graph_of(folder, **precision):
    checkpoint = open_checkpoint(folder)
    return QuantizeOptions(**precision).quantize(build_graph(checkpoint), checkpoint.fingerprint)


IDS = np.random.default_rng(0).integers(0, VOCABULARY, 1100).tolist()

NUMPY = open_backend("numpy")


def logits_in_steps(backend, graph, ids, sizes, kv_bits=16):
    """Feeds `ids` in steps of these sizes, through pages that are out of order."""
    pages = -(-len(ids) // 64)
    table = np.arange(pages, dtype=np.int32)[None, ::-1]
    out, start = [], 0
    with closing(backend.load(graph, CacheShape(1, len(ids), pages, kv_bits))) as runner:
        for size in sizes:
            positions = np.arange(start, start + size, dtype=np.int32)
            runner.forward(
                Step(np.array(ids, np.int32)[positions], positions * 0, positions, table)
            )
            out.append(runner.logits(range(size)))
            start += size
    return np.concatenate(out)
