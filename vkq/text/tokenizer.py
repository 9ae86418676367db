"""Text and conversations to token ids, and back."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from vkq.errors import InputError, ModelError
from vkq.text.chat_template import ChatTemplate
from vkq.text.generation import GenerationDefaults

# A Unicode noncharacter. Put inside the spelling of a special token, it keeps that from matching;
# the normalizer, which runs after the matching, takes it out again.
_BREAK = "\ufdd0"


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

    def encode(self, text: str) -> list[int]:
        """The ids of raw text, in which special tokens may be spelled out.

        At most one BOS leads.
        """
        ids = self._with_bos(_encode(self._core, text))
        return ids if self.eos_id is None else [*ids, self.eos_id]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a conversation, ready for the answer.

        The messages cannot spell special tokens.
        """
        if self.template is None:
            raise ModelError("this model has no chat template: give it raw text (--raw)")
        _check_messages(messages)
        text = self.template.render(self._break_spellings(messages))
        ids = _encode(self._mending_core if _BREAK in text else self._core, text)
        return self._with_bos(ids) if self.bos_opens_chat else ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        try:
            return self._core.decode(list(ids), skip_special_tokens=True)
        except (OverflowError, TypeError):
            raise InputError("token ids must be a list of non-negative integers") from None

    def copy_of_core(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._core.to_str())

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that `decode` leaves out."""
        added = self._core.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def _break_spellings(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelling_starts.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self._break_spellings(k): self._break_spellings(v) for k, v in value.items()}
        if isinstance(value, Sequence):
            return [self._break_spellings(item) for item in value]
        return value

    @cached_property
    def _spelling_starts(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        spellings = "|".join(map(re.escape, self.special_tokens.values()))
        return re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)

    @cached_property
    def _mending_core(self) -> tokenizers.Tokenizer:
        """The same tokenizer, but it drops each break once special tokens have been matched."""
        layout = json.loads(self._core.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}]
        steps += [layout["normalizer"]] if layout["normalizer"] else []
        layout["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in layout["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(layout))


def _encode(core: tokenizers.Tokenizer, text: str) -> list[int]:
    if not isinstance(text, str):
        raise InputError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode at character {error.start}: convert it to UTF-8"
        ) from None
    # Unlike `encode`, this lets other threads run, and a long prompt takes seconds.
    return core.encode_batch([text], add_special_tokens=False)[0].ids


def _check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("messages must be a non-empty list")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f'message {index} must be a dict with strings "role" and "content"')
