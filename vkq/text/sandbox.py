"""Jinja's sandbox keeps a template away from Python. This adds limits on its time and its sizes."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

MAX_SECONDS = 3.0
MAX_SIZE = 1 << 24  # of a string, a list or an integer: far beyond any context window

_SEQUENCES = (str, bytes, list, tuple)


class BoundedTemplate:
    def __init__(self, source: str, filters: Mapping[str, Callable[..., Any]]) -> None:
        self._sandbox = _Sandbox(filters)
        tree = self._sandbox.parse(source)
        # Loops and `~` have no hook of their own, so they are sent through filters.
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "timed")
        for join in list(tree.find_all(nodes.Concat)):
            join.nodes = [_filtered(nodes.Concat(join.nodes, lineno=join.lineno), "string")]
        tree.set_environment(self._sandbox)
        self._template = self._sandbox.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        self._sandbox.deadline = time.monotonic() + MAX_SECONDS
        pieces, size = [], 0
        for piece in self._template.generate(variables):
            size += len(piece)
            self._sandbox.check(size)
            pieces.append(piece)
        return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        self.deadline = time.monotonic() + MAX_SECONDS
        del self.globals["lipsum"]
        available: dict[str, Any] = {**self.filters, **filters, "timed": self._timed}
        self.filters = {name: self._checked(function) for name, function in available.items()}

    def check(self, *values: object) -> None:
        if time.monotonic() > self.deadline:
            raise SecurityError(f"it ran for more than {MAX_SECONDS:g} seconds")
        for value in values:
            size = len(value) if isinstance(value, _SEQUENCES) else value
            if isinstance(size, int) and abs(size) > MAX_SIZE:
                raise SecurityError("it made a value that is too large")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._checked(super().call)(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, _SEQUENCES) and isinstance(times, int):
                    self.check(len(items) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            self.check(left ** min(right, MAX_SIZE.bit_length()))
        return self._checked(super().call_binop)(context, operator, left, right)

    def _checked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            self.check(*args, *kwargs.values())
            result = function(*args, **kwargs)
            self.check(result)
            return result

        return checked

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.check()
            yield item


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (declared so by Jinja)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
