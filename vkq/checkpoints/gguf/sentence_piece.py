"""SentencePiece's BPE, which always joins the two neighbours that make the best-scored piece."""

from collections.abc import Mapping, Sequence

import tokenizers
from tokenizers import decoders, models, normalizers

from vkq.checkpoints.config import Config

_SPACE = "▁"
_LONGEST_PIECE = 512  # the most that SentencePiece trains; finding merges is quadratic in it


def build(
    metadata: Config, ids: Mapping[str, int], scores: Mapping[str, float], unknown: str | None
) -> tokenizers.Tokenizer:
    """The tokenizer of a vocabulary. `scores` has the ordinary pieces alone."""
    model = models.BPE(
        dict(ids), _merges(scores), unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    core = tokenizers.Tokenizer(model)
    before: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag("tokenizer.ggml.add_space_prefix", True):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    core.normalizer = normalizers.Sequence(before)
    core.decoder = decoders.Sequence(after)
    return core


def _merges(scores: Mapping[str, float]) -> Sequence[tuple[str, str]]:
    """Every way to cut a piece into two others, best first."""
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Llama's runs of spaces share one score. Ties go to the leftmost pair, which has grown longest.
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
