"""Text in and out. Results go to standard output, everything else to standard error."""

import codecs
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import BinaryIO

import click

from vkq.cli.screen import printable
from vkq.errors import InputError

_PIECE_BYTES = 1 << 17


def note(message: str) -> None:
    click.echo(printable(message), err=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"Warning: {' '.join(record.getMessage().splitlines())}")


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    logger, handler = logging.getLogger("vkq"), _Notes(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def format_modes(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


def write(piece: str) -> None:
    """Show streamed text at once. `click.echo` would strip what looks like a color."""
    sys.stdout.write(piece)


def print_json(result: object) -> None:
    click.echo(json.dumps(result))


def decode_text(data: bytes, source: str) -> str:
    """The text of a file or a pipe: UTF-8, or what a byte-order mark says. CRLF becomes LF."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _not_text(source, error) from None


def decode_pieces(stream: BinaryIO) -> Iterator[str]:
    """As `decode_text`, a piece at a time, so that a reader may stop early in a large file."""
    data, offset = stream.read(_PIECE_BYTES), 0
    decoder, rest = codecs.getincrementaldecoder(json.detect_encoding(data))(), ""
    while True:
        try:
            text = rest + decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            error.start += offset + len(data) - len(error.object)
            raise _not_text(getattr(stream, "name", "standard input"), error) from None
        rest = "\r" if data and text.endswith("\r") else ""  # its LF may come next
        yield text.removesuffix(rest).replace("\r\n", "\n")
        if not data:
            return
        offset, data = offset + len(data), stream.read(_PIECE_BYTES)


def decode_lines(stream: BinaryIO, source: str) -> Iterator[str]:
    """The lines of a pipe as they arrive, so that the other end can wait for each answer.

    A line that cannot be decoded is reported and skipped.
    """
    first, rest = stream.readline(), ""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(first))()
    for data in chain([first], stream, [b""]):
        try:
            *lines, rest = (rest + decoder.decode(data, final=not data)).split("\n")
        except UnicodeError as error:
            note(f"Error: {_not_text(source, error)}")
        else:
            yield from (line.removesuffix("\r") for line in lines)
    if rest:
        yield rest


def _not_text(source: str, error: UnicodeError) -> InputError:
    where = f" (at byte {error.start})" if isinstance(error, UnicodeDecodeError) else ""
    return InputError(f"{source} is not UTF-8 or UTF-16 text{where}: save it as UTF-8")


@contextmanager
def progress_bar(label: str, after: float = 0) -> Iterator[Callable[[int, int], None]]:
    """Gives `report(done, total)`.

    The bar appears once reports that leave work to do have come for `after` seconds.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    with ExitStack() as stack:
        shown, first_report = False, cache(time.monotonic)

        def report(done: int, total: int) -> None:
            nonlocal shown
            if not shown and done < total and first_report() + after <= time.monotonic():
                shown = True
                if console.is_terminal:
                    stack.enter_context(bar).add_task(label)
                else:
                    note(f"{label}...")
            for task in bar.task_ids:
                bar.update(task, completed=done, total=total)
            if done == total and bar.task_ids:  # makes way for the next bar
                stack.close()
                bar.remove_task(bar.task_ids[0])
                shown = False

        yield report
