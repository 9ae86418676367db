"""Instruction counts of single matmuls: for each weight, and between variants of a kernel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vendors.compiler import Compiler
from vendors.workloads import NOWHERE, PIPELINES, projection, without_uploads
from vkq.backends.spirv.standalone import StandaloneMatmul
from vkq.backends.spirv.tiles import default_config
from vkq.dispatch.tasks import Task
from vkq.dispatch.tuning import KernelConfig
from vkq.weights.modes import mode_named

_SIZE = 4096


def per_weight(compiler: Compiler, form: str, tokens: int, kernel: str) -> float | None:
    """The instructions of a decode kernel for each weight and token.

    The kernel is compiled for one block of 128 columns and for one of 64. The difference leaves out
    all that a row or a block costs once. It is None if it spills, or a loop hides instructions.
    """
    config, counts = KernelConfig.of(kernel, PAIRS=64, SLICES=1, AHEAD=1), []
    for columns in 128, 64:
        matmul = _matmul(compiler, form, columns, tokens)
        task = matmul.loaded.tasks(matmul.frame(), lambda *_: config)[-1]
        whole_block = {**task.constants, "BY_WORD": False, "LOADS_EARLY": False}
        counts.append(compiler.counts(replace(task, constants=whole_block)))
    wide, narrow = counts
    each = (wide.instructions - narrow.instructions) / (2 * 64 * tokens)
    # No GPU does with fewer than this, unless it has left the loop over the input's planes rolled.
    planes = 1 if form == "ternary" else mode_named(form).planes
    least = 0.4 * planes if kernel.endswith("popcount") else 0.25
    return round(each, 2) if wide.fits and each >= least else None


def chosen_per_weight(compiler: Compiler) -> dict[str, float | None]:
    """For one token, in each of the four pipelines, by the kind of product that a model gets."""
    found = {}
    for form in PIPELINES:
        kernel = _default(compiler, form, 1).kernel
        unfused = "decode_popcount" if kernel.endswith("popcount") else "decode_dot"
        has_twin = kernel != "decode_fused_written_out"
        found[form] = per_weight(compiler, form, 1, unfused) if has_twin else None
    return found


def paper(compiler: Compiler) -> Iterator[dict[str, Any]]:
    """The four pipelines side by side, and the variants that `vkq bench ablation` times."""
    for kernel in "decode_dot", "decode_popcount":
        for tokens in 1, 4:
            each = {form: per_weight(compiler, form, tokens, kernel) for form in PIPELINES}
            known = {form: count for form, count in each.items() if count}
            yield {"study": "pipelines", "kernel": kernel, "tokens": tokens} | known
    for study, form, tokens, suffix in [
        ("branching", "mixed", 1, "switch"),
        ("padding", "quaternary", 512, "padded"),
    ]:
        task = _default(compiler, form, tokens)
        for kernel in task.kernel, f"{task.kernel}_{suffix}":
            counts = compiler.counts(replace(task, kernel=kernel))
            yield {"study": study, "kernel": kernel, "tokens": tokens} | counts._asdict()


def _default(compiler: Compiler, form: str, tokens: int) -> Task:
    matmul = _matmul(compiler, form, _SIZE, tokens)
    return matmul.loaded.tasks(matmul.frame(), default_config)[-1]


def _matmul(compiler: Compiler, form: str, columns: int, tokens: int) -> StandaloneMatmul:
    with without_uploads():
        layer = projection("study", _SIZE, columns, form)
        return StandaloneMatmul(NOWHERE, compiler.caps, layer, columns, tokens)
