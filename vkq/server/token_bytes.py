"""The bytes of single tokens, which `logprobs` lists. One may be only part of a character."""

import re
from functools import cached_property

import tokenizers

from vkq.checkpoints import Tokenizer
from vkq.text.bpe import BYTE_OF_LETTER


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, token: int) -> bytes:
        # The token is decoded after another, as SentencePiece drops the space that opens a text.
        ids, before = self._lead
        text: str = self._core.decode([*ids, token], skip_special_tokens=False)[len(before) :]
        if "\ufffd" in text:
            name = self._core.id_to_token(token) or text
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(byte[1])
            if all(character in BYTE_OF_LETTER for character in name):
                return bytes(BYTE_OF_LETTER[character] for character in name)
        return text.encode()

    @cached_property
    def _core(self) -> tokenizers.Tokenizer:
        return self._tokenizer.copy_of_core()

    @cached_property
    def _lead(self) -> tuple[list[int], str]:
        ids = self._core.encode("a", add_special_tokens=False).ids
        return ids, self._core.decode(ids, skip_special_tokens=False)
