"""What `run` and `chat` share: a conversation as a prompt, and an answer on the screen."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from vkq.cli.repetition import RepetitionDetector
from vkq.cli.screen import printable
from vkq.cli.terminal import note, write
from vkq.errors import InputError
from vkq.text.reply import Reply

if TYPE_CHECKING:
    from vkq.api.loader import Loader
    from vkq.api.model import Model

Prompt = str | list[dict[str, str]]
Writer = Callable[[], AbstractContextManager[Callable[[str], None]]]


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def prompt_length(loader: "Loader", prompt: Prompt, think: bool | str | None) -> int:
    """Refuses at once a prompt that is far too long for any context of this model."""
    return len(loader.encode(prompt, think, loader.max_context))


def check_length(length: int, loader: "Loader") -> None:
    """Refuses a prompt that the context cannot hold, and says which context would."""
    if length > loader.context:
        cure = "shorten it"
        if length < loader.max_context:
            cure += f", or use a --context above {length} (at most {loader.max_context})"
        elif loader.context < loader.max_context:
            cure += f", as this model takes at most {loader.max_context}"
        raise InputError(
            f"the prompt has {length} tokens but the context holds {loader.context}: {cure}"
        )


def think_switch(loader: "Loader") -> bool | None:
    """Whether the model thinks unless it is told. None if telling it changes nothing."""
    if not loader.tokenizer.has_chat_template:
        return None
    encode = partial(loader.encode, [{"role": "user", "content": "a"}])
    return None if encode(True) == encode(False) else encode(None) != encode(False)


def note_idle_think(loader: "Loader", think: bool | str | None) -> None:
    if think is not None and think_switch(loader) is None:
        note("This model's chat template has no switch for thinking")


def ask(model: "Model", prompt: Prompt, generation: dict[str, Any]) -> Generator[Reply, None, None]:
    """The answer's pieces. A mistake in the request is raised by this call."""
    if isinstance(prompt, str):
        return _as_replies(model.generate(prompt, **generation | {"think": None}))
    return model.stream_chat(prompt, **generation)


def _as_replies(pieces: Generator[str, None, None]) -> Generator[Reply, None, None]:
    with closing(pieces):
        yield from map(Reply, pieces)


@contextmanager
def plain_writer() -> Iterator[Callable[[str], None]]:
    yield write
    write("\n")


@contextmanager
def _thought_writer() -> Iterator[Callable[[str], None]]:
    yield lambda text: click.secho(printable(text), dim=True, err=True, nl=False)
    note("\n")


def stream(
    pieces: Generator[Reply, None, None], shown: list[Reply], writer: Writer = plain_writer
) -> None:
    """Prints an answer, and its thoughts dimmed on standard error.

    `shown` keeps what was printed, even if Ctrl-C cuts it short. On a terminal, an answer that
    loops is stopped. A program gets all that the model writes.
    """
    detector, loops = RepetitionDetector(), False
    with closing(pieces):
        for is_thought, run in groupby(pieces, lambda piece: bool(piece.reasoning)):
            with (_thought_writer if is_thought else writer)() as show:
                for piece in run:
                    shown.append(piece)
                    show(text := piece.reasoning or piece.content)
                    if loops := sys.stdout.isatty() and detector.push(text):
                        break
            if loops:
                note("Stopped, as the answer keeps repeating itself: try --repeat-penalty 1.1")
                return
    if not shown or shown[-1].reasoning:
        write("\n")  # so that every answer ends a line
    if shown and shown[-1].reasoning:
        note("The model was still thinking: allow it more tokens, or use --no-think")


def note_statistics(model: "Model", max_context: int) -> None:
    last = model.statistics
    if last is None:
        return
    if last.finish_reason == "context":
        cure = f": --context takes up to {max_context}" if model.context < max_context else ""
        note(f"The context of {model.context} tokens is full{cure}")
    cached = f" ({last.cached_tokens} cached)" if last.cached_tokens else ""
    drafts = f" Drafts: {last.accepted_tokens} of {last.drafted_tokens} accepted."
    note(
        f"Prompt: {last.prompt_tokens} tokens{cached}, {last.prefill_tokens_per_s:.1f} tokens/s. "
        f"Answer: {last.generated_tokens} tokens, {last.decode_tokens_per_s:.1f} tokens/s."
        f"{drafts if last.drafted_tokens else ''}"
    )
