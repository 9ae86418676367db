"""OpenAI's messages and tools, put in the form that a model's chat template takes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from vkq.errors import InputError
from vkq.text.reply import Json
from vkq.text.tokenizer import Markup, Tokenizer, check_messages
from vkq.text.tools import Call

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

To call a tool, answer in exactly this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
If no tool is needed, answer in plain text."""


def for_template(
    tokenizer: Tokenizer, given: Sequence[Mapping[str, Any]], tools: Sequence[Json]
) -> tuple[list[Json], list[Json] | None]:
    """The template's `messages` and `tools`. What it would leave out is written into the text."""
    check_messages(given)
    messages = [_message(tokenizer, message, index) for index, message in enumerate(given)]
    _join_system_messages(tokenizer, messages)
    if not tools and not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
        return messages, None
    syntax, listed = tokenizer.syntax, tokenizer.as_text(tools, tags=True)
    _match_results(messages)
    if not syntax.writes_calls:
        for message in messages:
            _write_calls(tokenizer, message)
    if syntax.lists_tools:
        syntax.dialect.adapt(messages, listed)
        return messages, listed or None
    messages = _results_from_the_user(messages)
    if listed:
        lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in listed)
        _instruct(messages, _INSTRUCTIONS.format(tools=lines), syntax.takes_system)
    return messages, None


def _message(tokenizer: Tokenizer, given: Mapping[str, Any], index: int) -> Json:
    message = {**given, "content": given.get("content") or ""}
    if reasoning := message.get("reasoning_content"):
        message.setdefault("thinking", reasoning)  # as gpt-oss's and LFM2's templates call it
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, Sequence):
            raise InputError(f"the tool_calls of message {index} must be a list")
        message["tool_calls"] = tokenizer.as_text([_call(one, index) for one in calls], tags=True)
    return tokenizer.as_text(message, tags=True) if message["role"] == "tool" else message


def _call(call: Any, index: int) -> Json:
    """Templates take the arguments as an object, and OpenAI has them as JSON text."""
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise InputError(f"the tool_calls of message {index} must each name a function")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of {name} in message {index} must be a JSON object")
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _join_system_messages(tokenizer: Tokenizer, messages: list[Json]) -> None:
    """Agent frameworks often open with several, of which many templates show only one."""
    texts = [one["content"] for one in takewhile(lambda one: one["role"] == "system", messages)]
    if len(texts) > 1 and not tokenizer.syntax.takes_several_systems:
        messages[: len(texts)] = [messages[0] | {"content": "\n\n".join(texts)}]


def _match_results(messages: list[Json]) -> None:
    """Names each result, and puts them in the order of their calls: most templates drop the ids."""
    ordered: list[Json] = []
    calls: dict[str, tuple[int, str]] = {}
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not is_result:
            made = enumerate(run[-1].get("tool_calls", ()))
            calls = {str(one.get("id")): (at, one["function"]["name"]) for at, one in made}
        elif all(str(result.get("tool_call_id")) in calls for result in run):
            run.sort(key=lambda result: calls[str(result.get("tool_call_id"))][0])
            for result in run:
                result.setdefault("name", calls[str(result.get("tool_call_id"))][1])
        ordered += run
    messages[:] = ordered


def _write_calls(tokenizer: Tokenizer, message: Json) -> None:
    if calls := message.pop("tool_calls", None):
        written = tokenizer.syntax.dialect.write([Call(**call["function"]) for call in calls])
        parts = tokenizer.as_text(message["content"]), written
        message["content"] = Markup("\n".join(filter(None, parts)))


def _results_from_the_user(messages: list[Json]) -> list[Json]:
    """A template that knows no tools may refuse their role, or two turns of one role."""
    merged: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            merged.append({"role": "user", "content": "\n".join(results)})
            continue
        others = list(run)
        if merged and others[0]["role"] == "user":
            merged[-1]["content"] += f"\n\n{others.pop(0)['content']}"
        merged += others
    return merged


def _instruct(messages: list[Json], instructions: str, takes_system: bool) -> None:
    first = messages[0]
    if first["role"] == "system":
        first["content"] += f"\n\n{instructions}"
    elif takes_system:
        messages.insert(0, {"role": "system", "content": instructions})
    else:
        first["content"] = f"{instructions}\n\n{first['content']}"
