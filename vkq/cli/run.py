"""`vkq run`."""

import json
import os
import stat
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from vkq.cli import options
from vkq.cli.answers import (
    Prompt,
    ask,
    check_length,
    note_idle_think,
    note_statistics,
    opening,
    prompt_length,
    stream,
)
from vkq.cli.loading import open_loader, start
from vkq.cli.terminal import decode_text, note, print_json
from vkq.cli.tracing import check_tracing, prefer_vulkan, trace_option
from vkq.errors import InputError
from vkq.text.reply import Reply


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option(
    "--file",
    "-f",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="Put this text before the prompt; - is standard input. Repeatable.",
)
@click.option(
    "--schema",
    type=click.Path(exists=True, dir_okay=False),
    help="Hold the answer to the JSON Schema in this file.",
)
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@options.generation_options
@trace_option
@options.draft_option
@options.model_options
@options.device_options
@options.json_option
def run(
    model: str,
    prompt: str | None,
    files: tuple[str, ...],
    schema: str | None,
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
    from vkq.text.grammar import json_constraint

    generation = options.take_generation(settings)
    for name, value in ("--system", system), ("--think", generation["think"]):
        if raw and value is not None:
            raise InputError(f"{name} needs the chat template, which --raw turns off: drop one")
    if schema:
        generation["schema"] = _read_schema(schema)
    text = _whole_prompt(prompt, files)
    if trace:
        prefer_vulkan(settings)
    with open_loader(model, **settings) as loader:
        request: Prompt = text
        if not raw and loader.tokenizer.has_chat_template:
            request = [*opening(system), {"role": "user", "content": text}]
        elif not raw:
            note("This model has no chat template, so it continues the prompt as raw text")
            request = text if system is None else f"{system}\n\n{text}"
        note_idle_think(loader, generation["think"])
        length = prompt_length(loader, request, generation["think"])
        loader.make_room(length)
        check_length(length, loader)
        if schema:  # one that cannot be enforced is refused before the slow load
            json_constraint(loader.tokenizer, generation["schema"])
        check_tracing(trace, loader.backend)
        if trace and length + 2 > loader.context:
            raise InputError(
                f"--trace decodes a token too: use a --context of {length + 2} or more"
            )
        engine = start(loader)
        loaded = Model(loader)
        pieces = ask(loaded, request, generation)
        if as_json:
            reply = Reply.joined(pieces)
            result = {"text": reply.content, "reasoning": reply.reasoning}
            result |= {"backend": loaded.backend, "device": loaded.device}
            statistics = asdict(loaded.statistics) if loaded.statistics else {}
            print_json({**result, "bits_per_weight": loaded.bits_per_weight, **statistics})
        else:
            stream(pieces, [])
        if schema and loaded.statistics and loaded.statistics.finish_reason != "stop":
            note("Warning: the answer was cut short, so it may not fit the schema")
        note_statistics(loaded, loader.max_context)
        if trace:
            from vkq.tools.profile.breakdown import time_steps, write_steps

            write_steps(trace, loader.backend.device, time_steps(engine, length, length))


def _whole_prompt(prompt: str | None, files: tuple[str, ...]) -> str:
    """The files' texts and then the prompt, with a blank line between each two."""
    if prompt is None and not files:
        prompt = _read("-")
    elif {"-", "/dev/stdin"}.isdisjoint(files) and _input_is_waiting():
        # It stays unread: in a shell's `while read` loop it holds the next lines.
        note("Standard input is not read: add `--file -` to put it before the prompt")
    texts = []
    for name in files:
        texts.append(_read(name))
        if not texts[-1].strip():
            raise InputError(f"{_source(name)} is empty: give --file a text")
    if not prompt and not texts:
        raise InputError("the prompt is empty: give it after the model, or on standard input")
    return "\n\n".join([*texts, prompt] if prompt else texts)


def _read_schema(name: str) -> dict[str, Any]:
    try:
        schema = json.loads(decode_text(Path(name).read_bytes(), name))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f'{name} must hold a JSON Schema, such as {{"type": "object"}}')
    return schema


def _read(name: str) -> str:
    if name != "-":
        data = Path(name).read_bytes()
    elif sys.stdin is None:
        data = b""
    else:
        if sys.stdin.isatty():
            note("Type the text, then Ctrl-D (Ctrl-Z and Enter on Windows)")
        data = sys.stdin.buffer.read()
    # The line end that `echo` adds would change what a raw prompt continues into.
    return decode_text(data, _source(name)).removesuffix("\n")


def _source(name: str) -> str:
    return "standard input" if name == "-" else name


def _input_is_waiting() -> bool:
    """Whether standard input is a pipe, or a file with something in it."""
    with suppress(AttributeError, OSError):  # it may be closed
        status = os.fstat(sys.stdin.fileno())
        return stat.S_ISFIFO(status.st_mode) or (
            stat.S_ISREG(status.st_mode) and status.st_size > 0
        )
    return False
