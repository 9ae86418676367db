"""A checkpoint's chat template, given what transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from vkq.errors import InputError, ModelError

if TYPE_CHECKING:
    from vkq.text.sandbox import BoundedTemplate


class ChatTemplate:
    """A Jinja template, compiled on first use so that a broken one does not block raw text."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.named_tokens = named_tokens

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        fixed = {
            "messages": messages,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            return self._compiled.render(
                {**usual, **self.named_tokens, **(variables or {}), **fixed}
            )
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(
                f"the model's chat template failed ({error}): repair it, or give raw text (--raw)"
            ) from None

    @cached_property
    def _compiled(self) -> "BoundedTemplate":
        from vkq.text.sandbox import BoundedTemplate

        return BoundedTemplate(self.source, filters={"tojson": _to_json})


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter as transformers has it. Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
