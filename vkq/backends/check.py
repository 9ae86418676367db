"""`vkq devices --check` for a backend that has no self-test of its own."""

from contextlib import closing

import numpy as np

from vkq.backends.base import Backend
from vkq.weights.modes import BINARY, QUATERNARY, TERNARY, bipolar
from vkq.weights.pack import pack
from vkq.weights.transform import INT8


def wrong_matmul(backend: Backend) -> str | None:
    """Compares packed matmuls with plain integer ones, and closes the backend."""
    random = np.random.default_rng(0)
    with closing(backend):
        for mode in (BINARY, TERNARY, QUATERNARY, bipolar(4)):
            w = random.integers(mode.levels, size=(70, 300)) * mode.step - mode.zero
            for rows in 1, 40:  # decode and prefill have different kernels
                x = random.integers(-128, 128, (rows, 300))
                y = backend.multiply(x.astype(np.int8), INT8, pack(w, mode.name))
                if not np.array_equal(y, x @ w.T):
                    return f"wrong {mode.name} matmul"
    return None
