"""Backends that come from other packages."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import entry_points

import numpy as np
import pytest

import abacus
import vkq
from commands import result_of
from environment import DATA
from vkq import backends
from vkq.backends.base import PAGE, Backend, Runner

SAVED = DATA / "saved-v1"
PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "abacus"
version = "1"
entry-points."vkq.backends" = { abacus = "abacus", faulty = "abacus.faulty" }
"""
IDS = list(range(5, 290, 12))  # of saved-v1-logits.npy
TEXT = "the sky is blue\nbecause the air scatters light\n" * 8


@pytest.fixture
def registered(monkeypatch):
    """The plugin in this process, which is quicker than a new process for each command."""
    monkeypatch.setitem(backends.BACKENDS, "abacus", "abacus")


def test_vkq_registers_its_own_backends():
    own = {e.name: e.module for e in entry_points(group="vkq.backends") if e.dist.name == "vkq"}
    assert own == {name: f"vkq.backends.{name}" for name in ("vulkan", "cuda", "kompute", "numpy")}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Runs `vkq` where pip has installed the plugin, and a second one that cannot be imported."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    (source / "abacus").mkdir()
    (source / "pyproject.toml").write_text(PROJECT)
    shutil.copy(abacus.__file__, source / "abacus" / "__init__.py")
    (source / "abacus" / "faulty.py").write_text("raise OSError('no beads')")
    install = ["pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", *install, source], check=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def run(*arguments, status=0):
        line, env = [sys.executable, "-m", "vkq", *arguments], os.environ | {"PYTHONPATH": path}
        done = subprocess.run(line, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.mark.parametrize(
    ("own", "protocol"), [(abacus.Abacus, Backend), (abacus.AbacusRunner, Runner)]
)
def test_the_plugin_has_only_the_protocols_members(own, protocol):
    def public(names):
        return {name for name in names if not name.startswith("_")}

    assert own.__bases__ == (object,)
    assert public(dir(own)) == public([*vars(protocol), *protocol.__annotations__])


def test_an_installed_plugin_is_listed_checked_and_run(command):
    listed = command("devices")
    assert "abacus 0: beads" in listed
    assert "the faulty backend cannot start (no beads)" in listed
    assert "self-test passed" in command("devices", "--check", "--device", "beads")
    ran = json.loads(command("run", SAVED, "Hi", "-n", "3", "--backend", "abacus", "--json"))
    assert (ran["backend"], ran["device"]) == ("abacus", "beads")


def test_a_plugin_gives_the_saved_logits(registered):
    with vkq.load(SAVED, backend="abacus", act_bits=16) as model:
        logits = model.logits(IDS)
    assert np.abs(logits - np.load(DATA / "saved-v1-logits.npy")).max() < 0.02


def test_a_plugin_batches_requests_that_share_a_page(registered):
    def texts(backend, parallel):
        with vkq.load(SAVED, backend=backend, act_bits=16, parallel=parallel) as model:
            prefix = model.decode(model.encode(TEXT)[: PAGE + 8])
            greedy = {"max_tokens": 8, "temperature": 0, "repeat_penalty": 1.5}
            streams = [model.generate(prefix + end, **greedy) for end in (" sky", " air")]
            pieces = list(itertools.zip_longest(*streams, fillvalue=""))
            assert model.statistics.cached_tokens >= PAGE
        return ["".join(own) for own in zip(*pieces, strict=True)]

    wanted = texts("numpy", 1)
    assert texts("abacus", 2) == wanted and len(wanted) == 2 and all(wanted)


def test_perplexity_and_speed_are_measured_on_a_plugin(command, tmp_path):
    (file := tmp_path / "text").write_text(TEXT)
    scoring = "perplexity", SAVED, file, "-c", "32", "--chunks", "2", "--act-bits", "16"
    scored = json.loads(command(*scoring, "--backend", "abacus", "--json"))
    wanted = result_of(*scoring, "--backend", "numpy")["perplexity"]
    assert (scored["backend"], scored["perplexity"]) == ("abacus", pytest.approx(wanted, rel=1e-3))
    timing = "bench", "model", SAVED, "-p", "0", "-n", "2", "-r", "1"
    timed = json.loads(command(*timing, "--backend", "abacus", "--json"))
    assert timed["decode_tokens_per_s"] > 0 and "device_bytes" not in timed


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("bench model MODEL -p 4 -n 2 --breakdown", "--breakdown needs device timestamps"),
        ("run MODEL Hi --trace TRACE", "--trace needs device timestamps"),
        ("run MODEL Hi --profile portable", "the abacus backend has no profiles"),
        ("bench overlap --quick", "the abacus backend cannot be timed"),
        ("tune MODEL", "the abacus backend cannot be timed"),
    ],
)
def test_what_needs_vulkan_is_refused_in_one_line(command, tmp_path, arguments, complaint):
    paths = {"MODEL": SAVED, "TRACE": tmp_path / "trace.json"}
    words = [paths.get(word, word) for word in arguments.split()]
    last = command(*words, "--backend", "abacus", status=1).splitlines()[-1]
    assert last.startswith(f"Error: {complaint}") and "vulkan" in last


def test_a_missing_extra_gets_the_command_that_installs_it():
    code = "import sys, vkq; sys.modules['kp'] = None; vkq.load('none', backend='kompute')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert '-m pip install "vkq[kompute]"' in done.stderr.splitlines()[-1]
