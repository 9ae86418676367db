"""Runs on a Mesa driver that has no GPU, and prints lines of JSON.

The first has the capabilities that vkq finds. Then each line of input names a kernel and its
constants, and is answered with what the driver says of the pipeline that vkq builds for it.
"""

import json
import os
import sys
import time
from dataclasses import asdict, replace
from typing import Any

from vkq.backends import vulkan
from vkq.backends.spirv.tasks import spirv_task
from vkq.backends.vulkan import kernels, physical
from vkq.backends.vulkan.loader import NULL, ffi, lib, listed, text, vk
from vkq.backends.vulkan.logical import LogicalDevice
from vkq.dispatch.tasks import scratch
from vkq.errors import DeviceError

_CAPTURE = 0x40 | 0x80  # statistics, and internal representations
_EXTENSION = "VK_KHR_pipeline_executable_properties"
_FEATURE = _EXTENSION, "PipelineExecutablePropertiesFeaturesKHR", ["pipelineExecutableInfo"]


class _Capturing:
    """Vulkan's functions, with pipelines that keep their statistics and bypass the cache."""

    def __getattr__(self, name: str) -> Any:
        return getattr(lib, name)

    def vkCreateComputePipelines(self, device: Any, _: Any, n: int, info: Any, *rest: Any) -> int:
        info.flags |= _CAPTURE
        return lib.vkCreateComputePipelines(device, NULL, n, info, *rest)


def _report(device: Any, pipeline: Any) -> dict[str, Any]:
    executable = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0)
    arguments = device, ffi.addressof(executable)

    def ask(what: str, structure: str) -> tuple[Any, Any]:
        name = f"vkGetPipelineExecutable{what}sKHR"
        function = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(device, name.encode()))
        kind = getattr(vk, f"VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_{structure}_KHR")
        return function, listed(function, f"VkPipelineExecutable{what}KHR", *arguments, sType=kind)

    statistics = {
        text(one.name): getattr(one.value, ("b32", "i64", "u64", "f64")[one.format])
        for one in ask("Statistic", "STATISTIC")[1]
    }
    fill, listings = ask("InternalRepresentation", "INTERNAL_REPRESENTATION")
    buffers = [ffi.new("char[]", listing.dataSize + 1) for listing in listings]
    for listing, buffer in zip(listings, buffers, strict=True):
        listing.pData = buffer
    fill(*arguments, ffi.new("uint32_t*", len(listings)), listings)
    return {"statistics": statistics, "assembly": text(buffers[-1]) if buffers else ""}


def main() -> None:
    found = vulkan.as_used(vulkan.find_device(), None)
    caps = found.capabilities
    print(json.dumps(asdict(caps), default=sorted), flush=True)
    physical.REQUIREMENTS["statistics"] = [_FEATURE]
    device = LogicalDevice(found, replace(caps, features=caps.features | {"statistics"}))
    kernels.lib = _Capturing()
    compiler = kernels.Kernels(device)
    for line in sys.stdin:
        task = spirv_task(*json.loads(line), {"any": scratch(4)}, (1, 1, 1))
        began = time.process_time()
        try:
            answer = _report(device.handle, compiler.for_tasks([task])[task])
        except DeviceError as error:
            answer = {"refused": str(error)}
        print(json.dumps(answer | {"seconds": time.process_time() - began}), flush=True)
    os._exit(0)  # a shim cannot take a device down in order


if __name__ == "__main__":
    main()
