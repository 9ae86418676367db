"""OpenAI's /v1/responses, with nothing stored: each request brings its whole conversation."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from vkq.server.choices import Choice
from vkq.server.errors import ApiError
from vkq.server.parameters import Parameters
from vkq.server.protocols.base import Body, Effort, Writer, call_message, event, merged
from vkq.server.protocols.blocks import Block, BlocksWriter
from vkq.server.protocols.choices import ResponseFormat
from vkq.server.validation import Limit, ListOf, Part, or_text
from vkq.text.reply import Json


class _Text(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


_Texts = Annotated[ListOf[_Text], or_text(lambda text: {"type": "text", "text": text})]


def _joined(parts: list[_Text]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts

    def message(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": _joined(self.content)}


class _Thoughts(Part):
    type: Literal["reasoning"]
    content: _Texts = Field(default_factory=list)
    summary: _Texts = Field(default_factory=list)

    def message(self) -> Json:
        return {"role": "assistant", "reasoning_content": _joined(self.content or self.summary)}


class _Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Json:
        return call_message(self.call_id, self.name, self.arguments)


class _Result(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: _Texts

    def message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _joined(self.output)}


_Item = Annotated[
    _Message | _Thoughts | _Call | _Result,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _Tool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Reasoning(Part):
    effort: Effort | None = None


class _TextOptions(Part):
    format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))


class ResponsesBody(Body):
    hints = Body.hints | {"max_tool_calls", "stream_options", "truncation"}
    neutral: ClassVar[dict[str, list[object]]] = {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],
        "top_logprobs": [0],
    }

    input: Annotated[
        ListOf[_Item], Field(min_length=1), or_text(lambda text: {"role": "user", "content": text})
    ]
    instructions: str | None = None
    max_output_tokens: Limit = None
    tools: ListOf[_Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _TextOptions = Field(default_factory=_TextOptions)

    def parameters(self) -> Parameters:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        functions = (tool.model_dump(exclude={"type"}) for tool in self.tools)
        tools = [{"type": "function", "function": function} for function in functions]
        choice, schema = self.tool_choice, self.text.format.wanted()
        if isinstance(choice, dict):
            choice = {"type": choice.get("type"), "function": choice}
        return Parameters(
            "input",
            messages=merged([*system, *(item.message() for item in self.input)]),
            options=self.chat_options(
                self.reasoning.effort, tools, choice, self.parallel_tool_calls, schema
            ),
            format_source="text",
            sampling=self.sampling(),
            max_tokens=self.max_output_tokens,
        )

    def writer(self, choices: list[Choice], model: str) -> Writer:
        repeated = {"instructions", "max_output_tokens", "temperature", "top_p"}
        repeated |= {"tools", "tool_choice", "parallel_tool_calls"}
        return _ResponseWriter(choices, model, self.model_dump(include=repeated))


class _ResponseWriter(BlocksWriter):
    def __init__(self, choices: list[Choice], model: str, settings: Json) -> None:
        super().__init__(choices, model)
        self._numbers = itertools.count()
        self._head = {"id": f"resp_{self.id}", "object": "response", "model": model, **settings}
        self._head |= {"created_at": int(time.time()), "error": None, "incomplete_details": None}

    def answer(self) -> Json:
        choice, output = self.choice, [_item(block, "completed") for block in self.blocks]
        usage = {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": choice.answer.generated,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": choice.prompt_tokens + choice.answer.generated,
        }
        answer = self._head | {"status": "completed", "output": output, "usage": usage}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return answer | cut if choice.finish_reason == "length" else answer

    def opening(self) -> Iterator[str]:
        response: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        for kind in ("response.created", "response.in_progress"):
            yield self.event({"type": kind, "response": response})

    def opened(self, block: Block) -> Iterator[Json]:
        yield _about(block, "output_item.added", item=_item(block, "in_progress"))
        if not block.call:
            yield _about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Json:
        return _about(block, f"{_TEXT_EVENTS[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        done = f"{_TEXT_EVENTS[block.kind]}.done"
        if block.call:
            yield _about(block, done, **block.call["function"])
        else:
            yield _about(block, done, text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        yield _about(block, "output_item.done", item=_item(block, "completed"))

    def closing(self) -> Iterator[str]:
        answer = self.answer()
        yield self.event({"type": f"response.{answer['status']}", "response": answer})

    def failure(self, error: ApiError) -> str:
        # The API has the error's fields at the top, but its client raises only for the usual shape.
        body = error.body()
        return self.event(body["error"] | body | {"type": "error"})

    def event(self, data: Json) -> str:
        return event(data | {"sequence_number": next(self._numbers)})


_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


def _about(block: Block, kind: str, **fields: Any) -> Json:
    data = {"type": f"response.{kind}", "output_index": block.index, **fields}
    if "item" not in fields:
        data |= {"item_id": _id(block)} | ({} if block.call else {"content_index": 0})
    return data | {"logprobs": []} if kind.startswith("output_text") else data


def _id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _item(block: Block, status: str) -> Json:
    item: Json = {"id": _id(block), "status": status}
    if block.call:
        call = {"call_id": block.call["id"], **block.call["function"], "arguments": block.text}
        return item | {"type": "function_call"} | call
    item["content"] = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _part(block: Block) -> Json:
    part: Json = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part
