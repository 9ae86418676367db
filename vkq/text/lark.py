"""Writes grammars in llguidance's variant of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vkq.errors import InputError
from vkq.text.markers import Markers

# Free whitespace would let a weak model fill its whole answer with it.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance tokenizes fixed text itself, and makes a special token of what spells one.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"
MAX_CHARACTERS = 1 << 19
MAX_PARTS = 10_000  # objects and required names, in all of a grammar's schemas
MAX_KEYS = 1000  # of one object: the time to compile its properties is quadratic
MAX_PATTERNS = 128  # of `patternProperties`, in all: `allOf` merges them, and their time is cubic


class Lark:
    """Collects rules. Each method returns an expression, for use in other rules."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._tokens = {code: f"<[{token}]>" for token, code in markers.code_of_token.items()}
        self._rules: list[str] = []
        self._characters = self._parts = 0
        self._patterns: set[str] = set()

    def source(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._rules])

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        self._characters += len(expression)
        if self._characters > MAX_CHARACTERS:
            raise _too_large(f"{MAX_CHARACTERS} characters")
        return name

    def literal(self, text: str) -> str:
        """Exactly this text, with each marker as its token."""
        parts = filter(None, re.split("([\ud800-\udbff])", self._markers.encode(text)))
        return " ".join(self._tokens.get(part) or quoted(part) for part in parts)

    def json(self, schema: Mapping[str, Any]) -> str:
        if not isinstance(schema, Mapping):
            raise InputError(f"the schema must be a dict, not {type(schema).__name__}")
        try:
            written = json.dumps({**schema, "x-guidance": _ONE_LINE}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the schema is not valid JSON: {error}") from None
        name = self.rule(f"%json {written}")
        json.loads(written, object_hook=self._count)
        return name

    def text(self) -> str:
        """Any text, with no marker's token."""
        return self.rule(_ANY_TEXT)

    def until(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if self._markers.encode(marker)[0] in self._tokens:
            return f"{self.text()} {self.literal(marker)}"
        return self.rule(f"{_ANY_TEXT} {quoted(marker)}", "[lazy]")

    def one_of(self, expressions: Sequence[str]) -> str:
        return self.rule(" | ".join(expressions))

    def sequence(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """The items in order, with separators between. Each comes with whether it is required."""
        if len(items) > MAX_KEYS:
            raise _too_large(f"{MAX_KEYS} keys in one object")
        first = rest = '""'  # what is left of the list, before and after an item has been written
        for item, required in reversed(items):
            taken = self.rule(f"{item} {rest}")
            later = f"{quoted(separator)} {taken}"
            first = taken if required else self.one_of([taken, first])
            rest = self.rule(later) if required else self.one_of([later, rest])
        return first

    def _count(self, part: dict[str, Any]) -> dict[str, Any]:
        required = part.get("required")
        names = len(required) if isinstance(required, list) else 0
        self._parts += 1 + names
        if max(len(part), names) > MAX_KEYS:
            raise _too_large(f"{MAX_KEYS} keys in one object")
        if self._parts > MAX_PARTS:
            raise _too_large(f"{MAX_PARTS} objects and required names")
        if isinstance(patterns := part.get("patternProperties"), dict):
            self._patterns.update(patterns)
        if len(self._patterns) > MAX_PATTERNS:
            raise _too_large(f"{MAX_PATTERNS} patterns in patternProperties")
        return part


def _too_large(limit: str) -> InputError:
    return InputError(f"the schema is too large: it has over {limit}")


def quoted(text: str) -> str:
    """Exactly this text, in ordinary tokens."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
