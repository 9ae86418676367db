"""How the independent work of a step shares waves. The order of waves never changes a result."""

from dataclasses import dataclass

ONE_AFTER_ANOTHER = -1  # as `stagger`


@dataclass(frozen=True)
class OverlapConfig:
    serial: bool = False  # a barrier after every dispatch
    chunk: int = 512  # most rows in one microbatch of a step
    # Least waves from the start of one microbatch to that of the next, which settles the kernels
    # that meet in a wave. Prefill and decode have one each.
    prefill_stagger: int = 9  # a layer, so that like kernels meet
    decode_stagger: int = 0
    prefetch_bytes: int = 0  # of the next weights, fetched beside each attention in decode
