"""All that `vkq quantize` does, in order."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vkq.backends.base import Backend
from vkq.checkpoints import Checkpoint
from vkq.checkpoints.finite import require_finite_weights
from vkq.checkpoints.saved import file_names, write_saved
from vkq.engine import Engine, checks
from vkq.errors import InputError, ModelError
from vkq.extras import install_command
from vkq.graph.graph import Graph
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import describe
from vkq.quantize.calibrate import duration
from vkq.quantize.calibrate import text as texts
from vkq.quantize.calibrate.device import open_device
from vkq.quantize.calibrate.output import Output
from vkq.quantize.calibrate.planning import Planner
from vkq.quantize.calibrate.stages import Bars, Stages
from vkq.quantize.comparison import Divergence, divergence, scored_logits
from vkq.quantize.options import Progress, QuantizeOptions, with_act_bits
from vkq.quantize.outliers import Outliers
from vkq.quantize.summary import describe_formats
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.pack import pack
from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Projection, stack
from vkq.weights.sq import SqFormat
from vkq.weights.transform import InputTransform

_LONG_SECONDS = 120
_NARROW_BITS = 4  # of activations in SQ-format, unless asked otherwise

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    bits_per_weight: float
    modes: dict[str, float]
    formats: dict[str, Any]
    held_out: Divergence


def _no_bar(label: str) -> AbstractContextManager[Progress]:
    return nullcontext(lambda done, total: None)


def quantize_model(
    model: str | os.PathLike[str],
    folder: Path,
    options: QuantizeOptions,
    backend: Backend,
    calibration: str | None = None,
    seed: int = 0,
    bars: Bars = _no_bar,
    sq: SqFormat | None = None,
    outliers: Outliers | None = None,
    effort: str = "normal",
) -> Result:
    """Writes a calibrated low-bit copy of a model to `folder`.

    `backend` writes the default text and checks the result. `open_device` says where the rest runs.
    `sq` puts the weights in SQ-format, and `outliers` the activations.
    """
    if outliers and options.act_bits is None:
        options = replace(options, act_bits=_NARROW_BITS)
    _check_formats(options, sq, outliers, backend)
    learn = effort == "high"
    if learn and sq:
        raise InputError(
            "--effort high does not learn SQ-format's weights: leave out one of the two"
        )
    checks.whole_number(seed, "seed", 0)
    output = Output(folder)
    if Path(model).expanduser().resolve() == output.folder:
        raise InputError(f"{folder} is the model itself: choose another folder")
    checkpoint = open_checkpoint(model)
    original = build_graph(checkpoint)
    _require_storable(original)
    planner = Planner(original.map_projections(_as_saved), options, sq, outliers, thorough=learn)
    graph, tokens = planner.graph, texts.TOKENS[effort]
    text = (
        None
        if calibration is None
        else texts.from_string(calibration, checkpoint.tokenizer, graph, tokens)
    )
    device = open_device(needs_torch=learn)
    bars = _watching(checkpoint, bars)
    stages = Stages(checkpoint, planner, output, seed, learn, bars)
    with output.reserved(file_names(checkpoint)):
        output.begin()
        if device.is_cpu and planner.wanted:
            sampled_on_cpu = not text and backend.name == "numpy"
            count = text.chunks.size if text else tokens
            _announce(duration.cpu_seconds(graph, count, learn, sampled_on_cpu))
        text = text or stages.sampled_text(backend, tokens)
        graph = stages.calibrated(device, text.calibration)
        device.free_unused()
        if options.act_bits is not None:
            graph = with_act_bits(graph, options.act_bits)
        with output.publishing() as draft, checkpoint.watched():
            notes = {"bits_per_weight": round(describe(graph)[0], 4)}
            write_saved(draft, checkpoint, _as_stored(graph), notes)
        del graph  # it maps the files of the work in progress
        output.end()

        result = build_graph(open_checkpoint(output.folder))
        with bars("Checking") as report:
            report(0, len(text.held_out))
            # One model at a time, since the device may not hold both.
            expected = list(_logits(original, backend, text.held_out))
            found = _logits(result, backend, text.held_out)
            held_out = divergence(expected, found, text.held_out.tolist(), report)
    return Result(*describe(result), describe_formats(result), held_out)


def _announce(seconds: float) -> None:
    if seconds > _LONG_SECONDS:
        _log.warning(
            "on this CPU, a first run takes about %s: a GPU is used if PyTorch sees one (%s)",
            duration.in_words(seconds),
            install_command("quantize"),
        )


def _watching(checkpoint: Checkpoint, bars: Bars) -> Bars:
    """Bars whose every stage and report first makes sure that the model's files are the same."""

    @contextmanager
    def bar(label: str) -> Iterator[Progress]:
        with checkpoint.watched(), bars(label) as report:
            yield checkpoint.watching(report)

    return bar


def _check_formats(
    options: QuantizeOptions, sq: SqFormat | None, outliers: Outliers | None, backend: Backend
) -> None:
    sized = options.bits is not None or options.mode is not None
    if not sized and not sq:
        raise InputError("give a budget, such as --bits 4.5, a --mode, or --format sq")
    if sized and sq:
        raise InputError(
            "SQ-format's bits follow from --sparsity and its two widths: "
            "leave out --bits and --mode"
        )
    if outliers and (options.act_bits or 0) >= 8:
        raise InputError("--act-sparsity mixes 8 bits with fewer: give --act-bits from 1 to 7")
    if outliers and outliers.dynamic:
        _require_dynamic_masks(backend)


def _require_dynamic_masks(backend: Backend) -> None:
    """Tries one small matmul, so that a backend without them refuses before the work begins."""
    ones = np.ones((BLOCK_ROWS, 128), np.int8)
    matrix = pack(ones, "binary", scales=np.ones((BLOCK_ROWS, 1)))
    transform = InputTransform(_NARROW_BITS, wide_in_block=1)
    backend.project(ones[:1].astype(np.float32), Projection("masks", matrix, transform))


def _as_saved(projection: Projection) -> Projection:
    """A saved model has no two-level scales and no tables, so a budget must not count on them."""
    if isinstance(projection.matrix, DeferredMatrix):
        return replace(projection, matrix=projection.matrix.as_saved())
    return projection


def _require_storable(graph: Graph) -> None:
    blocks = [projection for projection, _ in graph.block_projections()]
    for projection in blocks:
        if _whole_name(projection) != projection.name and projection.rows % BLOCK_ROWS:
            raise ModelError(
                f"tensor {_whole_name(projection)} cannot be saved in low bits, as its parts are "
                f"not multiples of {BLOCK_ROWS} rows: use `vkq run --bits`"
            )
    require_finite_weights([*blocks, *graph.vocabulary_projections()])


def _whole_name(projection: Projection) -> str:
    """The name of a projection's tensor. The parts of a cut tensor are named `tensor[part]`."""
    return projection.name.partition("[")[0]


def _as_stored(graph: Graph) -> list[Projection]:
    by_tensor: dict[str, list[Projection]] = {}
    for projection in (*graph.vocabulary_projections(), *(p for p, _ in graph.block_projections())):
        by_tensor.setdefault(_whole_name(projection), []).append(projection)
    return [
        replace(parts[0], name=name, matrix=stack([part.matrix for part in parts]))
        for name, parts in by_tensor.items()
    ]


def _logits(graph: Graph, backend: Backend, chunks: np.ndarray) -> Iterator[np.ndarray]:
    with closing(Engine(backend, graph, chunks.shape[1])) as engine:
        yield from scored_logits(engine, chunks.tolist())
