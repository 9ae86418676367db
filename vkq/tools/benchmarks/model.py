"""Times a model's prefill and decode, for `vkq bench model`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vkq.backends.base import Backend
from vkq.engine import Engine
from vkq.tools.profile import can_profile
from vkq.tools.speed import decode_speed, prefill_speed

if TYPE_CHECKING:  # the profiler needs a Vulkan loader, which other backends do without
    from vkq.tools.profile.breakdown import Part, Timed
    from vkq.tools.profile.ceilings import Ceilings


@dataclass(frozen=True)
class Workload:
    """A prefill and a decode to time. A phase of no tokens is skipped."""

    prompt: int  # tokens of prefill
    tokens: int  # tokens of decode
    depth: int  # tokens in the cache before decode

    @property
    def context(self) -> int:
        return max(self.prompt, self.depth + self.tokens) + 1

    def measure(self, backend: Backend, engine: Engine, repeats: int) -> dict[str, Any]:
        """Each phase's median speed, and the device's memory in use where that is known."""
        prefill = prefill_speed(engine, self.prompt, repeats) if self.prompt else None
        decode = decode_speed(engine, self.tokens, self.depth, repeats) if self.tokens else None
        figures = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
        if can_profile(backend):
            from vkq.tools.profile.breakdown import allocated_bytes

            figures["device_bytes"] = allocated_bytes(engine)
        return figures

    def time_steps(self, engine: Engine) -> "dict[str, list[Timed]]":
        """The timed waves of the prefill, and of the token in the middle of the decode."""
        from vkq.tools.profile.breakdown import time_steps

        middle = self.depth + self.tokens // 2 if self.tokens else None
        return time_steps(engine, self.prompt, middle)

    def breakdown(
        self, backend: Any, timed: "dict[str, list[Timed]]", figures: dict[str, Any]
    ) -> "tuple[Ceilings, dict[str, list[Part]]]":
        """The device's ceilings, and each phase's time by kernel. `figures` is from `measure`."""
        from vkq.tools.profile.breakdown import summarize
        from vkq.tools.profile.ceilings import measure_ceilings

        ceilings, counts = measure_ceilings(backend), {"prefill": self.prompt, "decode": 1}
        return ceilings, {
            phase: summarize(waves, counts[phase] / figures[f"{phase}_tokens_per_s"], ceilings)
            for phase, waves in timed.items()
        }
