"""Qwen3.5's and Qwen3-Coder's calls: `<function=NAME><parameter=KEY>VALUE</parameter>`."""

import re
from collections.abc import Mapping
from typing import Any

from vkq.text.dialects.arguments import Argument, is_any_string, split_arguments, string_choices
from vkq.text.dialects.json_calls import DECODER, Dialect
from vkq.text.lark import Lark, quoted
from vkq.text.reply import Json
from vkq.text.tools import Call

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*?)</parameter>\s*", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # the template prints these
_TYPES: dict[type, list[str]] = {
    str: ["string"],
    int: ["integer", "number"],
    float: ["number"],
    bool: ["boolean"],
    type(None): ["null"],
    list: ["array"],
    dict: ["object"],
}


class Xml(Dialect):
    def __init__(self, quotes_strings: bool = False) -> None:
        self._quotes_strings = quotes_strings

    def under_grammar(self) -> Dialect:
        """A string with a pattern or a length can be held to its schema only as JSON."""
        return Xml(quotes_strings=True)

    def parse_own(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        if not (function := _FUNCTION.fullmatch(body)):
            raise ValueError("no function")
        name, rest, arguments, at = function[1], function[2].strip(), {}, 0
        root = schemas.get(name, {})
        properties = root.get("properties")
        while at < len(rest):
            if not (parameter := _PARAMETER.match(rest, at)):
                raise ValueError("no parameter")
            # Only the framing line ends go: a file's indentation is part of its text.
            key, text = parameter[1], parameter[2].removeprefix("\n").removesuffix("\n")
            schema = properties.get(key) if isinstance(properties, dict) else None
            arguments[key], at = _value(text, schema, root, self._quotes_strings), parameter.end()
        return [Call(name, arguments)]

    def call_grammar(self, lark: Lark, name: str, schema: Json) -> str:
        if (arguments := split_arguments(schema)) is None:
            return super().call_grammar(lark, name, schema)
        items = [(_argument_grammar(lark, one), one.required) for one in arguments]
        return f'"<function={name}>\\n" {lark.sequence(items, "")} "</function>"'

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        for tool in tools:  # Qwen3-Coder's template fails without them
            tool["function"].setdefault("parameters", {"type": "object", "properties": {}})


def _argument_grammar(lark: Lark, argument: Argument) -> str:
    start, end = quoted(f"<parameter={argument.name}>\n"), quoted("\n</parameter>\n")
    if is_any_string(argument.schema):
        return f'{start} {lark.until("</parameter>")} "\\n"'
    if choices := string_choices(argument.schema):
        return f"{start} {lark.one_of(list(map(quoted, choices)))} {end}"
    return f"{start} {lark.json(argument.schema)} {end}"


def _value(text: str, schema: Any, root: Json, quotes_strings: bool) -> Any:
    """A string is written without quotes, so only the schema tells "1" from 1."""
    if not isinstance(schema, dict) or is_any_string(schema) or string_choices(schema):
        return text
    try:
        value = DECODER.decode(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    if quotes_strings:
        return value
    if isinstance(value, str):  # the quotes are part of it
        return text
    kinds = _types(schema, root)
    return value if "string" not in kinds or kinds & {"any", *_TYPES[type(value)]} else text


def _types(schema: Any, root: Json) -> set[str]:
    """The types that a schema names. One that names none may be of any."""
    match schema:
        case {"type": str(kind)}:
            return {kind}
        case {"type": list(kinds)}:
            return set(map(str, kinds))
        case {"enum": list(values)}:
            return {kind for value in values for kind in _TYPES.get(type(value), ["any"])}
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return {kind for choice in choices for kind in _types(choice, root)}
        case {"$ref": str(reference)}:
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _types(target, {})  # only one is followed, as they may form a loop
    return {"any"}
