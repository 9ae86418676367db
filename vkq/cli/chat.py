"""`vkq chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from vkq.cli import options
from vkq.cli.answers import note_statistics, opening, stream
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import decode_lines, note, write
from vkq.errors import InputError

if TYPE_CHECKING:
    from vkq.api.model import Model

_ANSWER_ROOM = 256  # tokens of context that old turns give up for an answer


@click.command()
@click.argument("model")
@options.generation_options
@options.model_options
@options.device_options
def chat(model: str, system: str | None, **settings: Any) -> None:
    """Hold a conversation that keeps its KV cache.

    /clear starts afresh. /exit or Ctrl-D leaves. Ctrl-C stops an answer.
    """
    from vkq.api.model import Model

    generation = options.take_generation(settings)
    with open_loader(model, **settings) as loader:
        templated = loader.tokenizer.has_chat_template
        if not templated:
            note("This model has no chat template, so it continues the conversation as raw text")
        start(loader)
        conversation = Conversation(Model(loader), system, templated, generation)
        for line in _lines():
            if line.strip() in ("/exit", "/quit"):
                break
            if line.strip() == "/clear":
                conversation.turns.clear()
            elif line.strip():
                try:
                    conversation.answer(line)
                except InputError as error:
                    note(f"Error: {error}")


class Conversation:
    def __init__(
        self, model: "Model", system: str | None, templated: bool, generation: dict[str, Any]
    ) -> None:
        self.turns: list[dict[str, str]] = []
        self._model = model
        self._opening = opening(system)
        self._templated = templated
        self._generation = generation

    def answer(self, line: str) -> None:
        """Print the answer and remember the turn. A line that is refused changes nothing."""
        turns = [*self.turns, {"role": "user", "content": line}]
        room = min(self._generation["max_tokens"] or _ANSWER_ROOM, self._model.context // 4)
        forgotten = 0
        while len(turns) > 1 and self._length(turns) + room > self._model.context:
            turns, forgotten = turns[2:], forgotten + 1
        pieces = self._model.generate(self._prompt(turns), **self._generation)
        if forgotten:
            note(f"The context is full, so the oldest turns are forgotten ({forgotten})")
        shown: list[str] = []
        try:
            stream(pieces, shown)
        except KeyboardInterrupt:
            write("\n")
        self.turns = [*turns, {"role": "assistant", "content": "".join(shown)}]
        note_statistics(self._model)

    def _length(self, turns: list[dict[str, str]]) -> int:
        return len(self._model.encode(self._prompt(turns)))

    def _prompt(self, turns: list[dict[str, str]]) -> str | list[dict[str, str]]:
        messages = self._opening + turns
        if self._templated:
            return messages
        return "".join(m["content"] + ("" if m["role"] == "user" else "\n") for m in messages)


def _lines() -> Iterator[str]:
    if sys.stdin is None:
        return
    if not sys.stdin.isatty():
        yield from decode_lines(sys.stdin.buffer, "standard input")
        return
    with suppress(ImportError):  # gives `input` editing and history, where there is one
        import readline  # noqa: F401
    note("/clear starts afresh. /exit or Ctrl-D leaves. Ctrl-C stops an answer.")
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would put its prompt among the answers
                click.echo("> ", nl=False, err=True)
            yield input("> " if sys.stdout.isatty() else "")
        except EOFError:
            note("")
            return
