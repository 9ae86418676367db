"""Tool calls as JSON objects with a name and arguments."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from vkq.text.lark import Lark, quoted
from vkq.text.reply import Json
from vkq.text.tools import Call


def _finite(number: str) -> float:
    """A schema allows 1e999, but infinity could not be written as JSON again."""
    return min(max(float(number), -sys.float_info.max), sys.float_info.max)


JSON_STRING = r'"(?:[^"\\]|\\.)*"'
DECODER = json.JSONDecoder(strict=False, parse_float=_finite)  # models write line ends in strings
_BETWEEN = re.compile(r"[\s;,]*")


class Dialect:
    """Hermes's form, which Qwen, SmolLM and Granite 4 share. Other dialects override parts of it.

    All of them also read this JSON between their own markers. Models fall back on it, and so
    does a grammar, for a schema that the dialect's own notation cannot be held to.
    """

    opening = "<tool_call>"
    closing = "</tool_call>"  # if empty, a call ends at the next opening or with the answer
    other_openings: tuple[str, ...] = ()  # that models write in its place
    inner: tuple[str, ...] = ()  # markers inside a call
    padding = "\n"  # inside the markers, and between two calls
    listed = False  # whether one pair of markers holds all the calls, in brackets
    arguments_key = "arguments"

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        """The calls between a pair of markers. Raises ValueError if there are none."""
        body = body.strip()
        return parse_json(body) if re.match(r"\[?\s*\{", body) else self.parse_own(body, schemas)

    def parse_own(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        raise ValueError("not JSON")

    def under_grammar(self) -> "Dialect":
        """The dialect that reads what this one's grammar allows."""
        return self

    def write(self, calls: Sequence[Call]) -> str:
        """Earlier calls as the model wrote them, for a template that leaves them out."""
        bodies = [self.write_call(call) for call in calls]
        if self.listed:
            bodies = [f"[{', '.join(bodies)}]"]
        start, end = self.opening + self.padding, self.padding + self.closing
        return self.padding.join(start + body + end for body in bodies)

    def write_call(self, call: Call) -> str:
        written = {"name": call.name, self.arguments_key: call.arguments}
        return json.dumps(written, ensure_ascii=False)

    def grammar(self, lark: Lark, schemas: Mapping[str, Json], several: bool) -> str:
        """What follows the first opening marker."""
        call = lark.one_of([self.call_grammar(lark, *tool) for tool in schemas.items()])
        if self.listed:
            more = f'(", " {call})*' if several else ""
            return f'"[" {call} {more} "]" {lark.literal(self.closing)}'
        one = f"{quoted(self.padding)} {call} {quoted(self.padding)} {lark.literal(self.closing)}"
        return f"{one} ({lark.literal(self.padding + self.opening)} {one})*" if several else one

    def call_grammar(self, lark: Lark, name: str, schema: Json) -> str:
        start = quoted(f'{{"name": "{name}", "{self.arguments_key}": ')
        return f'{start} {lark.json(schema)} "}}"'

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        """Edits a conversation in place, to meet the demands of this dialect's templates."""


class Granite(Dialect):
    opening, closing, padding, listed = "<|tool_call|>", "", "", True
    other_openings = ("<tool_call>",)  # as Granite 3.1 writes it, whatever its template says


class Llama(Dialect):
    """An answer that is all JSON, and names a tool, is a call."""

    opening, closing, padding, arguments_key = "", "", "", "parameters"

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        calls = super().parse(body, schemas)
        if any(call.name not in schemas for call in calls):
            raise ValueError("no such tool")
        return calls

    def grammar(self, lark: Lark, schemas: Mapping[str, Json], several: bool) -> str:
        return super().grammar(lark, schemas, several=False)  # as its template allows

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        """The template refuses a message with several calls, so each gets a message."""
        messages[:] = [
            message | {"tool_calls": [call]} if call else message
            for message in messages
            for call in message.get("tool_calls", [None])
        ]


def parse_json(text: str) -> list[Call]:
    """Reads objects, or lists of them, one after another."""
    values, at = [], 0
    while at < len(text):
        value, at = DECODER.raw_decode(text, at)
        values += value if isinstance(value, list) else [value]
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
    if not values:
        raise ValueError("no call")
    return [_call(value) for value in values]


def _call(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": arguments} | {
            "name": str(name),
            "parameters": arguments,
        }:
            if isinstance(arguments, str):
                arguments = DECODER.decode(arguments)
            return checked_call(name, arguments)
        case {"name": str(name), **rest} if not rest:
            return Call(name, {})
    raise ValueError("not a call")


def checked_call(name: str, arguments: Any) -> Call:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return Call(name, arguments)
