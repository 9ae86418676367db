"""gpt-oss's Harmony: an answer is several messages, and each one's header says what it is."""

import re
from collections.abc import Mapping

from vkq.text.dialects.json_calls import DECODER, Dialect, checked_call
from vkq.text.lark import Lark
from vkq.text.reply import Json
from vkq.text.tools import NAME, Call

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
FINAL = f"{CHANNEL}final{MESSAGE}"  # the header of the answer itself
RECIPIENT = re.compile(rf"to=functions\.({NAME})")


class Harmony(Dialect):
    """A call is a whole message, with its header."""

    opening, closing, inner = "", "", (START, CHANNEL, CONSTRAIN, MESSAGE, END)

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        header, _, arguments = body.partition(MESSAGE)
        if not (recipient := RECIPIENT.search(header)):
            raise ValueError("no recipient")
        return [checked_call(recipient[1], DECODER.decode(arguments))]

    def grammar(self, lark: Lark, schemas: Mapping[str, Json], several: bool) -> str:
        # The token that ends a call also ends the answer, so there is never a second.
        start, end = lark.literal(f"{CHANNEL}commentary"), lark.literal(f"{CONSTRAIN}json{MESSAGE}")
        calls = [f'" to=functions.{name} " {end} {lark.json(s)}' for name, s in schemas.items()]
        return f"{start} {lark.one_of(calls)}"

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        for tool in tools:
            tool["function"].setdefault("description", "")
        # The template writes only a message's first call, and names a result after the last call.
        ordered: list[Json] = []
        unanswered: list[Json] = []
        for message in messages:
            if calls := message.get("tool_calls"):
                unanswered = calls[1:]
                if message["content"]:  # the template takes one or the other
                    message.pop("thinking", None)
            elif unanswered and message["role"] == ordered[-1]["role"] == "tool":
                ordered.append({"role": "assistant", "content": "", "tool_calls": unanswered[:1]})
                unanswered = unanswered[1:]
            ordered.append(message)
        messages[:] = ordered
