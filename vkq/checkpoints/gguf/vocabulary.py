"""The tokenizer and chat template that a GGUF file carries."""

from typing import Any

from tokenizers import AddedToken

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf import byte_level, sentence_piece
from vkq.errors import ModelError
from vkq.text.chat_template import ChatTemplate
from vkq.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "eot_token": "eot",
    "eom_token": "eom",
    "unk_token": "unknown",
    "pad_token": "padding",
}
_SENTENCE_PIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}  # where a file gives none
# A file has room for one EOS, so a chat model's other endings are known only by their spelling.
_ENDINGS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
}


def read_tokenizer(
    metadata: Config, pre_tokenizer: str = "gpt-2", rstrip_tokens: tuple[str, ...] = ()
) -> Tokenizer | None:
    """The file's tokenizer, if it has one. `pre_tokenizer` serves if the file names none."""
    kind = metadata.text("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise ModelError(
            f"tokenizer {kind!r} in {metadata.source} is not supported: "
            "use a model with byte-level BPE or SentencePiece"
        )
    tokens = metadata.texts("tokenizer.ggml.tokens", [])
    if not tokens:
        raise ModelError(f"{metadata.source} has no tokenizer.ggml.tokens: convert the model again")
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}  # the first wins
    types = _by_token(metadata, "tokenizer.ggml.token_type", ids, len(tokens), _NORMAL)
    named = _named_tokens(metadata, tokens, _SENTENCE_PIECE_IDS if kind == "llama" else {})
    if kind == "gpt2":
        core, adds_bos = byte_level.build(metadata, ids, pre_tokenizer)
    else:
        scores = _by_token(metadata, "tokenizer.ggml.scores", ids, len(tokens), 0)
        ordinary = {token: score for token, score in scores.items() if types[token] == _NORMAL}
        core, adds_bos = sentence_piece.build(metadata, ids, ordinary, named.get("unk_token")), True

    stops = {named[role] for role in ("eos_token", "eot_token", "eom_token") if role in named}
    special = {token for token in ids if types[token] in (_UNKNOWN, _CONTROL)}
    special |= stops | ({named["bos_token"]} if "bos_token" in named else set())
    whole = special | {token for token in ids if types[token] == _USER_DEFINED}
    core.add_tokens(
        [
            AddedToken(t, special=t in special, normalized=False, rstrip=t in rstrip_tokens)
            for t in sorted(whole)
        ]
    )

    adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", adds_bos)
    source = metadata.text("tokenizer.chat_template", "")
    return Tokenizer(
        core,
        ids[named["bos_token"]] if adds_bos and "bos_token" in named else None,
        frozenset(ids[token] for token in stops | (whole & _ENDINGS)),
        ChatTemplate(source, named) if source else None,
    )


def _by_token(
    metadata: Config, key: str, ids: dict[str, int], count: int, default: int
) -> dict[str, Any]:
    values = metadata.values.get(key, [default] * count)
    if not (isinstance(values, list) and len(values) == count and type(values[0]) in (int, float)):
        raise ModelError(
            f"{key} in {metadata.source} must hold a number for each of the {count} tokens: "
            "download or convert the model again"
        )
    return {token: values[index] for token, index in ids.items()}


def _named_tokens(metadata: Config, tokens: list[str], defaults: dict[str, int]) -> dict[str, str]:
    """bos_token, eos_token and the like. An id outside the vocabulary stands for none."""
    named = {}
    for role, stem in _ROLES.items():
        index = metadata.integer(f"tokenizer.ggml.{stem}_token_id", defaults.get(role, -1))
        if 0 <= index < len(tokens):
            named[role] = tokens[index]
    return named
