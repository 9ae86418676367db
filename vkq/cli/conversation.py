"""The messages of `vkq chat`, and the file that keeps them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from vkq.cli.answers import opening
from vkq.cli.terminal import decode_text
from vkq.errors import InputError
from vkq.files import write_result

Message = dict[str, str]


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Message] = field(default_factory=list)
    forgotten: int = 0  # how many of `turns` no longer fit the context; they are still saved

    def save(self, path: Path) -> None:
        """Writes OpenAI's list of messages, in place of no other kind of file."""
        text = json.dumps(opening(self.system) + self.turns, ensure_ascii=False, indent=2) + "\n"
        try:
            if path.exists() and not (path.is_file() and _is_replaceable(path)):
                raise InputError(f"{path} is not a saved conversation, so it stays: name another")
            with write_result(path) as file:
                file.write(text.encode(errors="backslashreplace"))  # which is JSON's escape too
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    @staticmethod
    def load(path: Path) -> "Conversation":
        try:
            messages = _read_messages(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if messages and messages[0]["role"] == "system":
            return Conversation(messages[0]["content"], messages[1:])
        return Conversation(None, messages)


def _read_messages(path: Path) -> list[Message]:
    try:
        messages = json.loads(decode_text(path.read_bytes(), str(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}): give a file from /save") from None
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise InputError(f'{path} must hold a list of messages, each with a "role" and a "content"')
    return messages


def _is_message(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.get("role") in ("system", "user", "assistant")
        and isinstance(value.get("content"), str)
    )


def _is_replaceable(path: Path) -> bool:
    try:
        _read_messages(path)
    except InputError:
        return path.stat().st_size == 0
    return True
