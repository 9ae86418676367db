"""An assistant's turn, with its thoughts and tool calls apart from its answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """A whole turn, or a piece of a streamed one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # in OpenAI's shape

    @staticmethod
    def joined(pieces: Iterable["Reply"]) -> "Reply":
        pieces = list(pieces)
        return Reply(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [call for piece in pieces for call in piece.tool_calls],
        )

    @property
    def message(self) -> Json:
        """The turn as a message, to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        message = {"role": "assistant", "content": self.content}
        return message | {key: value for key, value in extras.items() if value}
