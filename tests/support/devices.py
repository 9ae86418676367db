"""The capabilities of devices that tests plan for."""

from vkq.backends.spirv.capabilities import TIER_FEATURES, Capabilities

EVERY_FEATURE = frozenset().union(*TIER_FEATURES.values())

LARGE = Capabilities(
    EVERY_FEATURE, 1024, 48 << 10, 2 << 30, 256, 65535, 32, (16, 16, 32), (16, 16, 16)
)
