"""Repacks a file's bytes on a Vulkan device."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property

import numpy as np

from vkq.backends.spirv.tasks import spirv_task
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.repack import STAGING_BYTES, RepackBuffers, Repacker, RepackPart
from vkq.dispatch.tasks import Cost, Range
from vkq.weights.packed import ceil_div

_THREADS = 64
_WORK_A_WORD = 1024  # in multiplies, which the watchdog's budget counts


class VulkanRepacker(Repacker):
    """It takes over the workspace, whose memory is needed only while a model loads."""

    def __init__(self, space: Workspace) -> None:
        super().__init__(space.heap)
        self._space = space

    def staging(self) -> np.ndarray:
        return self._on_host[1]

    def run(
        self, size: int, tiles: int, parts: Sequence[RepackPart], buffers: RepackBuffers
    ) -> None:
        staged = self._on_device.part(0, size)
        self._space.heap.write([], [(self._on_host[0].part(0, size), staged)])
        tasks = [
            spirv_task(
                "repack",
                {"THREADS": _THREADS},
                {"staged": staged, **buffers._asdict()},
                (ceil_div(part.tile_words, _THREADS), tiles, 1),
                part._asdict(),
                cost=Cost(tiles, _WORK_A_WORD * part.tile_words),
            )
            for part in parts
        ]
        with closing(self._space.program([[task] for task in tasks])) as program:
            program.run()

    def close(self) -> None:
        super().close()
        self._space.close()

    @cached_property
    def _on_host(self) -> tuple[Range, np.ndarray]:
        return self._space.heap.mapped(STAGING_BYTES)

    @cached_property
    def _on_device(self) -> Range:
        return self._space.heap.allocate(STAGING_BYTES)
