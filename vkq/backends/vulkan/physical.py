"""Finds the devices, and what each can do."""

import os
import threading
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.vulkan.loader import NULL, ffi, install_advice, lib, listed, text, vk
from vkq.backends.vulkan.quirks import Driver, Quirk, quirks_of
from vkq.errors import AFTER_FORK, DeviceError

_VULKAN_1_1 = vk.VK_MAKE_VERSION(1, 1, 0)
_PORTABILITY = "VK_KHR_portability_enumeration"

# For each feature of ours: extension, feature struct, and the members that must be true.
_MATRIX = [
    ("VK_KHR_cooperative_matrix", "CooperativeMatrixFeaturesKHR", ["cooperativeMatrix"]),
    ("VK_KHR_vulkan_memory_model", "VulkanMemoryModelFeatures", ["vulkanMemoryModel"]),
]
_SMALL_TYPES = "VK_KHR_shader_float16_int8", "ShaderFloat16Int8Features"
REQUIREMENTS = {
    "integer_dot": [
        (
            "VK_KHR_shader_integer_dot_product",
            "ShaderIntegerDotProductFeatures",
            ["shaderIntegerDotProduct"],
        )
    ],
    "subgroups": [
        (
            "VK_EXT_subgroup_size_control",
            "SubgroupSizeControlFeatures",
            ["subgroupSizeControl", "computeFullSubgroups"],
        )
    ],
    "int8_matrix": [*_MATRIX, (*_SMALL_TYPES, ["shaderInt8"])],
    "half_matrix": [*_MATRIX, (*_SMALL_TYPES, ["shaderFloat16"])],
}
_SUBGROUP_OPERATIONS = (
    vk.VK_SUBGROUP_FEATURE_BASIC_BIT
    | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
)


@dataclass(frozen=True)
class PhysicalDevice:
    handle: Any
    name: str
    rank: int  # lower is a better default
    identity: str  # changes with the device or its driver
    extensions: frozenset[str]
    queue_family: int
    timestamp_bits: int
    timestamp_period: float  # nanoseconds
    driver: Driver
    is_discrete: bool
    flush_bytes: int  # the unit in which the host's caches are flushed
    capabilities: Capabilities  # less what a quirk says is broken
    quirks: tuple[Quirk, ...]
    notes: tuple[str, ...]
    usable: bool

    @property
    def description(self) -> str:
        return f"{self.name} with {self.driver.name}"


_starting = threading.RLock()  # or two threads could each make an instance


def instance() -> Any:
    """The process's one VkInstance. It is never destroyed, so no order of shutdown can go wrong."""
    with _starting:
        return _instance()


def require_own_instance() -> None:
    """A driver's threads do not survive a fork, so a child that used it would wait for ever."""
    if _started_in() != os.getpid():
        raise DeviceError(f"Vulkan was started before a fork: {AFTER_FORK}")


@cache
def _started_in() -> int:
    return os.getpid()


@cache
def _instance() -> Any:
    require_own_instance()
    offered = listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
    portability = _PORTABILITY in {text(item.extensionName) for item in offered}  # for MoltenVK
    application = vk.VkApplicationInfo(pApplicationName="vkq", apiVersion=_VULKAN_1_1)
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portability,
        pApplicationInfo=application,
        ppEnabledExtensionNames=[_PORTABILITY] * portability,
    )
    handle = ffi.new("VkInstance*")
    if lib.vkCreateInstance(ffi.addressof(info), NULL, handle) < 0:
        raise DeviceError(f"no Vulkan 1.1 driver was found: {install_advice()}")
    return handle[0]


@cache
def physical_devices() -> list[PhysicalDevice]:
    handles = listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance())
    if not len(handles):
        raise DeviceError(f"Vulkan found no device: {install_advice()}")
    return [_describe(handle) for handle in handles]


def _query(handle: Any, struct: str) -> Any:
    """A filled-in VkPhysicalDevice<struct>, of features or of properties."""
    kind = "Features" if "Features" in struct else "Properties"
    wanted = getattr(vk, f"VkPhysicalDevice{struct}")()
    chain = getattr(vk, f"VkPhysicalDevice{kind}2")(pNext=wanted)
    getattr(lib, f"vkGetPhysicalDevice{kind}2")(handle, ffi.addressof(chain))
    return wanted


