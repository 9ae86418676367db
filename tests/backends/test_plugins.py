"""Backends that come from other packages."""

import json
import os
import subprocess
import sys
from importlib.metadata import entry_points

from environment import DATA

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
PLUGIN = """
from vkq.backends.base import DeviceInfo
from vkq.backends.numpy import NumpyBackend

class Abacus(NumpyBackend):
    name, device = "abacus", "beads"

def devices():
    return [DeviceInfo("abacus", 0, "beads", is_gpu=False)]

def open_backend(device=None):
    return Abacus()
"""


def test_vkq_registers_its_own_backends():
    own = {e.name: e.module for e in entry_points(group="vkq.backends") if e.dist.name == "vkq"}
    assert own == {name: f"vkq.backends.{name}" for name in ("vulkan", "cuda", "kompute", "numpy")}


def test_an_installed_plugin_is_listed_checked_and_run(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    (source / "abacus").mkdir(parents=True)
    (source / "pyproject.toml").write_text(PROJECT)
    (source / "abacus" / "__init__.py").write_text(PLUGIN)
    (source / "abacus" / "faulty.py").write_text("raise OSError('no beads')")
    install = ["pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", *install, source], check=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def vkq(*arguments):
        command = [sys.executable, "-m", "vkq", *arguments]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )

    listed = vkq("devices").stdout
    assert "abacus 0: beads" in listed
    assert "the faulty backend cannot start (no beads)" in listed
    assert "self-test passed" in vkq("devices", "--check", "--device", "beads").stdout
    ran = json.loads(vkq("run", SAVED, "Hi", "-n", "3", "--backend", "abacus", "--json").stdout)
    assert (ran["backend"], ran["device"]) == ("abacus", "beads")


def test_a_missing_extra_gets_the_command_that_installs_it():
    code = "import sys, vkq; sys.modules['kp'] = None; vkq.load('none', backend='kompute')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[kompute]"' in done.stderr.splitlines()[-1]
