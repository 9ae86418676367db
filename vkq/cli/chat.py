"""`vkq chat`."""

import os
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vkq.cli import answers, options
from vkq.cli.conversation import Conversation
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import decode_lines, note, write
from vkq.errors import InputError
from vkq.text.reply import Reply

if TYPE_CHECKING:
    from vkq.api.loader import Loader

_ANSWER_ROOM = 256  # tokens of context that old turns give up for an answer
_COMMAND = re.compile(r"(/[a-z]+|/\?)(?:\s+(.*))?", re.DOTALL)
_HELP = """\
/system [TEXT]  Show or set the system message, or go back to `default`.
/think [HOW]    Switch thinking, or set it: on, off, low, medium or high.
/save FILE      Write the conversation as JSON.
/load FILE      Go on from a saved conversation.
/clear          Start afresh.
/help           Show this. Typed as //help, a command goes to the model.
/exit           Leave, as Ctrl-D does.
Alt-Enter adds a line. Up and Ctrl-R find earlier messages.
Ctrl-C stops an answer, or clears the line."""
_COMMANDS = re.findall(r"^/\w+", _HELP, re.MULTILINE)
_THINK: dict[str, bool | str] = {"on": True, "off": False} | {e: e for e in options.EFFORTS}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}


@click.command()
@click.argument("model")
@options.generation_options
@options.draft_option
@options.model_options
@options.device_options
def chat(model: str, system: str | None, **settings: Any) -> None:
    """Hold a conversation that keeps its KV cache.

    /help lists the commands. /exit or Ctrl-D leaves. Ctrl-C stops an answer.
    """
    generation = options.take_generation(settings)
    with open_loader(model, **settings) as loader:
        if not loader.tokenizer.has_chat_template:
            note("This model has no chat template, so it continues the conversation as raw text")
        answers.note_idle_think(loader, generation["think"])
        start(loader)
        _Chat(loader, Conversation(system), generation).run()


class _Chat:
    def __init__(
        self, loader: "Loader", conversation: Conversation, generation: dict[str, Any]
    ) -> None:
        from vkq.api.model import Model

        self._loader, self._model = loader, Model(loader)
        self._conversation, self._generation = conversation, generation
        self._templated = loader.tokenizer.has_chat_template
        self._typed = sys.stdin is not None and sys.stdin.isatty()

    def run(self) -> None:
        for message in self._messages():
            command, argument = self._parse(message)
            if command == "/exit":
                return
            try:
                if command:
                    self._obey(command, argument)
                elif argument.strip():
                    self._answer(argument)
            except InputError as error:
                note(f"Error: {error}")
            except KeyboardInterrupt:  # before the answer began
                note("")

    def _messages(self) -> Iterable[str]:
        if not self._typed:
            return decode_lines(sys.stdin.buffer, "standard input") if sys.stdin else ()
        from vkq.cli.line_editor import typed_messages

        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        return typed_messages(_COMMANDS)

    def _parse(self, message: str) -> tuple[str | None, str]:
        """A command and its argument, or else None and the text for the model."""
        text = message.strip()
        if found := _COMMAND.fullmatch(text):
            command, argument = _ALIASES.get(found[1], found[1]), found[2] or ""
            # A paste or a sentence may happen to begin like a command. A typo is one word.
            if command == "/system" or (command in ("/save", "/load") and "\n" not in text):
                return command, argument
            if command == "/think" and len(argument.split()) == 1:
                return command, argument
            if not argument and (command in _COMMANDS or self._typed):
                return command, ""
        if self._typed and message.startswith("//") and _COMMAND.fullmatch(text[1:]):
            return None, message[1:]
        return None, message

    def _obey(self, command: str, argument: str) -> None:
        conversation = self._conversation
        match command, argument:
            case "/help", _:
                note(_HELP)
            case "/clear", _:
                self._conversation = Conversation(conversation.system)
            case "/system", "":
                note(conversation.system or "The system message is the model's own")
            case "/system", text:
                conversation.system = None if text == "default" else text
                note("The system message is set")
            case "/think", how:
                self._set_think(how)
            case "/save" | "/load", "":
                raise InputError(f"name a file, as in {command} chat.json")
            case "/save", name:
                conversation.save(_path(name))
                note(f"Saved {len(conversation.turns)} messages to {name}")
            case "/load", name:
                self._conversation = Conversation.load(_path(name))
                note(f"Loaded {len(self._conversation.turns)} messages from {name}")
            case _:
                raise InputError(f"there is no {command}: /help lists the commands")

    def _set_think(self, how: str) -> None:
        if how and how not in _THINK:
            raise InputError(f"/think takes {', '.join(_THINK)} or nothing, not {how!r}")
        by_default, now = answers.think_switch(self._loader), self._generation["think"]
        if by_default is None:
            raise InputError("this model's chat template has no switch for thinking")
        how = how or ("off" if (by_default if now is None else now) else "on")
        self._generation["think"] = _THINK[how]
        note(f"Thinking is {how}")

    def _answer(self, text: str) -> None:
        """Prints the answer and remembers the turn. A message that is refused changes nothing."""
        before = self._conversation
        after = self._fitted(
            replace(before, turns=[*before.turns, {"role": "user", "content": text}])
        )
        pieces = answers.ask(self._model, self._prompt(after), self._generation)
        if forgotten := after.forgotten - before.forgotten:
            note(f"The context is full, so the oldest messages are forgotten ({forgotten})")
        shown: list[Reply] = []
        try:
            answers.stream(pieces, shown, self._writer())
        except KeyboardInterrupt:
            write("\n")
        after.turns.append(Reply.joined(shown).message)
        self._conversation = after
        answers.note_statistics(self._model, self._loader.max_context)

    def _fitted(self, conversation: Conversation) -> Conversation:
        """The conversation, with as few of its oldest turns forgotten as leave room to answer."""
        from vkq.text.tokenizer import PromptLengthError

        context, turns = self._model.context, conversation.turns
        room = min(self._generation["max_tokens"] or _ANSWER_ROOM, context // 4)

        def length(first: int) -> int:
            prompt = self._prompt(replace(conversation, forgotten=first))
            return answers.prompt_length(self._loader, prompt, self._generation["think"])

        def fits(first: int) -> bool:
            try:
                return length(first) + room <= context
            except PromptLengthError:
                return False

        if fits(conversation.forgotten):
            return conversation
        # A loaded conversation may have thousands of turns to forget. The last is always kept.
        starts = [
            i for i in range(conversation.forgotten, len(turns)) if turns[i]["role"] == "user"
        ]
        first = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
        answers.check_length(length(first), self._loader)
        return replace(conversation, forgotten=first)

    def _prompt(self, conversation: Conversation) -> answers.Prompt:
        messages = (
            answers.opening(conversation.system) + conversation.turns[conversation.forgotten :]
        )
        if self._templated:
            return messages
        return "".join(m["content"] + ("" if m["role"] == "user" else "\n") for m in messages)

    def _writer(self) -> answers.Writer:
        if not (self._templated and sys.stdout.isatty()):
            return answers.plain_writer
        from vkq.cli.markdown import markdown_writer

        return markdown_writer


def _path(name: str) -> Path:
    """The file that a user typed, or dropped on the terminal, which then adds quotes."""
    if "\0" in name:
        raise InputError("a file's name cannot hold a null character")
    return Path(os.path.expanduser(name.strip("'\"")))  # noqa: PTH111 (`Path` raises for ~unknown)
