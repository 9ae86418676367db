"""Text and conversations to token ids, and back."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from vkq.errors import InputError, ModelError
from vkq.text.chat_template import ChatTemplate
from vkq.text.generation import GenerationDefaults
from vkq.text.syntax import Syntax

# A Unicode noncharacter. Put inside the spelling of a special token, it keeps that from matching;
# the normalizer, which runs after the matching, takes it out again.
_BREAK = "\ufdd0"
# Qwen's `</tool_response>` is such a token. It is not special, but it frames a prompt all the same.
_TAG = re.compile(r"<.+>|\[.+\]")
_PIECE = 1 << 15  # characters of a long text that are counted at a time


class Markup(str):
    """Text that vkq wrote into a message, whose special tokens are meant."""


class PromptLengthError(InputError):
    """A prompt that is far too long to be worth tokenizing."""

    def __init__(self, least: int) -> None:
        super().__init__(
            f"the prompt has over {least} tokens, which the context cannot hold: shorten it"
        )
        self.least = least


class Tokenizer:
    def __init__(
        self,
        core: tokenizers.Tokenizer,
        bos_id: int | None,
        stop_ids: frozenset[int],
        template: ChatTemplate | None,
        *,
        eos_id: int | None = None,
        bos_opens_chat: bool = False,
        defaults: GenerationDefaults | None = None,
    ) -> None:
        self.bos_id, self.eos_id = bos_id, eos_id  # those that `encode` adds
        # llama.cpp adds the BOS to a conversation too. transformers leaves it to the template.
        self.bos_opens_chat = bos_opens_chat
        self.defaults = defaults or GenerationDefaults()
        self.stop_ids = stop_ids
        self._core = core
        self.template = template

    @property
    def has_chat_template(self) -> bool:
        return self.template is not None

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """The ids of raw text, in which special tokens may be spelled out.

        At most one BOS leads. A text that is far over `limit` tokens is refused early.
        """
        ids = self._with_bos(_encode(self._core, text, limit))
        return ids if self.eos_id is None else [*ids, self.eos_id]

    def encode_piece(self, text: str, limit: int | None = None) -> list[int]:
        """The ids of raw text, with no BOS or EOS."""
        return _encode(self._mending_core if _BREAK in text else self._core, text, limit)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The ids of a conversation, ready for the answer.

        Neither the messages nor the template's other `variables` can spell special tokens.
        """
        if self.template is None:
            raise ModelError("this model has no chat template: give it raw text (--raw)")
        check_messages(messages)
        text = self.template.render(self.as_text(messages), self.as_text(variables))
        ids = self.encode_piece(text, limit)
        return self._with_bos(ids) if self.bos_opens_chat else ids

    def as_text(self, value: Any, tags: bool = False) -> Any:
        """A copy in which no string spells a special token, or with `tags`, any added tag."""
        if isinstance(value, str) and not isinstance(value, Markup):
            return (self._tag_starts if tags else self._special_starts).sub(
                rf"\g<0>{_BREAK}", value
            )
        if isinstance(value, Mapping):
            return {self.as_text(k, tags): self.as_text(v, tags) for k, v in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [self.as_text(item, tags) for item in value]
        return value

    def spell(self, ids: Sequence[int]) -> str:
        """The text, with special tokens spelled out."""
        return self._core.decode(list(ids), skip_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        try:
            return self._core.decode(list(ids), skip_special_tokens=True)
        except (OverflowError, TypeError):
            raise InputError("token ids must be a list of non-negative integers") from None

    def layout(self) -> dict[str, Any]:
        """The contents of its tokenizer.json."""
        return dict(json.loads(self._core.to_str()))

    def copy_of_core(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._core.to_str())

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that `decode` leaves out."""
        added = self._core.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @cached_property
    def syntax(self) -> Syntax:
        return Syntax(self.template, self._added_tokens)

    @cached_property
    def shown_markers(self) -> dict[int, str]:
        """The special tokens that plain text keeps, as they part thoughts from the answer."""
        marked, special = self.syntax.markers(with_tools=False).code_of_token, self.special_tokens
        return {token: special[token] for token in marked if token in special}

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return {one.content: index for index, one in self._core.get_added_tokens_decoder().items()}

    @cached_property
    def _special_starts(self) -> re.Pattern[str]:
        return _starts(self.special_tokens.values())

    @cached_property
    def _tag_starts(self) -> re.Pattern[str]:
        return _starts({*self.special_tokens.values(), *filter(_TAG.fullmatch, self._added_tokens)})

    @cached_property
    def _mending_core(self) -> tokenizers.Tokenizer:
        """The same tokenizer, but it drops each break once special tokens have been matched."""
        layout = self.layout()
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += [layout["normalizer"]] if layout["normalizer"] else []
        layout["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in layout["added_tokens"]:
            token["normalized"] &= not (token["special"] or _TAG.fullmatch(token["content"]))
        return tokenizers.Tokenizer.from_str(json.dumps(layout))


def _starts(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of these spellings."""
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        rests.setdefault(re.escape(spelling[0]), []).append(re.escape(spelling[1:]))
    choices = (f"{first}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile("|".join(choices) or "(?!)")


def _encode(core: tokenizers.Tokenizer, text: str, limit: int | None = None) -> list[int]:
    if not isinstance(text, str):
        raise InputError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode at character {error.start}: convert it to UTF-8"
        ) from None
    if limit is not None and len(text) > _PIECE:
        # Tokenizing takes hundreds of bytes for each token. A cut adds a few tokens at most.
        counts = (len(_encode(core, text[at : at + _PIECE])) for at in range(0, len(text), _PIECE))
        if any(total > 2 * limit for total in accumulate(counts)):
            raise PromptLengthError(2 * limit)
    # Unlike `encode`, this lets other threads run, and a long prompt takes seconds.
    return core.encode_batch([text], add_special_tokens=False)[0].ids


def check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("messages must be a non-empty list")
    for index, message in enumerate(messages):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str | None if message.get("tool_calls") else str)
        ):
            raise InputError(f'message {index} must be a dict with strings "role" and "content"')
