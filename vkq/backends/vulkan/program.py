"""Waves, recorded once and replayed; or if that would take too long, run a segment at a time."""

import math
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from vkq.backends.spirv import segments
from vkq.backends.spirv.segments import Cutter, Pace, Part, work_of
from vkq.backends.spirv.tasks import BINDINGS, push_bytes, slots_of
from vkq.backends.vulkan.kernels import Kernels
from vkq.backends.vulkan.loader import NULL, check, create, ffi, lib, vk
from vkq.backends.vulkan.logical import BETWEEN_WAVES, NO_WORK, LogicalDevice, Submission
from vkq.backends.vulkan.memory import Heap, locate
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.tasks import Range, Task
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError

# The work of a submission before any is timed. A discrete card starts high enough to decode in
# one piece from the first token. Anything else may be as slow as a Raspberry Pi.
FIRST_BUDGET, FIRST_BUDGET_OF_A_DISCRETE_UNIT = 5e7, 2e9
MIN_GROUPS = 4  # in a part of a dispatch, on a device that may be that narrow
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE


class Program:
    """Waves that are ready to run on a device.

    With `stamp_every`, a device timestamp is taken first and after each such run of waves. A run's
    time depends on `positions`, how many a row attends to, and on `live`, the share of the recorded
    rows that are in use. Neither changes the result.
    """

    def __init__(
        self,
        device: LogicalDevice,
        kernels: Kernels,
        heap: Heap,
        waves: Sequence[Wave],
        stamp_every: int = 0,
    ) -> None:
        self._device, self._kernels, self.waves = device, kernels, waves
        self._stamp_every = stamp_every
        self._stamps = len(waves) // stamp_every + 1 if stamp_every else 0
        self._parts = segments.whole(waves)
        tasks = [part.task for part in self._parts]
        self._push = {task: push_bytes(task) for task in tasks}

        discrete = FIRST_BUDGET_OF_A_DISCRETE_UNIT * device.capabilities.units
        self.pace = Pace(discrete if device.physical.is_discrete else FIRST_BUDGET)
        self._fixed_work = sum(work_of(task, 0) for task in tasks)
        self._work_a_position = sum(work_of(task, 1) for task in tasks) - self._fixed_work
        self._started_work = 0.0

        self._pool = self._queries = NULL
        self._whole = NO_WORK
        try:
            self._pipelines = kernels.for_tasks(tasks)
            self._offsets, size = plan_scratch(waves, device.capabilities.alignment)
            self._arena = heap.arena(size)
            if stamp_every:
                self._queries = self._create_queries()
            self._descriptors = self._describe(tasks)
            self._whole = self._record(self._parts, first=True)
        except BaseException:
            self.close()
            raise

    def is_short(self, positions: float = 1) -> bool:
        """Whether the program goes in one submission."""
        work = self._fixed_work + self._work_a_position * positions
        return work <= segments.SLACK * self.pace.budget

    def start(self, positions: float = 1, live: float = 1) -> Any:
        """Starts a run, and returns a fence for `wait`.

        A short program is only queued; a long one runs now.
        """
        if self.is_short(positions):
            self._started_work = live * (self._fixed_work + self._work_a_position * positions)
            return self._device.submit(self._whole)
        self._started_work = 0
        self._run_in_segments(positions, live)
        return self._device.submit(NO_WORK)

    def wait(self, fence: Any) -> None:
        # The wait may have begun late, so it can show that a run was slow, but never that it
        # was fast.
        seconds = self._device.wait(fence)
        if seconds > segments.SLACK * segments.TARGET_SECONDS and self._started_work:
            self.pace.observe(self._started_work, seconds)

    def run(self, times: int = 1, positions: float = 1, live: float = 1) -> None:
        for fence in [self.start(positions, live) for _ in range(times)]:
            self.wait(fence)

    def run_by_workgroup(self) -> None:
        """Runs with every dispatch split as finely as it can be, to test the splitting."""
        cutter, parts = Cutter(self._parts, 1, 1), []
        while not cutter.done:
            parts += cutter.take(0)[0]
        self._device.run_once(self._record(parts, first=True))

    def timed_run(self) -> np.ndarray:
        """Runs once, and returns the seconds from each timestamp to the next."""
        self.run()
        ticks = np.empty(self._stamps, np.uint64)
        result = lib.vkGetQueryPoolResults(
            self._device.handle,
            self._queries,
            0,
            len(ticks),
            ticks.nbytes,
            ffi.from_buffer(ticks),
            8,
            vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT,
        )
        check(result, "read timestamps")
        physical = self._device.physical
        elapsed = np.diff(ticks) & np.uint64(2**physical.timestamp_bits - 1)
        return elapsed * (physical.timestamp_period * 1e-9)

    def close(self) -> None:
        self._device.when_idle(self._destroy)

    def _destroy(self) -> None:
        self._device.free(self._whole)
        lib.vkDestroyDescriptorPool(self._device.handle, self._pool, NULL)
        lib.vkDestroyQueryPool(self._device.handle, self._queries, NULL)
        self._whole, self._pool, self._queries = NO_WORK, NULL, NULL

    def _run_in_segments(self, positions: float, live: float) -> None:
        """Runs a segment at a time.

        Each is sized by the times so far, and recorded while the one before it runs.
        """
        device, caps = self._device, self._device.capabilities
        fewest = caps.units if device.physical.is_discrete else min(caps.units, MIN_GROUPS)
        cutter = Cutter(self._parts, positions, fewest if caps.dispatch_base else math.inf)
        queued: deque[tuple[Submission, Any, float]] = deque()
        device.finish()
        last = None  # when the running segment began
        try:
            while queued or not cutter.done:
                if len(queued) < 2 and not cutter.done:
                    parts, work = cutter.take(self.pace.budget)
                    submission = self._record(parts, first=last is None)
                    queued.append((submission, device.submit(submission), work))
                    last = last or time.perf_counter()
                    continue
                submission, fence, work = queued[0]
                device.wait(fence)
                queued.popleft()
                device.free(submission)
                began, last = last or 0.0, time.perf_counter()
                self.pace.observe(live * work, last - began)
        finally:
            for submission, _, _ in queued:
                device.when_idle(partial(device.free, submission))

    def _record(self, parts: Sequence[Part], first: bool) -> Submission:
        with self._device.recording() as commands:
            if self._stamp_every and first:
                lib.vkCmdResetQueryPool(commands, self._queries, 0, self._stamps)
                self._stamp(commands, 0)
            for index, part in enumerate(parts):
                if index and part.wave != parts[index - 1].wave:
                    BETWEEN_WAVES.record(commands)
                self._dispatch(commands, part)
                if self._stamp_every and part.ends_wave and not (part.wave + 1) % self._stamp_every:
                    self._stamp(commands, (part.wave + 1) // self._stamp_every)
        return Submission([commands])

    def _create_queries(self) -> Any:
        if not self._device.physical.timestamp_bits:
            raise DeviceError(
                f"{self._device.physical.name} has no timestamps to time kernels with"
            )
        info = vk.VkQueryPoolCreateInfo(
            queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._stamps
        )
        return create("QueryPool", self._device.handle, info)

    def _stamp(self, commands: Any, index: int) -> None:
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        lib.vkCmdWriteTimestamp(commands, stage, self._queries, index)

    def _dispatch(self, commands: Any, part: Part) -> None:
        task, layout = part.task, self._kernels.layout
        lib.vkCmdBindPipeline(commands, _COMPUTE, self._pipelines[task])
        descriptors = self._descriptors[task]
        lib.vkCmdBindDescriptorSets(commands, _COMPUTE, layout, 0, 1, descriptors, 0, NULL)
        if push := self._push[task]:
            stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
            lib.vkCmdPushConstants(commands, layout, stage, 0, len(push), ffi.from_buffer(push))
        if any(part.first):
            lib.vkCmdDispatchBase(commands, *part.first, *part.groups)
        else:
            lib.vkCmdDispatch(commands, *part.groups)

    def _describe(self, tasks: Sequence[Task]) -> dict[Task, Any]:
        """A pointer to a descriptor set for each task."""
        device, kind = self._device.handle, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        sizes = [vk.VkDescriptorPoolSize(kind, BINDINGS * len(tasks))]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=len(tasks), pPoolSizes=sizes)
        self._pool = create("DescriptorPool", device, info)
        info = vk.VkDescriptorSetAllocateInfo(
            descriptorPool=self._pool, pSetLayouts=[self._kernels.set_layout] * len(tasks)
        )
        self._sets = ffi.new("VkDescriptorSet[]", len(tasks))
        check(lib.vkAllocateDescriptorSets(device, ffi.addressof(info), self._sets), "bind buffers")
        write = vk.VkWriteDescriptorSet(descriptorCount=BINDINGS, descriptorType=kind)
        for task, descriptors in zip(tasks, self._sets, strict=True):
            buffers = ffi.new("VkDescriptorBufferInfo[]", [self._info(at) for at in slots_of(task)])
            write.dstSet, write.pBufferInfo = descriptors, buffers
            lib.vkUpdateDescriptorSets(device, 1, ffi.addressof(write), 0, NULL)
        return {task: self._sets + index for index, task in enumerate(tasks)}

    def _info(self, at: Range) -> tuple[Any, int, int]:
        if at.buffer.place is None:
            at = self._arena.part(self._offsets[at.buffer] + at.offset, at.size)
        return (*locate(at), at.size)
