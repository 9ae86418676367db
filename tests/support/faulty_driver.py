"""A layer between vkq and the real driver, and a model that is cheap to compile."""

import sys
from collections import Counter
from contextlib import closing

import numpy as np

from vkq.backends.base import Sampling
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.vulkan import logical, open_backend
from vkq.backends.vulkan.loader import NULL, ffi, lib
from vkq.engine import Engine
from vkq.tools.random_weights import Recipe, Shape, head_recipe, random_model

HOST_MEMORY, DEVICE_MEMORY, TIMEOUT, DEVICE_LOST, UNKNOWN = -1, -2, 2, -4, -13
TINY = random_model(Shape(1, 64, 64, 2, 1, 300), Recipe.named("binary"), head_recipe(1), 1024)
PROMPT = np.random.default_rng(0).integers(0, 300, 600).tolist()

_MADE_BY = {"ComputePipelines": "Pipeline", "DescriptorSets": None}  # sets go with their pool


def tiny_tokens(backend=None):
    """Loads, decodes and closes."""
    with closing(backend or open_backend()) as opened, closing(Engine(opened, TINY, 64)) as engine:
        return list(engine.generate(PROMPT[:1], Sampling(temperature=1.0, seed=1), 6))


def finish_closing():
    """A device that was closed while it was busy is destroyed later. This waits for that."""
    for one in logical._closing.copy():
        one.tidy(600)


class FaultyDriver:
    """`replaced[name]` is called with the real function, and then the arguments."""

    def __init__(self, monkeypatch):
        finish_closing()
        self.calls, self.live, self.replaced = Counter(), Counter(), {}
        self._devices = set()  # the garbage collector may close another test's at any time
        for name, module in list(sys.modules.items()):
            if name.startswith("vkq.backends.vulkan") and vars(module).get("lib") is lib:
                monkeypatch.setattr(module, "lib", self)

    def __getattr__(self, name):
        def real(*arguments):
            result = getattr(lib, name)(*arguments)
            self._count_objects(name, arguments, result)
            return result

        def call(*arguments):
            self.calls[name] += 1
            if name in self.replaced:
                return self.replaced[name](real, *arguments)
            return real(*arguments)

        return call

    @property
    def leaked(self):
        return {kind: count for kind, count in self.live.items() if count}

    def fail(self, name, result, at=1):
        """Only the `at`th call from now fails."""
        wanted = self.calls[name] + at
        self.replaced[name] = lambda real, *a: result if self.calls[name] == wanted else real(*a)

    def on_compiling(self, kernel, replacement):
        """`replacement(real, *arguments)` stands for vkCreateComputePipelines, for one kernel."""
        code, modules = pipeline(kernel).code, {}

        def create_module(real, handle, info, allocator, out):
            result = real(handle, info, allocator, out)
            modules[out[0]] = ffi.buffer(info.pCode, info.codeSize)[:] == code
            return result

        def compile_pipeline(real, *arguments):
            chosen = modules.get(arguments[3].stage.module)
            return replacement(real, *arguments) if chosen else real(*arguments)

        self.replaced["vkCreateShaderModule"] = create_module
        self.replaced["vkCreateComputePipelines"] = compile_pipeline

    def _count_objects(self, name, arguments, result):
        if name == "vkCreateDevice":
            self._devices.add(arguments[-1][0])
        elif arguments[0] not in self._devices:
            return
        for verb in "vkCreate", "vkAllocate":
            kind = name.removeprefix(verb)
            if kind != name and result == 0 and _MADE_BY.get(kind, kind):
                self.live[_MADE_BY.get(kind, kind)] += 1
        if name == "vkFreeCommandBuffers":
            self.live["CommandBuffers"] -= arguments[2]
        elif name.startswith(("vkDestroy", "vkFree")) and arguments[-2] != NULL:
            self.live[name.removeprefix("vkDestroy").removeprefix("vkFree")] -= 1
