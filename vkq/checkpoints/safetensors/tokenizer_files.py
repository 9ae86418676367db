"""The tokenizer of a Hugging Face folder, gathered from the files that describe it."""

import json
import logging
from pathlib import Path

import tokenizers

from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import damaged, read_config, read_text
from vkq.checkpoints.safetensors.added_tokens import (
    add_tokens,
    listed_tokens,
    named_tokens,
    read_token_settings,
)
from vkq.checkpoints.safetensors.generation_config import generation_values, read_generation
from vkq.checkpoints.safetensors.vocabulary_files import read_vocabulary
from vkq.errors import Error, ModelError
from vkq.text.chat_template import ChatTemplate
from vkq.text.tokenizer import Tokenizer

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
# The comment swallows the line end, so the template's first line is still a line of its own.
_BOS_LINE = "{{ bos_token }}{# #}\n"

_log = logging.getLogger("vkq")


def read_tokenizer(
    folder: Path, config: Config, stop_tokens: tuple[str, ...] = ()
) -> Tokenizer | None:
    """The folder's tokenizer. A model without one still takes token ids."""
    settings = read_token_settings(folder)
    listed = listed_tokens(folder, settings)
    if is_whole := (folder / "tokenizer.json").exists():
        core = _read_core(folder / "tokenizer.json")
    else:
        try:
            vocabulary = read_vocabulary(folder, config, settings, listed)
        except ModelError as error:
            _log.warning("%s", error)
            return None
        if vocabulary is None:
            return None
        core, default_tokens = vocabulary
        settings = Config(default_tokens | settings.values, settings.source)
    add_tokens(core, settings, listed)
    named = named_tokens(settings)
    # As in transformers 5, tokenizer.json decides these, whatever `add_bos_token` says.
    bos, eos = _added_ends(core) if is_whole else _flagged_ends(core, settings, named)

    generation = read_config(folder / "generation_config.json", optional=True)
    stop_ids = _eos_ids(config) | _eos_ids(generation)
    for token in named.get("eos_token", ""), *stop_tokens:
        if (stop := core.token_to_id(token)) is not None:
            stop_ids.add(stop)
    source = _template_source(folder, settings)
    template = ChatTemplate(source, named) if source else None
    defaults = read_generation(generation)
    return Tokenizer(core, bos, frozenset(stop_ids), template, eos_id=eos, defaults=defaults)


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, str]:
    """By name, the files from which `read_tokenizer` makes this one. They hold no line ends."""
    core, ends = tokenizer.copy_of_core(), {"BOS": tokenizer.bos_id, "EOS": tokenizer.eos_id}
    if _added_ends(core) != tuple(ends.values()):  # other formats have flags for them instead
        used = {name: index for name, index in ends.items() if index is not None}
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=[part for part in ("BOS", "$A", "EOS") if part in (*used, "$A")],
            special_tokens=[
                {"id": name, "ids": [index], "tokens": [core.id_to_token(index)]}
                for name, index in used.items()
            ],
        )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if template := tokenizer.template:
        source = (_BOS_LINE if _lacks_bos(tokenizer, template) else "") + template.source
        settings |= {**template.named_tokens, "chat_template": source}
    generation = {"eos_token_id": sorted(tokenizer.stop_ids)}
    return {
        "tokenizer.json": core.to_str(),
        "tokenizer_config.json": json.dumps(settings, sort_keys=True),
        "generation_config.json": json.dumps(generation | generation_values(tokenizer.defaults)),
    }


def _read_core(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(path, error) from None
    core.no_truncation()
    core.no_padding()
    return core


def _added_ends(core: tokenizers.Tokenizer) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after each text."""
    probe = core.encode("a")
    added = probe.special_tokens_mask
    bos = probe.ids[0] if added[:2] == [1, 0] else None
    return bos, probe.ids[-1] if added[-2:] == [0, 1] else None


def _flagged_ends(
    core: tokenizers.Tokenizer, settings: Config, named: dict[str, str]
) -> tuple[int | None, int | None]:
    bos, eos = (
        core.token_to_id(named[role])
        if role in named and settings.flag(f"add_{role}", False)
        else None
        for role in ("bos_token", "eos_token")
    )
    return bos, eos


def _lacks_bos(tokenizer: Tokenizer, template: ChatTemplate) -> bool:
    """Whether the template counts on llama.cpp's BOS. In a folder it must write its own."""
    if not tokenizer.bos_opens_chat or tokenizer.bos_id is None:
        return False
    try:
        text = template.render([{"role": "user", "content": "a"}])
    except Error:
        return False
    return not text.startswith(template.named_tokens["bos_token"])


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
