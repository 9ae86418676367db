"""Barriers, the floor of limits, caches on disk, and machines without Vulkan."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import vkq
from environment import ON_GPU, TOOLS
from vkq.backends.base import Sampling
from vkq.backends.spirv import limits
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import MODULES, pipeline, pipeline_names
from vkq.backends.vulkan import find_device, open_backend
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.dispatch.waves import schedule
from vkq.engine import Engine
from vkq.files import cache_dir
from vkq.tools.random_weights import SHAPES, Recipe, head_recipe, random_model
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform

needs_tools = pytest.mark.skipif(ON_GPU, reason="runs with the tools of `make test`")
ONES = vkq.pack(np.ones((3, 64), int), "binary")


@needs_tools
def test_the_validation_layer_objects_to_a_missing_barrier(open_vulkan, validation_log):
    backend = open_vulkan("portable")
    with backend.workspace() as space:
        tasks = VulkanMatmul(space, Projection("w", ONES, InputTransform()), 64, 1).tasks(
            backend.choose
        )
        waves = schedule(tasks)
        assert len(waves) == 2  # quantize, then multiply
        space.record(waves)
        assert validation_log.read() == ""
        space.record([waves[0] + waves[1]])
        assert "READ_AFTER_WRITE" in validation_log.read().replace("-", "_")


def test_portable_modules_need_nothing_beyond_vulkan_1_1():
    portable = [p for p in map(pipeline, pipeline_names()) if p.tier == "portable"]
    assert len(portable) >= 10
    for one in portable:
        assert not one.features
        assert one.capabilities == {1}, one.name  # Shader: no small types and no subgroups
        assert int.from_bytes(one.code[4:8], "little") <= 0x10300  # SPIR-V 1.3
        assert max(one.bindings.values()) < 8
        assert 4 * len(one.push) <= 128


def shared_bytes(task, folder):
    """What the specialized module declares, worked out by SPIRV-Tools and not by vkq."""
    ids = {
        name: number
        for name, number in pipeline(task.kernel).constants.items()
        if name in task.constants
    }
    values = [(number, task.constants[name]) for name, number in ids.items()]
    defaults = " ".join(f"{n}:{str(v).lower() if isinstance(v, bool) else v}" for n, v in values)
    frozen = folder / "frozen.spv"
    passes = ["--freeze-spec-const", "--fold-spec-const-op-composite"]
    module = MODULES / f"{task.kernel}.spv"
    optimize = [TOOLS / "bin/spirv-opt", "--set-spec-const-default-value", defaults, *passes]
    subprocess.run([*optimize, module, "-o", frozen], check=True)
    listing = subprocess.check_output([TOOLS / "bin/spirv-dis", "--raw-id", frozen], text=True)
    made = {w[0]: w[2:] for line in listing.splitlines() if (w := line.split())[1:2] == ["="]}

    def size(name):
        match made[name]:
            case ["OpTypeArray", element, length]:
                return size(element) * int(made[length][2])
            case ["OpTypeVector", element, length]:
                return size(element) * int(length)
            case ["OpTypePointer", _, pointee]:
                return size(pointee)
        assert made[name][0] in ("OpTypeInt", "OpTypeFloat", "OpTypeBool")
        return 4

    return sum(
        size(op[1]) for op in made.values() if op[0] == "OpVariable" and op[2] == "Workgroup"
    )


@pytest.fixture(scope="module")
def large_runner(open_vulkan):
    shape = replace(SHAPES["llama-8b"], layers=1, vocabulary=70_000)
    graph = random_model(shape, Recipe.named("mixed", 32), head_recipe(4), 4096)
    with closing(Engine(open_vulkan("portable"), graph, 4096)) as engine:
        yield engine.runner


@needs_tools
@pytest.mark.parametrize("is_gpu", [True, False])
def test_a_large_model_keeps_to_the_floor_in_the_portable_tier(large_runner, tmp_path, is_gpu):
    """The other tests run the portable tier under these limits. This one plans Llama 8B's steps."""
    caps = large_runner.device.lowering.caps = Capabilities(is_gpu=is_gpu)
    steps = [("decode", 1), ("decode", 8, 4096), ("body", 1024, 1024, True)]
    tasks = [task for step in steps for wave in large_runner.waves(*step) for task in wave]
    assert any(task.arguments.get("first_row") for task in tasks)  # the head needed two bindings
    for task in tasks:
        assert pipeline(task.kernel).tier == "portable"
        assert task.constants["THREADS"] <= 64
        assert max(task.grid) <= 65_535
        assert all(at.size <= 128 << 20 for at in task.reads + task.writes)
    distinct = {(pipeline(task.kernel), tuple(task.constants.items())): task for task in tasks}
    declared = [shared_bytes(task, tmp_path) for task in distinct.values()]
    assert 0 < max(declared) <= 16 << 10
    assert declared == [
        limits.shared_bytes(pipeline(task.kernel), limits.specialization(task, caps))
        for task in distinct.values()
    ]


def test_closing_the_backend_under_a_running_generator_is_clean():
    backend = open_backend()
    shape = replace(SHAPES["smollm2-135m"], layers=0, vocabulary=64)
    engine = Engine(backend, random_model(shape, Recipe.named("binary"), head_recipe(1), 64), 64)
    tokens = engine.generate([1], Sampling(), 10)
    assert 0 <= next(tokens) < 64
    backend.close()
    with pytest.raises(vkq.Error, match="closed"):
        next(tokens)
    with pytest.raises(vkq.Error, match="closed"):
        engine.logits([1])
    engine.close()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-3], lambda data: b"junk" * 30, lambda data: b""]
)
def test_a_damaged_pipeline_cache_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))
    path = cache_dir() / "pipelines" / f"{find_device().identity}.bin"

    def multiply():
        with closing(open_backend()) as backend:
            assert backend.multiply(np.ones((1, 64), np.int8), INT8, ONES).tolist() == [[64] * 3]
        return path.read_bytes()

    damaged = damage(multiply())
    path.write_bytes(damaged)
    assert multiply() != damaged


@pytest.mark.parametrize("missing", ["loader", "driver"])
def test_without_vulkan_the_error_says_what_to_install(tmp_path, missing):
    hide = "import cffi, click, numpy, sys; sys.platform = 'darwin'\n"  # its loader is not here
    script = (hide if missing == "loader" else "") + "from vkq.cli import main; main()"
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))

    def run(*arguments):
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.run(command, env=os.environ | nowhere, capture_output=True, text=True)

    failed = run("run", str(tmp_path), "hi", "--backend", "vulkan")
    assert failed.returncode == 1
    assert len(failed.stderr.splitlines()) == 1
    assert missing in failed.stderr and "install" in failed.stderr
    listed = run("devices")
    assert listed.returncode == 0
    assert "numpy" in listed.stdout and "install" in listed.stdout
