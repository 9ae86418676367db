"""`vkq quantize`."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import click

from vkq.cli import options
from vkq.cli.inspect import format_settings
from vkq.cli.terminal import decode_pieces, format_modes, note, print_json, progress_bar
from vkq.errors import InputError

# KL divergences, in nats. At 1 the perplexity is about 2.7 times the original's.
_UNUSABLE = 1.0
_DEGRADED = 0.25

_SQ_OPTIONS = ("bank", "sparsity", "high_bits", "low_bits")


@click.command()
@click.argument("model")
@click.option(
    "--output", "-o", required=True, type=click.Path(path_type=Path), help="The folder to write."
)
@options.precision_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["modes", "sq"]),
    default="modes",
    show_default=True,
    help="sq keeps a share of each bank of weights at high precision.",
)
@click.option("--bank", type=int, help="sq: weights in a bank, 4 to 64.  [default: 32]")
@click.option("--sparsity", type=float, help="sq: the share at low precision.  [default: 0.5]")
@click.option("--high-bits", type=int, help="sq: the high width, up to 8.  [default: 8]")
@click.option("--low-bits", type=int, help="sq: the low width, 2 to 4.  [default: 4]")
@click.option(
    "--act-sparsity",
    type=float,
    help="Give only this share of activations --act-bits (then 4 by default), and the rest 8.",
)
@click.option(
    "--act-masks",
    type=click.Choice(["static", "dynamic"]),
    help="Which get 8 bits: calibrated channels, or (on NumPy alone) each token's largest.  "
    "[default: static]",
)
@click.option(
    "--calibration",
    type=click.File("rb"),
    help="Text to calibrate on.  [default: text that the model writes]",
)
@click.option(
    "--effort",
    type=click.Choice(["normal", "high"]),
    default="normal",
    show_default=True,
    help="high reads more text and learns each layer by gradient descent. It needs PyTorch.",
)
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same model.")
@options.device_options
@options.json_option
def quantize(
    model: str,
    output: Path,
    form: str,
    act_sparsity: float | None,
    act_masks: str | None,
    calibration: BinaryIO | None,
    effort: str,
    seed: int,
    backend: str,
    device: int | str | None,
    profile: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write a low-bit copy of MODEL, calibrated on text.

    Each block gets the mode that serves the budget best. An interrupted run resumes.
    """
    from vkq.backends import open_backend
    from vkq.quantize.calibrate.job import quantize_model
    from vkq.quantize.calibrate.text import MAX_CHARACTERS
    from vkq.quantize.options import QuantizeOptions
    from vkq.quantize.outliers import Outliers
    from vkq.weights.sq import SqFormat

    given = {name: value for name in _SQ_OPTIONS if (value := settings.pop(name)) is not None}
    if given and form != "sq":
        raise InputError(f"--{min(given).replace('_', '-')} belongs to SQ-format: add --format sq")
    if act_masks and act_sparsity is None:
        raise InputError("--act-masks needs a share of activations: add --act-sparsity 0.75")
    sq = SqFormat.of(**given) if form == "sq" else None
    outliers = None if act_sparsity is None else Outliers(act_sparsity, act_masks == "dynamic")
    precision, text = QuantizeOptions(**settings), None
    if calibration:
        text = ""
        for piece in decode_pieces(calibration):
            if len(text := text + piece) >= MAX_CHARACTERS:
                break
    with closing(open_backend(backend, device, profile)) as opened:
        result = quantize_model(
            model, output, precision, opened, text, seed, progress_bar, sq, outliers, effort
        )
        note(f"Backend: {opened.name} on {opened.device}")
    check = result.held_out
    usable = check.kl_divergence < _UNUSABLE
    if as_json:
        facts = {"bits_per_weight": result.bits_per_weight, "modes": result.modes}
        print_json(facts | result.formats | asdict(check) | {"usable": usable})
    else:
        click.echo(
            f"Wrote {output}: {result.bits_per_weight:.2f} bits each "
            f"({format_modes(result.modes)})\n"
            f"{format_settings(result.formats)}\n"
            f"On held-out text: KL divergence {check.kl_divergence:.4f}, "
            f"top-1 agreement {check.top1_agreement:.1%}"
        )
    if check.kl_divergence >= _DEGRADED:
        verdict = "clearly worse than its original" if usable else "unusable"
        note(
            f"Warning: this model is {verdict} (KL divergence {check.kl_divergence:.2f}): "
            "use more bits, or a model that was trained for so few"
        )
