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
_EFFORTS = ("low", "medium", "high", "xhigh")
_PROBE = "vkqprobe"  # a word to look for in what a template writes
_USER = {"role": "user", "content": "a"}


class Syntax:
    def __init__(self, template: ChatTemplate | None, added_tokens: Mapping[str, int]) -> None:
        self._template, self._added = template, added_tokens
        source = template.source if template else ""
        self._own_dialect = find_dialect(source, added_tokens)
        self.is_harmony = isinstance(self._own_dialect, Harmony)
        places = ((one, place) for place in (source, added_tokens) for one in _THINKING)
        known = (one for one, place in places if one.opening in place or one.closing in place)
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

    @cached_property
    def takes_several_systems(self) -> bool:
        probe, other = ({"role": "system", "content": text} for text in (_PROBE, "a"))
        return self._shows([probe, other, _USER]) and self._shows([other, probe, _USER])

    def effort(self, wanted: str) -> str:
        """The nearest effort that the template takes. Qwen3.8's has "xhigh" and no "high"."""
        at = _EFFORTS.index(wanted)
        nearest = (*_EFFORTS[at:], *reversed(_EFFORTS[:at]))
        return next((one for one in nearest if one in self._efforts), wanted)

    @cached_property
    def _efforts(self) -> set[str]:
        return {
            effort
            for effort in _EFFORTS
            if self._render([_USER], enable_thinking=True, reasoning_effort=effort)
        }

    def _shows(self, messages: list[Json], **variables: Any) -> bool:
        return _PROBE in self._render(messages, **variables)

    def _render(self, messages: list[Json], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._template.render(messages, variables) if self._template else ""
        except Error:
            return ""
