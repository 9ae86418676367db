"""Finds the devices, and what each can do."""

import os
import threading
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.families import GENERAL, GpuFamily
from vkq.backends.vulkan.loader import NULL, ffi, install_advice, lib, listed, text, vk
from vkq.backends.vulkan.quirks import Driver, Quirk, family_of, quirks_of, too_old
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
    timestamp_bits_by_queue: dict[int, int]  # of each family that computes, the default first
    timestamp_period: float  # nanoseconds
    driver: Driver
    is_discrete: bool
    flush_bytes: int  # the unit in which the host's caches are flushed
    capabilities: Capabilities  # less what a quirk says is broken
    threads_by_subgroup: dict[int, int]  # the largest workgroup, for each size of subgroup
    sets_subgroup: bool  # a pipeline can ask for a size. Otherwise there is only one.
    quirks: tuple[Quirk, ...]
    notes: tuple[str, ...]
    usable: bool

    @property
    def description(self) -> str:
        return f"{self.name} with {self.driver.name}"

    @property
    def timestamp_bits(self) -> int:
        return self.timestamp_bits_by_queue.get(self.queue_family, 0)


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
    name, capabilities = text(properties.deviceName), Capabilities(is_gpu=is_gpu)
    driver, quirks = Driver(properties.vendorID, _version(properties.apiVersion)), []
    if not notes:
        features = _features(handle, extensions)
        driver = _with_details(driver, handle, properties, extensions, features)
        notes += filter(None, [too_old(driver)])
    usable, sets_subgroup, subgroups = not notes, False, dict[int, int]()
    if usable:
        if "subgroups" in features:
            sets_subgroup, subgroups = _subgroups(handle, _most_threads(limits))
        family = family_of(driver, name) if is_gpu else GENERAL
        capabilities = _capabilities(handle, limits, features, subgroups, family)
        capabilities = replace(
            capabilities,
            units=_processors(handle, extensions) if is_gpu else os.cpu_count() or 1,
            is_gpu=is_gpu,
            flushes_halves=is_gpu and not _keeps_subnormal_halves(handle, extensions),
        )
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
        name=name,
        rank=kinds.index(properties.deviceType) if is_gpu else len(kinds),
        identity=f"{properties.vendorID:x}-{properties.deviceID:x}-{properties.driverVersion:x}-{build}",
        extensions=extensions,
        queue_family=computing[0] if computing else 0,
        timestamp_bits_by_queue={i: families[i].timestampValidBits for i in computing},
        timestamp_period=limits.timestampPeriod,
        driver=driver,
        is_discrete=properties.deviceType == kinds[0],
        flush_bytes=limits.nonCoherentAtomSize,
        capabilities=capabilities,
        threads_by_subgroup=subgroups,
        sets_subgroup=sets_subgroup,
        quirks=tuple(quirks),
        notes=tuple(notes),
        usable=usable,
    )


def _version(number: int) -> str:
    return f"{number >> 22 & 0x7F}.{number >> 12 & 0x3FF}.{number & 0xFFF}"


def _with_details(
    driver: Driver, handle: Any, properties: Any, extensions: frozenset[str], features: set[str]
) -> Driver:
    """The driver, with the details that extensions report.

    Each struct may be asked for only if its extension is there.
    """
    driver = replace(driver, name=f"driver {properties.driverVersion:#x}")
    if "VK_KHR_driver_properties" in extensions:
        about = _query(handle, "DriverProperties")
        name = f"{text(about.driverName)} {text(about.driverInfo)}"
        driver = replace(driver, kind=about.driverID, name=" ".join(name.split()))
    if "subgroups" in features:
        narrowest = _query(handle, "SubgroupSizeControlProperties").minSubgroupSize
        driver = replace(driver, narrowest_subgroup=narrowest)
    if "integer_dot" in features:
        dots = _query(handle, "ShaderIntegerDotProductProperties")
        driver = replace(
            driver,
            fast_mixed_dot=bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            fast_signed_dot=bool(dots.integerDotProduct4x8BitPackedSignedAccelerated),
        )
    return driver


def _features(handle: Any, extensions: frozenset[str]) -> set[str]:
    return {
        feature
        for feature, needs in REQUIREMENTS.items()
        if all(
            extension in extensions and getattr(_query(handle, struct), member)
            for extension, struct, members in needs
            for member in members
        )
    }


def _most_threads(limits: Any) -> int:
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024)
    return 1 << int(threads).bit_length() - 1


def _capabilities(
    handle: Any, limits: Any, claimed: set[str], subgroups: dict[int, int], family: GpuFamily
) -> Capabilities:
    subgroup = min(subgroups, key=lambda size: abs(size - family.subgroup), default=0)
    features = set(claimed) if subgroup else claimed & {"integer_dot"}
    none = (0, 0, 0)
    int8_unit = _matrix_unit(handle, "SINT8", "SINT32") if "int8_matrix" in features else none
    half_unit = _matrix_unit(handle, "FLOAT16", "FLOAT32") if "half_matrix" in features else none
    if half_unit == none:
        features -= {"half_matrix"}
    # Scales are applied in float accumulators of the integer ones' shape.
    if int8_unit == none or int8_unit[:2] != half_unit[:2]:
        features -= {"int8_matrix"}
    allocation = _query(handle, "Maintenance3Properties").maxMemoryAllocationSize
    return Capabilities(
        features=frozenset(features),
        threads=subgroups.get(subgroup, _most_threads(limits)),
        shared_bytes=limits.maxComputeSharedMemorySize,
        binding_bytes=min(limits.maxStorageBufferRange, allocation, 1 << 31),
        alignment=max(limits.minStorageBufferOffsetAlignment, 256),
        groups=min(limits.maxComputeWorkGroupCount),
        subgroup=subgroup,
        int8_unit=int8_unit,
        half_unit=half_unit,
        family=family,
        widest_subgroup=max((size for size in subgroups if size > subgroup), default=0),
    )


def _keeps_subnormal_halves(handle: Any, extensions: frozenset[str]) -> bool:
    return "VK_KHR_shader_float_controls" in extensions and bool(
        _query(handle, "FloatControlsProperties").shaderDenormPreserveFloat16
    )


def _subgroups(handle: Any, threads: int) -> tuple[bool, dict[int, int]]:
    """Whether a pipeline can ask for a size; and for each size, the most threads in a workgroup."""
    basics = _query(handle, "SubgroupProperties")
    control = _query(handle, "SubgroupSizeControlProperties")
    if (
        basics.supportedOperations & _SUBGROUP_OPERATIONS != _SUBGROUP_OPERATIONS
        or not basics.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
    ):
        return False, {}
    can_ask = bool(control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
    most = {basics.subgroupSize: threads}  # a pipeline that doesn't ask gets this size
    if can_ask:
        count = 1 << control.maxComputeWorkgroupSubgroups.bit_length() >> 1
        sizes = range(control.minSubgroupSize, control.maxSubgroupSize + 1)
        most = {size: min(threads, size * count) for size in sizes if size.bit_count() == 1}
    # A workgroup must hold a whole subgroup, and the smallest workgroup has 64 threads.
    return can_ask, {size: n for size, n in most.items() if size and n >= max(size, 64)}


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
    count = 0
    if "VK_NV_shader_sm_builtins" in extensions:
        count = _query(handle, "ShaderSMBuiltinsPropertiesNV").shaderSMCount
    elif "VK_AMD_shader_core_properties2" in extensions:
        count = _query(handle, "ShaderCoreProperties2AMD").activeComputeUnitCount
    return count or Capabilities().units  # some drivers have the extension, and say 0
