"""The tasks of a mixture of experts. dispatch/experts.py has the method."""

from dataclasses import replace

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.epilogue import EpilogueArguments
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.launches import launch
from vkq.backends.spirv.matmul import MAX_SHARD_BYTES, Chooser, SpirvMatmul
from vkq.backends.spirv.tasks import Constants, spirv_task
from vkq.backends.spirv.tiles import default_configs
from vkq.dispatch import experts
from vkq.dispatch.constants import epilogue_constants
from vkq.dispatch.repack import Repacker
from vkq.dispatch.tasks import Cost, Memory, Range, Task
from vkq.dispatch.upload import Shard, Weights, upload_weights
from vkq.graph.fused import FusedExperts
from vkq.graph.ops import Combine, Route
from vkq.weights.packed import ceil_div

_THREADS = 64
_COPY_LOADS = 8  # as in copy_words.comp
_WORK_A_BYTE = 64  # that crosses the bus, in multiplies, which the watchdog's budget counts


def route_tasks(op: Route, settings: Range, frame: SpirvFrame) -> list[Task]:
    threads = min(max(1 << (op.experts.count - 1).bit_length(), _THREADS), frame.caps.threads, 256)
    bindings = {"step": frame.step, "scores": frame[op.inputs[0]], "settings": settings}
    bindings |= {"result": frame[op.out], "table": experts.new_table(frame, op.out, op.experts, 1)}
    constants = experts.route_constants(op) | {"THREADS": threads}
    return [spirv_task("route", constants, bindings, (frame.tokens, 1, 1))]


def combine_tasks(op: Combine, frame: SpirvFrame) -> list[Task]:
    names = "source", "choices", "residual", "shared_output", "shared_gate"
    quads, added = op.out.width // 4, {"ADD": len(op.inputs) > 2, "SHARED": len(op.inputs) > 3}
    bindings = {name: frame[value] for name, value in zip(names, op.inputs, strict=False)}
    task = spirv_task(
        "expert_sum",
        {"THREADS": _THREADS, "USED": op.inputs[1].width // 2} | added,
        bindings | {"step": frame.step, "result": frame[op.out]},
        (ceil_div(quads, _THREADS), frame.tokens, 1),
        {"quads": quads},
    )
    return [task]


def copy_task(caps: Capabilities, source: Range, target: Range) -> Task:
    threads, words = min(caps.threads, 256), source.size // 4
    groups = ceil_div(words, threads * _COPY_LOADS)
    height = ceil_div(groups, caps.groups)
    return spirv_task(
        "copy_words",
        {"THREADS": threads},
        {"source": source, "result": target},
        (ceil_div(groups, height), height, 1),
        {"words": words, "height": height},
        cost=Cost(1, _WORK_A_BYTE * source.size, source.size),
    )


class SpirvExperts(SpirvMatmul):
    op: FusedExperts

    def tasks(self, frame: SpirvFrame, choose: Chooser) -> list[Task]:
        op, caps = self.op, frame.caps
        problem = replace(self.problem(1), rows=op.rows * frame.tokens)
        if experts.is_grouped(op.experts, frame.tokens):
            tokens = experts.wanted_tile(op.experts, frame.tokens)
            problem = replace(problem, rows=op.expert_rows * op.experts.count, tokens=tokens)
            config = next(c for c in default_configs(problem, caps) if "prefill" in c.pipeline)
        else:
            config = choose(problem, caps)
        plan = launch(config, problem, caps)
        assert plan is not None
        tile, before = plan.tile_tokens, []
        if (op.choices, tile) not in frame.choice_tables:
            bindings = {"step": frame.choice_tables[op.choices, 1]}
            bindings["table"] = experts.new_table(frame, op.choices, op.experts, tile)
            sizes = {"THREADS": min(caps.threads, 256), "EXPERTS": op.experts.count, "TILE": tile}
            before = [spirv_task("group_choices", sizes, bindings, (1, 1, 1))]
        epilogue = EpilogueArguments(
            {**epilogue_constants(op.epilogue), "EXPERT_ROWS": op.expert_rows},
            {"result": frame[op.out]},
            frame.choice_tables[op.choices, tile],
            op.out.width // op.experts.used,
        )
        rows = experts.table_rows(op.experts, frame.tokens, tile)
        return before + self._tasks(frame, config, problem, epilogue, rows)

    def _upload(self, memory: Memory, caps: Capabilities, repacker: Repacker | None) -> Weights:
        """Each shard has whole experts."""
        limits = min(caps.binding_bytes, MAX_SHARD_BYTES), 1 << 31
        half, memory = self.op.expert_rows // 2, memory.on_host() if self.op.on_host else memory
        return upload_weights(
            self.op.projections, memory, *limits, half, self._gate_pairs, repacker
        )

    def _work(self, shard: Shard, tokens: int) -> tuple[int, Cost]:
        op = self.op
        choices, share = (
            tokens * op.experts.used,
            min(tokens * op.experts.used / op.experts.count, 1),
        )
        multiplies = op.expert_rows * self.weights.format.columns // len(self.weights.shards)
        return op.expert_rows, Cost(choices, multiplies, int(shard.at.size * share))

    def _input_constants(self, frame: SpirvFrame) -> Constants:
        return super()._input_constants(frame) | experts.input_constants(self.op)
