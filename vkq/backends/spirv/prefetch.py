"""Attention in decode leaves memory idle, so the next weights can be fetched beside it."""

from collections.abc import Sequence

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.tasks import spirv_task
from vkq.dispatch.tasks import Range, Task, scratch
from vkq.dispatch.waves import Wave
from vkq.weights.packed import ceil_div

_BYTES_PER_THREAD = 512  # as in prefetch.comp
_WAVES_AHEAD = 6  # the rest of a layer, even where inputs are prepared in waves of their own


def with_prefetch(waves: Sequence[Wave], budget: int, device: Capabilities) -> list[Wave]:
    """The waves, with a fetch of the next weights beside each attention.

    This adds no wave and no hazard: weights are only ever read, and each fetch has its own sink.
    """
    out = []
    for index, wave in enumerate(waves):
        fetches, left = [], budget
        if all(t.cost.per_position or t.kernel.startswith("decode_attention") for t in wave):
            following = (t for later in waves[index + 1 :][:_WAVES_AHEAD] for t in later)
            # Which expert's weights will be read is not known yet.
            known = (t for t in following if "EXPERT_ROWS" not in t.constants)
            matmuls = (t for t in known if t.cost.bytes_read and "weights" in t.arguments)
            for weights in (t.arguments["weights"] for t in matmuls):
                if (size := min(weights.size, left) // 4 * 4) > 0:
                    fetches.append(fetch_task(weights.part(0, size), device))
                    left -= size
        out.append([*wave, *fetches])
    return out


def fetch_task(weights: Range, device: Capabilities) -> Task:
    threads = min(device.threads, 256)
    groups = min(ceil_div(weights.size, threads * _BYTES_PER_THREAD), device.groups)
    return spirv_task(
        "prefetch",
        {"THREADS": threads},
        {"weights": weights, "sink": scratch(4)},
        (groups, 1, 1),
        {"words": weights.size // 4},
    )
