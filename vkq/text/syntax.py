"""How a model marks its thoughts and its tool calls, as its template and vocabulary show."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from vkq.errors import Error
from vkq.text.chat_template import ChatTemplate
from vkq.text.dialects import find_dialect
from vkq.text.dialects.harmony import Harmony
from vkq.text.dialects.json_calls import Dialect
from vkq.text.markers import Markers
from vkq.text.reply import Json


class Thinking(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # ordinary text after the opening marker


_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought"),
)
_PROBE = "vkqprobe"  # a word to look for in what a template writes
_USER = {"role": "user", "content": "a"}


class Syntax:
    def __init__(self, template: ChatTemplate | None, added_tokens: Mapping[str, int]) -> None:
        self._template, self._added = template, added_tokens
        source = template.source if template else ""
        self._own_dialect = find_dialect(source, added_tokens)
        self.is_harmony = isinstance(self._own_dialect, Harmony)
        known = (one for place in (source, added_tokens) for one in _THINKING if one[1] in place)
        self.thinking = next(known, None)

    @cached_property
    def dialect(self) -> Dialect:
        """The model's own, or else the one that vkq describes to it."""
        own = self._own_dialect
        return own if own and (self.lists_tools or self.is_harmony) else Dialect()

    def markers(self, with_tools: bool) -> Markers:
        spellings = list(self.thinking[:2]) if self.thinking else []
        if with_tools or self.is_harmony:
            dialect = self.dialect
            spellings += [dialect.opening, *dialect.other_openings, dialect.closing, *dialect.inner]
        return Markers(spellings, self._added)

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template describes tools, in a dialect that vkq reads."""
        parameters = {"type": "object", "properties": {}}
        function = {"name": _PROBE, "description": "a", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return self._own_dialect is not None and self._shows([_USER], tools=tools)

    @cached_property
    def writes_calls(self) -> bool:
        function = {"name": _PROBE, "arguments": {}}
        call = {"id": "123456789", "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self.lists_tools and self._shows([_USER, message])

    @cached_property
    def takes_system(self) -> bool:
        return self._shows([{"role": "system", "content": _PROBE}, _USER])

    def _shows(self, messages: list[Json], **variables: Any) -> bool:
        try:
            return self._template is not None and _PROBE in self._template.render(
                messages, variables
            )
        except Error:
            return False