def _describe(handle: Any) -> PhysicalDevice:
    properties = ffi.new("VkPhysicalDeviceProperties*")
    lib.vkGetPhysicalDeviceProperties(handle, properties)
    offered = listed(
        lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL
    )
    extensions = frozenset(text(item.extensionName) for item in offered)
    families = listed(
        lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle
    )
    computing = [i for i, one in enumerate(families) if one.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    # A queue without graphics has cheaper barriers on NVIDIA, and leaves the desktop its own.
    computing.sort(
        key=lambda i: (
            not families[i].timestampValidBits,
            families[i].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
        )
    )
    kinds = [
        vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
        vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    ]
    is_gpu = properties.deviceType in kinds
    limits = properties.limits
    buffers = min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers)
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    lacks = {
        "needs Vulkan 1.1: update the driver": properties.apiVersion < _VULKAN_1_1,
        "has no compute queue": not computing,
        f"binds {buffers} storage buffers, and vkq needs 8": buffers < 8,
        f"runs {threads} threads in a workgroup, and vkq needs 64": threads < 64,
    }
    notes = [note for note, lacking in lacks.items() if lacking]
    usable, capabilities = not notes, Capabilities(is_gpu=is_gpu)
    driver, quirks = Driver(properties.vendorID, _version(properties.apiVersion)), []
    if usable:
        capabilities = _capabilities(handle, limits, extensions, is_gpu)
        driver = _with_details(driver, handle, properties, extensions, capabilities)
        if "dot" not in capabilities.tiers:
            notes.append("no dot tier: the driver lacks integer dot products")
        if "matrix" not in capabilities.tiers:
            notes.append("no matrix tier: the driver lacks int8 cooperative matrices")
        quirks = quirks_of(driver, capabilities.features)
        broken = [feature for quirk in quirks if not quirk.only_slow for feature in quirk.features]
        capabilities = capabilities.without(*broken)
        notes += map(str, quirks)
    build = bytes(ffi.buffer(properties.pipelineCacheUUID)).hex()
    return PhysicalDevice(
        handle=handle,
        name=text(properties.deviceName),
        rank=kinds.index(properties.deviceType) if is_gpu else len(kinds),
        identity=f"{properties.vendorID:x}-{properties.deviceID:x}-{properties.driverVersion:x}-{build}",
        extensions=extensions,
        queue_family=computing[0] if computing else 0,
        timestamp_bits=families[computing[0]].timestampValidBits if computing else 0,
        timestamp_period=limits.timestampPeriod,
        driver=driver,
        is_discrete=properties.deviceType == kinds[0],
        flush_bytes=limits.nonCoherentAtomSize,
        capabilities=capabilities,
        quirks=tuple(quirks),
        notes=tuple(notes),
        usable=usable,
    )


def _version(number: int) -> str:
    return f"{number >> 22 & 0x7F}.{number >> 12 & 0x3FF}.{number & 0xFFF}"


def _with_details(
    driver: Driver, handle: Any, properties: Any, extensions: frozenset[str], caps: Capabilities
) -> Driver:
    """The driver, with the details that extensions report.

    Each struct may be asked for only if its extension is there.
    """
    driver = replace(driver, name=f"driver {properties.driverVersion:#x}")
    if "VK_KHR_driver_properties" in extensions:
        about = _query(handle, "DriverProperties")
        name = f"{text(about.driverName)} {text(about.driverInfo)}"
        driver = replace(driver, kind=about.driverID, name=" ".join(name.split()))
    if "subgroups" in caps.features:
        narrowest = _query(handle, "SubgroupSizeControlProperties").minSubgroupSize
        driver = replace(driver, narrowest_subgroup=narrowest)
    if "integer_dot" in caps.features:
        dots = _query(handle, "ShaderIntegerDotProductProperties")
        fast = dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated
        driver = replace(driver, fast_mixed_dot=bool(fast))
    return driver


