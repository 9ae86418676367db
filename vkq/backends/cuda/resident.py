"""Matmuls of a caller's CUDA arrays, with matrices that stay on the GPU while they live."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vkq.backends.cuda.arrays import Library, View, view
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.launch import Launch, Pointer
from vkq.backends.cuda.matmul import Chooser, CudaWeights
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.problem import BF16, F16, F32, I8
from vkq.backends.cuda.standalone import StandaloneMatmul
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

_TYPES = {"float32": (F32, 4), "float16": (F16, 2), "bfloat16": (BF16, 2), "int8": (I8, 1)}
_MAX_TOKENS = 1 << 14  # in one launch
_KEPT_PLANS = 64  # for each matrix
# Launches are planned once, with these in place of the addresses that change from call to call.
_X, _OUT, _SCRATCH = (Pointer(mark << 60) for mark in (1, 2, 3))

_Planned = tuple[list[Any], int]  # launches, and the bytes of scratch memory that they need


class ResidentMatmuls:
    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._matrices: dict[int, tuple[Callable[..., _Planned], weakref.finalize]] = {}

    def multiply(
        self, array: Any, x: View, w: PackedMatrix, act_bits: int, by_token: bool, choose: Chooser
    ) -> Any:
        """Queues the work on the current stream of the array's library, and does not wait."""
        library, (rows, columns) = Library(array, self._device.index), w.shape
        exact = x.dtype == "int8" and w.scales is None
        kind = "int32" if exact else "float16" if x.dtype == "float16" else "float32"
        result = library.empty((*x.shape[:-1], rows), kind)
        tokens = x.shape[0] if len(x.shape) == 2 else 1
        if not tokens:
            return result
        out, stream = view(result).at, library.stream()
        for first in range(0, tokens, _MAX_TOKENS):
            count = min(tokens - first, _MAX_TOKENS)
            launches, size = self._planner(w)(count, x.dtype, act_bits, by_token, choose)
            scratch = library.empty((size + 1,), "uint8")
            places = {
                _X: x.at + first * columns * _TYPES[x.dtype][1],
                _OUT: out + first * rows * (2 if kind == "float16" else 4),
                _SCRATCH: view(scratch).at,
            }
            for launch in launches:
                self._device.run(_placed(launch, places), stream)
        return result

    def close(self) -> None:
        for _, release in [*self._matrices.values()]:
            release()

    def _planner(self, w: PackedMatrix) -> Callable[..., _Planned]:
        if id(w) not in self._matrices:
            heap = Heap(self._device)
            try:
                weights = CudaWeights([Projection("w", w)], heap)
                self._device.wait()  # the caller's stream does not follow this one
            except BaseException:
                heap.close()
                raise
            release = weakref.finalize(w, self._release, id(w), heap)
            self._matrices[id(w)] = _planner(weakref.ref(w), weights, heap), release
        return self._matrices[id(w)][0]

    def _release(self, key: int, heap: Heap) -> None:
        del self._matrices[key]
        heap.close()


def _planner(
    matrix: Callable[[], Any], weights: CudaWeights, heap: Heap
) -> Callable[..., _Planned]:
    @lru_cache(_KEPT_PLANS)
    def plan(tokens: int, dtype: str, act_bits: int, by_token: bool, choose: Chooser) -> _Planned:
        projection = Projection("w", matrix(), InputTransform(act_bits, token_scale=by_token))
        standalone = StandaloneMatmul(
            heap, projection, projection.columns, dtype == "int8", weights
        )
        frame = standalone.frame(
            _X, _OUT, tokens, _TYPES[dtype][0], F16 if dtype == "float16" else F32
        )
        program = standalone.program(frame, choose)
        return program.works(_SCRATCH), program.scratch_bytes

    return plan


def _placed(launch: Launch, places: dict[Pointer, Pointer]) -> Launch:
    def placed(argument: Any) -> Any:
        if type(argument) is tuple:
            return tuple(map(placed, argument))
        if type(argument) is not Pointer or argument.address < _X.address:
            return argument
        offset = argument.address % _X.address
        return places[argument + -offset] + offset

    return replace(launch, arguments=placed(tuple(launch.arguments)))
