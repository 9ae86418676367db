"""A logical device and its one queue."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.vulkan.loader import NULL, check, create, ffi, lib, vk
from vkq.backends.vulkan.physical import REQUIREMENTS, PhysicalDevice, require_own_instance
from vkq.errors import DeviceError, DeviceLostError, DeviceTimeoutError

# Seconds before a submission counts as hung. A CPU driver compiles kernels as they first run.
GPU_PATIENCE, CPU_PATIENCE = 60.0, 900.0
_POLL_SECONDS = 0.1  # between chances for Python to see Ctrl-C
_CLOSING_SECONDS = 0.2

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_ANY_WORK = _COMPUTE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_ANY_WRITE = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_ANY_ACCESS = _ANY_WRITE | _SHADER_ACCESS | vk.VK_ACCESS_TRANSFER_READ_BIT


class Barrier:
    def __init__(self, stages: tuple[int, int], accesses: tuple[int, int]) -> None:
        self._stages = stages
        self._memory = vk.VkMemoryBarrier(srcAccessMask=accesses[0], dstAccessMask=accesses[1])

    def record(self, commands: Any) -> None:
        memory = ffi.addressof(self._memory)
        lib.vkCmdPipelineBarrier(commands, *self._stages, 0, 1, memory, 0, NULL, 0, NULL)


BETWEEN_WAVES = Barrier((_COMPUTE, _COMPUTE), (vk.VK_ACCESS_SHADER_WRITE_BIT, _SHADER_ACCESS))
# Every command buffer ends with this, so each sees all earlier ones, and so does the host.
_AT_END = Barrier(
    (_ANY_WORK, _ANY_WORK | vk.VK_PIPELINE_STAGE_HOST_BIT),
    (_ANY_WRITE, _ANY_ACCESS | vk.VK_ACCESS_HOST_READ_BIT),
)


class Submission:
    """Command buffers that are ready to be queued, each as a batch of its own."""

    def __init__(self, commands: Sequence[Any]) -> None:
        self.commands = ffi.new("VkCommandBuffer[]", list(commands))
        self.batches = ffi.new("VkSubmitInfo[]", len(commands))
        for index, batch in enumerate(self.batches):
            batch.sType = vk.VK_STRUCTURE_TYPE_SUBMIT_INFO
            batch.commandBufferCount = 1
            batch.pCommandBuffers = self.commands + index


NO_WORK = Submission([])  # its fence says that all earlier work is done

# Devices that were closed while work ran on them. Each is destroyed once that has ended.
_closing: list["LogicalDevice"] = []


class LogicalDevice:
    """A VkDevice and its queue.

    Only the features in `capabilities` are enabled, so nothing can use another by accident. After
    it is lost or has timed out, it refuses all work with the same error.
    """

    def __init__(self, physical: PhysicalDevice, capabilities: Capabilities) -> None:
        require_own_instance()
        for other in _closing.copy():
            other.tidy()
        self.physical, self.capabilities = physical, capabilities
        self.handle = _create_device(physical, capabilities)
        self.lock = threading.RLock()  # for the queue, the command pool and the fences
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.handle, physical.queue_family, 0, queue)
        self._queue, self._pool = queue[0], NULL
        self._fences: list[Any] = []
        self._idle_fences: list[Any] = []
        self._latest: Any = None  # the fence of the last submission, until that is seen to end
        self._marker: Any = None  # a fence that `tidy` has queued
        self._releases: list[Callable[[], None]] = []
        self._failure: tuple[type[DeviceError], str] | None = None
        try:
            pool = vk.VkCommandPoolCreateInfo(queueFamilyIndex=physical.queue_family)
            self._pool = create("CommandPool", self.handle, pool)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def recording(self) -> Iterator[Any]:
        """A command buffer that may be queued again while it runs."""
        with self.lock:
            self.require_working()
            info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            commands = ffi.new("VkCommandBuffer*")
            check(
                lib.vkAllocateCommandBuffers(self.handle, ffi.addressof(info), commands), "record"
            )
            try:
                begin = vk.VkCommandBufferBeginInfo(
                    flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
                )
                check(lib.vkBeginCommandBuffer(commands[0], ffi.addressof(begin)), "record")
                yield commands[0]
                _AT_END.record(commands[0])
                check(lib.vkEndCommandBuffer(commands[0]), "record")
            except BaseException:
                lib.vkFreeCommandBuffers(self.handle, self._pool, 1, commands)
                raise

    def require_working(self) -> None:
        if self._failure:
            raise self._failure[0](self._failure[1])

    def submit(self, submission: Submission) -> Any:
        """Queues the work, and returns a fence for `wait`."""
        with self.lock:
            self.require_working()
            return self._submit(submission)

    def wait(self, fence: Any) -> float:
        """Waits for the fence, and returns the seconds that this took."""
        began, waited = time.perf_counter(), 0.0
        with self.lock:
            self.require_working()
            polled = began
            while not self._has_ended(fence, _POLL_SECONDS):
                # A long gap means that this process was suspended, not that the device hangs.
                before, polled = polled, time.perf_counter()
                waited += min(polled - before, 2 * _POLL_SECONDS)
                if waited > (GPU_PATIENCE if self.capabilities.is_gpu else CPU_PATIENCE):
                    message = f"{self.physical.name} has not answered for {waited:.0f} s"
                    self._failure = DeviceTimeoutError, f"{message}: try --profile portable"
                    self.require_working()
            if self._releases and self._latest is None:
                self.tidy()
        return time.perf_counter() - began

    def finish(self) -> None:
        """Waits for any work that is still queued, as it is after Ctrl-C."""
        with self.lock:
            self.require_working()
            if self._latest is not None:
                self.wait(self._submit(NO_WORK))

    def run_once(self, submission: Submission) -> None:
        try:
            self.wait(self.submit(submission))
        finally:
            self.when_idle(partial(self.free, submission))

    def free(self, submission: Submission) -> None:
        with self.lock:
            if commands := list(submission.commands):
                lib.vkFreeCommandBuffers(self.handle, self._pool, len(commands), commands)

    def when_idle(self, release: Callable[[], None]) -> None:
        """Frees something that queued work may use: now if that ends soon, or else later.

        So neither Ctrl-C nor closing ever waits long for a device that is busy or hung.
        """
        with self.lock:
            self._releases.append(release)
            self.tidy(_CLOSING_SECONDS if len(self._releases) == 1 else 0)

    def tidy(self, seconds: float = 0) -> None:
        with self.lock:
            if self._is_idle(seconds):
                while self._releases:
                    self._releases.pop(0)()

    def close(self) -> None:
        _closing.append(self)
        self.when_idle(self._destroy)

    def _destroy(self) -> None:
        for fence in self._fences:
            lib.vkDestroyFence(self.handle, fence, NULL)
        lib.vkDestroyCommandPool(self.handle, self._pool, NULL)
        lib.vkDestroyDevice(self.handle, NULL)
        self._failure = DeviceError, "the device is closed"
        _closing.remove(self)

    def _submit(self, submission: Submission) -> Any:
        if not self._idle_fences:
            fence = create("Fence", self.handle, vk.VkFenceCreateInfo())
            self._fences.append(fence)
            self._idle_fences.append(ffi.new("VkFence*", fence))
        # Set first, as Ctrl-C is most likely to strike just after the call.
        self._latest = fence = self._idle_fences.pop()
        batches = submission.batches
        if result := lib.vkQueueSubmit(self._queue, len(batches), batches, fence[0]):
            self._fail(result, "submit work")
        return fence

    def _has_ended(self, fence: Any, seconds: float) -> bool:
        result = lib.vkWaitForFences(self.handle, 1, fence, 1, int(seconds * 1e9))
        if result == vk.VK_TIMEOUT:
            return False
        if result := result or lib.vkResetFences(self.handle, 1, fence):
            self._fail(result, "finish work")
        if fence is self._latest:
            self._latest = self._marker = None
        self._idle_fences.append(fence)
        return True

    def _fail(self, result: int, action: str) -> None:
        try:
            check(result, action)
        except DeviceLostError as error:
            self._failure = DeviceLostError, str(error)
            raise

    def _is_idle(self, seconds: float) -> bool:
        if self._latest is None:
            return True
        with suppress(DeviceError):
            if not self._is_lost():
                # The latest fence belongs to its submitter, and may never have been queued.
                if self._marker is not self._latest:
                    self._marker = self._submit(NO_WORK)
                return self._has_ended(self._marker, seconds)
        if self._is_lost():
            lib.vkQueueWaitIdle(self._queue)  # on a lost device it must return, and work has ended
            self._latest = None
        return self._latest is None

    def _is_lost(self) -> bool:
        return self._failure is not None and self._failure[0] is DeviceLostError


def _create_device(physical: PhysicalDevice, capabilities: Capabilities) -> Any:
    extensions = set(physical.extensions & {"VK_KHR_portability_subset"})  # required if offered
    members: dict[str, dict[str, bool]] = defaultdict(dict)
    for feature in capabilities.features:
        for extension, struct, names in REQUIREMENTS[feature]:
            extensions.add(extension)
            members[struct] |= dict.fromkeys(names, True)
    chain: list[Any] = [None]
    for struct, enabled in members.items():
        chain.append(getattr(vk, f"VkPhysicalDevice{struct}")(pNext=chain[-1], **enabled))
    queue = vk.VkDeviceQueueCreateInfo(
        queueFamilyIndex=physical.queue_family, pQueuePriorities=[1.0]
    )
    info = vk.VkDeviceCreateInfo(
        pNext=chain[-1], pQueueCreateInfos=[queue], ppEnabledExtensionNames=sorted(extensions)
    )
    return create("Device", physical.handle, info)
