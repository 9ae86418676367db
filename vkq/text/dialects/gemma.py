"""Gemma 4's calls: `call:NAME{key:<|"|>text<|"|>,other:1}`."""

import json
import re
from collections.abc import Mapping

from vkq.text.dialects.arguments import Argument, is_any_string, split_arguments, string_choices
from vkq.text.dialects.json_calls import DECODER, JSON_STRING, Dialect, checked_call
from vkq.text.lark import Lark, quoted
from vkq.text.reply import Json
from vkq.text.tools import NAME, Call

_QUOTE = '<|"|>'
_CALL = re.compile(rf"call:({NAME})\s*(\{{.*)", re.DOTALL)
_PARTS = re.compile(
    rf'<\|"\|>(?P<text>.*?)<\|"\|>|{JSON_STRING}'
    r'|(?<=[{,])\s*(?P<key>[^\s"<:,{}\[\]][^"<:,{}\[\]]*):|(?P<none>None)',
    re.DOTALL,
)


class Gemma(Dialect):
    opening, closing, inner, padding = "<|tool_call>", "<tool_call|>", (_QUOTE,), ""

    def parse_own(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        if not (call := _CALL.fullmatch(body)):
            raise ValueError("no call")
        return [checked_call(call[1], DECODER.decode(_PARTS.sub(_as_json, call[2])))]

    def call_grammar(self, lark: Lark, name: str, schema: Json) -> str:
        arguments = split_arguments(schema)
        if arguments is None or any(":" in one.name for one in arguments):
            return f'"call:{name}" {lark.json(schema)}'
        items = [(f'"{one.name}:" {_value_grammar(lark, one)}', one.required) for one in arguments]
        return f'"call:{name}{{" {lark.sequence(items, ",")} "}}"'


def _as_json(part: re.Match[str]) -> str:
    if part["text"] is not None:
        return json.dumps(part["text"])
    if part["key"] is not None:
        return json.dumps(part["key"].strip()) + ":"
    return "null" if part["none"] else part[0]


def _value_grammar(lark: Lark, argument: Argument) -> str:
    quote = lark.literal(_QUOTE)
    if is_any_string(argument.schema):
        return f"{quote} {lark.until(_QUOTE)}"
    if choices := string_choices(argument.schema):
        return f"{quote} {lark.one_of(list(map(quoted, choices)))} {quote}"
    return lark.json(argument.schema)
