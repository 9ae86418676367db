"""What drivers claim but get wrong. No other file looks at a vendor's or a driver's identity."""

from collections.abc import Callable
from dataclasses import dataclass

from vkq.backends.spirv.capabilities import TIER_FEATURES

_AMD, _INTEL = 0x1002, 0x8086
_AMD_OWN, _AMDVLK, _QUALCOMM_OWN, _LAVAPIPE, _MOLTENVK = 1, 2, 8, 13, 14  # VkDriverId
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
        lambda driver: driver.kind == _MOLTENVK and driver.vendor == _AMD,
        _SUBGROUPS,
        "MoltenVK misreports the subgroup size of AMD's GPUs",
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
