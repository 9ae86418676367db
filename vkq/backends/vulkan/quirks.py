"""Which family a GPU is of, and what its driver claims but gets wrong.

No other file looks at a vendor's or a driver's identity.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from vkq.backends.spirv import families
from vkq.backends.spirv.capabilities import TIER_FEATURES

_AMD, _APPLE, _ARM, _BROADCOM = 0x1002, 0x106B, 0x13B5, 0x14E4
_INTEL, _NVIDIA, _QUALCOMM = 0x8086, 0x10DE, 0x5143
_AMD_OWN, _AMDVLK, _QUALCOMM_OWN, _LAVAPIPE, _MOLTENVK, _HONEYKRISP = (
    1,
    2,
    8,
    13,
    14,
    26,
)  # VkDriverId
_MATRICES = TIER_FEATURES["matrix"]
_SUBGROUPS = _MATRICES | {"subgroups"}


@dataclass(frozen=True)
class Driver:
    vendor: int
    api: str
    kind: int = 0  # a VkDriverId, or 0 if the driver won't say
    name: str = ""  # with its version
    narrowest_subgroup: int = 0
    fast_mixed_dot: bool = False
    fast_signed_dot: bool = False


@dataclass(frozen=True)
class Quirk:
    applies: Callable[[Driver], bool]
    features: frozenset[str]  # that are not used
    reason: str
    only_slow: bool = False  # `--profile matrix` uses them all the same

    def __str__(self) -> str:
        what = "subgroup operations" if "subgroups" in self.features else "matrix tier"
        return f"no {what}{' without --profile matrix' * self.only_slow}: {self.reason}"


# docs/guides/devices.md gives the evidence for each.
QUIRKS = (
    Quirk(
        lambda driver: driver.kind == _LAVAPIPE and driver.narrowest_subgroup != 8,
        _MATRICES,
        "lavapipe's cooperative matrices work only in subgroups of 8",
    ),
    Quirk(
        lambda driver: driver.kind == _LAVAPIPE,
        _MATRICES,
        "lavapipe emulates it, slowly",
        only_slow=True,
    ),
    Quirk(
        lambda driver: driver.kind == _QUALCOMM_OWN,
        _SUBGROUPS,
        "Qualcomm's driver gets shuffles and cooperative matrices wrong",
    ),
    Quirk(
        lambda driver: driver.kind == _MOLTENVK and driver.vendor != _APPLE,
        _SUBGROUPS,
        "MoltenVK cannot promise a subgroup size on AMD's and Intel's GPUs",
    ),
    Quirk(
        lambda driver: driver.kind == _MOLTENVK,
        _MATRICES,
        "SPIRV-Cross cannot translate its kernels to Metal",
    ),
    Quirk(  # the fast mixed dot came with RDNA3, as the matrix units did
        lambda driver: driver.kind in (_AMD_OWN, _AMDVLK) and not driver.fast_mixed_dot,
        _MATRICES,
        "AMD's driver claims it on GPUs that have no matrix units",
    ),
    Quirk(  # Xe2 is the first with no subgroups of 8
        lambda driver: driver.vendor == _INTEL and driver.narrowest_subgroup < 16,
        _MATRICES,
        "it is slower than the dot tier on Intel's GPUs before Xe2",
        only_slow=True,
    ),
)


def quirks_of(driver: Driver, features: frozenset[str]) -> list[Quirk]:
    """The quirks that take something from this device."""
    found = []
    for quirk in QUIRKS:
        if quirk.applies(driver) and quirk.features & features:
            found.append(quirk)
            features -= quirk.features
    return found


def family_of(driver: Driver, device_name: str) -> families.GpuFamily:
    """For a GPU. Its dot instruction tells its generation, where the driver's flags are true."""
    if driver.vendor == _AMD and driver.fast_mixed_dot:
        return families.RDNA3
    if driver.vendor == _AMD:
        return families.RDNA2 if driver.fast_signed_dot else families.GCN
    if driver.vendor == _INTEL and driver.narrowest_subgroup >= 16:
        return families.XE2
    if driver.vendor == _INTEL:
        return families.XE if driver.fast_signed_dot else families.GEN9
    if driver.vendor == _QUALCOMM:  # Adreno 830 has the instruction, and no flag
        is_old = re.search(r"Adreno\D*[3-6]\d\d", device_name) and not driver.fast_mixed_dot
        return families.OLD_ADRENO if is_old else families.ADRENO
    if driver.vendor == _APPLE or driver.kind == _HONEYKRISP:
        return families.APPLE
    others = {_NVIDIA: families.GENERAL, _ARM: families.MALI, _BROADCOM: families.VIDEOCORE}
    only_signed = driver.fast_signed_dot and not driver.fast_mixed_dot
    return others.get(driver.vendor, replace(families.UNKNOWN, signed_dot=only_signed))


def compiles_in_parallel(driver: Driver) -> bool:
    """MoltenVK keeps a module's specializations in a map that has no lock."""
    return driver.kind != _MOLTENVK


def too_old(driver: Driver) -> str | None:
    """What to do about a driver that cannot build any of the kernels."""
    version = re.search(r"(\d+)\.(\d+)", driver.name)
    if driver.kind == _MOLTENVK and version and (int(version[1]), int(version[2])) < (1, 3):
        return "needs MoltenVK 1.3, for arrays whose length is specialized: update it"
    return None
