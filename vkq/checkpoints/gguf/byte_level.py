"""Byte-level BPE. A file gives the merges, but only a name for how text is split before them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from vkq.checkpoints.config import Config
from vkq.errors import ModelError

_log = logging.getLogger("vkq")


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    nfc: bool = False
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_WORD = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN2 = rf"{_WORD}|\p{{N}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_GPT4O = (
    rf"(?:{_CASED_WORD})(?i:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)

_FAMILIES = {
    ("gpt-2",): _Splitting((_GPT2,)),
    ("olmo", "mpt"): _Splitting((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact"): _Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon_e"): _Splitting(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): _Splitting((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): _Splitting((_QWEN2,), nfc=True),
    ("gpt-4o",): _Splitting((_GPT4O,)),
    ("tekken",): _Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
}
_SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names}


def build(
    metadata: Config, ids: Mapping[str, int], fallback: str
) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether its kind starts a text with BOS."""
    splitting = _splitting(metadata, ids, fallback)
    model = models.BPE(dict(ids), _merges(metadata, ids), ignore_merges=splitting.whole_words)
    core = tokenizers.Tokenizer(model)
    if splitting.nfc:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core, splitting.adds_bos


def _splitting(metadata: Config, ids: Mapping[str, int], fallback: str) -> _Splitting:
    name = metadata.text("tokenizer.ggml.pre", "default")
    if name == "default":  # files from before the key existed
        name = "llama-bpe" if "<|begin_of_text|>" in ids else fallback
        _log.warning("this file names no pre-tokenizer: using %s", name)
    if name not in _SPLITTINGS:
        raise ModelError(
            f"pre-tokenizer {name!r} in {metadata.source} is not supported: "
            "use the model's Hugging Face repository, which spells its tokenizer out"
        )
    return _SPLITTINGS[name]


def _merges(metadata: Config, ids: Mapping[str, int]) -> list[tuple[str, str]]:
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
