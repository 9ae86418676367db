"""Each op, fused and unfused, against the reference: on every Vulkan tier and on other devices."""

import os
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from matrices import relative_error
from op_cases import CASES, CONTEXT, TOKENS, graph_of
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Step
from vkq.dispatch import model
from vkq.dispatch.lowering import Lowering

NAMES = os.environ.get("VKQ_TEST_BACKENDS", "vulkan,cuda").split(",")
TIERS = ["portable", "dot", "matrix"] if "vulkan" in NAMES else []
DEVICES = TIERS + [name for name in NAMES if name not in ("vulkan", "numpy")]


@pytest.fixture(params=DEVICES)
def backend(request):
    if request.param in TIERS:
        yield request.getfixturevalue("open_vulkan")(request.param)
    elif request.param == "cuda":
        yield request.getfixturevalue("cuda")
    else:
        with closing(open_backend(request.param)) as opened:
            yield opened


def outputs(backend, name):
    """Every row of a prompt, and of one token after it on another page."""
    table, rows = np.array([[1, 0]], np.int32), []
    with closing(backend.load(graph_of(name), CacheShape(1, CONTEXT, 2))) as runner:
        for start, stop in (0, 40), (40, 80), (80, 81):
            positions = np.arange(start, stop, dtype=np.int32)
            runner.forward(Step(positions * 7 % TOKENS, positions * 0, positions, table))
            rows += list(runner.logits(range(stop - start)))
    return rows


@cache
def expected(name):
    return outputs(open_backend("numpy"), name)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", CASES)
def test_ops_agree_with_the_reference(backend, monkeypatch, name, fused):
    if not fused:
        monkeypatch.setattr(Lowering, "supports", lambda self, op: False)
        monkeypatch.setattr(model, "simplify", lambda graph, context: graph)
    got = outputs(backend, name)
    assert np.isfinite(got).all()
    assert max(map(relative_error, got, expected(name))) < CASES[name][2]
