"""A model's share of a Kompute device, as the runner sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from vkq.backends.kompute.program import Program
from vkq.backends.kompute.tensors import Tensors
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.lowering import SpirvLowering
from vkq.backends.spirv.tiles import default_config
from vkq.dispatch.device import Plan
from vkq.dispatch.steps import StepKey
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave
from vkq.graph.state import CacheShape


class KomputeDevice:
    def __init__(self, tensors: Tensors, shape: CacheShape, caps: Capabilities) -> None:
        self._tensors = tensors
        self.lowering = SpirvLowering(tensors, shape, caps, default_config, binds_parts=False)

    @contextmanager
    def using(self) -> Iterator[None]:
        self._tensors.require_open()
        yield

    def host_buffer(self, size: int) -> tuple[Range, Callable[[], np.ndarray]]:
        at = self._tensors.zeros(size)
        return at, lambda: self._tensors.read(at)

    def send(self, at: Range, array: np.ndarray) -> None:
        self._tensors.write([(at, array)])

    def reserve(self, waves: Sequence[Wave]) -> None:
        """Does nothing: Kompute binds whole tensors, so each program has its own scratch."""

    def record(self, key: StepKey, plan: Plan) -> Program:
        return Program(self._tensors, self.lowering.caps, plan(self.lowering))

    def close(self) -> None:
        self._tensors.close()
