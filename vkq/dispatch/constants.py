"""The numbers by which kernels know epilogues and functions. They are the same on every device."""

import math
from collections.abc import Callable
from typing import Any

from vkq.graph.fused import (
    MAX_PARTS,
    Activate,
    AddResidual,
    Epilogue,
    FusedHadamard,
    Gate,
    GatePair,
    RopeAndStore,
    Split,
    Store,
)
from vkq.graph.ops import Hadamard
from vkq.graph.table import OpTable

LOG2_E = math.log2(math.e)  # attention's softmax is in base 2, so its scale and cap include this

_STORE, _ADD, _GATE, _GATE_PAIRS, _ROPE_STORE, _ACTIVATE, _SPLIT = range(7)
_ACTIVATIONS = {"silu": 0, "relu2": 1, "gelu_tanh": 2, "sigmoid": 3, "clamped_swiglu": 4}
# The elementwise kernel's other functions. Its function 0 is the activation.
_FUNCTIONS = {"scale": 1, "soft_cap": 2, "look_up": 3, "add": 4, "subtract": 5, "multiply": 6}
_FUNCTIONS |= {"slice": 7, "concat": 8}

_CONSTANTS: OpTable[Callable[[Any], dict[str, int]]] = OpTable(
    "the table of epilogues",
    {
        Store: lambda e: {"EPILOGUE": _STORE},
        Split: lambda e: (
            {"EPILOGUE": _SPLIT} | {f"PART_{i}": (*e.widths, 0, 0)[i] for i in range(MAX_PARTS)}
        ),
        AddResidual: lambda e: {"EPILOGUE": _ADD},
        Activate: lambda e: {"EPILOGUE": _ACTIVATE, "ACTIVATION": _ACTIVATIONS[e.activation]},
        Gate: lambda e: {"EPILOGUE": _GATE, "ACTIVATION": _ACTIVATIONS[e.activation]},
        GatePair: lambda e: {"EPILOGUE": _GATE_PAIRS, "ACTIVATION": _ACTIVATIONS[e.activation]},
        RopeAndStore: lambda e: {
            "EPILOGUE": _ROPE_STORE,
            "QUERY_HEADS": e.heads,
            "KV_HEADS": e.cache.kv_heads,
        },
    },
)


def epilogue_constants(epilogue: Epilogue) -> dict[str, int]:
    return _CONSTANTS[type(epilogue)](epilogue)


def function_constants(function: str) -> dict[str, int]:
    """The elementwise kernel's constants for a unary or binary function, or for a kind of copy."""
    if function == "clamped_swiglu":  # a product, with an activation that sees both factors
        return {"FUNCTION": _FUNCTIONS["multiply"], "ACTIVATION": _ACTIVATIONS[function]}
    if function in _ACTIVATIONS:
        return {"FUNCTION": 0, "ACTIVATION": _ACTIVATIONS[function]}
    return {"FUNCTION": _FUNCTIONS[function], "ACTIVATION": 0}


def hadamard_constants(op: Hadamard) -> tuple[dict[str, int], float]:
    """The kernel's constants, and its norm's epsilon."""
    norm = op.norm if isinstance(op, FusedHadamard) else None
    constants = {"BLOCK": op.block, "WIDTH": op.out.width, "NORM": norm is not None}
    constants |= {"PERMUTE": op.order is not None, "INVERSE": op.inverse}
    return constants, float(norm.eps) if norm else 0.0
