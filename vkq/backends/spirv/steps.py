"""The waves of each kind of step.

A step of many rows is cut into microbatches. Each runs the whole body on its own rows, and they
meet only in the KV cache. So a later microbatch follows an earlier one a few waves
behind: a wavefront.
"""

from dataclasses import dataclass
from typing import Literal

from vkq.backends.spirv.attention import Reach
from vkq.backends.spirv.lowering import ROW_BUCKETS, DeviceModel
from vkq.backends.spirv.prefetch import with_prefetch
from vkq.backends.spirv.tiles import DECODE_TOKENS
from vkq.dispatch.overlap import ONE_AFTER_ANOTHER, OverlapConfig
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave, interleave, schedule

# "body" and "decode" start from tokens, "head" and "sample" from picked rows of the last body.
Kind = Literal["body", "head", "sample", "decode"]


@dataclass(frozen=True)
class StepShape:
    """Steps of one shape share a recording."""

    kind: Kind
    rows: int
    microbatch_rows: int
    reach: Reach
    arrangement: OverlapConfig


def step_shape(
    model: DeviceModel,
    arrangement: OverlapConfig,
    kind: Kind,
    rows: int,
    positions: int = 0,
    consecutive: bool = False,
) -> StepShape:
    """`positions` is the most that a row sees. `consecutive` rows are one run of one sequence."""
    recorded = next((size for size in ROW_BUCKETS if size >= rows), model.max_rows)
    if kind in ("head", "sample"):
        return StepShape(kind, recorded, recorded, Reach(), OverlapConfig(arrangement.serial))
    microbatch = min(recorded, arrangement.chunk, model.microbatch_rows)
    # Two microbatches on the decode kernels, as a prefill tile this thin waits on every load.
    thin = recorded == 2 * DECODE_TOKENS and not model.decodes_on_matrix_units
    if thin and model.can_start_at(DECODE_TOKENS):
        microbatch = DECODE_TOKENS
    return StepShape(
        kind, recorded, microbatch, Reach.of(microbatch, positions, consecutive), arrangement
    )


def step_waves(model: DeviceModel, shape: StepShape, ring: Range) -> list[Wave]:
    """`ring` takes the sampled tokens."""
    kind, rows, how = shape.kind, shape.rows, shape.arrangement
    microbatches, ending = [], []
    if kind in ("body", "decode"):
        microbatches = [
            model.body_tasks(
                shape.microbatch_rows, shape.reach, first, whole=rows == shape.microbatch_rows
            )
            for first in range(0, rows, shape.microbatch_rows)
        ]
    if kind != "body":
        ending = model.head_tasks(rows, model.hidden if kind == "decode" else model.picked)
    if kind in ("sample", "decode"):
        ending += model.sample_tasks(rows, ring)

    few = shape.microbatch_rows <= DECODE_TOKENS
    stagger = how.decode_stagger if few else how.prefill_stagger
    if how.serial:
        return [[task] for tasks in (*microbatches, ending) for task in tasks]
    if stagger == ONE_AFTER_ANOTHER:
        waves = [wave for tasks in microbatches for wave in schedule(tasks)]
    else:
        waves = interleave(microbatches, stagger)
    waves += schedule(ending)
    if few and len(microbatches) == 1:
        waves = with_prefetch(waves, how.prefetch_bytes, model.device)
    return waves
