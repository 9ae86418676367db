"""The routes that only count or convert tokens. They take llama.cpp's names and vLLM's."""

from collections.abc import Callable
from typing import Any

from vkq.checkpoints import Tokenizer
from vkq.engine import Engine, checks
from vkq.server.errors import ApiError
from vkq.server.preparation import Preparer
from vkq.server.protocols.anthropic import MessagesBody
from vkq.server.validation import Checked, blaming
from vkq.text.reply import Json

_LIMIT = 1 << 17  # tokens, where the context is shorter: a client may ask to see what does not fit


class _Tokenize(Checked):
    hints = frozenset({"model"})

    content: str | None = None
    add_special: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True


class _Detokenize(Checked):
    hints = frozenset({"model"})

    tokens: Any


class Tokenizing:
    PATHS = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")

    def __init__(self, engine: Engine, tokenizer: Tokenizer, preparer: Preparer) -> None:
        self._engine, self._tokenizer, self._preparer = engine, tokenizer, preparer
        self._limit = max(engine.context, _LIMIT)

    def routes(self) -> dict[str, Callable[[bytes], Json]]:
        return dict(zip(self.PATHS, (self.tokenize, self.detokenize, self.count), strict=True))

    def tokenize(self, body: bytes) -> Json:
        asked = _Tokenize.parse(body)
        name, text, adds = "content", asked.content, asked.add_special
        if asked.prompt is not None:
            name, text, adds = "prompt", asked.prompt, asked.add_special_tokens
        if text is None:
            raise ApiError(400, "content is required", name)
        encode = self._tokenizer.encode if adds else self._tokenizer.encode_piece
        with blaming(name):
            ids = encode(text, self._limit)
        return {"tokens": ids, "count": len(ids), "max_model_len": self._engine.context}

    def detokenize(self, body: bytes) -> Json:
        with blaming("tokens"):
            ids = checks.token_ids(_Detokenize.parse(body).tokens, self._engine.vocabulary)
        return dict.fromkeys(("content", "prompt"), self._tokenizer.spell(ids))

    def count(self, body: bytes) -> Json:
        asked = MessagesBody.parse(body).parameters()
        with blaming(asked.source):
            return {"input_tokens": len(self._preparer.turn(asked, self._limit).ids)}
