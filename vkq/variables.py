"""Reads sizes from environment variables."""

import os

from vkq.errors import InputError


def size_setting(name: str) -> int | None:
    """The bytes that a variable gives in MiB, or None if it is not set."""
    setting = os.environ.get(name, "").strip()
    if setting and not setting.isdecimal():
        raise InputError(f"{name} must be a whole number of MiB, not {setting!r}")
    return int(setting) << 20 if setting else None