def _capabilities(
    handle: Any, limits: Any, extensions: frozenset[str], is_gpu: bool
) -> Capabilities:
    features = {
        feature
        for feature, needs in REQUIREMENTS.items()
        if all(
            extension in extensions and getattr(_query(handle, struct), member)
            for extension, struct, members in needs
            for member in members
        )
    }
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024)
    subgroup = _fixed_subgroup(handle, threads) if "subgroups" in features else 0
    if not subgroup:
        features &= {"integer_dot"}
    none = (0, 0, 0)
    int8_unit = _matrix_unit(handle, "SINT8", "SINT32") if "int8_matrix" in features else none
    half_unit = _matrix_unit(handle, "FLOAT16", "FLOAT32") if "half_matrix" in features else none
    if half_unit == none:
        features -= {"half_matrix"}
    # Scales are applied in float accumulators of the integer ones' shape.
    if int8_unit == none or int8_unit[:2] != half_unit[:2]:
        features -= {"int8_matrix"}
    if subgroup:
        most = _query(handle, "SubgroupSizeControlProperties").maxComputeWorkgroupSubgroups
        threads = min(threads, subgroup * most)
    allocation = _query(handle, "Maintenance3Properties").maxMemoryAllocationSize
    return Capabilities(
        features=frozenset(features),
        threads=1 << threads.bit_length() - 1,
        shared_bytes=limits.maxComputeSharedMemorySize,
        binding_bytes=min(limits.maxStorageBufferRange, allocation, 1 << 31),
        alignment=max(limits.minStorageBufferOffsetAlignment, 256),
        groups=min(limits.maxComputeWorkGroupCount),
        subgroup=subgroup,
        int8_unit=int8_unit,
        half_unit=half_unit,
        units=_processors(handle, extensions) if is_gpu else os.cpu_count() or 1,
        is_gpu=is_gpu,
        flushes_halves=is_gpu and not _keeps_subnormal_halves(handle, extensions),
    )


def _keeps_subnormal_halves(handle: Any, extensions: frozenset[str]) -> bool:
    return "VK_KHR_shader_float_controls" in extensions and bool(
        _query(handle, "FloatControlsProperties").shaderDenormPreserveFloat16
    )


def _fixed_subgroup(handle: Any, threads: int) -> int:
    """A subgroup size that pipelines can insist on, as near 32 as possible; or 0."""
    basics = _query(handle, "SubgroupProperties")
    control = _query(handle, "SubgroupSizeControlProperties")
    if (
        basics.supportedOperations & _SUBGROUP_OPERATIONS != _SUBGROUP_OPERATIONS
        or not basics.supportedStages
        & control.requiredSubgroupSizeStages
        & vk.VK_SHADER_STAGE_COMPUTE_BIT
    ):
        return 0
    size = int(min(max(32, control.minSubgroupSize), control.maxSubgroupSize))
    # A workgroup must hold a whole subgroup, and the smallest workgroup has 64 threads.
    return size if size <= threads and size * control.maxComputeWorkgroupSubgroups >= 64 else 0


def _matrix_unit(handle: Any, operand: str, total: str) -> tuple[int, int, int]:
    stages = _query(handle, "CooperativeMatrixPropertiesKHR").cooperativeMatrixSupportedStages
    if not stages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return 0, 0, 0
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance(), name.encode()))
    struct_type = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
    units = listed(function, "VkCooperativeMatrixPropertiesKHR", handle, sType=struct_type)
    types = [
        getattr(vk, f"VK_COMPONENT_TYPE_{kind}_KHR") for kind in (operand, operand, total, total)
    ]
    shapes = [
        (unit.MSize, unit.NSize, unit.KSize)
        for unit in units
        if [unit.AType, unit.BType, unit.CType, unit.ResultType] == types
        and unit.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and not unit.saturatingAccumulation
        and max(unit.MSize, unit.NSize) <= 16
    ]
    return max(shapes, default=(0, 0, 0))


def _processors(handle: Any, extensions: frozenset[str]) -> int:
    if "VK_NV_shader_sm_builtins" in extensions:
        return int(_query(handle, "ShaderSMBuiltinsPropertiesNV").shaderSMCount)
    if "VK_AMD_shader_core_properties2" in extensions:
        return int(_query(handle, "ShaderCoreProperties2AMD").activeComputeUnitCount)
    return Capabilities().units
