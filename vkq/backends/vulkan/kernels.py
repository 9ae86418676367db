"""Builds specialized pipelines, and keeps the driver's compiled code on disk."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vkq.backends.spirv.limits import PUSH_BYTES, Specialization, require_within, specialization
from vkq.backends.spirv.pipelines import Pipeline, pipeline
from vkq.backends.spirv.tasks import BINDINGS, words
from vkq.backends.vulkan.loader import NULL, create, ffi, lib, vk
from vkq.backends.vulkan.logical import LogicalDevice
from vkq.backends.vulkan.quirks import compiles_in_parallel
from vkq.dispatch.tasks import Task
from vkq.errors import DeviceError, DeviceLostError, DeviceMemoryError, KernelError
from vkq.files import atomic_write, cache_dir

_REQUIRE_FULL_SUBGROUPS, _DISPATCH_BASE = 2, 16  # flags that the `vulkan` package lacks

_MAX_CACHE_BYTES = 256 << 20  # past this the cache starts afresh, since it never forgets


@dataclass(frozen=True)
class _Specialized:
    pipeline: Pipeline
    constants: Specialization


class Kernels:
    """A device's compiled pipelines.

    Every pipeline has the same layout: eight storage buffers and a few push constants.
    """

    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        self.may_fall_back = True  # to another kernel, when one cannot be built
        self.reported: set[str] = set()  # the kernels of which the user has been told that
        self.broken: dict[str, str] = {}  # what is wrong with kernels that failed the self-test
        self.asked_for: dict[Pipeline, None] = {}  # in order
        self._modules: dict[Pipeline, Any] = {}
        self._built: dict[_Specialized, Any] = {}
        self._refused: dict[_Specialized, int] = {}
        self.set_layout = self.layout = self._cache = NULL
        self._path = cache_dir() / "pipelines" / f"{device.physical.identity}.bin"
        self._saved_bytes = 0
        try:
            self._create_layouts()
            self._create_cache()
        except BaseException:
            self.close()
            raise

    def for_tasks(self, tasks: Iterable[Task]) -> dict[Task, Any]:
        """The VkPipeline of each task. Missing ones are compiled side by side."""
        device, caps = self._device, self._device.capabilities
        keys = {t: _Specialized(pipeline(t.kernel), specialization(t, caps)) for t in tasks}
        for task, key in keys.items():
            require_within(task, key.constants, caps)
            if fault := self.broken.get(task.kernel):
                raise KernelError(task.kernel, device.physical.description, fault)
        with device.lock:
            device.require_working()
            wanted = dict.fromkeys(keys.values())
            self.asked_for |= dict.fromkeys(key.pipeline for key in wanted)
            self._build_all([k for k in wanted if k not in self._built and k not in self._refused])
        if refused := [key for key in wanted if key in self._refused]:
            key = max(refused, key=lambda key: len(key.pipeline.features))
            fault = f"does not compile (Vulkan result {self._refused[key]})"
            raise KernelError(key.pipeline.name, device.physical.description, fault)
        return {task: self._built[key] for task, key in keys.items()}

    def distrust(self, faults: Mapping[str, str]) -> None:
        """Refuses these kernels from now on. The user has been told."""
        self.broken |= faults
        self.reported |= faults.keys()

    def _create_layouts(self) -> None:
        device, stage = self._device.handle, vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [
            vk.VkDescriptorSetLayoutBinding(index, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, stage)
            for index in range(BINDINGS)
        ]
        info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        self.set_layout = create("DescriptorSetLayout", device, info)
        push = vk.VkPushConstantRange(stage, 0, PUSH_BYTES)
        info = vk.VkPipelineLayoutCreateInfo(
            pSetLayouts=[self.set_layout], pPushConstantRanges=[push]
        )
        self.layout = create("PipelineLayout", device, info)

    def _create_cache(self) -> None:
        if stored := self._read_cache():
            data = ffi.from_buffer(stored)
            info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=data)
            with suppress(DeviceError):  # a driver should ignore data that it cannot use
                self._cache = create("PipelineCache", self._device.handle, info)
                self._saved_bytes = len(stored)
                return
        self._cache = create("PipelineCache", self._device.handle, vk.VkPipelineCacheCreateInfo())

    def _build_all(self, keys: list[_Specialized]) -> None:
        for module in {key.pipeline for key in keys} - self._modules.keys():
            info = vk.VkShaderModuleCreateInfo(codeSize=len(module.code), pCode=module.code)
            try:
                self._modules[module] = create("ShaderModule", self._device.handle, info)
            except (DeviceMemoryError, DeviceLostError):
                raise
            except DeviceError:
                driver = self._device.physical.description
                raise KernelError(module.name, driver, "is rejected") from None
        if keys:
            parallel = compiles_in_parallel(self._device.physical.driver)
            pool = ThreadPoolExecutor(os.cpu_count() if parallel else 1)
            try:
                list(pool.map(self._build, keys))
            finally:
                pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun

    def _build(self, key: _Specialized) -> None:
        data = words(value for _, value in key.constants)
        entries = [
            vk.VkSpecializationMapEntry(number, 4 * index, 4)
            for index, (number, _) in enumerate(key.constants)
        ]
        specialization = vk.VkSpecializationInfo(
            pMapEntries=entries, dataSize=len(data), pData=ffi.from_buffer(data)
        )
        fixed = "subgroups" in key.pipeline.features
        size = None
        if fixed and self._device.physical.sets_subgroup:
            size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
                requiredSubgroupSize=dict(key.constants)[key.pipeline.constants["SUBGROUP"]]
            )
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size,
            flags=_REQUIRE_FULL_SUBGROUPS * fixed,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=self._modules[key.pipeline],
            pName="main",
            pSpecializationInfo=specialization,
        )
        # On every kernel, split or not: NVIDIA's driver ignores the base of a kernel that it has
        # already built without the flag.
        flags = _DISPATCH_BASE * self._device.capabilities.dispatch_base
        info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        handle = ffi.new("VkPipeline*")
        result = lib.vkCreateComputePipelines(
            self._device.handle, self._cache, 1, ffi.addressof(info), NULL, handle
        )
        # Compilers that give up report all sorts of results, success and lack of memory included.
        if result == vk.VK_SUCCESS and handle[0] != NULL:
            self._built[key] = handle[0]
        else:
            self._refused[key] = result

    def _read_cache(self) -> bytes:
        """The saved pipeline cache, if its checksum holds: drivers trust this data."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return b""
        digest, data = stored[:32], stored[32:]
        sound = len(data) <= _MAX_CACHE_BYTES and hashlib.sha256(data).digest() == digest
        return data if sound else b""

    def save_cache(self) -> None:
        size = ffi.new("size_t*")
        result = lib.vkGetPipelineCacheData(self._device.handle, self._cache, size, NULL)
        if result != 0 or size[0] == self._saved_bytes:
            return
        data = ffi.new("char[]", size[0])
        if lib.vkGetPipelineCacheData(self._device.handle, self._cache, size, data) != 0:
            return
        contents = ffi.buffer(data, size[0])[:]
        with suppress(OSError), atomic_write(self._path) as file:  # a cache is a convenience
            file.write(hashlib.sha256(contents).digest() + contents)
        self._saved_bytes = size[0]

    def close(self) -> None:
        if self._built:
            self.save_cache()
        self._device.when_idle(self._destroy)

    def _destroy(self) -> None:
        device = self._device.handle
        for handle in self._built.values():
            lib.vkDestroyPipeline(device, handle, NULL)
        for module in self._modules.values():
            lib.vkDestroyShaderModule(device, module, NULL)
        lib.vkDestroyPipelineCache(device, self._cache, NULL)
        lib.vkDestroyPipelineLayout(device, self.layout, NULL)
        lib.vkDestroyDescriptorSetLayout(device, self.set_layout, NULL)
