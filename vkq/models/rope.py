"""RoPE's frequencies, from a config as transformers 4 or 5 writes it."""

import numpy as np

from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.ops import Rotary


def read_rope(config: Config, head_size: int) -> Rotary:
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind not in _SCALINGS:
        raise ModelError(
            f"RoPE type {kind!r} is not supported: use a model with {', '.join(_SCALINGS)} RoPE"
        )
    if settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
        raise ModelError("partial_rotary_factor is not supported: use a model with whole-head RoPE")
    theta = settings.number("rope_theta", config.number("rope_theta", 10000))
    longest = config.count("max_position_embeddings", 2048)
    original = config.count("original_max_position_embeddings", longest)
    settings = settings.with_defaults(rope_theta=theta, original_max_position_embeddings=original)
    return _SCALINGS[kind](theta ** (-np.arange(0, head_size, 2) / head_size), settings)


def _default(frequencies: np.ndarray, settings: Config) -> Rotary:
    return Rotary(frequencies)


def _linear(frequencies: np.ndarray, settings: Config) -> Rotary:
    return Rotary(frequencies / settings.number("factor"))


def _llama3(frequencies: np.ndarray, settings: Config) -> Rotary:
    """Slows the pairs that turn only a few times in the original context, and keeps the fast."""
    turns = frequencies * settings.count("original_max_position_embeddings") / (2 * np.pi)
    ramp = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    return Rotary(frequencies * np.interp(turns, ramp, (1 / settings.number("factor"), 1)))


def _yarn(frequencies: np.ndarray, settings: Config) -> Rotary:
    """As llama3, but the ramp runs over the pairs' indices, and attention is sharpened."""
    pairs, factor = len(frequencies), settings.number("factor")
    original = settings.count("original_max_position_embeddings")
    turns = np.array([settings.number("beta_fast", 32), settings.number("beta_slow", 1)])
    decay = np.log(settings.number("rope_theta")) / pairs
    first, last = np.log(original / (2 * np.pi * turns)) / decay
    if settings.flag("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * float(np.log(max(factor, 1)))

    magnitude = growth(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        magnitude = growth(settings.number("mscale")) / growth(settings.number("mscale_all_dim"))
    magnitude = settings.number("attention_factor", magnitude)
    return Rotary(frequencies * (1 - slowed + slowed / factor), magnitude)


def _factors(frequencies: np.ndarray, settings: Config) -> Rotary:
    """A divisor for each frequency, which is how GGUF stores llama3's scaling."""
    return Rotary(frequencies / settings.numbers("factors", len(frequencies)))


_SCALINGS = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "factors": _factors,
}
