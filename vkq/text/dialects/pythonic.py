"""LFM2's calls: a Python list, `[name(key="text", other=1)]`."""

import json
import re
from collections.abc import Mapping

from vkq.text.dialects.arguments import split_arguments
from vkq.text.dialects.json_calls import DECODER, JSON_STRING, Dialect, parse_json
from vkq.text.lark import Lark
from vkq.text.reply import Json
from vkq.text.tools import NAME, Call

# The calls are rewritten as JSON. Python's own parser would refuse `get-time` and `from=`.
_PARTS = re.compile(
    rf"(?P<string>{JSON_STRING}|'(?:[^'\\]|\\.)*')|(?P<word>{NAME})\s*(?P<sign>[(=])?|\)", re.DOTALL
)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Pythonic(Dialect):
    opening, closing, padding, listed = "<|tool_call_start|>", "<|tool_call_end|>", "", True

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        return parse_json(_PARTS.sub(_as_json, body.strip()))

    def write_call(self, call: Call) -> str:
        values = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items())
        return f"{call.name}({', '.join(values)})"

    def call_grammar(self, lark: Lark, name: str, schema: Json) -> str:
        if (arguments := split_arguments(schema)) is None:
            return super().call_grammar(lark, name, schema)
        items = [(f'"{one.name}=" {lark.json(one.schema)}', one.required) for one in arguments]
        return f'"{name}(" {lark.sequence(items, ", ")} ")"'


def _as_json(part: re.Match[str]) -> str:
    if part["string"]:
        return json.dumps(_unquoted(part["string"]))
    if part["sign"] == "(":
        return f'{{"name": "{part["word"]}", "arguments": {{'
    if part["sign"] == "=":
        return f'"{part["word"]}": '
    if part["word"]:  # in a dict written without spaces, it begins with the colon
        return re.sub("True|False|None", lambda word: _CONSTANTS[word[0]], part[0])
    return "}}"


def _unquoted(string: str) -> str:
    """Reads JSON's escapes and Python's. As in Python, an unknown one keeps its backslash."""

    def respell(found: re.Match[str]) -> str:
        if found[0] == "\\'":
            return "'"
        if found[1]:
            return rf"\u00{found[1]}"
        return found[0] if found[2] else json.dumps(found[0])[1:-1]

    escapes = r"""\\'|\\x([0-9a-fA-F]{2})|\\(["\\/bfnrt]|u[0-9a-fA-F]{4})|["\\]"""
    text: str = DECODER.decode(f'"{re.sub(escapes, respell, string[1:-1])}"')
    return text
