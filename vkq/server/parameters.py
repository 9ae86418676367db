"""A request's JSON, checked. What would change the answer and is not supported is refused."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vkq.backends.base import Sampling
from vkq.engine import checks
from vkq.errors import InputError
from vkq.server.errors import ApiError

_COMPLETION_TOKENS = 16  # OpenAI's default; raw text seldom ends by itself
_MAX_STOPS = 16
_MAX_LOGPROBS = 20
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_WITHOUT_EFFECT = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These parameters are not supported, but clients send these values, which ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "n": [1],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


@dataclass(frozen=True)
class Parameters:
    chat: bool
    prompt: Any  # messages for a chat, else a string or token ids
    sampling: Sampling
    seeded: bool
    max_tokens: int | None
    stops: list[str]
    logprobs: int | None  # the number of alternatives
    stream: bool
    stream_usage: bool


def parse(body: bytes, chat: bool, default_sampling: Mapping[str, float]) -> Parameters:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = _Fields(given)
    fields.take("model", _string)  # there is one model, whatever a client calls it
    key = "messages" if chat else "prompt"
    prompt = fields.take(key, _messages if chat else _prompt)
    if prompt is None:
        raise ApiError(400, f"{key} is required", key)
    chosen = {name: fields.take(name, _sampling_value) for name in checks.DEFAULT_SAMPLING}
    parameters = Parameters(
        chat,
        prompt,
        checks.sampling_or_defaults(chosen, default_sampling),
        chosen["seed"] is not None,
        _max_tokens(fields, chat),
        fields.take("stop", _stops, []),
        _chat_logprobs(fields) if chat else fields.take("logprobs", _alternatives),
        fields.take("stream", _flag, False),
        fields.take("stream_options", _stream_usage, False),
    )
    fields.refuse_the_rest()
    return parameters


class _Fields:
    def __init__(self, given: dict[str, Any]) -> None:
        self._left = {name: value for name, value in given.items() if value is not None}

    def take(self, name: str, check: Callable[[Any, str], object], default: object = None) -> Any:
        if name not in self._left:
            return default
        try:
            return check(self._left.pop(name), name)
        except InputError as error:
            raise ApiError(400, str(error), name) from None

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name not in _WITHOUT_EFFECT and value not in _NEUTRAL.get(name, ()):
                other = f", or give {json.dumps(_NEUTRAL[name][0])}" if name in _NEUTRAL else ""
                message = f"{name} is not supported: leave it out{other}"
                raise ApiError(400, message, name, "unsupported_parameter")


def _max_tokens(fields: _Fields, chat: bool) -> int | None:
    limits = [fields.take(name, _count) for name in ("max_tokens", "max_completion_tokens")]
    default = None if chat else _COMPLETION_TOKENS
    return min((limit for limit in limits if limit is not None), default=default)


def _chat_logprobs(fields: _Fields) -> int | None:
    alternatives: int = fields.take("top_logprobs", _alternatives, 0)
    if fields.take("logprobs", _flag):
        return alternatives
    if alternatives:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    return None


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string")
    return value


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false")
    return value


def _count(value: Any, name: str) -> int:
    return checks.whole_number(value, name, 1)


def _alternatives(value: Any, name: str) -> int:
    count = checks.whole_number(value, name, 0)
    if count > _MAX_LOGPROBS:
        raise InputError(f"{name} must be {_MAX_LOGPROBS} or less, not {count}")
    return count


def _sampling_value(value: Any, name: str) -> object:
    if name == "seed" and type(value) is int:
        value %= 2**32  # OpenAI's may be negative
    checks.sampling_or_defaults({name: value}, {})
    return value


def _stops(value: Any, name: str) -> list[str]:
    if not isinstance(value, str | list) or (isinstance(value, list) and len(value) > _MAX_STOPS):
        raise InputError(f"{name} must be a string, or a list of up to {_MAX_STOPS}")
    return checks.stop_strings(value)


def _stream_usage(value: Any, name: str) -> bool:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object")
    usage = value.get("include_usage")
    return usage is not None and _flag(usage, "include_usage")


def _prompt(value: Any, name: str) -> str | list[int]:
    if isinstance(value, list) and value and all(isinstance(one, str | list) for one in value):
        if len(value) > 1:
            raise InputError("several prompts are not supported: send a request for each")
        (value,) = value
    if not isinstance(value, str | list) or not value:
        raise InputError(f"{name} must be a string or a list of token ids, and not empty")
    return value


def _messages(value: Any, name: str) -> list[dict[str, str]]:
    if not isinstance(value, list) or not value:
        raise InputError(f"{name} must be a list that is not empty")
    return [_message(message, f"{name}[{index}]") for index, message in enumerate(value)]


def _message(value: Any, name: str) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object with a role and content")
    role = _string(value.get("role"), f"{name}.role")
    if role not in _ROLES:
        raise InputError(f"{name}.role must be one of {', '.join(_ROLES)}, not {role!r}")
    for key in value.keys() - {"role", "content", "name"}:
        if value[key]:  # a client may send an answer back with its empty fields
            raise InputError(f"{name}.{key} is not supported: leave it out")
    message = {"role": _ROLES[role], "content": _content(value.get("content"), f"{name}.content")}
    if value.get("name") is not None:  # for the chat template
        message["name"] = _string(value["name"], f"{name}.name")
    return message


def _content(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise InputError(f"{name} must be a string or a list of parts")
    for index, part in enumerate(value):
        if not isinstance(part, dict) or part.get("type") != "text":
            raise InputError(f'{name}[{index}] is not supported: parts must have the type "text"')
    return "\n".join(_string(part.get("text"), f"the text of {name}") for part in value)
