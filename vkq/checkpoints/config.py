"""A model's settings under Hugging Face's keys, checked as they are read."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vkq.errors import ModelError


@dataclass(frozen=True)
class Config:
    """A model's settings.

    A null counts as absent. A key that is absent and has no default is an error.
    """

    values: dict[str, Any]
    source: str  # for messages

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "a positive integer", lambda v: _is_whole(v) and v > 0))

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "an integer", _is_whole))

    def integers(self, key: str) -> list[int]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(map(_is_whole, value))

        return [int(v) for v in self._get(key, None, "a list of integers", valid)]

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a positive number", _is_positive))

    def numbers(self, key: str, size: int) -> list[float]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == size and all(map(_is_positive, value))

        return [float(v) for v in self._get(key, None, f"{size} positive numbers", valid)]

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda v: isinstance(v, bool))

    def flags(self, key: str, size: int) -> list[bool]:
        def valid(value: Any) -> bool:
            return (
                isinstance(value, list) and len(value) == size and all(v in (0, 1) for v in value)
            )

        return [bool(v) for v in self._get(key, None, f"a list of {size} flags", valid)]

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda v: isinstance(v, str))

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """One of these strings. The first is the default."""
        return self._get(key, choices[0], " or ".join(choices), lambda v: v in choices)

    def texts(self, key: str, default: list[str]) -> list[str]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(v, str) for v in value)

        return self._get(key, default, "a list of strings", valid)

    def with_defaults(self, **defaults: Any) -> "Config":
        absent = {key: value for key, value in defaults.items() if self.values.get(key) is None}
        return Config(self.values | absent, self.source)

    def with_values(self, **values: Any) -> "Config":
        return Config(self.values | values, self.source)

    def section(self, key: str) -> "Config":
        """A nested object: empty if it is absent."""
        values = self._get(key, {}, "an object", lambda v: isinstance(v, dict))
        return Config(values, f"{key} of {self.source}")

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        value = self.values.get(key)
        if value is None:
            value = default
        if value is None:
            raise ModelError(f"{key} is missing from {self.source}: add it, as {kind}")
        if not valid(value):
            raise ModelError(f"{key} in {self.source} must be {kind}, not {value!r}")
        return value


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())  # JSON's 4.0 is 4


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max
