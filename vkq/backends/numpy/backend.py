"""The Backend protocol, in NumPy."""

from dataclasses import replace

import numpy as np

from vkq.backends.base import CacheShape, DispatchOrder
from vkq.backends.host_memory import free_on_host
from vkq.backends.numpy.runner import NumpyRunner
from vkq.graph.graph import Graph
from vkq.weights.float_cache import SLICE_ELEMENTS, FloatCache, cache_cap, row_slices
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection, converted


class NumpyBackend:
    name = "numpy"
    device = "CPU"
    takes_drafters = True
    ring_rows = 1024  # as on a GPU, so that a prompt can resume as far back

    def free_bytes(self) -> int:
        """Half of the host's, as this backend holds as float32 what a device holds as float16."""
        return (free_on_host() or 0) // 2

    def load(
        self, graph: Graph, cache: CacheShape, order: DispatchOrder = "overlap"
    ) -> NumpyRunner:
        """A runner for the graph. Nothing overlaps here, so both orders are the same."""
        # Matrices beyond the cap are decoded at every step, so they are converted once, here.
        graph = graph.map_projections(lambda p: replace(p, matrix=converted(p.matrix)))
        return NumpyRunner(graph, cache, FloatCache(cache_cap()))

    def project(self, x: np.ndarray, projection: Projection) -> np.ndarray:
        return FloatCache(cap=0).project(x, projection)

    def multiply(self, x: np.ndarray, grid: Mode, matrix: PackedMatrix) -> np.ndarray:
        # NumPy's integer product has no BLAS behind it, and float64 sums are exact up to 2^53.
        out = np.empty((len(x), matrix.shape[0]), np.int32 if matrix.scales is None else np.float32)
        at_once = max(1, SLICE_ELEMENTS // x.shape[1])
        for columns, part in row_slices(matrix):
            weights = part.to_float().astype(np.float64).T
            for start in range(0, len(x), at_once):
                rows = slice(start, start + at_once)
                out[rows, columns] = x[rows].astype(np.float64) @ weights
        return out

    def close(self) -> None:
        """Does nothing, as runners hold all the memory."""
