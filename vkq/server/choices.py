"""One answer to one prompt: its tokens, read as text, thoughts and tool calls."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vkq.engine.request import Request, Score
from vkq.server.token_bytes import TokenBytes
from vkq.text.parsing import Parser
from vkq.text.reply import Reply
from vkq.text.streaming import Answer


class Scored(NamedTuple):
    token: int
    score: Score | None  # a prompt's first token has none
    offset: int  # of its text


class Echo(NamedTuple):
    """A prompt, to be sent before its answer."""

    text: str
    offsets: list[int]  # of its tokens, if they are scored
    alone: bool  # whether no answer is wanted


@dataclass(frozen=True)
class Delta:
    """A piece of an answer, with the scores of its tokens. The last one is empty."""

    choice: "Choice"
    reply: Reply = Reply()
    scored: Sequence[Scored] = ()
    last: bool = False

    @staticmethod
    def joined(deltas: list["Delta"]) -> "Delta":
        scored = [one for delta in deltas for one in delta.scored]
        return Delta(deltas[0].choice, Reply.joined(d.reply for d in deltas), scored, last=True)


@dataclass(eq=False)
class Choice:
    index: int
    request: Request
    answer: Answer
    parser: Parser | None  # raw text has none
    token_bytes: TokenBytes
    echo: Echo | None = None
    repeats_prompt: bool = False  # an earlier choice has the same one

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.request.tokens)
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self._given = 0  # characters
        self._held: deque[Scored] = deque()  # until their text is out: a stop string may cut it

    @property
    def cached_tokens(self) -> int:
        return self.request.cached or 0

    @property
    def stop_string(self) -> str | None:
        stop = self.answer.stop_string
        return self.parser.markers.spell(stop) if self.parser and stop else stop

    def read(self) -> Iterator[Delta]:
        """Yields the new pieces. It sets `finish_reason` at the end, or raises the error."""
        request, answer, echo = self.request, self.answer, self.echo
        done = request.done  # first: more tokens may come while these are read
        start = self.prompt_tokens + answer.generated
        for position, token in enumerate(request.tokens[start:], start):
            if echo and position == self.prompt_tokens:
                offsets = enumerate(echo.offsets)
                scored = [Scored(request.tokens[i], request.scores.get(i), at) for i, at in offsets]
                yield Delta(self, Reply(echo.text), scored)
                if echo.alone:
                    yield from self._finish("length")
                    return
            ends = token in request.stop_ids
            # Clients find an echoed prompt's scores by counting back from the end of the list.
            if position in request.scores and (echo or not ends):
                self._held.append(Scored(token, request.scores[position], answer.decoded))
            text = answer.push(token)
            yield from self._pieces(text, with_held=ends or bool(echo and answer.stopped))
            if answer.stopped or (self.parser and self.parser.done):
                yield from self._finish("stop")
                return
        if done:
            if request.error is not None:
                raise request.error
            yield from self._pieces(answer.finish(), with_held=True)
            yield from self._finish("length")

    def _pieces(self, text: str, with_held: bool) -> Iterator[Delta]:
        self._given += len(text)
        scored, shift = [], len(self.echo.text) if self.echo else 0
        while self._held and (with_held or self._held[0].offset < self._given):
            one = self._held.popleft()
            scored.append(one._replace(offset=one.offset + shift))
        replies = self.parser.push(text) if self.parser else [Reply(text)] * bool(text)
        yield from self._deltas(replies or [Reply()] * bool(scored), scored)

    def _finish(self, reason: str) -> Iterator[Delta]:
        if self.parser:
            yield from self._deltas(self.parser.push("", last=True), [])
            reason = "tool_calls" if reason == "stop" and self.parser.calls else reason
        self.finish_reason = reason
        yield Delta(self, last=True)

    def _deltas(self, replies: list[Reply], scored: list[Scored]) -> Iterator[Delta]:
        for index, reply in enumerate(replies):
            if reply.reasoning:
                self.reasoning_tokens = self.answer.generated
            yield Delta(self, reply, () if index else scored)
