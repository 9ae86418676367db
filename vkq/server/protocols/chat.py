"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from vkq.server.choices import Choice, Delta
from vkq.server.errors import ApiError
from vkq.server.parameters import Parameters
from vkq.server.protocols.base import Effort, Writer
from vkq.server.protocols.choices import (
    Alternatives,
    ChoicesBody,
    ChoicesWriter,
    StreamOptions,
    shown,
)
from vkq.server.validation import Checked, Limit, ListOf, Part, or_text
from vkq.text.reply import Json


class _Text(Part):
    type: Literal["text"]
    text: str


class _Function(Part):
    name: str
    arguments: Any = ""


class _Call(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(Checked):
    # Clients add these to an answer, and then send it back.
    hints = frozenset({"annotations", "cache_control", "id", "parsed", "provider_specific_fields"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[ListOf[_Text], or_text(lambda s: {"type": "text", "text": s})] | None = None
    name: str | None = None  # for the chat template
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: ListOf[_Call] | None = None
    tool_call_id: str | None = None

    @classmethod
    def _screen(cls, given: dict[str, Any]) -> dict[str, Any]:
        """An answer may come back with its empty fields."""
        return super()._screen({k: v for k, v in given.items() if v or k in cls.model_fields})

    def model_post_init(self, context: object) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def plain(self) -> Json:
        message = self.model_dump(exclude={"content", "reasoning"}, exclude_none=True)
        if self.reasoning:
            message.setdefault("reasoning_content", self.reasoning)
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": "\n".join(p.text for p in self.content or ())}


class ChatBody(ChoicesBody):
    messages: Annotated[ListOf[_Message], Field(min_length=1)]
    max_tokens: Limit = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    think: bool | Effort | None = None  # as Ollama has it
    reasoning_effort: Effort | None = None
    tools: ListOf[Json] = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool = True

    def parameters(self) -> Parameters:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        think = self.reasoning_effort if self.think is None else self.think
        tools = self.tools, self.tool_choice, self.parallel_tool_calls
        return Parameters(
            "messages",
            messages=[message.plain() for message in self.messages],
            options=self.chat_options(think, *tools, self.response_format.wanted()),
            sampling=self.sampling(),
            logit_bias=self.logit_bias,
            max_tokens=self.limit(self.max_tokens),
            stops=self.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
            n=self.n,
        )

    def writer(self, choices: list[Choice], model: str) -> Writer:
        return _ChatWriter(choices, model, self.stream_options)


class _ChatWriter(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, choices: list[Choice], model: str, options: StreamOptions) -> None:
        super().__init__(choices, model, options)
        self._calls = Counter[Choice]()  # that have been streamed

    def opening(self) -> Iterator[str]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for choice in self.choices:
            yield self.chunk([{"index": choice.index, **first, "finish_reason": None}])

    def content(self, delta: Delta, streamed: bool) -> Json:
        message, calls, choice = delta.reply.message, delta.reply.tool_calls, delta.choice
        logprobs = None
        if choice.request.logprobs is not None and not (streamed and delta.last):
            logprobs = {"content": list(_scores(delta)), "refusal": None}
        if not streamed:
            content = message["content"] or (None if calls else "")
            return {
                "message": message | {"content": content, "refusal": None},
                "logprobs": logprobs,
            }
        message["tool_calls"] = [c | {"index": i} for i, c in enumerate(calls, self._calls[choice])]
        self._calls[choice] += len(calls)
        changes = {key: value for key, value in message.items() if value and key != "role"}
        return {"delta": changes or ({} if delta.last else {"content": ""}), "logprobs": logprobs}


def _scores(delta: Delta) -> Iterator[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = delta.choice.token_bytes(token)
        return {"token": shown(data), "logprob": logprob, "bytes": list(data)}

    for token, score, _ in delta.scored:
        assert score is not None
        others = [entry(*other) for other in score.likeliest]
        yield entry(token, score.logprob) | {"top_logprobs": others}
