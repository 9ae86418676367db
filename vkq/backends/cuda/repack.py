"""Repacks a file's bytes on a CUDA device."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from vkq.backends.cuda.arguments import Out
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.launch import Pointer
from vkq.backends.cuda.memory import Heap, pointer_to
from vkq.backends.cuda.tasks import Program, cuda_task
from vkq.dispatch.repack import STAGING_BYTES, RepackBuffers, Repacker, RepackPart
from vkq.dispatch.tasks import Range
from vkq.weights.packed import ceil_div

_THREADS = 256


class CudaRepacker(Repacker):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._heap = gpu, Heap(gpu)
        super().__init__(self._heap)

    def staging(self) -> np.ndarray:
        return self._on_host

    def run(
        self, size: int, tiles: int, parts: Sequence[RepackPart], buffers: RepackBuffers
    ) -> None:
        self._gpu.write(pointer_to(self._on_device), self._on_host[:size])
        tasks = [
            cuda_task(
                "repack",
                {},
                (ceil_div(2 * part.tile_words, _THREADS), tiles, 1),
                _THREADS,
                part=part,
                staged=self._on_device,
                bit_maps=buffers.bit_maps,
                result=Out(buffers.result),
                fault=Out(buffers.fault),
            )
            for part in parts
        ]
        for work in Program([tasks]).works(Pointer(0), early=False):
            self._gpu.run(work)
        self._gpu.wait()

    def close(self) -> None:
        super().close()
        self._heap.close()

    @cached_property
    def _on_host(self) -> np.ndarray:
        at, mapped = self._gpu.allocate_on_host(STAGING_BYTES)
        self._heap.keep(at)
        return mapped

    @cached_property
    def _on_device(self) -> Range:
        return self._heap.allocate(STAGING_BYTES)
