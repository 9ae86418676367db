"""What a device can do, as far as the choice of kernels depends on it."""

from dataclasses import dataclass, replace

from vkq.backends.spirv.families import GENERAL, GpuFamily

# The features that each tier adds to the one before it.
TIER_FEATURES = {
    "portable": frozenset[str](),
    "dot": frozenset({"integer_dot", "subgroups"}),
    "matrix": frozenset({"int8_matrix", "half_matrix"}),
}
_LEAST_TRUSTED_FIRST = ("int8_matrix", "half_matrix", "subgroups", "integer_dot")


def suspect(features: frozenset[str]) -> str | None:
    """The feature to give up when a kernel that uses these fails. A portable kernel has none."""
    return next((feature for feature in _LEAST_TRUSTED_FIRST if feature in features), None)


@dataclass(frozen=True)
class Capabilities:
    """A device's limits and features.

    The defaults are the floor: the least that the portable tier asks of a device.
    """

    features: frozenset[str] = frozenset()
    threads: int = 64  # in a workgroup
    shared_bytes: int = 16 << 10
    binding_bytes: int = 128 << 20
    alignment: int = 256  # of a binding's offset
    groups: int = 65535  # on each axis of a dispatch
    subgroup: int = 0  # the size that "subgroups" guarantees
    int8_unit: tuple[int, int, int] = (0, 0, 0)  # M, N and K of "int8_matrix"
    half_unit: tuple[int, int, int] = (0, 0, 0)
    units: int = 16  # processors that each want a workgroup; a guess where the driver won't say
    is_gpu: bool = True
    dispatch_base: bool = True  # a dispatch can be split; false only if the self-test says so
    flushes_halves: bool = False  # it may read a subnormal f16 as zero
    family: GpuFamily = GENERAL
    widest_subgroup: int = 0  # that a pipeline may ask for, if that is above `subgroup`

    @property
    def tiers(self) -> tuple[str, ...]:
        leading = {"portable": None, "dot": "integer_dot", "matrix": "int8_matrix"}
        return tuple(t for t, needed in leading.items() if not needed or needed in self.features)

    def up_to(self, tier: str) -> "Capabilities":
        """These capabilities, without the features of later tiers."""
        names = list(TIER_FEATURES)
        kept = [TIER_FEATURES[name] for name in names[: names.index(tier) + 1]]
        return replace(self, features=self.features & frozenset().union(*kept))

    def without(self, *features: str) -> "Capabilities":
        """These capabilities, less some features. Matrix units need subgroups, and go with them."""
        lost = {*features, *(TIER_FEATURES["matrix"] if "subgroups" in features else ())}
        return replace(self, features=self.features - lost)

    def at_floor(self) -> "Capabilities":
        return Capabilities(
            units=self.units,
            is_gpu=self.is_gpu,
            flushes_halves=self.flushes_halves,
            family=self.family,
        )
