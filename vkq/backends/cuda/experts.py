"""The tasks of a mixture of experts. dispatch/experts.py has the method."""

from dataclasses import dataclass, replace

from vkq.backends.cuda.arguments import Out
from vkq.backends.cuda.dense import DenseWeights
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.matmul import Chooser, CudaMatmul
from vkq.backends.cuda.problem import MatmulProblem, Plan, prepare_task
from vkq.backends.cuda.tasks import cuda_task
from vkq.backends.cuda.tiles import PrefillTiles, decode_tiles
from vkq.dispatch import experts
from vkq.dispatch.constants import function_constants
from vkq.dispatch.tasks import Range, Task
from vkq.graph.fused import FusedExperts
from vkq.graph.ops import Combine, Route
from vkq.weights.packed import ceil_div, round_up

_THREADS = 256
_COPY_LOADS = 8  # words for each thread


def route_tasks(op: Route, settings: Range, frame: CudaFrame) -> list[Task]:
    task = cuda_task(
        "route",
        experts.route_constants(op) | function_constants("sigmoid"),
        (frame.tokens, 1, 1),
        round_up(op.experts.count, 32),
        scores=frame[op.inputs[0]],
        settings=settings,
        step=frame.step,
        out=Out(frame[op.out]),
        table=Out(experts.new_table(frame, op.out, op.experts, 1)),
    )
    return [task]


def combine_tasks(op: Combine, frame: CudaFrame) -> list[Task]:
    source, choices, *added = *(frame[value] for value in op.inputs), None, None, None
    task = cuda_task(
        "expert_sum",
        {"USED": op.inputs[1].width // 2} | function_constants("sigmoid"),
        (ceil_div(op.out.width, _THREADS), frame.tokens, 1),
        _THREADS,
        source=source,
        choices=choices,
        residual=added[0],
        shared_output=added[1],
        shared_gate=added[2],
        step=frame.step,
        out=Out(frame[op.out]),
        width=op.out.width,
    )
    return [task]


def copy_task(source: Range, target: Range) -> Task:
    words, in_block = source.size // 4, _THREADS * _COPY_LOADS
    blocks = ceil_div(words, in_block)
    return cuda_task(
        "copy_words",
        {"LOADS": _COPY_LOADS},
        (blocks, 1, 1),
        _THREADS,
        source=source,
        out=Out(target),
        blocks=blocks,
        last_words=words - (blocks - 1) * in_block,
    )


class CudaExperts(CudaMatmul):
    op: FusedExperts

    def tasks(self, frame: CudaFrame, choose: Chooser) -> list[Task]:
        op, whole = self.op, self.problem(frame)
        (plan, tile), before = self._plan_and_tile(whole), []
        if (op.choices, tile) not in frame.choice_tables:
            group = cuda_task(
                "group_choices",
                {"EXPERTS": op.experts.count, "TILE": tile},
                (1, 1, 1),
                max(round_up(op.experts.count, 32), _THREADS),
                choices=frame.choice_tables[op.choices, 1],
                table=Out(experts.new_table(frame, op.choices, op.experts, tile)),
            )
            before = [group]
        table, rows = frame.choice_tables[op.choices, tile], op.expert_rows
        tokens, stride = (
            experts.table_rows(op.experts, frame.tokens, tile),
            op.out.width // op.experts.used,
        )
        problem = replace(
            whole,
            rows=rows,
            tokens=tokens,
            step=table,
            matrix=whole.matrix._replace(rows=rows),
            input_constants=whole.input_constants | experts.input_constants(op),
            epilogue=whole.epilogue._replace(step=table, tokens=tokens, rows=rows, stride=stride),
            epilogue_constants=whole.epilogue_constants | {"EXPERT_ROWS": rows},
        )
        return before + plan.tasks(problem)

    def _plan_and_tile(self, problem: MatmulProblem) -> tuple[Plan, int]:
        op, device = self.op, self._device
        if self.weights.dense:
            return _FloatExperts(self.weights.dense), 1
        if problem.has_floats or not experts.is_grouped(op.experts, problem.tokens):
            return decode_tiles(
                replace(problem, tokens=1, rows=op.rows * problem.tokens), device
            ), 1
        tile = experts.wanted_tile(op.experts, problem.tokens)
        return PrefillTiles(tile, 4, 1, warpgroups=device.architecture == 90), tile


@dataclass(frozen=True)
class _FloatExperts:
    weights: DenseWeights

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        (before, prepared), (constants, pairs) = prepare_task(problem), problem.paired(16)
        task = cuda_task(
            "expert_floats",
            constants | {"ELEMENT": self.weights.type, "STRIDE": problem.padded_columns},
            (pairs // (_THREADS // 32), problem.tokens, 1),
            _THREADS,
            weights=self.weights.at,
            values=prepared.values,
            act_scales=prepared.act_scales,
            epi=problem.epilogue,
        )
        return [before, task]
