"""Reads a SPIR-V module. spirv-dis supplies the names of its instructions."""

import subprocess
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from environment import TOOLS
from vkq.backends.spirv import reflection


class Instruction(NamedTuple):
    name: str  # without "Op"
    result: str | None  # an id, such as "%12"
    operands: list[str]  # the result's type comes first


@dataclass
class Function:
    result_type: str
    parameters: list[Instruction] = field(default_factory=list)
    blocks: dict[str, list[Instruction]] = field(default_factory=dict)


@dataclass
class Module:
    entry: str = ""
    names: dict[str, str] = field(default_factory=dict)
    decorations: dict[tuple, str] = field(default_factory=dict)  # by id, any member, and kind
    declarations: list[Instruction] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)


_DECLARED = "Type", "Constant", "SpecConstant", "Variable", "Undef"
_HINTS = "SelectionMerge", "LoopMerge", "Line", "NoLine", "FunctionEnd"


@cache
def read(code):
    module, function, block = Module(), None, None
    for instruction in _instructions(code):
        name, result, operands = instruction
        if name == "EntryPoint":
            module.entry = operands[1]
        elif name == "Name":
            module.names[operands[0]] = operands[1].strip('"').partition("(")[0]
        elif name in ("Decorate", "MemberDecorate"):
            module.decorations[tuple(operands[: 2 if name == "Decorate" else 3])] = operands[-1]
        elif name == "Function":
            function = module.functions[result] = Function(operands[0])
        elif name == "FunctionParameter":
            function.parameters.append(instruction)
        elif name == "Label":
            block = function.blocks[result] = []
        elif function is None and name.startswith(_DECLARED):
            module.declarations.append(instruction)
        elif function is not None and name not in _HINTS:
            block.append(instruction)
    return module


def _instructions(code):
    command = [TOOLS / "bin" / "spirv-dis", "--raw-id", "--no-header", "--no-indent", "-"]
    text = subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()
    for line, (_, words) in zip(text.splitlines(), reflection.instructions(code), strict=True):
        tokens = line.split()
        result, _, name, *operands = tokens if line[0] == "%" else [None, "=", *tokens]
        if name in ("OpConstant", "OpSpecConstant"):
            operands[1] = words[2]  # its bits
        yield Instruction(name.removeprefix("Op"), result, operands)
