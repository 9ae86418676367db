"""A Vulkan backend that interprets the shipped SPIR-V, at any subgroup size and matrix shape.

It models the specification, and no GPU. It raises a Fault on an access out of bounds, a race, a
barrier or a matrix operation that only some threads reach, a shuffle from a lane that is not
running, and a misaligned matrix. Memory that nothing has written holds NaN.
"""

import threading
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from interpreter import machine
from interpreter.compiler import compiled
from interpreter.machine import HISTORY, POISON, Fault
from vkq.backends.spirv.limits import require_within, specialization, subgroup_of
from vkq.backends.spirv.overlap import default_overlap
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tasks import push_bytes, slots_of
from vkq.backends.spirv.tiles import default_config
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.device import VulkanDevice
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.tasks import Buffer


class InterpretedBackend(VulkanBackend):
    """`kernels` has the names of those that have run."""

    def __init__(self, capabilities, choose=default_config):
        self.capabilities, self.choose, self.kernels = capabilities, choose, set()
        self._device = SimpleNamespace(lock=threading.RLock(), capabilities=capabilities)

    def workspace(self):
        return _Workspace(self._device, self._execute)

    def load(self, graph, cache, order="overlap"):
        device = VulkanDevice(self.workspace(), cache, self.choose)
        return DeviceRunner(device, graph, default_overlap(self.capabilities))

    def close(self):
        pass

    def kernel_for(self, task):
        constants = specialization(task, self.capabilities)
        require_within(task, constants, self.capabilities)
        size = subgroup_of(task, self.capabilities) or 32
        return compiled(pipeline(task.kernel).code, constants, size)

    def _execute(self, waves):
        scratch = {}

        def binding(at, written):
            if (storage := at.buffer.place or scratch.get(at.buffer)) is None:
                storage = scratch[at.buffer] = Storage(at.buffer.size)
            words = slice(at.offset // 4, (at.offset + at.size) // 4)
            return storage.words[words], storage.history[words] if at.buffer in written else None

        for wave in waves:
            machine.begin_wave()
            written = {at.buffer for task in wave for at in task.writes}
            for task in wave:
                self.kernels.add(task.kernel)
                bindings = [binding(at, written) for at in slots_of(task)]
                push = np.frombuffer(push_bytes(task), np.uint32)
                try:
                    kernel = self.kernel_for(task)
                    kernel.dispatch(task.grid, task.constants["THREADS"], bindings, push)
                except Fault as fault:
                    raise Fault(f"{task.label}: {fault}, with {dict(task.constants)}") from None


class Storage:
    def __init__(self, size):
        self.words = np.full(-(-size // 4), POISON, np.uint32)

    @cached_property
    def history(self):
        return np.zeros(len(self.words), HISTORY)


def _bytes(at):
    return at.buffer.place.words.view(np.uint8)[at.offset : at.offset + at.size]


def _nothing(*_):
    pass


class _Program:
    def __init__(self, waves, execute):
        self.waves, self._execute = waves, execute

    def run(self, positions=1, live=1):
        self._execute(self.waves)

    def is_short(self, positions=1):
        return False

    start = run_by_workgroup = run
    wait = close = _nothing


class _Workspace:
    """A workspace that is its own heap."""

    closed = False
    arena = require_open = close = __exit__ = _nothing

    def __init__(self, device, execute):
        self.device, self.heap, self._execute = device, self, execute

    def __enter__(self):
        return self

    def record(self, waves):
        return _Program(waves, self._execute)

    program = record

    def record_best(self, plan):
        return self.record(plan(self.device.capabilities))

    def allocate(self, size):
        return Buffer(size, Storage(size)).whole()

    def zeros(self, size):
        return self.upload([np.zeros(size, np.uint8)])

    def mapped(self, size):
        at = self.zeros(size)
        return at, _bytes(at)

    def upload(self, arrays):
        data = b"".join(array.tobytes() for array in arrays)
        at = self.allocate(len(data))
        _bytes(at)[:] = np.frombuffer(data, np.uint8)
        return at

    def write(self, writes, copies=()):
        for at, array in writes:
            _bytes(at)[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        for source, target in copies:
            _bytes(target)[: source.size] = _bytes(source)

    def send(self, at, array):
        self.write([(at, array)])

    def read(self, at):
        return _bytes(at).copy()

    def on_host(self):
        return self
