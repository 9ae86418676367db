"""Holds an answer to a JSON schema or to tool calls, with llguidance."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from vkq.errors import InputError, ModelError
from vkq.text.dialects import harmony
from vkq.text.dialects.arguments import split_arguments
from vkq.text.lark import MAX_PARTS, Lark, quoted
from vkq.text.reply import Json
from vkq.text.syntax import Syntax
from vkq.text.tokenizer import Tokenizer
from vkq.text.tools import Tools

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance recurses through `$ref`s, at about 10 KB a level, and overflow ends the process.
_STACK_BYTES = 20_000 * MAX_PARTS

_vocabularies: "WeakKeyDictionary[Tokenizer, LLTokenizer]" = WeakKeyDictionary()
_compiling = threading.Lock()


class Constraint:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self, new_tokens: Sequence[int]) -> np.ndarray:
        """Takes in the new tokens, and gives a bit for each token that may follow, as uint32."""
        self._matcher.consume_tokens(list(new_tokens))
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())
        return np.frombuffer(mask, np.uint32)


def json_constraint(tokenizer: Tokenizer, schema: Mapping[str, Any]) -> Constraint:
    """For raw text, which is all JSON."""
    lark = Lark(tokenizer.syntax.markers(with_tools=False))
    return _compiled(tokenizer, lark.source(lark.json(schema)))


def turn_constraint(
    tokenizer: Tokenizer,
    tools: Tools,
    schema: Mapping[str, Any] | None,
    thinking: bool,
    may_think: bool,
) -> Constraint | None:
    """For an assistant's turn. Its thoughts, which the prompt may have opened, are free."""
    if schema is None and not tools.constrained:
        return None
    syntax = tokenizer.syntax
    lark = Lark(syntax.markers(bool(tools.listed)))
    if syntax.is_harmony:
        return _compiled(tokenizer, lark.source(_harmony(lark, syntax, tools, schema)))
    answer = _answer(lark, syntax, tools, schema)
    if (marks := syntax.thinking) and (thinking or may_think):
        thoughts = f"{lark.until(marks.closing)} /[ \\n]{{1,2}}/?"
        if not thinking:
            thoughts = f"({lark.literal(marks.opening + marks.label)} {thoughts})?"
        answer = f"{thoughts} {answer}"
    return _compiled(tokenizer, lark.source(answer))


def _answer(lark: Lark, syntax: Syntax, tools: Tools, schema: Mapping[str, Any] | None) -> str:
    if schema is not None and not tools.listed:
        return lark.json(schema)
    opening, calls = syntax.dialect.opening, _calls(lark, syntax, tools)
    only_calls = f"{lark.literal(opening)} {calls}"
    if tools.required:
        return only_calls
    if schema is not None:
        return lark.one_of([lark.json(schema), only_calls])
    if not opening:
        return lark.one_of([r"/[^{\s](?s:.*)/", only_calls])
    openings = lark.one_of(list(map(lark.until, (opening, *syntax.dialect.other_openings))))
    return lark.one_of([lark.text(), f"{openings} {calls}"])


def _harmony(lark: Lark, syntax: Syntax, tools: Tools, schema: Mapping[str, Any] | None) -> str:
    answers = [_calls(lark, syntax, tools)] if tools.listed else []
    if not tools.required:
        answer = lark.text() if schema is None else lark.json(schema)
        answers.append(f"{lark.literal(harmony.FINAL)} {answer}")
    header = lark.literal(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}")
    thoughts = f"{header} {lark.until(harmony.END)} {lark.literal(harmony.START)}"
    return f"({thoughts} {quoted('assistant')})? {lark.one_of(answers)}"


def _calls(lark: Lark, syntax: Syntax, tools: Tools) -> str:
    schemas = {n: _arguments(s) for n, s in tools.schemas.items() if tools.named in (None, n)}
    return syntax.dialect.grammar(lark, schemas, tools.parallel)


def _arguments(schema: Json) -> Json:
    """A function takes the arguments that it lists, unless it says that it takes others."""
    closed = {"additionalProperties": False} if split_arguments(schema) is not None else {}
    return {**closed, **schema, "type": "object"}


def _compiled(tokenizer: Tokenizer, source: str) -> Constraint:
    with _compiling, ThreadPoolExecutor(1) as thread:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiling = thread.submit(_compile, tokenizer, source)
        finally:
            threading.stack_size(usual)
        return compiling.result()


def _compile(tokenizer: Tokenizer, source: str) -> Constraint:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    # Reading the vocabulary takes a second or more, which a refusal should not wait for.
    if tokenizer not in _vocabularies:
        failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=limits)
        if failed:
            raise _unenforceable(messages[0])
    matcher = LLMatcher(_vocabulary(tokenizer), source, log_level=0, limits=limits)
    constraint = Constraint(matcher)
    constraint.allowed([])  # raises for a schema that is not supported, or that nothing fits
    return constraint


def _unenforceable(report: str) -> InputError:
    """llguidance's report also quotes our grammar, and gives a place in it."""
    if "grammar.symbols.len()" in report:  # how llguidance says so
        return InputError("the schema is too large: it expands to too many rules")
    if report.startswith("NoExtensionBias"):  # no token may come next
        return InputError("the schema cannot be enforced: nothing fits it")
    lines = report.strip().splitlines()
    cause = re.sub(r"^at \d+\(\d+\): ", "", lines[0])
    cause += next((line[6:] for line in lines if line.startswith("error:")), "")  # of a pattern
    return InputError(f"the schema cannot be enforced: {cause}")


def _vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer

    if not tokenizer.stop_ids:
        raise ModelError("this model has no end token, so an answer cannot be held to a schema")
    if tokenizer not in _vocabularies:
        layout, markers = tokenizer.layout(), tokenizer.syntax.markers(with_tools=True)
        for token in layout["added_tokens"]:  # a grammar's text never matches a special token
            token["special"] |= token["id"] in markers.code_of_token
        try:
            made = LLTokenizer(json.dumps(layout), eos_token=sorted(tokenizer.stop_ids))
        except ValueError as error:
            raise ModelError(f"llguidance cannot read this model's tokenizer: {error}") from None
        _vocabularies[tokenizer] = made
    return _vocabularies[tokenizer]
