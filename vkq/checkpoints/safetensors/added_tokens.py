"""The tokens that a folder's small files add to its vocabulary, as transformers adds them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import read_config
from vkq.errors import ModelError

_TABLE = "added_tokens_decoder"
_LISTS = "extra_special_tokens", "additional_special_tokens"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_token_settings(folder: Path) -> Config:
    """tokenizer_config.json, with what special_tokens_map.json adds to it.

    That file is the older way. It has the last word, unless the config has the newer table.
    """
    settings = read_config(folder / "tokenizer_config.json", optional=True)
    older = read_config(folder / "special_tokens_map.json", optional=True).values
    if _TABLE in settings.values:
        return Config(
            {k: v for k, v in older.items() if k not in _LISTS} | settings.values, settings.source
        )
    return settings.with_values(**older)


def named_tokens(settings: Config) -> dict[str, str]:
    """bos_token, eos_token and the like."""
    return {key: token.content for key, token in _named(settings).items()}


def listed_tokens(folder: Path, settings: Config) -> dict[int, AddedToken]:
    """The added tokens that come with ids."""
    if _TABLE in settings.values:
        table = settings.section(_TABLE)
        if not all(key.isdecimal() for key in table.values):
            raise ModelError(f"the keys of {table.source} must be token ids")
        return {int(key): _token(table.section(key)) for key in table.values}
    ids = read_config(folder / "added_tokens.json", optional=True)
    special = {token.content for token in (*_named(settings).values(), *_extra(settings))}
    return {
        ids.integer(text): AddedToken(text, special=text in special, normalized=text not in special)
        for text in ids.values
    }


def add_tokens(
    core: tokenizers.Tokenizer, settings: Config, listed: Mapping[int, AddedToken]
) -> None:
    """Adds the listed tokens and the special ones. A new token takes the next free id."""
    present = {token.content: token for token in core.get_added_tokens_decoder().values()}
    tokens = {token.content: token for _, token in sorted(listed.items())}
    if _TABLE not in settings.values:  # added_tokens.json has no flags, so tokenizer.json's hold
        tokens = {text: present.get(text, token) for text, token in tokens.items()}
    for token in _named(settings).values():
        known = tokens.get(token.content) or present.get(token.content) or token
        flags = {flag: getattr(known, flag) for flag in _FLAGS} | {"special": True}
        tokens[token.content] = AddedToken(token.content, **flags)
    for token in _extra(settings):
        tokens.setdefault(token.content, present.get(token.content, token))
    core.add_tokens(
        [token for text, token in tokens.items() if repr(token) != repr(present.get(text))]
    )


def _named(settings: Config) -> dict[str, AddedToken]:
    values = {key: value for key, value in settings.values.items() if key.endswith("_token")}
    for key in _LISTS:
        if isinstance(settings.values.get(key), dict):
            values |= settings.values[key]
    # New tokens get their ids in this order.
    first = (f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
    tokens = {key: _special(values.get(key), settings) for key in (*first, *values)}
    return {key: token for key, token in tokens.items() if token}


def _extra(settings: Config) -> list[AddedToken]:
    lists = [value for key in _LISTS if isinstance(value := settings.values.get(key), list)]
    return [token for values in lists for value in values if (token := _special(value, settings))]


def _special(value: Any, settings: Config) -> AddedToken | None:
    """A special token, which is stored as a string or as an object."""
    values = value if isinstance(value, dict) else {"content": value}
    if not (isinstance(values.get("content"), str) and values["content"]):
        return None
    return _token(Config(values | {"special": True}, settings.source))


def _token(entry: Config) -> AddedToken:
    flags = {flag: entry.flag(flag, False) for flag in _FLAGS if flag in entry.values}
    return AddedToken(entry.text("content"), **flags)
