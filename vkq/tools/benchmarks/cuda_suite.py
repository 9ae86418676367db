"""Times matmuls on a CUDA device, each beside cuBLAS in the same run."""

import itertools
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.memory import Heap, pointer_to
from vkq.backends.cuda.tuned import TunedPlans
from vkq.dispatch.tuning import KernelConfig
from vkq.errors import DeviceError
from vkq.tools.random_weights import Recipe, random_matrix
from vkq.tools.tune.cuda import CudaBench, blas_chain, median_seconds
from vkq.weights.modes import bipolar
from vkq.weights.packed import WHOLE_ROW
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

_WARM_SECONDS = 0.2
# Tokens, rows and columns; then the bits of weights and of activations.
_APT_MATMULS = {
    (1, 14336, 4096): [(2, 8), (3, 4)],
    (64, 4096, 4096): [(1, 2), (2, 2), (3, 4)],
    (1024, 4096, 4096): [(1, 2), (2, 2), (3, 4)],
}


def time_matmul(
    device: Gpu, projection: Projection, inputs: int, tokens: int
) -> tuple[KernelConfig, float]:
    """The kernel that a model would use, and its seconds."""
    with closing(Heap(device)) as heap:
        bench = CudaBench(heap, projection, inputs, tokens)
        config = _checked_choice(bench, device)
        return config, bench.seconds([config], _WARM_SECONDS)[0]


def copy_rate(device: Gpu) -> float:
    """Bytes read and written in a second, by copies that are much larger than L2."""
    size, repeats = 4 * device.cache_bytes, 256
    with closing(Heap(device)) as heap:
        source, target = (pointer_to(heap.zeros(size)) for _ in range(2))
        for _ in range(2):  # the first round brings the clock up
            start = time.perf_counter()
            for _ in range(repeats):
                device.copy(target, source, size)
            device.wait()
        return 2 * size * repeats / (time.perf_counter() - start)


def apt_suite(device: Gpu) -> list[dict[str, Any]]:
    """APT-LLM's matmuls, with row scales and with group scales, in microseconds."""
    return [
        result
        for size, widths in _APT_MATMULS.items()
        for result in _beside_cublas(device, *size, widths)
    ]


def _beside_cublas(
    device: Gpu, tokens: int, rows: int, columns: int, widths: list[tuple[int, int]]
) -> list[dict[str, Any]]:
    results = []
    with closing(Heap(device)) as shared:
        peers = {
            f"cublas_{kind}": blas_chain(shared, tokens, rows, columns, kind)
            for kind in ("fp16", "int8")
        }
        for (bits, act_bits), scales in itertools.product(widths, ("row", "group")):
            matrix = random_matrix(
                np.random.default_rng(0), rows, columns, Recipe((bipolar(bits),))
            )
            if scales == "row":
                matrix = replace(matrix, group=WHOLE_ROW, scales=matrix.tables["scales"][:, :1])
            transform = InputTransform(act_bits, token_scale=scales == "row")
            with closing(Heap(device)) as heap:
                bench = CudaBench(heap, Projection("w", matrix, transform), columns, tokens)
                config = _checked_choice(bench, device)
                chains = {
                    "packed": bench.chain(config, packing=False, early=False),
                    "with_packing": bench.chain(config, early=False),
                    "packed_early": bench.chain(config, packing=False),
                    "with_packing_early": bench.chain(config),
                } | peers
                times = median_seconds(device, [*chains.values()], _WARM_SECONDS)
            named = {"batch": tokens, "rows": rows, "columns": columns, "scales": scales}
            named |= {"mode": f"W{bits}A{act_bits}", "kernel": str(config)}
            results.append(named | {name: 1e6 * t for name, t in zip(chains, times, strict=True)})
    return results


def _checked_choice(bench: CudaBench, device: Gpu) -> KernelConfig:
    config = TunedPlans(device).config(bench.problem, device)
    bench.compile([config])
    if not bench.is_right(config):
        raise DeviceError(f"{config} gives wrong results on {device.name}")
    return config
