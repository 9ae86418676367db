"""RoPE's frequencies, from a config as transformers 4 or 5 writes it."""

import numpy as np

from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.ops import Rotary
from vkq.models.settings import FULL, SLIDING

_ORIGINAL = "original_max_position_embeddings"
_LONGEST = 1 << 24  # positions that scaling may reach


def read_rope(config: Config, head_size: int) -> Rotary:
    if _rotated_share(config) != 1:
        raise ModelError("partial_rotary_factor is not supported: use a model with whole-head RoPE")
    return _rotary(config, rope_settings(config), head_size)


def read_partial_rope(config: Config, head_size: int) -> Rotary:
    """RoPE on the start of each head, for the families that heed partial_rotary_factor."""
    size = int(round(min(_rotated_share(config), 2) * head_size, 6))
    if size % 2 or not 0 < size <= head_size:
        raise ModelError(
            f"partial_rotary_factor in {config.source} must select "
            f"an even number of a head's {head_size} elements"
        )
    return _rotary(config, rope_settings(config), size)


def read_local_and_global_rope(
    config: Config, head_size: int, local_theta: float | None = None
) -> tuple[Rotary, Rotary]:
    """The sliding layers' RoPE and the other layers'. A flat config scales only the second."""
    parameters = config.section("rope_parameters")
    local, full = parameters.section(SLIDING), parameters.section(FULL)
    if not (local.values or full.values):
        full = parameters
        local_theta = local_theta or _theta(config, rope_settings(config))
    full = Config(full.values | config.section("rope_scaling").values, full.source)
    theta = config.number("rope_local_base_freq", local_theta or _theta(config, local))
    local = local.with_defaults(rope_theta=theta)
    return _rotary(config, local, head_size), _rotary(config, full, head_size)


def read_rope_of_kind(config: Config, kind: str, head_size: int) -> Rotary:
    """The RoPE of one type of layer, from a config that has a section for each."""
    return _rotary(config, config.section("rope_parameters").section(kind), head_size)


def read_context(config: Config, default: int | None = None) -> int:
    """The most positions.

    Users add YaRN or linear scaling to a config, and leave max_position_embeddings as it was.
    """
    longest, settings = config.count("max_position_embeddings", default), rope_settings(config)
    if _kind(settings) not in ("yarn", "linear"):
        return longest
    original = min(settings.count(_ORIGINAL, longest), longest)
    stretched = min(original, _LONGEST) * settings.number("factor")
    return max(longest, int(min(stretched, _LONGEST)))


def require_no_null_theta(config: Config) -> None:
    """Refuses a null where the base should be. transformers cannot run that either."""
    flat = rope_settings(config)
    nested = [section for kind in (FULL, SLIDING) if (section := flat.section(kind)).values]
    for settings in nested or [flat]:
        holder = settings if "rope_theta" in settings.values else config
        if holder.values.get("rope_theta", 1) is None:
            raise ModelError(f"rope_theta in {holder.source} is null: give the model's RoPE base")


def rope_settings(config: Config) -> Config:
    older = config.section("rope_scaling")
    settings = older if older.values else config.section("rope_parameters")
    if config.values.get(_ORIGINAL) is None:
        return settings
    return settings.with_values(**{_ORIGINAL: config.count(_ORIGINAL)})  # as in transformers


def _kind(settings: Config) -> str:
    return settings.text("rope_type", settings.text("type", "default"))


def _rotated_share(config: Config) -> float:
    key = "partial_rotary_factor"
    return rope_settings(config).number(key, config.number(key, 1))


def _theta(config: Config, settings: Config) -> float:
    return settings.number("rope_theta", config.number("rope_theta", 10000))


def _rotary(config: Config, settings: Config, size: int) -> Rotary:
    kind = _kind(settings)
    if kind not in _SCALINGS:
        raise ModelError(
            f"RoPE type {kind!r} is not supported: use a model with {', '.join(_SCALINGS)} RoPE"
        )
    theta, longest = _theta(config, settings), config.count("max_position_embeddings", 2048)
    settings = settings.with_defaults(
        rope_theta=theta,
        max_position_embeddings=longest,
        original_max_position_embeddings=config.count("original_max_position_embeddings", longest),
    )
    return _SCALINGS[kind](theta ** (-np.arange(0, size, 2) / size), settings)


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
    if settings.flag("truncate", "truncate" not in settings.values):  # a null is false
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


def _longrope(frequencies: np.ndarray, settings: Config) -> Rotary:
    """A divisor for each frequency: one set up to the original context, and another beyond it."""
    short, long = (
        settings.numbers(f"{kind}_factor", len(frequencies)) for kind in ("short", "long")
    )
    original = settings.count("original_max_position_embeddings")
    factor = settings.number("factor", settings.count("max_position_embeddings") / original)
    growth = np.log(max(factor, 1)) / np.log(max(original, 2))
    magnitude = settings.number("attention_factor", float(np.sqrt(1 + growth)))
    return Rotary(frequencies / short, magnitude, (original, Rotary(frequencies / long, magnitude)))


def _proportional(frequencies: np.ndarray, settings: Config) -> Rotary:
    """Only the fastest pairs turn. Unlike partial RoPE, pairs still lie half a head apart."""
    turning = int(min(settings.number("partial_rotary_factor", 1), 1) * len(frequencies))
    return Rotary(
        frequencies * (np.arange(len(frequencies)) < turning) / settings.number("factor", 1)
    )


def _factors(frequencies: np.ndarray, settings: Config) -> Rotary:
    """A divisor for each frequency, which is how GGUF stores llama3's scaling."""
    return Rotary(frequencies / settings.numbers("factors", len(frequencies)))


_SCALINGS = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "factors": _factors,
}
