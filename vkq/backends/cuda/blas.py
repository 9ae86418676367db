"""Dense matmuls through cuBLAS."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from vkq.backends.cuda import INSTALL
from vkq.backends.cuda.launch import Pointer
from vkq.errors import DeviceError, DeviceMemoryError

_F32, _F16, _I8, _I32 = 0, 2, 3, 10  # cudaDataType
# The type of the inputs, that of the sums, and the cublasComputeType_t.
_TYPES = {
    "fp32": (_F32, _F32, 68),
    "tf32": (_F32, _F32, 77),
    "fp16": (_F16, _F32, 68),
    "int8": (_I8, _I32, 72),
}
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper
_FULL_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_ALLOCATION_FAILED = 3


@dataclass(frozen=True)
class Gemm:
    """out [m, n] = a [m, k] times b [k, n], all row-major and without gaps.

    A transposed operand is stored the other way round: weights [n, k] are a transposed `b`.
    Inputs are float32 for fp32 and tf32. Sums are float32, or int32 for int8.
    """

    a: Pointer
    b: Pointer
    out: Pointer
    m: int
    n: int
    k: int
    precision: Literal["fp32", "tf32", "fp16", "int8"]
    transpose_a: bool = False
    transpose_b: bool = False
    half_out: bool = False  # float16 results, from fp16 only


class Blas:
    """A cuBLAS handle. Its methods run with the device's context current."""

    def __init__(self, allocate: Callable[[int], Pointer]) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"cuBLAS is not installed: {INSTALL}") from error
        self._handle, self._allocate = ctypes.c_void_p(), allocate
        self._workspaces: dict[int, Pointer] = {}  # one a stream, as streams may overlap
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _FULL_PRECISION_SUMS)

    def use(self, stream: int) -> None:
        if stream not in self._workspaces:
            self._workspaces[stream] = self._allocate(_WORKSPACE_BYTES)
        self._call("cublasSetStream_v2", self._handle, ctypes.c_void_p(stream))
        workspace = ctypes.c_void_p(self._workspaces[stream].address)
        size = ctypes.c_size_t(_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", self._handle, workspace, size)

    def run(self, gemm: Gemm, stream: int) -> None:
        self.use(stream)
        inputs, sums, compute = _TYPES[gemm.precision]
        number = ctypes.c_int32 if sums == _I32 else ctypes.c_float
        a, b, out = (ctypes.c_void_p(at.address) for at in (gemm.a, gemm.b, gemm.out))
        # cuBLAS is column-major, so it computes the transpose: b's times a's.
        self._call(
            "cublasGemmEx",
            self._handle,
            *(int(gemm.transpose_b), int(gemm.transpose_a)),
            *(gemm.n, gemm.m, gemm.k),
            ctypes.byref(number(1)),
            *(b, inputs, gemm.k if gemm.transpose_b else gemm.n),
            *(a, inputs, gemm.m if gemm.transpose_a else gemm.k),
            ctypes.byref(number(0)),
            *(out, _F16 if gemm.half_out else sums, gemm.n),
            compute,
            -1,  # the default algorithm
        )

    def close(self) -> None:
        self._library.cublasDestroy_v2(self._handle)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            kind = DeviceMemoryError if status == _ALLOCATION_FAILED else DeviceError
            self._library.cublasGetStatusName.restype = ctypes.c_char_p
            raise kind(f"{name} failed with {self._library.cublasGetStatusName(status).decode()}")
