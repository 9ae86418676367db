"""Profiles hold a device to less than it can do: to a class of GPU, or to the lower tiers."""

from dataclasses import replace

from vkq.backends.spirv import families
from vkq.backends.spirv.capabilities import TIER_FEATURES, Capabilities
from vkq.errors import InputError

_DOT = TIER_FEATURES["dot"]

# The least that each class is known to offer. What is left out is the floor's.
DEVICE_CLASSES = {
    "android-baseline": Capabilities(family=families.UNKNOWN),
    "adreno-740": Capabilities(_DOT, 512, 32 << 10, flushes_halves=True, family=families.ADRENO),
    "mali": Capabilities(_DOT, 64, 32 << 10, family=families.MALI),
    "raspberry-pi-5": Capabilities(_DOT, 256, family=families.VIDEOCORE),
    "apple": Capabilities(_DOT, 1024, 32 << 10, 2 << 30, family=families.APPLE),
    "intel-igpu": Capabilities(_DOT, 512, 32 << 10, (1 << 30) - 4, family=families.XE),
}
PROFILES = (*DEVICE_CLASSES, *TIER_FEATURES)


def check_profile(profile: object) -> None:
    if not isinstance(profile, str) or profile not in PROFILES:
        raise InputError(f"unknown profile {profile!r}: use one of {', '.join(PROFILES)}")


def held_to(device: Capabilities, profile: str) -> Capabilities:
    """The device's capabilities under a profile.

    A profile only takes away, and has kernels chosen as for its class's family. The subgroup size
    stays the one that really runs.
    """
    if profile in TIER_FEATURES:
        return device.up_to(profile)
    limits = DEVICE_CLASSES[profile]
    held = replace(
        device,
        features=device.features & limits.features,
        threads=min(device.threads, limits.threads),
        shared_bytes=min(device.shared_bytes, limits.shared_bytes),
        binding_bytes=min(device.binding_bytes, limits.binding_bytes),
        alignment=max(device.alignment, limits.alignment),
        groups=min(device.groups, limits.groups),
        flushes_halves=device.flushes_halves or limits.flushes_halves,
        family=limits.family,
    )
    return held.without("subgroups") if held.subgroup > held.threads else held
