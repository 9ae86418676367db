"""What to give up when a kernel fails."""

import copy
from dataclasses import replace

from vkq.backends.spirv.capabilities import Capabilities, suspect
from vkq.backends.spirv.lowering import DeviceModel
from vkq.backends.spirv.matmul import DeviceLinear
from vkq.backends.spirv.pipelines import pipeline

DISPATCH_BASE = "vkCmdDispatchBase"  # it fails like a kernel, and is given up like a feature
_FEWEST_THREADS = Capabilities().threads
_NAMES = {
    "int8_matrix": "int8 matrix units",
    "half_matrix": "f16 matrix units",
    "subgroups": "subgroup operations",
    "integer_dot": "integer dot products",
}


def after_failure(able: Capabilities, kernel: str) -> tuple[Capabilities, str] | None:
    """Lesser capabilities, and the name of what they lack. None if nothing is left to give up."""
    if kernel == DISPATCH_BASE:
        return replace(able, dispatch_base=False), "split dispatches"
    if feature := suspect(pipeline(kernel).features & able.features):
        return able.without(feature), _NAMES[feature]
    if able.threads > _FEWEST_THREADS:  # a large workgroup may need more registers than there are
        small = replace(able, threads=_FEWEST_THREADS)
        return small.without(*["subgroups"] * (able.subgroup > small.threads)), "large workgroups"
    return None


def linear_on(linear: DeviceLinear, able: Capabilities) -> DeviceLinear:
    """The same weights, with kernels chosen for these capabilities."""
    twin = copy.copy(linear)
    twin.device = able
    return twin


def model_on(model: DeviceModel, able: Capabilities) -> DeviceModel:
    if able == model.device:
        return model
    twin = copy.copy(model)
    twin.device = able
    twin.linears = {op: linear_on(linear, able) for op, linear in model.linears.items()}
    return twin
