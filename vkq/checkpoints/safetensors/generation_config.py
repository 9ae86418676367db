"""The defaults in generation_config.json, read and written."""

from typing import Any

from vkq.checkpoints.config import Config
from vkq.text.generation import GenerationDefaults, read_sampling, report_unapplied

_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}
_UNAPPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "sequence_bias": None,
    "suppress_tokens": None,
    "top_h": None,
    "typical_p": 1,
}


def read_generation(settings: Config) -> GenerationDefaults:
    sampling = read_sampling(settings.values, _KEYS, settings.source)
    if settings.values.get("do_sample") is False:
        sampling["temperature"] = 0.0
    report_unapplied(settings.values, _UNAPPLIED, settings.source)
    stops = settings.values.get("stop_strings")
    stops = [stops] if isinstance(stops, str) else settings.texts("stop_strings", [])
    return GenerationDefaults(sampling, tuple(filter(None, stops)))


def generation_values(defaults: GenerationDefaults) -> dict[str, Any]:
    """The entries that give these defaults, here and in transformers."""
    values: dict[str, Any] = {_KEYS[name]: value for name, value in defaults.sampling.items()}
    if values.get("temperature") == 0:
        del values["temperature"]
        values["do_sample"] = False
    elif values:
        values["do_sample"] = True
    return values | ({"stop_strings": list(defaults.stops)} if defaults.stops else {})
