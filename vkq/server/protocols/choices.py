"""What OpenAI's chat and text completions share: both answer with a list of choices."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from vkq.dispatch.scores import ALTERNATIVES
from vkq.server.choices import Choice, Delta
from vkq.server.protocols.base import Body, Writer, event
from vkq.server.validation import Limit, Part, Stops
from vkq.text.reply import Json

MAX_CHOICES = 128
Alternatives = Annotated[int, Field(ge=0, le=ALTERNATIVES)]


class StreamOptions(Part):
    include_usage: bool = False


class _JsonSchema(Part):
    schema_: Json = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema_: Json | None = Field(default=None, alias="schema")  # as Responses and llama.cpp have it

    def wanted(self) -> Json | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "text":
            return None
        return {"type": "object"} if schema is None else schema

    def model_post_init(self, context: object) -> None:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise ValueError("the type json_schema needs a schema")


def _biases(given: Any) -> dict[int, Any]:
    """JSON's keys are strings. The values are checked with the ids, against the vocabulary."""
    if not isinstance(given, dict) or not all(key.isdecimal() for key in given):
        raise ValueError("Input should be an object whose keys are token ids")
    return {int(key): value for key, value in given.items()}


class ChoicesBody(Body):
    neutral: ClassVar[dict[str, list[object]]] = {
        "best_of": [1],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "parallel_tool_calls": [True, False],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    max_completion_tokens: Limit = None
    stop: Stops = Field(default_factory=list)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logit_bias: Annotated[dict[int, Any], BeforeValidator(_biases)] = Field(default_factory=dict)
    response_format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def limit(self, max_tokens: int | None) -> int | None:
        limits = (one for one in (max_tokens, self.max_completion_tokens) if one is not None)
        return min(limits, default=None)


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, choices: list[Choice], model: str, options: StreamOptions) -> None:
        super().__init__(choices, model)
        self._streams_usage = options.include_usage
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time())}

    @abstractmethod
    def content(self, delta: Delta, streamed: bool) -> Json:
        """A choice's text and log-probabilities."""

    def whole(self, deltas: list[Delta]) -> Json:
        own: dict[Choice, list[Delta]] = {choice: [] for choice in self.choices}
        for delta in deltas:
            own[delta.choice].append(delta)
        choices = [self._choice(Delta.joined(some), streamed=False) for some in own.values()]
        return self._object(self.whole_kind, choices) | {"usage": self._usage()}

    def opening(self) -> Iterator[str]:
        yield from ()

    def events(self, delta: Delta) -> Iterator[str]:
        yield self.chunk([self._choice(delta, streamed=True)])

    def closing(self) -> Iterator[str]:
        if self._streams_usage:
            yield event(self._object(self.chunk_kind, []) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def chunk(self, choices: list[Json]) -> str:
        chunk = self._object(self.chunk_kind, choices)
        return event(chunk | {"usage": None} if self._streams_usage else chunk)

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        reason = delta.choice.finish_reason if delta.last else None
        choice = {"index": delta.choice.index, "logprobs": None, "finish_reason": reason}
        return choice | self.content(delta, streamed)

    def _object(self, kind: str, choices: list[Json]) -> Json:
        return self._head | {"model": self.model, "object": kind, "choices": choices}

    def _usage(self) -> Json:
        firsts = [choice for choice in self.choices if not choice.repeats_prompt]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        generated = sum(choice.answer.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in self.choices)
            },
        }


def shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
