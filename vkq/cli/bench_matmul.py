"""`vkq bench matmul`: single matmuls, checked and then timed."""

import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

from vkq.cli.bench_backends import open_timed
from vkq.cli.options import batch_option, device_options, json_option, plot_option
from vkq.cli.tables import print_table
from vkq.cli.terminal import print_json
from vkq.errors import InputError
from vkq.tools.benchmarks import FOUR_PIPELINES

if TYPE_CHECKING:
    from vkq.backends.cuda.backend import CudaBackend
    from vkq.tools.benchmarks.suites import Case


def _sizes(context: object, option: object, texts: tuple[str, ...]) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"([1-9]\d{0,5})[x×]([1-9]\d{0,4})", text) for text in texts]
    if not all(found):
        raise click.BadParameter(
            "give rows (under a million) by columns (under 100,000), as 4096x14336"
        )
    return [(int(match[1]), int(match[2])) for match in found if match]


@click.command(short_help="Time single matmuls.")
@click.option(
    "--size",
    "sizes",
    multiple=True,
    default=["4096x4096"],
    show_default=True,
    callback=_sizes,
    help="ROWSxCOLUMNS. Repeatable.",
)
@click.option(
    "--mode",
    "modes",
    multiple=True,
    help="A mode, `mixed`, `calibrated:PLANES` or `sq:SPARSITY`. Repeatable.  "
    f"[default: {', '.join(FOUR_PIPELINES)}]",
)
@click.option(
    "--suite",
    type=click.Choice(["sq", "mixed", "apt"]),
    help="In place of --mode: SQ-format against W8A8 and W4A8, mixed modes against uniform, "
    "or on CUDA, APT-LLM's matmuls against cuBLAS.",
)
@batch_option(1, 512)
@click.option("--act-bits", default=8, show_default=True, help="1 to 8, or 16 for floats.")
@plot_option("times")
@device_options
@json_option
def matmul(
    sizes: list[tuple[int, int]],
    modes: tuple[str, ...],
    suite: str | None,
    batches: tuple[int, ...],
    act_bits: int,
    plot: Path | None,
    backend: str,
    device: int | str | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Time matmuls by device timestamps, running copies in turn to get past the cache.

    A time includes rotating and quantizing the input, and a barrier.
    """
    from vkq.tools.benchmarks.matmul import time_matmuls
    from vkq.tools.plots.bars import plot_bars
    from vkq.tools.plots.saving import check_plot

    if suite == "apt":
        _against_cublas(backend, device, profile, as_json)
        return
    cases = _cases(modes, suite, act_bits)
    if plot:
        check_plot(plot)
    with closing(open_timed(backend, device, profile)) as opened:
        copy_rate, results = time_matmuls(opened, cases, sizes, batches)
    if as_json:
        print_json({"device": opened.device, "copy_gb_per_s": copy_rate, "products": results})
    else:
        ratios = list(dict.fromkeys(name for case in cases for name in case.against))
        rows = [
            [
                f"{p['mode']} {p['rows']}x{p['columns']}",
                str(p["batch"]),
                f"{p['bits_per_weight']:.3f}",
                f"{p['microseconds']:,.1f}",
                f"{p['gb_per_s']:,.1f}",
                f"{p['gb_per_s'] / copy_rate:.0%}",
                f"{p['tops']:,.2f}",
                *(f"{p['time_over'][n]:.2f}" if n in p["time_over"] else "" for n in ratios),
                p["kernel"].split()[0],
            ]
            for p in results
        ]
        titles = ["matrix", "batch", "bits", "µs", "GB/s", "of copy", "TOPS"]
        print_table([*titles, *(f"time / {name}" for name in ratios), "kernel"], rows)
    if plot:
        times = {
            (f"{p['rows']}x{p['columns']}, batch {p['batch']}", p["mode"]): p["microseconds"]
            for p in results
        }
        plot_bars(plot, times, opened.device, "µs for one matmul")


def _against_cublas(
    backend: str, device: int | str | None, profile: str | None, as_json: bool
) -> None:
    source = click.get_current_context().get_parameter_source
    own = "sizes", "modes", "batches", "act_bits", "plot"
    if any(source(name) != click.core.ParameterSource.DEFAULT for name in own):
        raise InputError("the apt suite takes no --size, --mode, --batch, --act-bits or --plot")
    if backend not in ("auto", "cuda"):
        raise InputError("the apt suite runs only on CUDA: use --backend cuda")
    with closing(cast("CudaBackend", open_timed("cuda", device, profile))) as opened:
        from vkq.tools.benchmarks.cuda_suite import apt_suite

        results = apt_suite(opened.gpu)
    if as_json:
        print_json({"device": opened.device, "products": results})
        return
    times = (
        "packed",
        "with_packing",
        "packed_early",
        "with_packing_early",
        "cublas_fp16",
        "cublas_int8",
    )
    rows = [
        [
            f"{p['batch']}x{p['rows']}x{p['columns']} {p['mode']}",
            p["scales"],
            f"{p['cublas_fp16'] / p['packed']:.2f}",
            *(f"{p[name]:,.2f}" for name in times),
            p["kernel"].split()[0],
        ]
        for p in results
    ]
    titles = ["matmul", "scales", "FP16 / packed", "µs packed", "+ packing", "early", "+ packing"]
    print_table([*titles, "FP16", "int8", "kernel"], rows)


def _cases(modes: tuple[str, ...], suite: str | None, act_bits: int) -> "list[Case]":
    from vkq.tools.benchmarks.suites import Case, mixed_suite, sq_suite
    from vkq.tools.random_weights import Recipe
    from vkq.weights.transform import check_act_bits

    check_act_bits(act_bits)
    if suite and modes:
        raise InputError("a suite has its own modes: give --suite or --mode, not both")
    if suite == "sq" and act_bits != 8:
        raise InputError("the sq suite has its own activation bits: leave out --act-bits")
    if suite:
        return sq_suite() if suite == "sq" else mixed_suite(act_bits)
    for mode in modes:
        Recipe.named(mode)
    return [Case(mode, mode, act_bits) for mode in modes or FOUR_PIPELINES]
