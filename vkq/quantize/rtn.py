"""Round-to-nearest, the quick method: smooth, rotate and round. It needs no calibration text."""

import hashlib
import logging
import math
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from vkq.checkpoints.checkpoint import Origin
from vkq.checkpoints.finite import require_finite_weights
from vkq.errors import InputError
from vkq.files import cache_dir, sweep
from vkq.graph.graph import Graph
from vkq.quantize import cache
from vkq.quantize.matrices import native_mode, quantize_matrix
from vkq.quantize.plan import Plan, head_group, plan_for_budget, plan_for_mode, uniform_mode
from vkq.quantize.small_weights import SMALL, lift_for, lifting, lifts_for, row_sizes
from vkq.quantize.smoothing import smoothing_for
from vkq.quantize.summary import describe
from vkq.weights.layout import raw_of
from vkq.weights.modes import mode_named
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import LowBitMatrix, Matrix, Projection, has_mode, stored_bytes
from vkq.weights.transform import InputTransform

METHOD_VERSION = 5  # raise it with any change to the results or to the cache's layout
AS_STORED = 16
_HEAD_BITS = 8  # unless asked otherwise, when the blocks are quantized
_MAX_THREADS = 32  # more would only queue for the interpreter, each with its slices in memory
_KEPT_BYTES = 16 << 20

Report = Callable[[int, int], None]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """Projections that read one input. They share a transform, so that they can be fused."""

    projections: Sequence[Projection]
    plan: Plan
    may_narrow: bool  # a narrower mode will do, if it is exact
    smoothing: Callable[[], np.ndarray | None]
    inputs: int | None  # their width; a vocabulary table has none


def quantize_graph(
    graph: Graph,
    *,
    fingerprint: str,
    bits: float | None = None,
    mode: str | None = None,
    head_bits: int | None = None,
    report: Report | None = None,
    origin: Origin = Origin(),
) -> Graph:
    """The graph within a budget of `bits`, or in one `mode`; with neither, its blocks as they are.

    Low-bit matrices that already meet the request are left alone.
    `fingerprint` stands for the weights in the cache, and `origin` names them there.
    `report(done, total)` counts weights, and is not called when the result is cached.
    """
    _check_settings(bits, mode, head_bits)
    asked = bits is not None or mode is not None
    jobs = list(_block_jobs(graph, bits, mode)) if asked else []
    if any(isinstance(p.matrix, LowBitMatrix) for job in jobs for p in job.projections):
        _log.warning(
            "this model is already quantized, to %.2f bits, and rounding it again adds error: "
            "run it as stored, or quantize its float original",
            describe(graph)[0],
        )
    jobs += _vocabulary_jobs(graph, head_bits or (_HEAD_BITS if asked else AS_STORED))
    if not jobs:
        return graph
    originals = [projection for job in jobs for projection in job.projections]
    settings = [(job.plan.mode.name, job.plan.group, job.may_narrow) for job in jobs]
    key = hashlib.sha256(ascii((METHOD_VERSION, fingerprint, settings)).encode()).hexdigest()
    path = cache_dir() / "quantized" / f"{key[:32]}.safetensors"
    sweep(path.parent)
    if (results := cache.load(path, originals)) is None:
        given = {"--bits": bits, "--mode": mode, "--head-bits": head_bits}
        details = " ".join(f"{option} {v}" for option, v in given.items() if v is not None)
        label = cache.Label(origin.name, origin.path, fingerprint, METHOD_VERSION, details)
        with cache.computing(path):
            if (results := cache.load(path, originals)) is None:
                results = _run_all(jobs, report or (lambda done, total: None))
                cache.save(path, results, label)
                results = cache.load(path, originals) or results  # mapped, they can be paged out
    changed = dict(zip(originals, results, strict=True))
    return graph.map_projections(lambda projection: changed.get(projection, projection))


def _check_settings(bits: float | None, mode: str | None, head_bits: int | None) -> None:
    if bits is not None and mode is not None:
        raise InputError("give a budget of bits or a mode, not both")
    if bits is not None and not (isinstance(bits, numbers.Real) and math.isfinite(bits)):
        raise InputError(f"bits must be a finite number, such as 4.5, not {bits!r}")
    if head_bits is None:
        return
    if not isinstance(head_bits, numbers.Integral) or head_bits not in (*range(1, 9), AS_STORED):
        raise InputError(f"head bits must be 1 to 8, or 16 for as stored, not {head_bits!r}")


