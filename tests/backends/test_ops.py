"""Each op, fused and unfused, against the reference: on every Vulkan tier and on other devices."""

import os
from contextlib import closing

import numpy as np
import pytest

from matrices import relative_error
from op_cases import CASES, expected, outputs
from vkq.backends import open_backend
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


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", CASES)
def test_ops_agree_with_the_reference(backend, request, monkeypatch, name, fused):
    if not fused:
        monkeypatch.setattr(Lowering, "supports", lambda self, op: False)
        monkeypatch.setattr(model, "simplify", lambda graph, context: graph)
    got = outputs(backend, name)
    assert np.isfinite(got).all()
    has_units = request.node.callspec.params["backend"] in ("matrix", "cuda")
    assert max(map(relative_error, got, expected(name))) < CASES[name][3 if has_units else 2]
