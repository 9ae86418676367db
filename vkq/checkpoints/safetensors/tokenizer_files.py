"""The tokenizer of a Hugging Face folder, gathered from the files that describe it."""

import json
from pathlib import Path

import tokenizers

from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import damaged, read_config, read_text
from vkq.text.chat_template import ChatTemplate
from vkq.text.tokenizer import Tokenizer

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)


def read_tokenizer(
    folder: Path, config: Config, stop_tokens: tuple[str, ...] = ()
) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        return None
    text = read_text(path)
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(path, error) from None
    core.no_truncation()
    core.no_padding()

    settings = read_config(folder / "tokenizer_config.json", optional=True)
    named = _named_tokens(read_config(folder / "special_tokens_map.json", optional=True))
    named |= _named_tokens(settings)
    added = {token.content for token in core.get_added_tokens_decoder().values()}
    known = {token for token in named.values() if core.token_to_id(token) is not None}
    core.add_special_tokens(sorted(known - added))

    generation = read_config(folder / "generation_config.json", optional=True)
    stop_ids = _eos_ids(config) | _eos_ids(generation)
    for token in named.get("eos_token", ""), *stop_tokens:
        if (stop := core.token_to_id(token)) is not None:
            stop_ids.add(stop)
    source = _template_source(folder, settings)
    template = ChatTemplate(source, named) if source else None
    return Tokenizer(core, _added_bos(core), frozenset(stop_ids), template)


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, str]:
    """By name, the files from which `read_tokenizer` makes this one. They hold no line ends."""
    core, bos = tokenizer.copy_of_core(), tokenizer.bos_id
    if bos is not None and _added_bos(core) != bos:  # GGUF has a flag for it instead
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="BOS $A",
            special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [core.id_to_token(bos)]}],
        )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if template := tokenizer.template:
        settings |= {**template.named_tokens, "chat_template": template.source}
    return {
        "tokenizer.json": core.to_str(),
        "tokenizer_config.json": json.dumps(settings, sort_keys=True),
        "generation_config.json": json.dumps({"eos_token_id": sorted(tokenizer.stop_ids)}),
    }


def _named_tokens(settings: Config) -> dict[str, str]:
    """bos_token, eos_token and the like. Each is stored as a string or as an object."""
    named = {}
    for key, value in settings.values.items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(token, str):
            named[key] = token
    return named


def _added_bos(core: tokenizers.Tokenizer) -> int | None:
    """The BOS that starts each text, if any.

    As in transformers 5, tokenizer.json decides this, whatever `add_bos_token` says.
    """
    probe = core.encode("a")
    return probe.ids[0] if probe.special_tokens_mask[:2] == [1, 0] else None


def _eos_ids(config: Config) -> set[int]:
    value = config.values.get("eos_token_id")
    return {i for i in (value if isinstance(value, list) else [value]) if type(i) is int}


def _template_source(folder: Path, settings: Config) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    if not settings.values.get("chat_template"):  # a multimodal model's processor may keep it
        settings = read_config(folder / "chat_template.json", optional=True)
    stored = settings.values.get("chat_template")
    if not isinstance(stored, list):
        return settings.text("chat_template", "")
    for entry in stored:
        if isinstance(entry, dict) and entry.get("name") == "default":
            return Config(entry, settings.source).text("template")
    return ""