def _block_jobs(graph: Graph, bits: float | None, mode: str | None) -> Iterator[_Job]:
    every = [projection for projection, _ in graph.block_projections()]
    rounded = {op.projection for b in graph.layers for group in b.input_groups for op in group}
    matrices = [projection.matrix for projection in every if projection in rounded]
    all_packed = all(isinstance(matrix, LowBitMatrix) for matrix in matrices)
    if bits is not None and all_packed and describe(graph)[0] <= bits:
        return
    if bits is not None and (kept := [p for p in every if p not in rounded]):
        excess = 8 * stored_bytes(kept) - bits * sum(p.rows * p.columns for p in kept)
        bits -= excess / sum(math.prod(matrix.shape) for matrix in matrices)
    budgeted = None if bits is None else plan_for_budget(bits, [m.shape for m in matrices])
    for layer, group in ((b, group) for b in graph.layers for group in b.input_groups):
        plan = budgeted or plan_for_mode(mode_named(str(mode)), group[0].input_width)
        meets = _fits if budgeted else _has_mode
        if projections := [op.projection for op in group if not meets(op.projection.matrix, plan)]:
            smoothing = partial(smoothing_for, group, layer)
            yield _Job(
                projections,
                plan,
                may_narrow=budgeted is not None,
                smoothing=smoothing,
                inputs=group[0].input_width,
            )


def _fits(matrix: Matrix, plan: Plan) -> bool:
    return isinstance(matrix, LowBitMatrix) and 8 * matrix.nbytes <= plan.stored_bits(matrix.shape)


def _has_mode(matrix: Matrix, plan: Plan) -> bool:
    return has_mode(matrix, plan.mode)


def _planes(matrix: Matrix) -> int:
    if raw := raw_of(matrix):  # a table's codes are narrower than the values that they stand for
        return raw.format.stored_planes
    if isinstance(matrix, LowBitMatrix):
        return max(mode.planes for mode in matrix.modes_used)
    return AS_STORED


def _vocabulary_jobs(graph: Graph, head_bits: int) -> Iterator[_Job]:
    for table in graph.vocabulary_projections():
        if _planes(table.matrix) > head_bits:
            plan = plan_for_mode(uniform_mode(head_bits), table.columns)
            plan = replace(plan, group=head_group(head_bits) or plan.group)
            yield _Job([table], plan, may_narrow=True, smoothing=lambda: None, inputs=None)


def _run_all(jobs: Sequence[_Job], report: Report) -> list[Projection]:
    sizes = [sum(p.rows * p.columns for p in job.projections) for job in jobs]
    order = sorted(range(len(jobs)), key=lambda at: -sizes[at])  # a head must not be left to last
    report(0, sum(sizes))
    # Once a block this large is freed, glibc keeps the memory of smaller ones. Else it would give
    # each slice fresh pages, for which threads queue.
    np.empty(_KEPT_BYTES, np.uint8)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        # Damage is found now, not minutes into the work. This also reads the files in parallel.
        list(pool.map(require_finite_weights, (job.projections for job in jobs)))
        with threadpool_limits(1):  # BLAS's own threads would spin against the pool's
            done, results = 0, {}
            for at, projections in zip(
                order, pool.map(lambda at: _run(jobs[at]), order), strict=True
            ):
                results[at] = projections
                done += sizes[at]
                report(done, sum(sizes))
    finally:
        pool.shutdown(cancel_futures=True)
    return [projection for at in range(len(jobs)) for projection in results[at]]


def _run(job: _Job) -> list[Projection]:
    natives = [native_mode(projection) for projection in job.projections]
    rotated = InputTransform(rotate=True, smoothing=None if all(natives) else job.smoothing())
    stay_exact = all(natives) and (job.may_narrow or job.plan.mode.planes <= 2)
    lifts = lifts_for(job.projections, stay_exact) if job.inputs else [0]
    lifted = {lift: lifting(rotated, lift, job.inputs or 0) for lift in lifts}
    results = []
    for projection, native, lift in zip(job.projections, natives, lifts, strict=True):
        plan = job.plan
        transform = lifting(InputTransform(), lift, job.inputs or 0) if native else lifted[lift]
        if native and job.may_narrow:
            exact = native_mode(projection, plan.group or projection.columns)
            if exact and exact.planes <= plan.mode.planes:
                plan = replace(plan, mode=exact)
        quantize = quantize_matrix if job.inputs else _quantize_table
        matrix = quantize(projection, plan, transform)
        results.append(replace(projection, matrix=matrix, transform=transform))
    return results


def _quantize_table(table: Projection, plan: Plan, transform: InputTransform) -> PackedMatrix:
    """A look-up has no input to divide, so a small table gets f32 scales instead.

    It is judged by its median row, since the rows of unused tokens are often small.
    """
    sizes = row_sizes(table)
    if not sizes.size or np.median(sizes) >= SMALL:
        return quantize_matrix(table, plan, transform)
    lift = lift_for(sizes)
    matrix = quantize_matrix(table, plan, lifting(transform, lift, table.columns))
    return replace(matrix, scales=np.ldexp(matrix.tables["scales"].astype(np.float32), -lift))
