"""Callers' arguments, checked and put in the form that the engine takes."""

import numbers
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vkq.backends.base import Sampling
from vkq.dispatch.adjustments import MAX_BIASES
from vkq.errors import InputError

MAX_SEQUENCES = 64  # the most that a runner samples in one step
# These are llama.cpp's. They serve where neither the user nor the model gives a value.
DEFAULT_SAMPLING = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_penalty": 1.0,
    "seed": None,
}
PENALTIES = ("presence_penalty", "frequency_penalty")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def whole_number(value: object, name: str, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number, {minimum} or more, not {value!r}")
    return int(value)


def parallel(value: object) -> int:
    sequences = whole_number(value, "parallel", 1)
    if sequences > MAX_SEQUENCES:
        raise InputError(f"parallel must be {MAX_SEQUENCES} or less, not {sequences}")
    return sequences


def positive(value: object, name: str) -> float:
    return _number(value, name, 1 / _FLOAT32_MAX, _FLOAT32_MAX, "above 0")


def token_ids(ids: object, vocabulary: int) -> list[int]:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(listed, Sequence) or isinstance(listed, str | bytes):
        raise InputError(f"token ids must be a list of integers, not {type(ids).__name__}")
    if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < vocabulary:
        return list(listed)  # the loop below would be a tenth of a small model's prefill
    for token in listed:
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise InputError(f"token ids must be integers, not {type(token).__name__}")
        if not 0 <= token < vocabulary:
            raise InputError(f"token id {token} is outside the vocabulary (0 to {vocabulary - 1})")
    return [int(token) for token in listed]


def prompt_length(length: int, context: int) -> None:
    if length == 0:
        raise InputError("the prompt is empty: give at least one token")
    if length > context:
        raise InputError(
            f"the prompt has {length} tokens but the context holds {context}: "
            "shorten it, or use a larger context if the model allows"
        )


def sampling(
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    repeat_penalty: float,
    seed: int | None,
) -> Sampling:
    """The checked sampling settings. A missing seed is random; a given one is taken modulo 2^32."""
    if seed is None:
        seed = random.SystemRandom().getrandbits(32)
    return Sampling(
        _number(temperature, "temperature", 0, _FLOAT32_MAX, "0 or more"),
        min(whole_number(top_k, "top_k", 0), 2**31 - 1),
        _number(top_p, "top_p", 0, 1, "from 0 to 1"),
        _number(min_p, "min_p", 0, 1, "from 0 to 1"),
        positive(repeat_penalty, "repeat_penalty"),
        whole_number(seed, "seed", 0) % 2**32,
    )


def sampling_or_defaults(given: Mapping[str, Any], of_model: Mapping[str, float]) -> Sampling:
    """The checked sampling settings. One that is absent or None is the model's, or else vkq's."""
    chosen = {name: given[name] for name in DEFAULT_SAMPLING if given.get(name) is not None}
    return sampling(**{**DEFAULT_SAMPLING, **of_model, **chosen})


def penalties(given: Mapping[str, Any]) -> tuple[float, float]:
    """The presence and frequency penalties. One that is absent or None is 0."""
    presence, frequency = (
        0.0 if given.get(name) is None else _number(given[name], name, -2, 2, "from -2 to 2")
        for name in PENALTIES
    )
    return presence, frequency


def logit_bias(given: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        raise InputError(f"logit_bias must be a dict of at most {MAX_BIASES} token ids and biases")
    try:
        tokens = token_ids(list(given), vocabulary)
    except InputError as error:
        raise InputError(f"in logit_bias, {error}") from None
    rule = -100, 100, "from -100 to 100"
    biases = [_number(bias, "each logit_bias", *rule) for bias in given.values()]
    return dict(zip(tokens, biases, strict=True))


def stop_strings(stop: Any) -> list[str]:
    """The stop strings as a list. One string stands for a list of one, not for its characters."""
    if stop is None:
        return []
    several = isinstance(stop, Iterable) and not isinstance(stop, str | bytes)
    stops = list(stop) if several else [stop]
    for one in stops:
        if not isinstance(one, str) or not one:
            raise InputError(f"each stop must be a string that is not empty, not {one!r}")
    return stops


def _number(value: Any, name: str, minimum: float, maximum: float, rule: str) -> float:
    real = isinstance(value, int | float | np.integer | np.floating)
    if not real or isinstance(value, bool) or not minimum <= value <= maximum:
        raise InputError(f"{name} must be a finite number, {rule}, not {value!r}")
    return float(value)
