"""The line editor of `vkq chat`."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from vkq.cli.screen import unguarded_output
from vkq.cli.terminal import note


def typed_messages(commands: Iterable[str]) -> Iterator[str]:
    """Each message that is typed or pasted, until Ctrl-D. Tab completes the commands."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("c-c")(lambda event: event.current_buffer.reset())
    session: PromptSession[str] = PromptSession(
        "> ",
        history=_history(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        # The answers may be going to a file, where the prompt does not belong.
        output=create_output(unguarded_output() if sys.stdout.isatty() else sys.stderr),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # it came just before the editor took the keyboard
            continue
        except EOFError:
            return


def _history() -> History:
    # It is not in the cache folder, whose files can all be made again.
    path = Path(os.environ.get("VKQ_HISTORY") or platformdirs.user_state_path("vkq") / "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # what is typed is private
    except OSError as error:
        note(f"Warning: the history is not kept ({path}: {error.strerror}): set VKQ_HISTORY")
        return InMemoryHistory()
    return FileHistory(path)
