"""One matmul as its kernels see it, and the tasks before and after any of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from vkq.backends.cuda.arguments import Epilogue, Input, Matrix, Out, Prepared
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.tasks import Range, Task, scratch
from vkq.weights.format import Format
from vkq.weights.modes import Mode
from vkq.weights.packed import ceil_div, round_up

F32, F16, I8, BF16 = range(4)  # as common.cuh has them
TYPE_BYTES = {F32: 4, F16: 2, I8: 1}
DECODE_TOKENS = 8
MAX_EARLY_TOKENS = 16  # an early start only gets in the way of kernels that are long
_MIN_LANES = 8


@dataclass(frozen=True)
class MatmulProblem:
    """One matmul's arguments. Each structure comes with the constants that its header needs."""

    rows: int
    format: Format
    tokens: int
    step: Range | None  # with the number of live tokens; without one, all are live
    matrix: Matrix
    input: Input
    input_constants: dict[str, int]
    epilogue: Epilogue
    epilogue_constants: dict[str, int]  # with PAIR_GAP only if rows must pair up in one way
    grid: Mode  # of the activations, unless they are floats
    code_sums: Callable[[], Range]  # of each row of a matrix of one mode

    @property
    def padded_columns(self) -> int:
        return self.format.blocks * self.format.width

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's prepared values."""
        return self.padded_columns * TYPE_BYTES[self.input_constants["FORM"]]

    @property
    def has_floats(self) -> bool:
        return self.input_constants["FORM"] != I8

    @property
    def has_token_scale(self) -> bool:
        """Whether each token's activations share one scale, or have none."""
        own = self.input_constants
        return bool(own["INTEGERS"] or (own["TOKEN_SCALE"] and not own["WIDE_BLOCKS"]))

    @property
    def has_wide_rotation(self) -> bool:
        return "ROTATED_BLOCKS" in self.input_constants

    @property
    def input_part(self) -> tuple[int, int]:
        """The blocks and threads of a thread block that need not see the whole token.

        Few tokens fill the GPU only if each is spread thin.
        """
        return 4 if self.tokens <= DECODE_TOKENS and not self.has_wide_rotation else 16, 128

    def with_input(self, **constants: int) -> "MatmulProblem":
        return replace(self, input_constants=self.input_constants | constants)

    def paired(self, gap: int) -> tuple[dict[str, int], int]:
        """The epilogue's constants, with this PAIR_GAP if any will do, and the number of pairs."""
        constants = {"PAIR_GAP": gap} | self.epilogue_constants
        gap = constants["PAIR_GAP"]
        return constants, ceil_div(self.rows, 2 * gap) * gap


class Plan(Protocol):
    """A way to compute a matmul."""

    def tasks(self, problem: MatmulProblem) -> list[Task]: ...


def format_constants(form: Format) -> dict[str, int]:
    constants = {name: int(value) for name, value in form.constants().items() if name != "CENTER"}
    return constants | {"ZERO_CODE": -1 if form.zero_code is None else form.zero_code}


def spread(problem: MatmulProblem, threads: int, blocks: int) -> dict[str, int]:
    """The constants of input.cuh, for so many threads to transform so many blocks."""
    form, fitting = problem.format, 1 << max(threads // blocks, 1).bit_length() - 1
    lanes = min(max(fitting, _MIN_LANES), form.width // 4)
    if problem.input_constants["BY_QUAD"] or problem.has_wide_rotation:
        lanes = _MIN_LANES
    own = {"COLUMNS": form.columns, "WIDTH": form.width, "GROUP": form.group, "LANES": lanes}
    return problem.input_constants | own | {"PASSES": ceil_div(blocks * lanes, threads)}


def prepare_task(problem: MatmulProblem, tile: int = DECODE_TOKENS) -> tuple[Task, Prepared]:
    """The task that transforms and rounds the input, and the `Prepared` that it leaves.

    That has room for whole tiles of so many tokens.
    """
    form, tokens = problem.format, round_up(problem.tokens, tile)
    values = scratch(tokens * problem.token_bytes)
    act_scales = scratch(8 * tokens * form.blocks * form.groups)
    if problem.input_constants["NORM"] or problem.input_constants["TOKEN_SCALE"]:
        blocks, threads = form.blocks, min(round_up(_MIN_LANES * form.blocks, 32), 1024)
    else:
        blocks, threads = problem.input_part
    task = cuda_task(
        "prepare",
        spread(problem, threads, blocks),
        (problem.tokens, ceil_div(form.blocks, blocks), 1),
        threads,
        input=problem.input,
        to=Prepared(Out(values), Out(act_scales), tokens),
        step=problem.step,
    )
    return task, Prepared(values, act_scales, tokens)


def epilogue_task(problem: MatmulProblem, sums: Range, stride: int, prepared: Prepared) -> Task:
    """The epilogue alone, on float32 sums [tokens, stride] that have one scale for each token."""
    constants, pairs = problem.paired(32)
    blocks = ceil_div(pairs, 128), problem.tokens, 1
    return cuda_task(
        "epilogue",
        constants,
        blocks,
        128,
        sums=sums,
        stride=stride,
        act_scales=prepared.act_scales,
        epi=problem.epilogue,
    )
