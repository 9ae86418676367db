"""`vkq inspect`."""

from pathlib import Path
from typing import Any

import click

from vkq.cli import options
from vkq.cli.terminal import format_modes, print_json, progress_bar


def format_settings(facts: dict[str, Any]) -> str:
    """The lines on SQ-format and activation bits, from the keys of `describe_formats`."""
    line = "SQ weights: {high_bits} and {low_bits} bits, sparsity {sparsity:g} in banks of {bank}"
    lines = [line.format(**each) for each in facts["sq"]]
    widths = " or ".join("float" if n == 16 else f"{n}-bit" for n in facts["act_bits"])
    if "act_masks" in facts:
        widths += f", but {1 - facts['act_sparsity']:.1%} are 8-bit ({facts['act_masks']} masks)"
    return "\n".join([*lines, f"Activations: {widths}"])


@click.command(short_help="Show a model's size, bits and modes.")
@click.argument("model")
@options.weight_options
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the modes by block to a file.")
@options.json_option
def inspect(model: str, plot: Path | None, as_json: bool, **settings: Any) -> None:
    """Show a model's architecture, size, and true bits and modes by layer.

    It needs no device. With --bits or --mode, it shows the quantized model.
    """
    from vkq.quantize.options import QuantizeOptions
    from vkq.tools.inspection import inspect_model
    from vkq.tools.plots.mode_map import plot_modes
    from vkq.tools.plots.saving import check_plot

    if plot:
        check_plot(plot)
    with progress_bar("Quantizing") as report:
        facts, graph = inspect_model(model, QuantizeOptions(**settings), report)
    if plot:
        plot_modes(plot, graph, f"{model}: {facts['bits_per_weight']:.2f} bits per weight")
    if as_json:
        print_json(facts)
        return
    click.echo(
        f"Architecture: {facts['architecture']}, {facts['layers']} layers, "
        f"width {facts['hidden_size']}, {facts['heads']} heads ({facts['kv_heads']} KV)\n"
        f"Vocabulary: {facts['vocabulary']} tokens. Context: {facts['max_context']} tokens.\n"
        f"Size: {facts['weights']:,} weights in {facts['bytes'] / 1e6:,.1f} MB\n"
        f"Blocks: {facts['bits_per_weight']:.2f} bits each ({format_modes(facts['modes'])})\n"
        f"{format_settings(facts)}\n"
    )
    rows = [("Matrix", "Shape", "Bits", "Modes")]
    for matrix in facts["matrices"]:
        name, shape = matrix["name"].replace(".weight", ""), "{} x {}".format(*matrix["shape"])
        rows.append(
            (name, shape, f"{matrix['bits_per_weight']:.2f}", format_modes(matrix["modes"]))
        )
    names, shapes = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, shape, bits, modes in rows:
        click.echo(f"{name:<{names}}  {shape:>{shapes}}  {bits:>5}  {modes}")
