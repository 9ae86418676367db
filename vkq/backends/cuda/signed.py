"""The plan for prefill_signed.cu, and the tiles that it takes by default."""

from dataclasses import dataclass

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.problem import MatmulProblem, format_constants, prepare_task
from vkq.backends.cuda.small_batch import can_stage, staged_bytes
from vkq.backends.cuda.tasks import cuda_task
from vkq.backends.cuda.tiles import signed_kind
from vkq.dispatch.tasks import Task
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up

_TILES, _DEPTH = 4, 4  # a warpgroup, and the blocks that it has in shared memory
_FOR_SIGNED = 3  # the order of activations, as input.cuh has it


@dataclass(frozen=True)
class SignedTiles:
    """`tokens` is 64 or 128, and `slices` 1 or 2."""

    tokens: int
    slices: int

    def shared_bytes(self, problem: MatmulProblem) -> int:
        stage = (128 + 4) * self.tokens + _TILES * staged_bytes(problem.format)
        return _DEPTH * self.slices * stage

    def fits(self, problem: MatmulProblem, device: Gpu) -> bool:
        return self.shared_bytes(problem) <= device.shared_bytes

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        constants, pairs = problem.paired(16)
        constants |= format_constants(problem.format) | {"SIGNED": signed_kind(problem.format)}
        constants |= {"TOKENS": self.tokens, "SLICES": self.slices}
        constants |= {"TILES": _TILES, "DEPTH": _DEPTH}
        constants["RAGGED"] = 2 * round_up(pairs, 16 * _TILES) != problem.rows
        before, prepared = prepare_task(problem.with_input(BY_QUAD=_FOR_SIGNED), self.tokens)
        task = cuda_task(
            "prefill_signed",
            constants,
            (ceil_div(problem.tokens, self.tokens), ceil_div(pairs, 16 * _TILES), 1),
            32 * _TILES * self.slices,
            self.shared_bytes(problem),
            matrix=problem.matrix,
            x=prepared,
            epi=problem.epilogue,
        )
        return [before, task]


def takes_signed(problem: MatmulProblem) -> bool:
    form = problem.format
    is_coarse = form.group >= 64 and not problem.input_constants["ACT_GROUP"]
    return is_coarse and can_stage(problem) and not form.code_planes and signed_kind(form) > 0


def signed_tiles(problem: MatmulProblem, device: Gpu) -> SignedTiles:
    """The tile that wastes least. A processor holds two of 128 tokens, or three of 64."""
    large = ceil_div(problem.rows, _TILES * BLOCK_ROWS) * ceil_div(problem.tokens, 128)
    share = large / device.processors
    if share > 1:
        return SignedTiles(64 if share <= 1.5 else 128, 1)
    plan = SignedTiles(128 if share > 0.5 else 64, 2)
    return plan if plan.fits(problem, device) else SignedTiles(64, 1)
