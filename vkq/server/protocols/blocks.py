"""What Responses and Anthropic's Messages share: both answer with a list of typed blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from vkq.server.choices import Choice, Delta
from vkq.server.protocols.base import Writer, event
from vkq.text.reply import Json


@dataclass
class Block:
    """A run of thoughts, a run of text, or one tool call."""

    kind: Literal["reasoning", "content", "call"]
    index: int
    call: Json  # in the shape of OpenAI's chat, or empty
    text: str = ""  # so far. A call's is its arguments.
    id: str = field(default_factory=lambda: uuid4().hex)


class BlocksWriter(Writer):
    def __init__(self, choices: list[Choice], model: str) -> None:
        super().__init__(choices, model)
        self.choice, self.id = choices[0], uuid4().hex
        self.blocks: list[Block] = []

    @abstractmethod
    def answer(self) -> Json:
        """The finished answer."""

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            list(self._add(delta))
        return self.answer()

    def events(self, delta: Delta) -> Iterator[str]:
        return map(self.event, self._add(delta))

    def event(self, data: Json) -> str:
        return event(data)

    def _add(self, delta: Delta) -> Iterator[Json]:
        reply = delta.reply
        if reply.reasoning:
            yield from self._write("reasoning", reply.reasoning, {})
        if reply.content:
            yield from self._write("content", reply.content, {})
        for call in reply.tool_calls:
            yield from self._write("call", call["function"]["arguments"], call)
        if delta.last and not self.blocks:  # clients look for a first block
            yield from self._write("content", "", {})
        if delta.last:
            yield from self.closed(self.blocks[-1])

    def _write(
        self, kind: Literal["reasoning", "content", "call"], text: str, call: Json
    ) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), call))
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].text += text
        yield self.grown(self.blocks[-1], text)
