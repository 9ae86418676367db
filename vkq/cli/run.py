"""`vkq run`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from vkq.cli import options
from vkq.cli.answers import note_statistics, opening, stream
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import decode_text, note, print_json
from vkq.cli.tracing import check_tracing, trace_option
from vkq.errors import InputError


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@options.generation_options
@trace_option
@options.model_options
@options.device_options
@options.json_option
def run(
    model: str,
    prompt: str | None,
    raw: bool,
    system: str | None,
    trace: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Stream an answer to PROMPT, or to standard input.

    MODEL is a folder, a .gguf file, or a Hugging Face id or address, as in owner/repo:Q4_K_M.
    """
    from vkq.api.model import Model
    from vkq.engine import checks

    generation = options.take_generation(settings)
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off: drop one")
    text = _read_prompt() if prompt is None else prompt
    if not text:
        raise InputError("the prompt is empty: give it after the model, or on standard input")
    with open_loader(model, **settings) as loader:
        request: str | list[dict[str, str]] = text
        if not raw and loader.tokenizer.has_chat_template:
            request = [*opening(system), {"role": "user", "content": text}]
        elif not raw:
            note("This model has no chat template, so it continues the prompt as raw text")
            request = text if system is None else f"{system}\n\n{text}"
        length = len(loader.encode(request))
        checks.prompt_length(length, loader.context)
        check_tracing(trace, loader.backend)
        if trace and length + 2 > loader.context:
            raise InputError(
                f"--trace decodes a token too: use a --context of {length + 2} or more"
            )
        engine = start(loader)
        loaded = Model(loader)
        pieces = loaded.generate(request, **generation)
        if as_json:
            result = {"text": "".join(pieces), "backend": loaded.backend, "device": loaded.device}
            statistics = asdict(loaded.statistics) if loaded.statistics else {}
            print_json({**result, "bits_per_weight": loaded.bits_per_weight, **statistics})
        else:
            stream(pieces, [])
        note_statistics(loaded)
        if trace:
            from vkq.tools.profile.breakdown import time_steps, write_steps

            write_steps(trace, loader.backend.device, time_steps(engine, length, length))


def _read_prompt() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D (Ctrl-Z and Enter on Windows)")
    # The line end that `echo` adds would change what a raw prompt continues into.
    return decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
