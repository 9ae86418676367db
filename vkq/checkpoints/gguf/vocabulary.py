"""The tokenizer and chat template that a GGUF file carries."""

import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.endings import FILL_IN_ENDINGS, find_endings
from vkq.checkpoints.gguf.generation import read_generation
from vkq.errors import ModelError
from vkq.text import bpe
from vkq.text.chat_template import ChatTemplate
from vkq.text.splitting import SPLITTINGS, Splitting
from vkq.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "eot_token": "eot",
    "eom_token": "eom",
    "unk_token": "unknown",
    "pad_token": "padding",
    **{f"{role}_token": role for role in FILL_IN_ENDINGS},
}
_SENTENCE_PIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}  # where a file gives none

_log = logging.getLogger("vkq")


def read_tokenizer(
    metadata: Config, pre_tokenizer: str = "gpt-2", rstrip_tokens: tuple[str, ...] = ()
) -> Tokenizer | None:
    """The file's tokenizer, if it has one. `pre_tokenizer` serves if the file names none."""
    kind = metadata.text("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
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
    stops = find_endings(ids, named)
    special = {token for token in ids if types[token] in (_UNKNOWN, _CONTROL)}
    special |= stops | {named[role] for role in ("bos_token", "eos_token") if role in named}
    added = sorted(special | {token for token in ids if types[token] == _USER_DEFINED})

    if kind == "llama":
        scores = _by_token(metadata, "tokenizer.ggml.scores", ids, len(tokens), 0)
        merges = bpe.merges_by_score({t: s for t, s in scores.items() if types[t] == _NORMAL})
        adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        unknown = named.get("unk_token")
        core = bpe.sentence_piece(ids, merges, unknown, "each" if adds_space else "never")
        adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", True)
    elif kind == "gemma4" or metadata.text("tokenizer.ggml.pre", "") == "gemma4":
        core = bpe.sentence_piece(ids, _merges(metadata, ids), named.get("unk_token"), "never")
        adds_bos = True  # as in llama.cpp: the first files wrongly say no
    else:
        splitting = _splitting(metadata, ids, pre_tokenizer)
        core = bpe.byte_level(ids, _merges(metadata, ids), splitting, added)
        adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", splitting.adds_bos)
    core.add_tokens(
        [
            AddedToken(t, special=t in special, normalized=False, rstrip=t in rstrip_tokens)
            for t in added
        ]
    )

    adds_eos = metadata.flag("tokenizer.ggml.add_eos_token", False)
    source = metadata.text("tokenizer.chat_template", "")
    return Tokenizer(
        core,
        ids[named["bos_token"]] if adds_bos and "bos_token" in named else None,
        frozenset(ids[token] for token in stops),
        ChatTemplate(source, named) if source else None,
        eos_id=ids[named["eos_token"]] if adds_eos and "eos_token" in named else None,
        bos_opens_chat=True,
        defaults=read_generation(metadata),
    )


def _splitting(metadata: Config, ids: Mapping[str, int], fallback: str) -> Splitting:
    name = metadata.text("tokenizer.ggml.pre", "default")
    if name == "default":  # files from before the key existed
        name = "llama-bpe" if "<|begin_of_text|>" in ids else fallback
        _log.warning("this file names no pre-tokenizer: using %s", name)
    if name not in SPLITTINGS:
        raise ModelError(
            f"pre-tokenizer {name!r} in {metadata.source} is not supported: "
            "use the model's Hugging Face repository, which spells its tokenizer out"
        )
    return SPLITTINGS[name]


def _merges(metadata: Config, ids: Mapping[str, int]) -> bpe.Merges:
    stored = metadata.texts("tokenizer.ggml.merges", [])
    if not stored:
        raise ModelError(f"{metadata.source} has no tokenizer.ggml.merges: convert the model again")
    merges = []
    for merge in stored:
        left, _, right = merge.partition(" ")
        if left and right and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    if len(merges) < len(stored):
        _log.warning("leaving out %d merges that are not of tokens", len(stored) - len(merges))
    return merges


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
