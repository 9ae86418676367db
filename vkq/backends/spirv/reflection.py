"""Facts that are read from a SPIR-V module."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import numpy as np

_TYPE_BOOL, _TYPE_INT, _TYPE_FLOAT, _TYPE_VECTOR = 20, 21, 22, 23
_TYPE_ARRAY, _TYPE_STRUCT, _TYPE_POINTER = 28, 30, 32
_TRUE, _FALSE, _CONSTANT = 41, 42, 43
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_OP = 48, 49, 50, 52
_FUNCTION, _VARIABLE, _LOAD, _ACCESS_CHAIN, _DECORATE = 54, 59, 61, 65, 71
_SPEC_ID, _BUILT_IN, _NUM_WORKGROUPS, _WORKGROUP = 1, 11, 24, 4

# What OpSpecConstantOp may do to unsigned integers and booleans, by opcode.
_OPERATIONS: dict[int, Callable[..., int]] = {
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: lambda a, b: a // max(b, 1),  # by zero only in a branch that a select drops
    137: lambda a, b: a % max(b, 1),
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: lambda a, b: a << b % 32,
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
}


def instructions(code: bytes) -> Iterator[tuple[int, list[int]]]:
    """Each opcode, with its operands."""
    words = np.frombuffer(code, "<u4").tolist()
    at = 5
    while at < len(words):
        end = at + (words[at] >> 16)
        yield words[at] & 0xFFFF, words[at + 1 : end]
        at = end


def string(words: list[int]) -> str:
    return np.array(words, "<u4").tobytes().partition(b"\0")[0].decode()


def counted_axes(code: bytes) -> frozenset[int]:
    """The axes of gl_NumWorkGroups that the shader reads."""
    variable, constants = None, {}
    axes: set[int] = set()
    for opcode, words in instructions(code):
        if opcode == _DECORATE and words[1:] == [_BUILT_IN, _NUM_WORKGROUPS]:
            variable = words[0]
        elif opcode == _CONSTANT:
            constants[words[1]] = words[2]
        elif opcode in (_LOAD, _ACCESS_CHAIN) and words[2] == variable:
            one = opcode == _ACCESS_CHAIN and words[3] in constants
            axes |= {constants[words[3]]} if one else {0, 1, 2}
    return frozenset(axes)


@cache
def constant_defaults(code: bytes) -> dict[int, int | float]:
    """The bits of each specialization constant's default, by its id."""
    found = _declarations(code)
    ids = {w[0]: w[2] for opcode, w in found if opcode == _DECORATE and w[1] == _SPEC_ID}
    return {
        ids[words[1]]: words[2] if opcode == _SPEC_CONSTANT else opcode == _SPEC_TRUE
        for opcode, words in found
        if opcode in (_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT)
    }


def shared_bytes(code: bytes, specialized: Mapping[int, int | float]) -> int:
    """The shared memory that the module declares, with these values for its constants' ids."""
    ids: dict[int, int] = {}
    values: dict[int, int] = {}
    sizes: dict[int, int] = {}
    total = 0
    for opcode, words in _declarations(code):
        if opcode == _DECORATE and words[1] == _SPEC_ID:
            ids[words[0]] = words[2]
        elif opcode in (_TRUE, _FALSE, _CONSTANT, _SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT):
            default = words[2] if len(words) > 2 else opcode in (_TRUE, _SPEC_TRUE)
            values[words[1]] = int(specialized.get(ids.get(words[1], -1), default))
        elif opcode == _SPEC_OP and words[2] in _OPERATIONS:
            if all(operand in values for operand in words[3:]):
                result = _OPERATIONS[words[2]](*(values[operand] for operand in words[3:]))
                values[words[1]] = result & 0xFFFFFFFF
        elif opcode in (_TYPE_BOOL, _TYPE_INT, _TYPE_FLOAT):
            sizes[words[0]] = 4 if opcode == _TYPE_BOOL else math.ceil(words[1] / 8)
        elif opcode in (_TYPE_VECTOR, _TYPE_ARRAY):
            # A length that cannot be worked out counts as 1, so it is never a reason to refuse.
            length = words[2] if opcode == _TYPE_VECTOR else values.get(words[2], 1)
            sizes[words[0]] = sizes.get(words[1], 0) * length
        elif opcode == _TYPE_STRUCT:
            sizes[words[0]] = sum(sizes.get(member, 0) for member in words[1:])
        elif opcode == _TYPE_POINTER:
            sizes[words[0]] = sizes.get(words[2], 0)
        elif opcode == _VARIABLE and words[2] == _WORKGROUP:
            total += sizes[words[0]]
    return total


@cache
def _declarations(code: bytes) -> list[tuple[int, list[int]]]:
    found = []
    for opcode, words in instructions(code):
        if opcode == _FUNCTION:
            break
        found.append((opcode, words))
    return found
