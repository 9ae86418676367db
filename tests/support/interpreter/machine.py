"""Builds machine.cpp, and calls it."""

import ctypes
import hashlib
import os
import subprocess
from ctypes import c_char, c_char_p, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vkq.files import cache_dir

HERE = Path(__file__).parent
COMPILE = [
    *("g++", "-std=c++17", "-O2", "-ftree-vectorize", "-fvect-cost-model=cheap", "-march=native"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-w", "-shared", "-fPIC"),
]
POISON = 0xFFA5A5A5
HISTORY = np.dtype((np.uint32, 6))  # of one word, as races.h has it


class Fault(AssertionError):
    """A shader did something whose result Vulkan does not define."""


class Variable(NamedTuple):
    name: str
    storage: str
    binding: int
    words: int  # if it is in shared memory


class _Memory(ctypes.Structure):
    _fields_ = (
        *(("words", c_void_p), ("history", c_void_p), ("name", c_char_p)),
        *(("size", c_uint32), ("is_buffer", c_uint32)),
    )


class _Dispatch(ctypes.Structure):
    _fields_ = (
        *(("code", c_void_p), ("constants", c_void_p), ("memories", c_void_p)),
        *(("counts", c_uint32 * 8), ("fault_at", c_uint32), ("fault", c_char * 256)),
    )


@cache
def _library():
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    folder = Path(os.environ.get("VKQ_EMULATOR_CACHE") or cache_dir())
    built = folder / f"interpreter-{hashlib.sha256(sources).hexdigest()[:16]}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        own = built.with_suffix(f".{os.getpid()}")
        subprocess.run([*COMPILE, HERE / "machine.cpp", "-o", own], check=True)
        own.replace(built)
    library = ctypes.CDLL(str(built))
    library.operations.restype, library.evaluate.restype = c_char_p, c_uint32
    library.dispatch.restype = ctypes.c_bool
    return library


@cache
def operations():
    return {name: i for i, name in enumerate(_library().operations().decode().split())}


def evaluate(operation, a, b=0, c=0):
    return _library().evaluate(operations()[operation], a, b, c, 0)


def begin_wave():
    """Orders all that ran before all that follows, as a pipeline barrier does."""
    _library().begin_wave()


@cache
def _registers(size):
    return np.empty(size, np.uint32)


@dataclass(frozen=True)
class Kernel:
    code: np.ndarray
    constants: np.ndarray
    registers: int
    lanes: int
    variables: list[Variable]
    functions: dict[int, str]  # by address

    def dispatch(self, grid, threads, bindings, push):
        """A binding is its words and their history. The history is None if nothing writes them."""
        arrays, memories = [], (_Memory * len(self.variables))()
        for index, (name, storage, binding, size) in enumerate(self.variables):
            if storage == "Workgroup":
                words, history = np.empty(size, np.uint32), np.zeros(size, HISTORY)
            else:
                words, history = (push, None) if storage == "PushConstant" else bindings[binding]
            arrays.append((words, history))
            pointers = words.ctypes.data, None if history is None else history.ctypes.data
            memories[index] = *pointers, name.encode(), len(words), storage != "Workgroup"
        counts = len(self.constants), len(memories), self.registers, threads, self.lanes, *grid
        job = _Dispatch(
            self.code.ctypes.data, self.constants.ctypes.data, ctypes.addressof(memories), counts
        )
        room = _registers(1 << (self.registers * (threads + self.lanes)).bit_length())
        if not _library().dispatch(ctypes.byref(job), c_void_p(room.ctypes.data)):
            function = self.functions[max(at for at in self.functions if at <= job.fault_at)]
            raise Fault(f"{job.fault.decode()}, in {function}()")
