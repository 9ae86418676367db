"""Mistral's calls: a JSON list in older models, and `NAME[ARGS]{...}` in newer ones."""

import hashlib
import re
from collections.abc import Mapping

from vkq.text.dialects.json_calls import DECODER, Dialect, checked_call
from vkq.text.lark import Lark
from vkq.text.reply import Json
from vkq.text.tools import NAME, Call

_CALL = re.compile(rf"({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


class MistralList(Dialect):
    opening, closing, padding, listed = "[TOOL_CALLS]", "", "", True

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call.get("id"))
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))


class Mistral(MistralList):
    inner, listed = ("[CALL_ID]", "[ARGS]"), False

    def parse_own(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        if not (call := _CALL.fullmatch(body)):
            raise ValueError("no call")
        return [checked_call(call[1], DECODER.decode(call[2]))]

    def call_grammar(self, lark: Lark, name: str, schema: Json) -> str:
        call_id = f"({lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f'"{name}" {call_id} {lark.literal("[ARGS]")} {lark.json(schema)}'


def _short_id(given: object) -> str:
    """The templates refuse any id but nine letters or digits."""
    if isinstance(given, str) and re.fullmatch("[a-zA-Z0-9]{9}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
