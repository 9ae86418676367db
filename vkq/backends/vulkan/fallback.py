"""What to give up when a kernel fails."""

from dataclasses import replace

from vkq.backends.spirv.capabilities import Capabilities, suspect
from vkq.backends.spirv.pipelines import pipeline

DISPATCH_BASE = "vkCmdDispatchBase"  # it fails like a kernel, and is given up like a feature
_MIN_THREADS = Capabilities().threads
_NAMES = {
    "int8_matrix": "int8 matrix units",
    "half_matrix": "f16 matrix units",
    "subgroups": "subgroup operations",
    "integer_dot": "integer dot products",
}


def after_failure(caps: Capabilities, kernel: str) -> tuple[Capabilities, str] | None:
    """Lesser capabilities, and the name of what they lack. None if nothing is left to give up."""
    if kernel == DISPATCH_BASE:
        return replace(caps, dispatch_base=False), "split dispatches"
    if feature := suspect(pipeline(kernel).features & caps.features):
        return caps.without(feature), _NAMES[feature]
    if caps.threads > _MIN_THREADS:  # a large workgroup may need more registers than there are
        small = replace(caps, threads=_MIN_THREADS)
        return small.without(*["subgroups"] * (caps.subgroup > small.threads)), "large workgroups"
    return None
