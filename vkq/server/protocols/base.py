"""What the APIs share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from vkq.engine import checks
from vkq.server.choices import Choice, Delta
from vkq.server.errors import ApiError
from vkq.server.parameters import Parameters
from vkq.server.validation import Checked, TopK, blaming
from vkq.text.reply import Json
from vkq.text.tools import Tools
from vkq.text.turn import ChatOptions

_THINK_OF_EFFORT: dict[str, bool | str] = {
    "none": False,
    "minimal": "low",
    "xhigh": "high",
    "max": "high",
}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Writer(ABC):
    """Writes one request's answer, whole or as a stream of events."""

    def __init__(self, choices: list[Choice], model: str) -> None:
        self.choices, self.model = choices, model

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[str]: ...

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[str]: ...

    @abstractmethod
    def closing(self) -> Iterator[str]: ...

    def failure(self, error: ApiError) -> str:
        """The last event of a stream that fails."""
        return event(error.body())


class Body(Checked):
    """The fields that every route takes. Those that its own API lacks are llama.cpp's or vLLM's."""

    hints = frozenset(
        {
            *("cache_control", "cache_prompt", "client_metadata", "id_slot", "keep_alive"),
            *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options"),
            *("prompt_cache_retention", "safety_identifier", "service_tier", "store"),
            *("timings_per_token", "user", "verbosity"),
        }
    )

    model: str = ""  # there is one model, whatever a client calls it
    stream: bool = False
    temperature: float | None = None
    top_k: TopK | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Annotated[int, AfterValidator(lambda seed: seed % 2**32)] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @abstractmethod
    def parameters(self) -> Parameters: ...

    @abstractmethod
    def writer(self, choices: list[Choice], model: str) -> Writer: ...

    def sampling(self) -> dict[str, Any]:
        given = {"repeat_penalty": self.repetition_penalty} if self.repetition_penalty else {}
        given |= self.model_dump(
            include={*checks.DEFAULT_SAMPLING, *checks.PENALTIES}, exclude_none=True
        )
        for name, value in given.items():
            with blaming(name):
                checks.sampling_or_defaults({name: value}, {})
                checks.penalties({name: value})
        return given

    def chat_options(
        self,
        think: bool | str | None,
        tools: list[Json],
        choice: object,
        parallel: bool,
        schema: Json | None,
        prefill: str = "",
    ) -> ChatOptions:
        """Takes tools and their choice in the shapes of OpenAI's chat."""
        with blaming("tools"):
            Tools.of(tools)
        with blaming("tool_choice"):
            chosen = Tools.of(tools, choice, parallel)
        think = _THINK_OF_EFFORT.get(think, think) if isinstance(think, str) else think
        with blaming("chat_template_kwargs"):
            return ChatOptions(think, self.chat_template_kwargs, chosen, schema, prefill)


def event(data: Json) -> str:
    """A server-sent event. One with a type is also named after it."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def merged(messages: Iterable[Json]) -> list[Json]:
    """Joins the runs of messages of one role, for APIs in which a turn comes in several items."""
    turns: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        turn: Json = {"role": role}
        for key in ("content", "reasoning_content"):
            turn[key] = "\n".join(one[key] for one in run if one.get(key))
        turn["tool_calls"] = [call for one in run for call in one.get("tool_calls", ())]
        turns.append({key: value for key, value in turn.items() if value or key == "content"})
    return turns


def call_message(call_id: str, name: str, arguments: object) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}
