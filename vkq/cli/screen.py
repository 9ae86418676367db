"""Keeps control characters off the terminal.

Names, errors and answers come from a model's files. An escape code among them could retitle the
window, rewrite the screen or set the clipboard.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

import click

_CONTROLS = *range(0x20), *range(0x7F, 0xA0)
_SPELLINGS = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\t\n"}
_SPELLINGS[ord("\r")] = ""  # nearly always half of a line end


def printable(text: str) -> str:
    """The text with its control characters spelled out, but for tabs and line ends."""
    return text.translate(_SPELLINGS)


class _GuardedOutput(io.TextIOBase):
    """Gives a terminal only printable text, and a pipe or a file the text as it is."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self._is_terminal = stream, stream.isatty()

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        if text == "":  # Click probes a stream this way, and would swallow the error
            return 0
        try:
            self.stream.write(printable(text) if self._is_terminal else text)
            self.stream.flush()
        except OSError as error:
            with suppress(OSError):  # or Python would try again as it exits, with a traceback
                self.stream.close()
            if isinstance(error, BrokenPipeError):  # Click keeps this quiet
                raise
            raise click.ClickException(f"cannot write standard output: {error.strerror}") from None
        return len(text)


@contextmanager
def guarded_output() -> Iterator[None]:
    """Covers all that a command writes to standard output, which is not buffered meanwhile."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="replace")
        # There a file or a pipe would get a code page, which lacks most of the world's letters.
        if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    with redirect_stdout(_GuardedOutput(sys.stdout or io.StringIO())):  # type: ignore[type-var]
        yield


def unguarded_output() -> TextIO:
    """Standard output for code that draws, and makes its text `printable` itself."""
    return getattr(sys.stdout, "stream", sys.stdout)
