"""Puts matrices on a device, in shards that each fit one binding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from vkq.dispatch.repack import Repacker
from vkq.dispatch.tasks import Memory, Range
from vkq.errors import DeviceError
from vkq.graph.fused import FusedMatmul
from vkq.weights.format import MIXED, Format
from vkq.weights.layout import Stack
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up
from vkq.weights.projection import Projection

_WEIGHTS_AT_ONCE = 1 << 23  # this bounds the copies made on the host


@dataclass(frozen=True)
class Shard:
    at: Range
    push: dict[str, int]  # its rows, and where its parts lie


@dataclass(frozen=True)
class Weights:
    format: Format
    shards: list[Shard]
    has_bias: bool


def upload_weights(
    projections: Sequence[Projection],
    memory: Memory,
    max_bytes: int,
    max_rows: int,
    pair_gap: int = BLOCK_ROWS,
    interleave: bool = False,
    repacker: Repacker | None = None,
) -> Weights:
    """Stacks the projections, tile by tile in turn if `interleave`. No shard parts a pair."""
    whole = Stack(projections, interleave)
    granule = math.lcm(2 * BLOCK_ROWS, 2 * pair_gap)
    ranges = _row_ranges(whole.rows, whole.form, granule, max_bytes, max_rows)
    shards = [_upload_shard(whole, start, stop, memory, repacker) for start, stop in ranges]
    return Weights(whole.form, shards, whole.bias is not None)


def upload_whole(
    projections: Sequence[Projection],
    memory: Memory,
    interleave: bool,
    repacker: Repacker | None = None,
) -> Weights:
    """Uploads the projections in one shard, for a device that has no limit on bindings."""
    whole = Stack(projections, interleave)
    return Weights(
        whole.form, [_upload_shard(whole, 0, whole.rows, memory, repacker)], whole.bias is not None
    )


def _upload_shard(
    whole: Stack, start: int, stop: int, memory: Memory, repacker: Repacker | None
) -> Shard:
    """Uploads these rows as one shard.

    Each run of rows goes to its place in each of the shard's parts, and is then dropped.
    """
    form, tiles = whole.form, whole.tile_planes[start // BLOCK_ROWS : ceil_div(stop, BLOCK_ROWS)]
    plane_bytes = BLOCK_ROWS * form.strip_bytes
    sizes = {"planes": int(tiles.sum()) * plane_bytes}
    sizes |= {name: len(tiles) * size for name, size in form.table_bytes().items()}
    small = {}
    if whole.raw and (grid := whole.raw[0].packing.grid) is not None:
        small["map"] = grid  # a vector table takes the place of the mode map
    if whole.bias is not None:
        small["bias"] = whole.bias[start:stop]
    sizes |= {name: array.nbytes for name, array in small.items()}
    filled = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    push = {f"{name}_at": offset // 4 for name, offset in filled.items()}
    at = memory.allocate(sum(sizes.values()))
    shard = Shard(at, push | {"rows": stop - start, "first_row": start})
    if small:
        memory.write([(at.part(filled[name], a.nbytes), a) for name, a in small.items()])
    arrays_of, row_size = whole.arrays, form.columns
    if repacker and repacker.takes(whole):
        repacker.fill(whole, start, stop, at, filled)
        if not whole.raw[0].tables:
            return shard
        arrays_of, row_size = whole.tables, 4 * form.blocks * form.groups
    at_once = round_up(max(1, _WEIGHTS_AT_ONCE // row_size), 2 * BLOCK_ROWS)
    for top in range(start, stop, at_once):
        bottom = min(top + at_once, stop)
        arrays = arrays_of(top, bottom)
        if form.mode == MIXED:  # the map counts planes from the start of the shard
            arrays["map"] += np.uint32(filled["planes"] // plane_bytes << 4)
        memory.write([(at.part(filled[name], a.nbytes), a) for name, a in arrays.items()])
        filled = {name: filled[name] + array.nbytes for name, array in arrays.items()}
    return shard


def _row_ranges(
    total: int, form: Format, granule: int, max_bytes: int, max_rows: int
) -> Iterator[tuple[int, int]]:
    """Equal runs of rows, sized as if every block had the widest mode."""
    row_bytes = ceil_div(form.tile_bytes(), BLOCK_ROWS) + 4  # with a bias
    most = min((max_bytes - form.grid_bytes) // row_bytes, max_rows)
    if most < granule:
        raise DeviceError(
            f"{granule} rows of {form.columns} columns need {granule * row_bytes} bytes, "
            f"but this device binds at most {max_bytes}"
        )
    granules = ceil_div(total, granule)
    rows = ceil_div(granules, ceil_div(granules, most // granule)) * granule
    for start in range(0, total, rows):
        yield start, min(start + rows, total)


def upload_transform(op: FusedMatmul, form: Format, memory: Memory) -> Range | None:
    """Uploads the norm's gain and the smoothing as one vector, in the order of the columns."""
    norm, transform, inputs = op.norm, op.projections[0].transform, op.input_width
    if norm is None and transform.smoothing is None and transform.permutation is None:
        return None
    order = np.arange(inputs) if transform.permutation is None else transform.permutation
    smoothing = np.ones(inputs) if transform.smoothing is None else transform.smoothing
    gain = smoothing * norm.gain if norm else smoothing
    arrays = [gain[order].astype(np.float32), order.astype(np.uint32)]
    if norm and norm.bias is not None:
        arrays.append((smoothing * norm.bias)[order].astype(np.float32))
    padded = form.blocks * form.width
    return memory.upload([np.pad(array, (0, padded - inputs)) for array in arrays])
