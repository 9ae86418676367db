"""Bodies, checked by pydantic. What would change the answer and is not supported is refused."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from vkq.errors import Error
from vkq.server.errors import ApiError

T = TypeVar("T")
B = TypeVar("B", bound="Checked")
ListOf = Annotated[
    list[T], Field(fail_fast=True)
]  # or a long list of mistakes would each get an error

Stops = Annotated[
    ListOf[Annotated[str, Field(min_length=1)]],
    Field(max_length=16),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
# llama.cpp and vLLM take -1 for "no limit".
Limit = Annotated[
    Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda v: None if v == -1 else v)
]
TopK = Annotated[int, Field(ge=-1), AfterValidator(lambda value: max(value, 0))]


class Part(BaseModel):
    """An object inside a body. Clients send parts of answers back, so other keys are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        return cls._screen({name: value for name, value in given.items() if value is not None})

    @classmethod
    def _screen(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class Checked(Part):
    """An object whose unknown keys are refused."""

    hints: ClassVar[frozenset[str]] = frozenset()  # keys that cannot change an answer
    # These keys are not supported, but clients send these values, which ask for nothing.
    neutral: ClassVar[dict[str, list[object]]] = {}

    @classmethod
    def parse(cls: type[B], body: bytes) -> B:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None

    @classmethod
    def _screen(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(given.keys() - cls.model_fields.keys() - cls.hints):
            neutral = cls.neutral.get(name, [])
            if given[name] not in neutral:
                other = f", or give {json.dumps(neutral[0])}" if neutral else ""
                context = {"name": name.encode(errors="replace").decode(), "other": other}
                raise PydanticCustomError("unsupported", "leave it out{other}", context)
        return given


def or_text(as_part: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a list of one part."""
    return BeforeValidator(lambda value: [as_part(value)] if isinstance(value, str) else value)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Makes any error of vkq's a 400 that names this parameter."""
    try:
        yield
    except ApiError:
        raise
    except Error as error:
        raise ApiError(400, str(error), param) from None


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    unsupported = first["type"] == "unsupported"
    place = [*first["loc"], *([first["ctx"]["name"]] if unsupported else [])]
    path = "".join(f"[{one}]" if isinstance(one, int) else f".{one}" for one in place)[1:]
    param, cause = str(place[0]) if place else None, first["msg"].removeprefix("Value error, ")
    if unsupported:
        return ApiError(400, f"{path} is not supported: {cause}", param, "unsupported_parameter")
    if first["type"] == "missing":
        return ApiError(400, f"{path} is required", param)
    return ApiError(400, f"{path}: {cause}", param)
