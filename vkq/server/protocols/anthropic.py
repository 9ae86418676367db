"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from vkq.server.choices import Choice
from vkq.server.errors import NO_THREADS, ApiError
from vkq.server.parameters import Parameters
from vkq.server.protocols.base import Body, Effort, Writer, call_message, event, merged
from vkq.server.protocols.blocks import Block, BlocksWriter
from vkq.server.protocols.choices import ResponseFormat
from vkq.server.validation import Limit, ListOf, Part, Stops, or_text
from vkq.text.reply import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_OR_TEXT = or_text(lambda text: {"type": "text", "text": text})


class _Text(Part):
    type: Literal["text"]
    text: str

    def message(self, role: str) -> Json:
        return {"role": role, "content": self.text}


class _Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def message(self, role: str) -> Json:
        return {"role": "assistant", "reasoning_content": self.thinking}


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def message(self, role: str) -> Json:
        return call_message(self.id, self.name, self.input)


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ListOf[_Text], _OR_TEXT] = Field(default_factory=list)
    is_error: bool = False

    def message(self, role: str) -> Json:
        text = "Error: " * self.is_error + "\n".join(part.text for part in self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[_Block], _OR_TEXT]


class _Tool(Part):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def as_openai(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
        }
        return {"type": "function", "function": {**function, "strict": self.strict}}


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> object:
        named = {"type": "function", "function": {"name": self.name}}
        return {"any": "required", "tool": named}.get(self.type, self.type)


class _ThinkingConfig(Part):
    type: Literal["enabled", "adaptive", "disabled"]


class _OutputConfig(Part):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesBody(Body):
    hints = Body.hints | {"context_management", "diagnostics", "inference_geo", "speed"}

    messages: Annotated[ListOf[_Message], Field(min_length=1)]
    system: Annotated[ListOf[_Text], _OR_TEXT] = Field(default_factory=list)
    max_tokens: Limit = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: ListOf[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: ResponseFormat | None = None
    thread: Json | None = None

    def parameters(self) -> Parameters:
        if self.thread is not None:
            message = "thread is not supported: leave it out, and send the whole conversation"
            raise ApiError(400, message, "thread", NO_THREADS)
        system = [part.message("system") for part in self.system if part.text]
        turns = [block.message(one.role) for one in self.messages for block in one.content]
        messages, prefill = merged([*system, *turns]), ""
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            prefill = messages.pop()["content"]
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        think = (self.output_config.effort or True) if thinks else thinks
        form, choice = self.output_config.format or self.output_format, self.tool_choice
        tools = [tool.as_openai() for tool in self.tools], choice.as_openai()
        schema = form.wanted() if form else None
        return Parameters(
            "messages",
            messages=messages,
            options=self.chat_options(
                think, *tools, not choice.disable_parallel_tool_use, schema, prefill
            ),
            format_source="output_config",
            sampling=self.sampling(),
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            usually_thinks=False,
        )

    def writer(self, choices: list[Choice], model: str) -> Writer:
        return _MessageWriter(choices, model)


class _MessageWriter(BlocksWriter):
    def answer(self) -> Json:
        return self._message([_content(block) for block in self.blocks]) | self._ending()

    def opening(self) -> Iterator[str]:
        yield event({"type": "message_start", "message": self._message([])})

    def opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grown(self, block: Block, text: str) -> Json:
        kind, key = {
            "reasoning": ("thinking_delta", "thinking"),
            "content": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[str]:
        yield event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield event({"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return event(error.anthropic_body())

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        ending = {"stop_reason": None, "stop_sequence": None}
        return {**head, "content": content, **ending, "usage": self._usage()}

    def _ending(self) -> Json:
        reason, stop = self.choice.finish_reason or "stop", self.choice.stop_string
        if reason == "stop" and stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        choice = self.choice
        return {
            "input_tokens": choice.prompt_tokens - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.answer.generated,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    name, arguments = block.call["function"]["name"], json.loads(block.text or "{}")
    return {"type": "tool_use", "id": block.call["id"], "name": name, "input": arguments}
