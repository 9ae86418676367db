"""Parts a streamed answer into thoughts, text and tool calls, however the stream is cut.

Each parser is a generator that reads as if it had the whole text. It yields None to wait for more.
"""

from collections.abc import Generator
from contextlib import suppress
from typing import TypeVar

from vkq.text.dialects import harmony
from vkq.text.reply import Reply
from vkq.text.syntax import Syntax
from vkq.text.tools import Tools

T = TypeVar("T")
Reading = Generator[Reply | None, None, T]


class Parser:
    def __init__(self, syntax: Syntax, tools: Tools, thinking: bool, is_json: bool) -> None:
        """`thinking` says that the prompt has opened the thoughts.

        With `is_json`, the text is held to a schema, so a marker inside it is only a string.
        """
        self.markers = syntax.markers(bool(tools.listed))
        self.calls = 0
        self._syntax, self._tools, self._is_json = syntax, tools, is_json
        constrained = is_json or tools.constrained
        self._dialect = syntax.dialect.under_grammar() if constrained else syntax.dialect
        self._text, self._ended = "", False
        self._reading = self._harmony() if syntax.is_harmony else self._answer(thinking)

    @property
    def done(self) -> bool:
        """Whether the one call that was allowed has been made."""
        return self.calls > 0 and not self._tools.parallel

    def push(self, text: str, last: bool = False) -> list[Reply]:
        self._text, self._ended = self._text + text, last
        return list(iter(lambda: next(self._reading, None), None))

    def _answer(self, thinking: bool) -> Reading[None]:
        marks = self._syntax.thinking
        if marks and (thinking or (yield from self._opens_with(marks.opening))):
            yield from self._opens_with(marks.label)
            yield from self._skip_space()
            yield from self._stream("reasoning", marks.closing)
            yield from self._skip_space()
        if not self._tools.listed:
            yield from self._stream("content")
        elif not (opening := self._dialect.opening):
            if (yield from self._opens_with("{", skip=False)):
                yield from self._calls("")
            yield from self._stream("content")
        elif self._is_json and not (yield from self._opens_with(opening, skip=False)):
            yield from self._stream("content")
        else:
            openings = opening, *self._dialect.other_openings
            while not self.done and (found := (yield from self._stream("content", *openings))):
                yield from self._calls(found)

    def _calls(self, opening: str) -> Reading[None]:
        """Reads what follows an opening marker. If that is no call, it goes out as text."""
        dialect = self._dialect
        end = self.markers.encode(dialect.closing or opening)
        kept = 0 if dialect.closing else len(end)  # the next call's opening is left to be read
        at = first = yield from self._find(end)
        while not (calls := self._parse(self._text[:at])) and at < len(self._text) and len(end) > 1:
            at = yield from self._find(end, at + 1)  # a marker that is text may be in a string
        if not calls:
            at = first
        if at < len(self._text):
            at += len(end) - kept
        body, self._text = self._text[:at], self._text[at:]
        yield from calls or [Reply(opening + self.markers.spell(body))]
        if calls:
            yield from self._skip_space()

    def _harmony(self) -> Reading[None]:
        message, end = map(self.markers.encode, (harmony.MESSAGE, harmony.END))
        channel, said = self.markers.encode(harmony.CHANNEL), set[str]()
        while not self.done and (self._text or not self._ended):
            at = yield from self._find(message)
            header = self._text[:at]
            if at == len(self._text):  # a header that was cut short is dropped, but not bare text
                if header and channel not in header and not said:
                    yield Reply(self.markers.spell(header))
                return
            if " to=" in header:
                at = yield from self._find(end)
                body, self._text = self._text[:at], self._text[at + len(end) :]
                yield from self._parse(body) or [Reply(self.markers.spell(body))]
                continue
            part = "reasoning" if f"{channel}analysis" in header else "content"
            self._text = "\n" * (part in said) + self._text[at + len(message) :]
            said.add(part)
            yield from self._stream(part, harmony.END)

    def _parse(self, body: str) -> list[Reply]:
        with suppress(ValueError, RecursionError):
            calls = self._dialect.parse(self.markers.spell(body), self._tools.schemas)
            pieces = [Reply(tool_calls=[call.as_openai()]) for call in calls]
            self.calls += len(pieces)
            return pieces if self._tools.parallel else pieces[:1]
        return []

    def _stream(self, part: str, *markers: str) -> Reading[str]:
        """Gives out the text before any of the markers, without the space that leads up to it.

        Returns the marker that came, if one did.
        """
        codes = list(map(self.markers.encode, markers))
        while True:
            found = min((c for c in codes if c in self._text), key=self._text.find, default="")
            if found:
                text, _, self._text = self._text.partition(found)
                text = text.rstrip()
            else:
                safe = len(self._text)
                if codes and not self._ended:
                    start = min(_partial_start(self._text, code) for code in codes)
                    safe = len(self._text[:start].rstrip())
                text, self._text = self._text[:safe], self._text[safe:]
            if text := self.markers.spell(text):
                yield Reply(reasoning=text) if part == "reasoning" else Reply(text)
            if found or self._ended:
                return self.markers.spell(found)
            yield None

    def _find(self, marker: str, start: int = 0) -> Reading[int]:
        """Waits for a marker, and returns its offset, or else the length of the finished text."""
        while not marker or (at := self._text.find(marker, start)) < 0:
            if self._ended:
                return len(self._text)
            start = max(start, len(self._text) - len(marker))
            yield None
        return at

    def _opens_with(self, marker: str, skip: bool = True) -> Reading[bool]:
        marker = self.markers.encode(marker)
        while not (text := self._text.lstrip()).startswith(marker):
            if self._ended or not marker.startswith(text):
                return False
            yield None
        if skip:
            self._text = text[len(marker) :]
        return True

    def _skip_space(self) -> Reading[None]:
        while not self._text.strip() and not self._ended:
            yield None
        self._text = self._text.lstrip()


def _partial_start(text: str, marker: str) -> int:
    """The offset of the longest end of the text that may grow into the marker."""
    start = max(0, len(text) - len(marker) + 1)
    while not marker.startswith(text[start:]):
        start += 1
    return start
