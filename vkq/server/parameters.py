"""The one request that every route's body becomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkq.text.reply import Json
from vkq.text.turn import ChatOptions


@dataclass(frozen=True)
class Parameters:
    source: str  # the name of the body's field that holds the prompt, for errors
    messages: list[Json] | None = None  # in OpenAI's shape
    prompts: Sequence[str | list[int]] = ()  # if there are no messages
    options: ChatOptions = ChatOptions()
    format_source: str = "response_format"  # and of the one that holds the schema
    sampling: Mapping[str, Any] = field(default_factory=dict)  # only the settings that were given
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    logprobs: int | None = None  # the number of alternatives
    n: int = 1
    echo: bool = False
    usually_thinks: bool = True  # whether, with no setting, thinking is left to the template
