"""An assistant's turn: its prompt, and how its answer is held to a form and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkq.errors import InputError
from vkq.text.conversation import for_template
from vkq.text.dialects import harmony
from vkq.text.grammar import Constraint, turn_constraint
from vkq.text.parsing import Parser
from vkq.text.streaming import Answer
from vkq.text.syntax import Syntax
from vkq.text.tokenizer import Tokenizer
from vkq.text.tools import Tools

EFFORTS = ("low", "medium", "high")
_RESERVED = ("messages", "tools")


@dataclass(frozen=True)
class ChatOptions:
    think: bool | str | None = None  # or an effort; None leaves it to the template
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools = Tools()
    schema: Mapping[str, Any] | None = None
    prefill: str = ""  # the start of the answer, which the model continues

    def __post_init__(self) -> None:
        if not isinstance(self.think, bool | None) and self.think not in EFFORTS:
            raise InputError(f"think must be True, False or one of {EFFORTS}, not {self.think!r}")
        variables = self.template_variables
        if not isinstance(variables, Mapping) or not all(isinstance(k, str) for k in variables):
            raise InputError("chat_template_kwargs must be a dict of names and values")
        if reserved := [name for name in _RESERVED if name in variables]:
            raise InputError(f"chat_template_kwargs cannot set {reserved[0]}: give it by itself")


class Turn:
    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        options: ChatOptions,
        limit: int | None = None,
    ) -> None:
        """A prompt that is far over `limit` tokens is refused before it is all tokenized."""
        self._tokenizer, self._options = tokenizer, options
        syntax = tokenizer.syntax
        variables = _think_variables(options.think, syntax)
        variables |= options.template_variables
        try:
            rendered, tools = for_template(tokenizer, messages, options.tools.listed)
            self.ids = tokenizer.encode_chat(rendered, variables | {"tools": tools}, limit)
        except RecursionError:
            raise InputError("the messages or the tools are nested too deeply") from None
        self._may_think = variables.get("enable_thinking") is not False and not options.prefill
        self._thinking = False  # whether the prompt has opened the thoughts
        if marks := syntax.thinking:
            tail = tokenizer.spell(self.ids[-16:]).rstrip()
            self._thinking = tail.endswith(marks.opening + marks.label)
            self._may_think &= not tail.endswith(marks.closing)
            if self._thinking and not self._may_think:  # this template has no switch
                self.ids += tokenizer.encode_piece(f"{marks.closing}\n\n")
                self._thinking = False
        self._header = harmony.FINAL if syntax.is_harmony and options.prefill else ""
        if options.prefill:
            self.ids += tokenizer.encode_piece(self._header)
            self.ids += tokenizer.encode_piece(tokenizer.as_text(options.prefill), limit)

    def constraint(self) -> Constraint | None:
        """The grammar that the answer is held to, if any."""
        tools, schema = self._options.tools, self._options.schema
        if self._options.prefill and (schema is not None or tools.required):
            raise InputError("an answer that is already begun cannot be held to a schema")
        return turn_constraint(self._tokenizer, tools, schema, self._thinking, self._may_think)

    def reader(self, stops: Sequence[str]) -> tuple[Answer, Parser]:
        """Tokens go into the first, and its text into the second."""
        tokenizer, options = self._tokenizer, self._options
        parser = Parser(tokenizer.syntax, options.tools, self._thinking, options.schema is not None)
        stops, markers = stops or tokenizer.defaults.stops, parser.markers
        stops = list({*stops, *map(markers.encode, stops)})
        parser.push(markers.encode(self._header))
        continued = self.ids if options.prefill else ()
        return Answer(tokenizer, stops, continued, markers.code_of_token), parser


def _think_variables(think: bool | str | None, syntax: Syntax) -> dict[str, Any]:
    """The setting, under each name that templates have for it."""
    if think is None:
        return {}
    variables: dict[str, Any] = dict.fromkeys(("enable_thinking", "thinking"), bool(think))
    if isinstance(think, str) or (syntax.is_harmony and not think):  # gpt-oss always thinks
        variables["reasoning_effort"] = syntax.effort(think or "low")
    return variables
