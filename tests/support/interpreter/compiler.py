"""Turns a specialized module into the code that machine.cpp runs.

A value becomes a list of registers, one for each scalar, so taking it apart costs nothing. Shaders
have no recursion, so every variable has registers of its own. Code that a constant turns off is
left out.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from interpreter import machine
from interpreter.declarations import Declarations, Type, Unsupported
from interpreter.module import read

# The registers that machine.cpp fills in.
_ZERO, _LANE, _FIRST_FREE = 0, 3, 13
_BUILT_INS = {
    "LocalInvocationId": (1, _ZERO, _ZERO),
    "LocalInvocationIndex": (1,),
    "SubgroupId": (2,),
    "SubgroupLocalInvocationId": (_LANE,),
    "WorkgroupId": (4, 5, 6),
    "GlobalInvocationId": (7, 5, 6),
    "NumWorkgroups": (8, 9, 10),
    "NumSubgroups": (11,),
    "SubgroupSize": (12,),
}
_SYNONYMS = {"VectorTimesScalar": "FMul", "And": "BitwiseAnd", "Or": "BitwiseOr"}
_SHUFFLES = {"ShuffleXor": "BitwiseXor", "ShuffleUp": "ISub", "ShuffleDown": "IAdd"}
_MOST_WORDS = 1 << 31


class Pointer(NamedTuple):
    target: Type
    memory: int | None  # None for registers
    offset: int  # in words, or the number of a register
    varying: int = _ZERO  # the register with the rest of the offset


@lru_cache(256)
def compiled(code, specialization, lanes):
    return _Compiler(read(code), dict(specialization), lanes).kernel()


class _Compiler:
    """A method named after an instruction takes its type and operands, and gives its value."""

    def __init__(self, module, specialized, lanes):
        self._module, self._lanes = module, lanes
        self._declared = Declarations(module, specialized, lanes)
        self._types, self._type_of = self._declared.types, dict(self._declared.type_of)
        self._operations = machine.operations()
        self._code, self._values, self._memories = [], {}, []
        self._registers, self._literals = _FIRST_FREE, {0: _ZERO}
        self._addresses, self._jumps = {}, []  # of labels, and the words that will hold them
        self._called, self._results, self._phis = [], {}, {}

    def kernel(self):
        for _, result, (kind, storage, *initial) in self._declared.variables:
            self._values[result] = self._global(result, self._types[kind], storage, *initial)
        self._FunctionCall(None, self._module.entry)
        self._emit("Return")
        for function in self._called:  # which grows
            self._function(function)
        for at in self._jumps:
            self._code[at] = self._addresses[self._code[at]]
        names = self._module.names
        return machine.Kernel(
            np.array(self._code, np.uint32),
            np.array([(register, word) for word, register in self._literals.items()], np.uint32),
            self._registers,
            self._lanes,
            self._memories,
            {0: "main"} | {self._addresses[one]: names.get(one, one) for one in self._called},
        )

    def _global(self, result, kind, storage, *initial):
        decorations = self._module.decorations
        if storage == "Private":
            return self._Variable(kind, storage, *initial)
        if storage == "Input":
            if (name := decorations[result, "BuiltIn"]) not in _BUILT_INS:
                raise Unsupported(name)
            pointer = self._Variable(kind, storage)
            self._store(pointer, _BUILT_INS[name])
            return pointer
        name, binding = self._module.names[result], int(decorations.get((result, "Binding"), -1))
        self._memories.append(machine.Variable(name, storage, binding, kind.element.scalars))
        return Pointer(kind.element, len(self._memories) - 1, 0)

    def _function(self, name):
        self._addresses[name], self._result = len(self._code), self._results[name]
        self._blocks = self._module.functions[name].blocks
        reached, pending = set(), [next(iter(self._blocks))]
        while pending:
            if (label := pending.pop()) not in reached:
                reached.add(label)
                pending += self._successors(label)
        for label in filter(reached.__contains__, self._blocks):
            self._addresses[label], self._label = len(self._code), label
            for instruction in self._blocks[label]:
                self._instruction(*instruction)

    def _successors(self, label):
        name, _, operands = self._blocks[label][-1]
        if name == "BranchConditional" and operands[0] in self._declared.constants:
            return [operands[1 if self._declared.number(operands[0]) else 2]]
        return [one for one in operands if one in self._blocks]

    def _instruction(self, name, result, operands):
        if result:
            self._type_of[result] = self._types[operands[0]]
            operands = [self._type_of[result], *operands[1:]]
        if name == "ExtInst":
            name, operands = operands[2], [operands[0], *operands[3:]]
        if name == "Phi":
            value = self._copy(self._phi(result, operands[0]))
        elif method := getattr(self, f"_{name}", None):
            value = method(*operands)
        elif name.startswith("Atomic"):
            value = self._atomic(name, *operands)
        elif name.startswith("GroupNonUniform"):
            value = self._across_lanes(name, *operands)
        elif result:
            value = self._arithmetic(name, *operands)
        else:
            raise Unsupported(f"Op{name}")
        self._values[result] = value

    def _emit(self, operation, *operands, labels=0):
        """The first `labels` operands are replaced by their addresses at the end."""
        self._jumps += range(len(self._code) + 2, len(self._code) + 2 + labels)
        self._code += self._operations[operation], 2 + len(operands), *operands

    def _operation(self, name, called=None):
        if (name := _SYNONYMS.get(name, name)) not in self._operations:
            raise Unsupported(f"Op{called or name}")
        return name

    def _fresh(self, count=1):
        self._registers += count
        return list(range(self._registers - count, self._registers))

    def _literal(self, word):
        if word not in self._literals:
            (self._literals[word],) = self._fresh()
        return self._literals[word]

    def _value(self, name):
        if name not in self._values:
            self._values[name] = [self._literal(word) for word in self._declared.constants[name]]
        return self._values[name]

    def _apply(self, operation, *operands):
        (result,) = self._fresh()
        self._emit(operation, result, *(*operands, _ZERO, _ZERO, _ZERO)[:4])
        return result

    def _move(self, targets, sources):
        for run in _runs(targets, sources):
            self._emit("Move", *run)
        return targets

    def _copy(self, value):
        return self._move(self._fresh(len(value)), value)

    def _adjacent(self, value):
        """The first of a row of registers that hold the value."""
        return (value if len(_runs(value, value)) == 1 else self._copy(value))[0]

    # Arithmetic and composites

    def _arithmetic(self, name, kind, *operands):
        operation = self._operation(name)
        values = [self._value(one) for one in operands if one != "PackedVectorFormat4x8Bit"]
        if name.startswith("Unpack"):
            values.append([self._literal(index) for index in range(kind.scalars)])
        elif name.startswith("Pack"):
            values = [[scalar] for scalar in values[0]]
        if any(len(value) not in (1, kind.scalars) for value in values):
            raise Unsupported(f"Op{name} on vectors")
        columns = zip(*(value * (kind.scalars // len(value)) for value in values), strict=True)
        result = [self._apply(operation, *column) for column in columns]
        if kind.bits != 32 and not kind.is_float:
            raise Unsupported(f"Op{name} on {kind.bits}-bit integers")
        return [self._apply("RoundToHalf", one) for one in result] if kind.bits == 16 else result

    def _MatrixTimesScalar(self, kind, matrix, scalar):
        return self._arithmetic("FMul" if kind.is_float else "IMul", kind, matrix, scalar)

    def _Dot(self, _, a, b):
        total, *products = self._arithmetic("FMul", self._type_of[a], a, b)
        for product in products:
            total = self._apply("FAdd", total, product)
        return [total]

    def _Bitcast(self, kind, value):
        source, scalars = self._type_of[value], self._value(value)
        if kind.bits == source.bits and (kind.bits == 32 or kind.shape):
            return scalars
        if (source.bits, source.is_float, kind.bits) == (16, True, 32):
            pairs = zip(scalars[::2], scalars[1::2], strict=True)
            return [self._apply("PackHalf2x16", *pair) for pair in pairs]
        if (source.bits, kind.is_float, kind.bits) == (32, True, 16):
            halves = self._literal(0), self._literal(1)
            return [self._apply("UnpackHalf2x16", word, i) for word in scalars for i in halves]
        raise Unsupported("OpBitcast of narrow integers")

    def _CompositeConstruct(self, kind, *parts):
        scalars = [scalar for part in parts for scalar in self._value(part)]
        return scalars * kind.scalars if kind.shape else scalars

    def _CompositeExtract(self, kind, composite, *indices):
        at = self._offset_in(composite, indices)
        return self._value(composite)[at : at + kind.scalars]

    def _CompositeInsert(self, _, part, composite, *indices):
        at, whole, part = self._offset_in(composite, indices), *map(self._value, (composite, part))
        return whole[:at] + part + whole[at + len(part) :]

    def _offset_in(self, composite, indices):
        kind, total = self._type_of[composite], 0
        for index in indices:
            kind, offset = kind.part(int(index))
            total += offset
        return total

    def _VectorShuffle(self, _, a, b, *components):
        both = self._value(a) + self._value(b)
        return [both[int(component)] for component in components]

    def _VectorExtractDynamic(self, _, vector, index):
        pointer = Pointer(self._type_of[vector], None, self._adjacent(self._value(vector)))
        return self._load(self._step_into(pointer, index))

    # Memory

    def _Variable(self, kind, _, initial=None):
        pointer = Pointer(kind.element, None, self._registers)
        self._fresh(kind.element.scalars)
        self._emit("Poison", pointer.offset, kind.element.scalars)
        if initial:
            self._store(pointer, self._value(initial))
        return pointer

    def _AccessChain(self, _, base, *indices):
        pointer = self._values[base]
        for index in indices:
            pointer = self._step_into(pointer, index)
        return pointer

    def _step_into(self, pointer, index):
        kind, memory, offset, varying = pointer
        (known,) = self._declared.constants.get(index, [_MOST_WORDS])
        if kind.members or known < kind.length:
            part, at = kind.part(known, memory is not None)
            return Pointer(part, memory, offset + at, varying)
        part, stride = kind.part(1, memory is not None)
        (total,), length = self._fresh(), kind.length or _MOST_WORDS // stride
        self._emit("Index", total, varying, *self._value(index), stride, length)
        return Pointer(part, memory, offset, total)

    def _Load(self, _, pointer, *__):
        return self._load(self._values[pointer])

    def _Store(self, pointer, value, *_):
        self._store(self._values[pointer], self._value(value))

    def _load(self, pointer):
        return self._transfer(pointer, self._fresh(pointer.target.scalars), False)

    def _store(self, pointer, value):
        self._transfer(pointer, value, True)

    def _transfer(self, pointer, value, stores):
        kind, memory, offset, varying = pointer
        places = range(kind.scalars) if memory is None else kind.offsets()
        for own, place, count in _runs(value, [offset + place for place in places]):
            if memory is not None:
                self._emit("Store" if stores else "Load", own, place, count, varying, memory)
            elif varying != _ZERO:
                self._emit("Scatter" if stores else "Gather", own, place, count, varying)
            else:
                self._emit("Move", *((place, own) if stores else (own, place)), count)
        return value

    def _atomic(self, name, _, pointer, *operands):
        operation = self._operations[self._operation(name.removeprefix("Atomic"), name)]
        (_, memory, offset, varying), result = self._values[pointer], self._fresh()
        operand = self._value(operands[-1])
        self._emit("Atomic", *result, offset, 1, varying, memory, operation, *operand)
        return result

    def _ControlBarrier(self, scope, _, semantics):
        self._emit("Barrier", *map(self._declared.number, (semantics, scope)))

    def _MemoryBarrier(self, _, semantics):
        self._emit("Fence", self._declared.number(semantics))

    # Control flow

    def _FunctionCall(self, _, name, *arguments):
        """glslang gives each parameter a variable of its own, so copying in and out is the same."""
        function = self._module.functions[name]
        if name not in self._results:
            self._called.append(name)
            self._results[name] = self._fresh(self._types[function.result_type].scalars)
            for _, parameter, (kind,) in function.parameters:
                kind = self._type_of[parameter] = self._types[kind]
                if kind.storage not in ("", "Function"):
                    raise Unsupported(f"parameters that point to {kind.storage} memory")
                own = self._fresh((kind.element if kind.storage else kind).scalars)
                self._values[parameter] = (
                    Pointer(kind.element, None, own[0]) if kind.storage else own
                )
        by_reference = []
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            own, given = self._values[parameter.result], self._value(argument)
            if isinstance(own, Pointer):
                own = range(own.offset, own.offset + own.target.scalars)
                by_reference.append((given, self._transfer(given, own, False)))
            else:
                self._move(own, given)
        self._emit("Call", name, labels=1)
        for given, own in by_reference:
            self._store(given, own)
        return self._copy(self._results[name])

    def _ReturnValue(self, value):
        self._move(self._result, self._value(value))
        self._emit("Return")

    def _Return(self):
        self._emit("Return")

    _Unreachable = _Return

    def _Branch(self, target):
        self._fill_phis()
        self._emit("Jump", target, labels=1)

    def _BranchConditional(self, condition, yes, no, *_):
        if condition in self._declared.constants:
            self._Branch(*self._successors(self._label))
        else:
            self._fill_phis()
            self._emit("Branch", yes, no, *self._value(condition), labels=2)

    def _Switch(self, selector, default, *cases):
        self._fill_phis()
        for word, target in zip(cases[::2], cases[1::2], strict=True):
            matches = self._apply(
                "IEqual", *self._value(selector), self._literal(int(word) % 2**32)
            )
            self._emit("Branch", target, (self._label, word), matches, labels=2)
            self._addresses[self._label, word] = len(self._code)
        self._emit("Jump", default, labels=1)

    def _phi(self, result, kind):
        """The registers in which each block before an OpPhi leaves its value."""
        if result not in self._phis:
            self._phis[result] = self._fresh(kind.scalars)
        return self._phis[result]

    def _fill_phis(self):
        for target in self._successors(self._label):
            for name, result, operands in self._blocks[target]:
                if name != "Phi":
                    break
                value = self._value(operands[operands.index(self._label) - 1])
                self._move(self._phi(result, self._types[operands[0]]), value)

    # Subgroups and their matrices

    def _across_lanes(self, called, kind, _, *operands):
        name = called.removeprefix("GroupNonUniform")
        if name == "Elect":
            return [self._apply("IEqual", self._apply("First"), _LANE)]
        if name in ("BroadcastFirst", "Broadcast", "Shuffle", *_SHUFFLES):
            (source,) = self._value(operands[1]) if operands[1:] else [self._apply("First")]
            if name in _SHUFFLES:
                source = self._apply(_SHUFFLES[name], _LANE, source)
            return [self._apply("Shuffle", one, source) for one in self._value(operands[0])]
        if operands[0] not in ("Reduce", "ClusteredReduce"):
            raise Unsupported(f"Op{called} {operands[0]}")
        operation = self._operations[self._operation(name, called)]
        cluster = self._declared.number(operands[2]) if operands[2:] else self._lanes
        return [self._apply("Reduce", one, operation, cluster) for one in self._value(operands[1])]

    def _CooperativeMatrixLoadKHR(self, kind, pointer, layout, stride, *_):
        result = self._fresh(kind.scalars)
        self._matrix("MatrixLoad", kind, result[0], pointer, layout, stride)
        return result

    def _CooperativeMatrixStoreKHR(self, pointer, value, layout, stride, *_):
        if (kind := self._type_of[value]).bits != 32:
            raise Unsupported(f"stores of {kind.bits}-bit matrices")
        first = self._adjacent(self._value(value))
        self._matrix("MatrixStore", kind, first, pointer, layout, stride)

    def _matrix(self, operation, kind, first, pointer, layout, stride):
        unit, memory, offset, varying = self._values[pointer]
        place = memory, varying, offset, *self._value(stride), unit.scalars
        form = *kind.shape, self._declared.number(layout), kind.bits // 8
        self._emit(operation, first, *place, *form)

    def _CooperativeMatrixMulAddKHR(self, kind, a, b, c, signs=""):
        if kind.bits != 32 or not (kind.is_float or ("ASigned" in signs and "BSigned" in signs)):
            raise Unsupported("matrix products of unsigned bytes, or with narrow sums")
        result, inner = self._fresh(kind.scalars), self._type_of[a].shape[1]
        firsts = [self._adjacent(self._value(one)) for one in (a, b, c)]
        self._emit("MatrixMulAdd", result[0], *firsts, *kind.shape, inner, kind.is_float)
        return result


def _runs(a, b):
    """The start in each list, and the length, of every stretch in which both count up by one."""
    runs = []
    for x, y in zip(a, b, strict=True):
        if runs and x - runs[-1][0] == y - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([x, y, 1])
    return runs
