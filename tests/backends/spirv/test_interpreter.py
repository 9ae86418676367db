"""The interpreter notices faults: those planted in the shipped modules, and in small shaders."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

import vkq
from devices import LARGE
from environment import TOOLS
from interpreter import InterpretedBackend, Storage, machine
from interpreter.compiler import compiled
from interpreter.declarations import Unsupported
from interpreter.machine import POISON, Fault
from matrices import random_values
from vkq.backends.spirv import matmul, reflection
from vkq.backends.spirv.limits import specialization
from vkq.backends.spirv.pipelines import pipeline
from vkq.dispatch.tasks import scratch
from vkq.weights.transform import INT8

CONTROL_BARRIER, WORKGROUP, SUBGROUP = 224, 2, 3
AMD = replace(LARGE, subgroup=64, int8_unit=(16, 16, 16))


def multiply(backend, tokens):
    rng = np.random.default_rng(0)
    values, x = random_values(rng, "ternary", (70, 379)), rng.integers(-128, 128, (tokens, 379))
    got = backend.multiply(x.astype(np.int8), INT8, vkq.pack(values))
    np.testing.assert_array_equal(got, x @ values.T)


def without_barriers(code, scope):
    found = list(reflection.instructions(code))
    scopes = {words[1] for opcode, words in found if opcode == 43 and words[2] == scope}
    kept = [
        word
        for opcode, words in found
        if opcode != CONTROL_BARRIER or words[0] not in scopes
        for word in (opcode | len(words) + 1 << 16, *words)
    ]
    return code[:20] + np.array(kept, "<u4").tobytes()


@pytest.mark.parametrize(
    ("kernel", "tokens", "scope"),
    [
        ("decode_dot", 1, WORKGROUP),
        ("decode_matrix", 8, SUBGROUP),
        ("prefill_matrix", 137, WORKGROUP),
    ],
)
def test_a_shipped_kernel_without_its_barriers_is_caught(kernel, tokens, scope):
    class Planted(InterpretedBackend):
        def kernel_for(self, task):
            if task.kernel != kernel:
                return super().kernel_for(task)
            code = without_barriers(pipeline(kernel).code, scope)
            return compiled(code, specialization(task, AMD), AMD.subgroup)

    multiply(InterpretedBackend(AMD), tokens)
    with pytest.raises(Fault, match=f"{kernel} .*: race"):
        multiply(Planted(AMD), tokens)


def test_scratch_memory_that_is_a_word_short_is_caught(monkeypatch):
    monkeypatch.setattr(matmul, "scratch", lambda size: scratch(size - 4))
    with pytest.raises(Fault, match="prepare .*: out of bounds: writes"):
        multiply(InterpretedBackend(AMD), 1)


def test_a_kernel_that_runs_in_narrower_subgroups_than_it_was_told_is_caught():
    class Planted(InterpretedBackend):
        def kernel_for(self, task):
            return compiled(pipeline(task.kernel).code, specialization(task, AMD), 32)

    with pytest.raises(Fault):
        multiply(Planted(AMD), 137)


SHADER = """#version 450
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
layout(local_size_x = 128) in;
layout(binding = 0) buffer Data { uint data[]; } words;
shared uint tile[128];
#define Floats coopmat<float, gl_ScopeSubgroup, 8, 8, gl_MatrixUseAccumulator>
uint collatz(uint n) {
    for (uint steps = 0;; ++steps) {
        if (n == 1) return steps;
        n = n %% 2 == 0 ? n / 2 : 3 * n + 1;
    }
}
void main() {
    uint t = gl_LocalInvocationID.x, own[4];
    %s;
}"""


@pytest.fixture
def run(tmp_path):
    def run_shader(body, lanes=64, workgroups=1):
        (tmp_path / "a.comp").write_text(SHADER % body)
        command = [TOOLS / "bin/glslang", "--quiet", "--target-env", "vulkan1.1", "a.comp"]
        subprocess.run(command, cwd=tmp_path, check=True)
        storage = Storage(4 * 128)
        machine.begin_wave()
        kernel = compiled((tmp_path / "comp.spv").read_bytes(), (), lanes)
        kernel.dispatch((workgroups, 1, 1), 128, [(storage.words, storage.history)], None)
        return storage.words.tolist()

    return run_shader


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("words.data[t + 1] = t", "out of bounds: writes word 128 of `words`, which has 128"),
        ("words.data[t] = tile[t + 1]", "out of bounds: index 128 of 128"),
        ("own[t] = 1", "out of bounds: index 4 of 4"),
        ("tile[t] = t; own[0] = tile[t ^ 1]", "race: reads .* `tile`, which another lane writes"),
        ("tile[t] = t; subgroupBarrier(); own[0] = tile[t % 64]", "another subgroup writes"),
        ("own[0] = tile[t ^ 1]; tile[t] = t", "race: writes .* another lane reads"),
        ("own[0] = tile[0]; if (t == 0) tile[0] = 1", "race: writes .* another lane reads"),
        ("tile[0] = t", "race: writes .* another lane writes"),
        ("atomicAdd(tile[0], 1); own[0] = tile[0]", "race: reads .* another lane updates"),
        ("words.data[t] = t; barrier(); own[0] = words.data[t ^ 64]", "race: reads .* `words`"),
        ("if (t < 64) barrier()", "only part of a workgroup reaches a barrier"),
        ("if (t % 2 == 0) barrier()", "only part of a subgroup reaches a barrier"),
        ("own[0] = subgroupShuffleXor(t, 64)", "a shuffle reads lane 64"),
        ("if (t % 2 == 0) own[0] = subgroupShuffleXor(t, 1)", "a shuffle reads lane 1"),
        ("Floats m; coopMatLoad(m, tile, 1, 8, 0)", "not aligned to 16 bytes"),
        ("Floats m; coopMatLoad(m, tile, t & 4, 8, 0)", "disagree on a matrix's address"),
        ("Floats m; coopMatLoad(m, tile, 80, 8, 0)", "out of bounds: reads word 128 of `tile`"),
    ],
)
def test_each_kind_of_fault_is_named(run, body, fault):
    with pytest.raises(Fault, match=fault):
        run(body)


def test_workgroups_that_write_one_word_race(run):
    with pytest.raises(Fault, match="another workgroup writes"):
        run("words.data[t] = gl_WorkGroupID.x", workgroups=2)


def test_what_is_undefined_is_poison(run):
    body = "words.data[t] = t == 0 ? tile[0] : t == 1 ? own[0] : t == 2 ? 1 / (t - 2) : 1u << t"
    assert run(body) == [POISON] * 3 + [1 << t for t in range(3, 32)] + [POISON] * 96


@pytest.mark.parametrize("lanes", [32, 64, 128])
def test_lanes_that_branch_apart_meet_again(run, lanes):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    sums = np.reshape([steps(t + 1) for t in range(128)], (-1, lanes)).sum(1).repeat(lanes)
    assert run("words.data[t] = subgroupAdd(collatz(t + 1))", lanes) == sums.tolist()


def test_an_unknown_instruction_is_named(run):
    with pytest.raises(Unsupported, match="lacks OpBitReverse"):
        run("words.data[t] = bitfieldReverse(t)")
