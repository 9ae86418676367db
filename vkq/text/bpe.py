"""The two kinds of BPE tokenizer, built from a vocabulary: byte-level, and SentencePiece's."""

from collections.abc import Iterable, Mapping
from typing import Literal

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from vkq.text.splitting import Splitting

Merges = list[tuple[str, str]]
# Where a space is added. "each" puts one before every run of text between added tokens, as
# SentencePiece does. The rest are Metaspace's schemes, which leave a run that has one already.
SpacePrefix = Literal["each", "always", "first", "never"]

_SPACE = "▁"
_LONGEST_PIECE = 512  # the most that SentencePiece trains; finding merges is quadratic in it

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTER_OF_BYTE = {b: chr(b) for b in _PRINTABLE} | {b: chr(256 + i) for i, b in enumerate(_OTHERS)}
BYTE_OF_LETTER = {letter: byte for byte, letter in _LETTER_OF_BYTE.items()}


def byte_level(
    ids: Mapping[str, int], merges: Merges, splitting: Splitting, added: Iterable[str] = ()
) -> tokenizers.Tokenizer:
    """`added` lists the tokens that are spelled as plain text, and not as bytes."""
    core = tokenizers.Tokenizer(models.BPE(dict(ids), merges, ignore_merges=splitting.whole_words))
    if splitting.nfc:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # DeepSeek adds "ü" as a token, which the decoder would take for the byte 0xFC.
    respellings = [
        decoders.Replace(Regex(rf"\A{_escaped(token)}\z"), spell_bytes(token.encode()))
        for token in added
        if not token.isascii() and all(letter in BYTE_OF_LETTER for letter in token)
    ]
    from_bytes = decoders.ByteLevel()
    core.decoder = decoders.Sequence([*respellings, from_bytes]) if respellings else from_bytes
    return core


def sentence_piece(
    ids: Mapping[str, int], merges: Merges, unknown: str | None, prefix: SpacePrefix
) -> tokenizers.Tokenizer:
    model = models.BPE(dict(ids), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    before: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix == "each":
        before.append(normalizers.Prepend(_SPACE))
    elif prefix != "never":
        core.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=prefix, split=False)
    if prefix != "never":
        after.append(decoders.Strip(" ", left=1))
    core.normalizer = normalizers.Sequence(before)
    core.decoder = decoders.Sequence(after)
    return core


def merges_by_score(scores: Mapping[str, float]) -> Merges:
    """Every way to cut a piece into two others, with the best-scored piece first."""
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Llama's runs of spaces share one score. Ties go to the leftmost pair, which has grown longest.
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def spell_bytes(data: bytes) -> str:
    """The bytes as a byte-level vocabulary writes them."""
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def _escaped(text: str) -> str:
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in text)
