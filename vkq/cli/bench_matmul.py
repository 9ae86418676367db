"""`vkq bench matmul`: single products, checked and then timed."""

import itertools
import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from vkq.backends import choose_backend, open_backend
from vkq.cli.options import batch_option, device_options, json_option, plot_option
from vkq.cli.tables import print_table
from vkq.cli.terminal import note, print_json
from vkq.errors import InputError

if TYPE_CHECKING:
    from vkq.backends.cuda.backend import CudaBackend
    from vkq.backends.vulkan import VulkanBackend
    from vkq.tools.benchmarks.suites import Case

FOUR_PIPELINES = ("binary", "ternary", "quaternary", "bipolar4")


def open_vulkan(backend: str, device: int | str | None, profile: str | None) -> "VulkanBackend":
    if backend not in ("auto", "vulkan"):
        raise InputError(f"the {backend} backend cannot be timed this way: use --backend vulkan")
    opened = cast("VulkanBackend", open_backend("vulkan", device, profile))
    note(f"Backend: vulkan on {opened.device}")
    return opened


def open_timed(
    backend: str, device: int | str | None, profile: str | None
) -> "VulkanBackend | CudaBackend":
    """A backend whose single products can be timed."""
    if backend not in ("auto", "vulkan", "cuda"):
        raise InputError(f"the {backend} backend cannot be timed: use --backend vulkan or cuda")
    if (choose_backend(device) if backend == "auto" and not profile else backend) != "cuda":
        return open_vulkan(backend, device, profile)
    opened = cast("CudaBackend", open_backend("cuda", device, profile))
    note(f"Backend: cuda on {opened.device}")
    return opened


def _sizes(context: object, option: object, texts: tuple[str, ...]) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"([1-9]\d{0,5})[x×]([1-9]\d{0,4})", text) for text in texts]
    if not all(found):
        raise click.BadParameter(
            "give rows (under a million) by columns (under 100,000), as 4096x14336"
        )
    return [(int(match[1]), int(match[2])) for match in found if match]


@click.command()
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
    "or on CUDA, APT-LLM's products against cuBLAS.",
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
    """Time products by device timestamps, running copies in turn to get past the cache.

    A time includes rotating and quantizing the input, and a barrier.
    """
    from vkq.tools.benchmarks.suites import time_ratios
    from vkq.tools.plots.bars import check_plot, plot_bars

    if suite == "apt":
        _against_cublas(backend, device, profile, as_json)
        return
    cases = _cases(modes, suite, act_bits)
    products: list[dict[str, Any]] = []
    if plot:
        check_plot(plot)
    with closing(open_timed(backend, device, profile)) as opened:
        copy_rate = _copy_rate(opened) / 1e9
        for size, batch in itertools.product(sizes, batches):
            found = {case.name: _measure(opened, *size, batch, case) for case in cases}
            taken = {name: problem["microseconds"] for name, problem in found.items()}
            products += [found[c.name] | {"time_over": time_ratios(c, taken)} for c in cases]
    if as_json:
        print_json({"device": opened.device, "copy_gb_per_s": copy_rate, "products": products})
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
            for p in products
        ]
        titles = ["matrix", "batch", "bits", "µs", "GB/s", "of copy", "TOPS"]
        print_table([*titles, *(f"time / {name}" for name in ratios), "kernel"], rows)
    if plot:
        times = {
            (f"{p['rows']}x{p['columns']}, batch {p['batch']}", p["mode"]): p["microseconds"]
            for p in products
        }
        plot_bars(plot, times, opened.device, "µs for one product")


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

        products = apt_suite(opened.gpu)
    if as_json:
        print_json({"device": opened.device, "products": products})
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
        for p in products
    ]
    titles = ["product", "scales", "FP16 / packed", "µs packed", "+ packing", "early", "+ packing"]
    print_table([*titles, "FP16", "int8", "kernel"], rows)


def _copy_rate(backend: Any) -> float:
    if backend.name == "cuda":
        from vkq.tools.benchmarks.cuda_suite import copy_rate

        return copy_rate(backend.gpu)
    from vkq.tools.profile.ceilings import measure_ceilings

    return measure_ceilings(backend).bytes_per_s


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


def _measure(backend: Any, rows: int, columns: int, batch: int, case: "Case") -> dict[str, Any]:
    import numpy as np

    from vkq.tools.random_weights import Recipe, random_matrix, random_transform
    from vkq.weights.projection import Projection

    rng, recipe = np.random.default_rng(0), Recipe.named(case.mode)
    matrix = random_matrix(rng, rows, columns, recipe)
    transform = random_transform(rng, columns, case.act_bits, recipe.sq, case.act_sparsity)
    projection = Projection(case.name, matrix, transform)
    if backend.name == "cuda":
        from vkq.tools.benchmarks import cuda_suite

        config, seconds = cuda_suite.time_matmul(backend.gpu, projection, columns, batch)
    else:
        from vkq.tools.tune.vulkan import time_matmul

        config, seconds = time_matmul(backend, projection, columns, batch)
    return {
        "mode": case.name,
        "rows": rows,
        "columns": columns,
        "batch": batch,
        "bits_per_weight": 8 * matrix.nbytes / (rows * columns),
        "kernel": str(config),
        "microseconds": seconds * 1e6,
        "gb_per_s": matrix.nbytes / seconds / 1e9,
        "tops": 2 * batch * rows * columns / seconds / 1e12,
    }
