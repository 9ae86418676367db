"""The capabilities of devices that tests plan for."""

from dataclasses import replace

from vkq.backends.spirv import families
from vkq.backends.spirv.capabilities import TIER_FEATURES, Capabilities

EVERY_FEATURE = frozenset().union(*TIER_FEATURES.values())

LARGE = Capabilities(
    EVERY_FEATURE, 1024, 48 << 10, 2 << 30, 256, 65535, 32, (16, 16, 32), (16, 16, 16)
)


def _gpu(family, subgroup, widest, shared_kib, shapes=None, **more):
    """`shapes` are those of its int8 and f16 matrices."""
    features = EVERY_FEATURE if shapes else TIER_FEATURES["dot"]
    caps = Capabilities(
        features, 1024, shared_kib << 10, 2 << 30, 256, 65535, subgroup, *shapes or ()
    )
    return replace(caps, family=family, widest_subgroup=widest, **more)


_SQUARE = (16, 16, 16), (16, 16, 16)
_OLDER_TURNIP = {"binding_bytes": 128 << 20, "flushes_halves": True}
# What vkq finds on Mesa 26.2's drivers, by the names that `make vendors` has for them.
VENDOR_GPUS = {
    "rdna2": _gpu(families.RDNA2, 32, 64, 64, units=60),
    "rdna3": _gpu(families.RDNA3, 32, 64, 64, _SQUARE, units=96),
    "rdna4": _gpu(families.RDNA3, 32, 64, 64, _SQUARE, units=64),
    "vega": _gpu(families.GCN, 64, 0, 64, units=7),
    "iris-xe": _gpu(families.XE, 8, 32, 48, threads=512),
    "arc": _gpu(families.XE, 8, 32, 48, int8_unit=(8, 8, 32), half_unit=(8, 8, 16)),
    "xe2": _gpu(families.XE2, 16, 32, 48, ((8, 16, 32), (8, 16, 16))),
    "adreno-618": _gpu(families.OLD_ADRENO, 64, 128, 32, **_OLDER_TURNIP),
    "adreno-740": _gpu(families.ADRENO, 64, 128, 32, **_OLDER_TURNIP),
    "adreno-830": _gpu(families.ADRENO, 64, 0, 32, binding_bytes=2**31 - 1),
    "m1": _gpu(families.APPLE, 32, 0, 32, binding_bytes=2**31 - 1),
    "mali-g610": _gpu(families.MALI, 16, 0, 32),
    "pi-5": _gpu(families.VIDEOCORE, 16, 0, 32, threads=256, binding_bytes=1 << 30),
}
