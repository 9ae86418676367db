"""The reference sampler. A device's sampler follows it step by step, in float32.

Noise is a hash of the seed, the position and the token, so a sequence draws the same tokens
whatever else is in its batch, and however often it is interrupted.
"""

import numpy as np

from vkq.backends.base import NOT_FINITE, PENALTY_WINDOW, Sampling
from vkq.dispatch.adjustments import MASKED, MAX_PENALIZED, Adjustment


def adjusted(logits: np.ndarray, adjustment: Adjustment) -> np.ndarray:
    out = logits.astype(np.float32)
    out[adjustment.tokens] += adjustment.biases
    if adjustment.allowed is not None:
        allowed = np.unpackbits(
            adjustment.allowed.view(np.uint8), count=len(out), bitorder="little"
        )
        out[(allowed == 0) & np.isfinite(out)] = MASKED
    return out


def sample(logits: np.ndarray, history: np.ndarray, sampling: Sampling) -> int:
    """The next token. `history` is the sequence's tokens, up to the row that gave `logits`."""
    with np.errstate(over="ignore"):
        logits = _penalized(logits, history[-PENALTY_WINDOW:], np.float32(sampling.repeat_penalty))
        if not np.isfinite(logits).all():
            return NOT_FINITE
        temperature = np.float32(sampling.temperature)
        if temperature == 0:
            return int(logits.argmax())
        kept = np.flatnonzero((logits >= _threshold(logits, sampling)) & (logits > MASKED))
        scores = (logits[kept] - logits.max()) / temperature
    # The largest of the scores plus Gumbel noise is a draw from their softmax.
    noise = -np.log(-np.log(_uniform(sampling.seed, len(history) - 1, kept)))
    return int(kept[(scores + noise).argmax()])


def _penalized(logits: np.ndarray, recent: np.ndarray, penalty: np.float32) -> np.ndarray:
    out = logits.astype(np.float32)
    seen = out[recent]
    changed = np.where(seen > 0, seen / penalty, seen * penalty).clip(-MAX_PENALIZED, MAX_PENALIZED)
    out[recent] = np.where(np.abs(seen) < -MASKED, changed, seen)  # what is masked stays so
    return out


def _threshold(logits: np.ndarray, sampling: Sampling) -> np.float32:
    """The least logit that top-k, top-p and min-p all keep. Equal logits stay or go together."""
    top, threshold = logits.max(), logits.min()
    if 0 < sampling.top_k < len(logits):
        threshold = np.partition(logits, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p < 1:
        falling = np.sort(logits[logits >= threshold])[::-1]
        mass = np.cumsum(np.exp(falling - top))
        threshold = falling[np.searchsorted(mass, np.float32(sampling.top_p) * mass[-1])]
    if np.float32(sampling.min_p) > 0:
        threshold = max(threshold, top + np.log(np.float32(sampling.min_p)))
    return np.float32(threshold)


def _uniform(seed: int, position: int, tokens: np.ndarray) -> np.ndarray:
    row = _mix(_mix(np.array([seed], np.uint32)) + np.uint32(position))
    bits = _mix(row + tokens.astype(np.uint32)) >> np.uint32(9)
    return (bits.astype(np.float32) + np.float32(0.5)) / np.float32(2**23)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))
