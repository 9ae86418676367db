"""Runs `vkq quantize` on tiny models, and reads what it wrote."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from click.testing import CliRunner

import vkq
from tiny_models import VOCABULARY
from vkq import backends
from vkq.cli import main
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.calibrate import text

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()


@contextmanager
def quick_on_numpy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "BACKENDS", {"numpy": "vkq.backends.numpy"})
        patch.setattr(text, "TOKENS", {"normal": 1024, "high": 2048})
        patch.setattr(text, "_ENOUGH_TOKENS", 1024)
        patch.setattr(text, "_CHUNK", 64)
        yield


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def facts(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def quantize(model, folder, *options):
    return facts("quantize", model, "-o", folder, *options)


def refusal(model, folder, *options):
    return command("quantize", model, "-o", folder, *options, status=1).stderr


def logits_of(model, **settings):
    with vkq.load(model, backend="numpy", **settings) as loaded:
        return loaded.logits(IDS)


def median_error(original, model, **settings):
    """Of the positions' logits. A few are far off wherever a rounding changes a token's experts."""
    expected = logits_of(original)
    errors = np.linalg.norm(logits_of(model, **settings) - expected, axis=1)
    return np.median(errors / np.linalg.norm(expected, axis=1))


def graph_of(model):
    return build_graph(open_checkpoint(model))


def matrices_of(model):
    return {p.name: (p, inputs) for p, inputs in graph_of(model).block_projections()}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
