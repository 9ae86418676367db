"""The sampling settings that a GGUF file recommends."""

from vkq.checkpoints.config import Config
from vkq.text.generation import GenerationDefaults, read_sampling, report_unapplied

_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
}
_PENALTY_WINDOW = "general.sampling.penalty_last_n"
_UNAPPLIED = {
    "general.sampling.mirostat": 0,
    "general.sampling.sequence": "",
    "general.sampling.xtc_probability": 0,
    "tokenizer.ggml.suppress_tokens": None,
}


def read_generation(metadata: Config) -> GenerationDefaults:
    sampling = read_sampling(metadata.values, _KEYS, metadata.source)
    if metadata.values.get(_PENALTY_WINDOW) == 0:
        sampling.pop("repeat_penalty", None)
    window = {_PENALTY_WINDOW: 64} if sampling.get("repeat_penalty", 1) != 1 else {}
    report_unapplied(metadata.values, _UNAPPLIED | window, metadata.source)
    return GenerationDefaults(sampling)
