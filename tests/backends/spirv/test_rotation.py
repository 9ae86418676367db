"""A gated MLP's first matmul may start the rotation of the second's input."""

from contextlib import closing

import numpy as np
import pytest

from devices import LARGE
from every_format import projection
from interpreter import InterpretedBackend
from matrices import relative_error
from running import NUMPY, logits_in_steps
from vkq.backends.base import CacheShape
from vkq.backends.spirv.tiles import default_config
from vkq.dispatch.tuning import KernelConfig
from vkq.graph.builder import Builder

WIDTH, INNER = 128, 352


def mlp(read_twice):
    rng, g = np.random.default_rng(0), Builder()
    x = g.embed(projection(rng, 4, WIDTH, "float16"), WIDTH) * 11.0
    for _ in g.layers(1):
        gate, up = (x.matmul(projection(rng, INNER, WIDTH, "ternary")) for _ in range(2))
        inner = gate.activate("silu") * up
        x = inner.matmul(projection(rng, WIDTH, INNER, "bipolar4", rotate=True, smoothing=True))
        if read_twice:
            x = x + inner.columns(0, WIDTH)
    return g.graph(x * -1.0, 64)


@pytest.mark.parametrize(
    ("pairs", "read_twice", "starts"), [(48, False, True), (24, False, False), (48, True, False)]
)
def test_the_result_is_the_same_wherever_the_rotation_starts(pairs, read_twice, starts):
    def choose(problem, device):
        config = KernelConfig.of("decode_fused", PAIRS=pairs, SLICES=4, AHEAD=1, LANES=8)
        return config if problem.tokens == 1 else default_config(problem, device)

    backend, graph = InterpretedBackend(LARGE), mlp(read_twice)
    backend.choose = choose
    got, wanted = (logits_in_steps(b, graph, range(2), [1, 1]) for b in (backend, NUMPY))
    assert relative_error(got, wanted) < 1e-3
    with closing(backend.load(graph, CacheShape(1, 64, 1))) as runner:
        tasks = [task for wave in runner.waves("body", 1) for task in wave]
    assert any("STARTS_ROTATION" in task.constants for task in tasks) == starts
