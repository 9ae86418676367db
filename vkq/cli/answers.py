"""What `run` and `chat` share: a conversation as a prompt, and an answer on the screen."""

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from vkq.cli.terminal import note, write

if TYPE_CHECKING:
    from vkq.api.model import Model


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def stream(pieces: Generator[str, None, None], shown: list[str]) -> None:
    """Print an answer. `shown` keeps what was printed, even if Ctrl-C cuts it short."""
    with closing(pieces):
        for piece in pieces:
            shown.append(piece)
            write(piece)
    write("\n")


def note_statistics(model: "Model") -> None:
    last = model.statistics
    if last is None:
        return
    if last.finish_reason == "context":
        note(f"The context of {model.context} tokens is full: raise --context, if the model allows")
    cached = f" ({last.cached_tokens} cached)" if last.cached_tokens else ""
    note(
        f"Prompt: {last.prompt_tokens} tokens{cached}, {last.prefill_tokens_per_s:.1f} tokens/s. "
        f"Answer: {last.generated_tokens} tokens, {last.decode_tokens_per_s:.1f} tokens/s."
    )
