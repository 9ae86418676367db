"""The ways of using a device between which only a clock can decide."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from vkq.backends.spirv.capabilities import TIER_FEATURES
from vkq.backends.spirv.profiles import held_to
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.errors import InputError

Product = Literal["popcount", "mixed_dot", "signed_dot"]


@dataclass(frozen=True)
class Choices:
    """What is None stays as the GPU's family and its quirks have it."""

    product: Product | None = None  # of low-bit weights, in kernels that use no matrix units
    matrix_units: bool | None = None
    subgroup: int | None = None
    queue_family: int | None = None


def offered(physical: PhysicalDevice) -> dict[str, tuple[Any, ...]]:
    """The values that each field of `Choices` may take on this device."""
    features = physical.capabilities.features
    dots = ("mixed_dot", "signed_dot") if "integer_dot" in features else ()
    return {
        "product": ("popcount", *dots),
        "matrix_units": (False, True) if features & TIER_FEATURES["matrix"] else (False,),
        "subgroup": tuple(physical.threads_by_subgroup) if "subgroups" in features else (),
        "queue_family": tuple(physical.timestamp_bits_by_queue),
    }


def with_choices(physical: PhysicalDevice, choices: Choices) -> PhysicalDevice:
    for name, values in offered(physical).items():
        if (value := getattr(choices, name)) not in (None, *values):
            raise InputError(f"{physical.name} has no {name} {value!r}: use one of {values}")
    caps, family = physical.capabilities, physical.capabilities.family
    if choices.product == "popcount":
        family = replace(family, popcount_planes=8)
    elif choices.product:
        family = replace(family, popcount_planes=0, signed_dot=choices.product == "signed_dot")
    if choices.matrix_units is False:
        caps = caps.without(*TIER_FEATURES["matrix"])
    if choices.subgroup and choices.subgroup != caps.subgroup:
        family = family.in_subgroups_of(choices.subgroup)
        threads = min(caps.threads, physical.threads_by_subgroup[choices.subgroup])
        caps = replace(caps, subgroup=choices.subgroup, threads=threads)
    queue = physical.queue_family if choices.queue_family is None else choices.queue_family
    return replace(physical, capabilities=replace(caps, family=family), queue_family=queue)


def as_used(
    physical: PhysicalDevice, profile: str | None, choices: Choices | None = None
) -> PhysicalDevice:
    """The device under a profile; or with none, less what is known to be slow and is not chosen."""
    caps, choices = physical.capabilities, choices or Choices()
    if profile is not None:
        physical = replace(
            physical,
            name=f"{physical.name}, held to the {profile} profile",
            identity=f"{physical.identity}-{profile}",  # what is tuned under it stays with it
            capabilities=held_to(caps, profile),
        )
    elif not choices.matrix_units:
        slow = [feature for quirk in physical.quirks for feature in quirk.features]
        physical = replace(physical, capabilities=caps.without(*slow))
    return with_choices(physical, choices)
