"""What `run` and `chat` share: a conversation as a prompt, and an answer on the screen."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import TYPE_CHECKING

from vkq.cli.repetition import RepetitionDetector
from vkq.cli.terminal import note, write
from vkq.errors import InputError

if TYPE_CHECKING:
    from vkq.api.loader import Loader
    from vkq.api.model import Model

Writer = Callable[[], AbstractContextManager[Callable[[str], None]]]


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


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


@contextmanager
def plain_writer() -> Iterator[Callable[[str], None]]:
    yield write
    write("\n")


def stream(
    pieces: Generator[str, None, None], shown: list[str], writer: Writer = plain_writer
) -> None:
    """Prints an answer. `shown` keeps what was printed, even if Ctrl-C cuts it short.

    On a terminal it stops an answer that loops. A program gets all that the model writes.
    """
    detector, loops = RepetitionDetector(), False
    with closing(pieces), writer() as show:
        for piece in pieces:
            shown.append(piece)
            show(piece)
            if loops := sys.stdout.isatty() and detector.push(piece):
                break
    if loops:
        note("Stopped, as the answer keeps repeating itself: try --repeat-penalty 1.1")


def note_statistics(model: "Model", max_context: int) -> None:
    last = model.statistics
    if last is None:
        return
    if last.finish_reason == "context":
        cure = f": --context takes up to {max_context}" if model.context < max_context else ""
        note(f"The context of {model.context} tokens is full{cure}")
    cached = f" ({last.cached_tokens} cached)" if last.cached_tokens else ""
    note(
        f"Prompt: {last.prompt_tokens} tokens{cached}, {last.prefill_tokens_per_s:.1f} tokens/s. "
        f"Answer: {last.generated_tokens} tokens, {last.decode_tokens_per_s:.1f} tokens/s."
    )
