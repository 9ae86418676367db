"""Options that several commands share. Their values are checked where they are used."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from vkq.backends import BACKENDS
from vkq.backends.spirv.capabilities import TIER_FEATURES
from vkq.backends.spirv.profiles import DEVICE_CLASSES
from vkq.errors import InputError

Command = TypeVar("Command", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _index_or_name(context: object, option: object, value: str | None) -> int | str | None:
    # Longer numbers are parts of names, such as 4090.
    return int(value) if value is not None and value.isdecimal() and len(value) <= 2 else value


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

device_option = click.option(
    "--device", callback=_index_or_name, help="An index or part of a name, from `vkq devices`."
)

profile_option = click.option(
    "--profile",
    help=f"Hold a Vulkan device to the limits of a class of GPU ({', '.join(DEVICE_CLASSES)}), "
    f"or to the kernels up to a tier ({', '.join(TIER_FEATURES)}).",
)

device_options = _together(
    click.option(
        "--backend",
        type=click.Choice(["auto", *BACKENDS]),
        default="auto",
        help="auto (the default) takes a real GPU, else the CPU.",
    ),
    device_option,
    profile_option,
)

weight_options = _together(
    click.option("--bits", type=float, help="Quantize to at most this many bits a weight."),
    click.option(
        "--mode", help="Quantize to binary, ternary, quaternary, or bipolar1 to bipolar8."
    ),
    click.option(
        "--head-bits",
        type=int,
        help="Most bits of the embedding and the head: 1 to 8, or 16 as stored.  "
        "[default: 8 when quantizing, else as stored]",
    ),
)

precision_options = _together(
    weight_options,
    click.option(
        "--act-bits",
        type=int,
        help="Activation bits of quantized layers: 1 to 8 (the default), or 16 for floats.",
    ),
)

step_options = _together(
    click.option(
        "--dispatch",
        type=click.Choice(["overlap", "serial"]),
        default="overlap",
        show_default=True,
        help="serial puts a barrier after every kernel.",
    ),
    click.option(
        "--parallel-layers",
        metavar="A:B",
        help="Run layers A to B - 1 side by side in pairs. This changes the model.",
    ),
    click.option("--kv-bits", default=16, show_default=True, help="Of the KV cache: 16 or 8."),
    click.option(
        "--precision",
        metavar="P[,NAME=P]",
        help="Of float layers on CUDA: fp32, tf32 or fp16 (the default). "
        "NAME=P is for layers whose names contain NAME.",
    ),
)

context_option = click.option(
    "--context",
    "-c",
    type=int,
    help="Most tokens in the KV cache.  [default: the model's, up to 32768]",
)

draft_option = click.option(
    "--draft",
    default="auto",
    metavar="KIND|MODEL",
    show_default=True,
    help="What guesses tokens ahead: none, lookup (in the text so far), mtp (the model's own "
    "head), or a smaller model. auto takes mtp or else lookup, and drafts only while that pays.",
)

# With `device_options`, these are the keywords of `loading.open_loader`.
model_options = _together(precision_options, context_option, step_options)


def batch_option(*defaults: int) -> Callable[[Command], Command]:
    return click.option(
        "--batch",
        "batches",
        multiple=True,
        default=list(defaults),
        show_default=True,
        type=click.IntRange(1, 512),
        help="Tokens in a step. Repeatable.",
    )


def plot_option(what: str) -> Callable[[Command], Command]:
    image = click.Path(dir_okay=False, path_type=Path)
    return click.option("--plot", type=image, help=f"Draw the {what} to this image.")


def _sampling_option(name: str, default: float, meaning: str) -> Callable[[Command], Command]:
    text = f"{meaning} A model may set its own default.  [default: {default}]"
    return click.option(name, type=type(default), help=text)


EFFORTS = ("low", "medium", "high")
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed")

think_option = click.option(
    "--think/--no-think",
    default=None,
    help="Have a reasoning model think before it answers, or not.  [default: the model's]",
)

penalty_options = _together(
    click.option(
        "--presence-penalty",
        type=float,
        help="Taken off the logit of each token that is in the answer: -2 to 2.  [default: 0]",
    ),
    click.option(
        "--frequency-penalty",
        type=float,
        help="The same, for each time that it is there.  [default: 0]",
    ),
)

generation_options = _together(
    click.option("--system", help="A system message to open the conversation."),
    think_option,
    click.option(
        "--reasoning-effort",
        type=click.Choice(EFFORTS),
        help="How hard to think, if the model can be told.",
    ),
    click.option("--max-tokens", "-n", type=int, help="Most tokens in an answer."),
    _sampling_option("--temperature", 0.8, "0 is greedy."),
    _sampling_option("--top-k", 40, "0 is off."),
    _sampling_option("--top-p", 0.95, "1 is off."),
    _sampling_option("--min-p", 0.05, "0 is off."),
    _sampling_option("--repeat-penalty", 1.0, "1 is off."),
    penalty_options,
    click.option("--seed", type=int, help="Makes sampling repeatable.  [default: random]"),
    click.option("--stop", multiple=True, help="End the answer before this text. Repeatable."),
)


def take_generation(options: dict[str, Any]) -> dict[str, Any]:
    """Move the keywords of `Model.generate` out of a command's options, and check them now."""
    from vkq.engine import checks

    names = *SAMPLING, *checks.PENALTIES, "max_tokens", "stop", "think"
    taken = {name: options.pop(name) for name in names}
    if effort := options.pop("reasoning_effort"):
        if taken["think"] is False:
            raise InputError("--reasoning-effort turns thinking on: drop it, or --no-think")
        taken["think"] = effort
    checks.sampling_or_defaults({name: taken[name] for name in SAMPLING}, {})
    checks.penalties(taken)
    checks.stop_strings(taken["stop"])
    if taken["max_tokens"] is not None:
        checks.whole_number(taken["max_tokens"], "max_tokens", 0)
    return taken
