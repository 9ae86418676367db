"""Device memory as Kompute has it: whole tensors, each with a copy on the host."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from vkq.dispatch.tasks import Buffer, Copies, Range, Writes
from vkq.errors import DeviceError
from vkq.weights.packed import ceil_div

_handlers = logging.root.handlers[:]
kp: Any = import_module("kp")
logging.root.handlers[:] = _handlers  # importing it sets up the program's logging


@contextmanager
def reported(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(f"Kompute cannot {action}: {error}") from None


class Tensors:
    """The `Memory` of one model or matmul. Writes reach the device at the next `flush`."""

    def __init__(self, manager: Any) -> None:
        self.manager, self.closed = manager, False
        self._owned: list[Any] = []
        self._changed: dict[Buffer, None] = {}
        self._sequence = self.own(manager.sequence())

    def own(self, resource: Any) -> Any:
        """Keeps a resource, which is destroyed with the tensors."""
        self._owned.append(resource)
        return resource

    def allocate(self, size: int) -> Range:
        self.require_open()
        with reported(f"allocate {size / 2**20:.0f} MiB"):
            tensor = self.manager.tensor_t(np.zeros(ceil_div(size, 4), np.uint32))
        return Buffer(size, self.own(tensor)).whole()

    def zeros(self, size: int) -> Range:
        at = self.allocate(size)
        self._changed[at.buffer] = None
        return at

    def upload(self, arrays: Sequence[np.ndarray]) -> Range:
        data = np.concatenate([_bytes(array) for array in arrays])
        at = self.allocate(len(data))
        self.write([(at, data)])
        return at

    def write(self, writes: Writes, copies: Copies = ()) -> None:
        """Writes and copies ranges.

        The rest of each tensor goes back to what the host last saw of it.
        """
        self.require_open()
        for buffer in {source.buffer for source, _ in copies}:  # only the host can copy a part
            self._fetch(buffer)
        for at, array in [*writes, *((to, _host(source)) for source, to in copies)]:
            _host(at)[: array.nbytes] = _bytes(array)
            self._changed[at.buffer] = None

    def flush(self) -> None:
        self.require_open()
        if self._changed:
            with reported("copy to the device"):
                self._sequence.eval(kp.OpTensorSyncDevice([one.place for one in self._changed]))
            self._changed.clear()

    def read(self, at: Range) -> np.ndarray:
        self._fetch(at.buffer)
        return _host(at).copy()

    def on_host(self) -> "Tensors":
        """Gives the device's memory: Kompute's kernels get no other."""
        return self

    def _fetch(self, buffer: Buffer) -> None:
        self.flush()
        with reported("copy from the device"):
            self._sequence.eval(kp.OpTensorSyncLocal([buffer.place]))

    def close(self) -> None:
        self.closed = True
        while self._owned:
            self._owned.pop().destroy()

    def require_open(self) -> None:
        if self.closed:  # freed handles would crash the driver
            raise DeviceError("the model's device is closed: load the model again")


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _host(at: Range) -> np.ndarray:
    data: np.ndarray = at.buffer.place.data().view(np.uint8)
    return data[at.offset : at.offset + at.size]
