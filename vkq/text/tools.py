"""The tools that a model may call, and its calls of them."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vkq.errors import InputError
from vkq.text.reply import Json

NAME = r"[\w.:/-]+"  # of a tool or an argument, wherever a dialect writes it without quotes


class Call(NamedTuple):
    name: str
    arguments: Json

    def as_openai(self) -> Json:
        arguments = json.dumps(self.arguments, ensure_ascii=False, allow_nan=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


@dataclass(frozen=True)
class Tools:
    """A request's tools, and what it demands of the answer."""

    listed: Sequence[Json] = ()  # in OpenAI's shape
    required: bool = False  # the answer must be calls
    named: str | None = None  # the answer must be one call of this tool
    parallel: bool = True

    @staticmethod
    def of(tools: Any, choice: Any = None, parallel: bool = True) -> "Tools":
        """Checks OpenAI's `tools` and `tool_choice`."""
        listed = _listed(tools)
        match choice:
            case None | "auto":
                return Tools(listed, parallel=parallel)
            case "none":
                return Tools()
            case "required" if listed:
                return Tools(listed, required=True, parallel=parallel)
            case "required":
                raise InputError("tool_choice requires a call, but there are no tools")
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in Tools(listed).schemas:
                    raise InputError(f"tool_choice names {name!r}, which is not among the tools")
                return Tools(listed, required=True, named=name, parallel=False)
        raise InputError(
            'tool_choice must be "auto", "none", "required" or '
            '{"type": "function", "function": {"name": NAME}}'
        )

    @property
    def schemas(self) -> dict[str, Json]:
        """The schema of each tool's arguments, by its name."""
        functions = (tool["function"] for tool in self.listed)
        return {one["name"]: one.get("parameters") or {"properties": {}} for one in functions}

    @property
    def strict(self) -> set[str]:
        """The tools whose calls must fit their schemas, even when the model chooses freely."""
        return {tool["function"]["name"] for tool in self.listed if tool["function"].get("strict")}

    @property
    def constrained(self) -> bool:
        """Whether the tools alone put the answer under a grammar."""
        return self.required or bool(self.strict)


def _listed(tools: Any) -> list[Json]:
    if tools is None:
        return []
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise InputError(f"tools must be a list, not {type(tools).__name__}")
    listed: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                function = {key: value for key, value in function.items() if value is not None}
            case _:
                shape = '{"type": "function", "function": {"name": NAME, ...}}'
                raise InputError(f"tools[{index}] must have the shape {shape}")
        if not re.fullmatch(NAME, name):
            raise InputError(f"tools[{index}] must be named with letters, digits and _.:/- alone")
        if name in listed:
            raise InputError(f"two tools are named {name!r}")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise InputError(f"the parameters of tools[{index}] must be a JSON Schema object")
        listed[name] = {"type": "function", "function": function}
    return list(listed.values())
