"""A module's types and constants, once its specialization constants and subgroup size are known."""

import struct
from dataclasses import dataclass

from interpreter import machine
from vkq.backends.spirv.tasks import words


class Unsupported(NotImplementedError):
    def __init__(self, what):
        super().__init__(f"the interpreter lacks {what}: add it in tests/support/interpreter")


@dataclass(frozen=True)
class Type:
    """In registers a value is its scalars, one after another. In memory they may lie apart."""

    scalars: int = 1
    bits: int = 32  # of a scalar
    is_float: bool = False
    element: "Type | None" = None  # of a vector, an array or a matrix, or what a pointer points to
    length: int = 0  # 0 for an array as long as its buffer
    stride: int = 0  # words between elements in memory
    members: tuple[tuple["Type", int], ...] = ()  # each with its offset in memory
    shape: tuple[int, ...] = ()  # of a cooperative matrix
    storage: str = ""  # of a pointer

    def part(self, index, in_memory=False):
        """The type and the offset of a member or an element."""
        if not self.members:
            return self.element, index * (self.stride if in_memory else self.element.scalars)
        member, offset = self.members[index]
        return member, offset if in_memory else sum(m.scalars for m, _ in self.members[:index])

    def offsets(self):
        """Where each scalar is in memory."""
        if self.bits != 32:
            raise Unsupported(f"{self.bits}-bit numbers in memory")
        parts = [self.part(i, True) for i in range(len(self.members) or self.length)]
        return [at + inner for part, at in parts for inner in part.offsets()] or [0]


class Declarations:
    def __init__(self, module, specialized, lanes):
        self._decorations, self._specialized, self._lanes = module.decorations, specialized, lanes
        self.types, self.constants, self.variables = {}, {}, []  # a constant is a list of words
        self.type_of = {}
        for instruction in module.declarations:
            name, result, operands = instruction
            if name.startswith("Type"):
                self.types[result] = self._type(name.removeprefix("Type"), result, operands)
                continue
            kind = self.type_of[result] = self.types[operands[0]]
            if name == "Variable":
                self.variables.append(instruction)
            else:
                self.constants[result] = self._constant(name, result, kind, operands[1:])

    def number(self, constant):
        return self.constants[constant][0]

    def _type(self, name, result, operands):
        if name in ("Void", "Function", "Bool"):
            return Type(int(name == "Bool"))
        if name in ("Int", "Float"):
            if int(operands[0]) > 32:
                raise Unsupported("64-bit numbers")
            return Type(bits=int(operands[0]), is_float=name == "Float")
        if name == "Pointer":
            return Type(element=self.types[operands[1]], storage=operands[0])
        if name == "Struct":
            members, scalars = [], 0
            for index, member in enumerate(map(self.types.get, operands)):
                offset = self._decorations.get((result, str(index), "Offset"), 4 * scalars)
                members.append((member, int(offset) // 4))
                scalars += member.scalars
            return Type(scalars, members=tuple(members))
        element, shape = self.types.get(operands[0]), ()
        if name == "CooperativeMatrixKHR":
            shape = self.number(operands[2]), self.number(operands[3])
            length = -(-shape[0] * shape[1] // self._lanes)
        elif name in ("Vector", "Array"):
            length = int(operands[1]) if name == "Vector" else self.number(operands[1])
        elif name == "RuntimeArray":
            length = 0
        else:
            raise Unsupported(f"OpType{name}")
        stride = int(self._decorations.get((result, "ArrayStride"), 4 * element.scalars)) // 4
        scalars = length * element.scalars
        return Type(scalars, element.bits, element.is_float, element, length, stride, shape=shape)

    def _constant(self, name, result, kind, operands):
        given = self._specialized.get(int(self._decorations.get((result, "SpecId"), -1)))
        if given is not None:
            return list(struct.unpack("<I", words([given])))
        name = name.removeprefix("Spec").removeprefix("Constant")
        if name == "" and kind.bits == 32:
            return operands
        if name == "" and kind.is_float and kind.bits == 16:  # halves are held as floats
            return [machine.evaluate("UnpackHalf2x16", operands[0], 0)]
        if name in ("True", "False", "Null", "Undef"):
            return [machine.POISON if name == "Undef" else int(name == "True")] * kind.scalars
        if name == "Composite":
            parts = [word for part in operands for word in self.constants[part]]
            return parts * kind.scalars if kind.shape else parts
        if name == "Op" and operands[0] in machine.operations() and kind.scalars == 1:
            return [machine.evaluate(operands[0], *map(self.number, operands[1:]))]
        raise Unsupported(f"the constant {name} {operands[0]}")
