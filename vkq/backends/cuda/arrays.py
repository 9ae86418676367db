"""A caller's CUDA arrays, seen through DLPack.

DLPack has no way to ask for a stream or for memory, so those come from the array's own library,
which the caller has already imported. Its allocator then keeps the memory safe in stream order.
"""

import ctypes
import math
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from vkq.backends.cuda.launch import Pointer
from vkq.errors import InputError

_ON_CUDA = 2, 13  # DLDeviceType: device memory, managed memory
_NO_SYNCHRONIZATION = -1  # as a stream: the work goes on the owner's
_DTYPES = "float32", "float16", "bfloat16", "int8"
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class View:
    """A caller's array as kernels see it. It is valid while the array lives."""

    at: Pointer
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


def gpu_of(x: Any) -> int | None:
    """The index of the GPU that holds `x`, if it is a CUDA array."""
    try:
        kind, index = x.__dlpack_device__()
    except (AttributeError, ValueError, TypeError, BufferError):
        return None
    return int(index) if kind in _ON_CUDA else None


def view(x: Any) -> View:
    torch = sys.modules.get("torch")  # it shares only tensors that are on its current GPU
    try:
        with torch.cuda.device_of(x) if torch and torch.is_tensor(x) else nullcontext():
            capsule = x.__dlpack__(stream=_NO_SYNCHRONIZATION)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"x cannot be shared through DLPack: {error}") from None
    tensor = _capsule_contents(capsule, b"dltensor").contents
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if tensor.strides:
        strides = tuple(tensor.strides[: tensor.ndim])
    else:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    dtype = f"{_KINDS.get(tensor.kind, 'a type of bits ')}{tensor.bits}"
    return View(Pointer(tensor.data + tensor.byte_offset), dtype, shape, strides)


def check_array(x: View) -> None:
    if x.dtype not in _DTYPES:
        raise InputError(f"a CUDA x must be one of {', '.join(_DTYPES)}, not {x.dtype}")
    dense = (x.shape[-1], 1)[-len(x.shape) :]
    if all(x.shape) and any(
        n > 1 and a != b for n, a, b in zip(x.shape, x.strides, dense, strict=True)
    ):
        raise InputError(
            f"a CUDA x must be contiguous, but its strides are {x.strides}: "
            "use x.contiguous() or cupy.ascontiguousarray(x)"
        )
    if all(x.shape) and x.at.address % 16:
        raise InputError("a CUDA x must start at a multiple of 16 bytes: use x.clone() or x.copy()")


class Library:
    """PyTorch or CuPy, whichever made an array."""

    def __init__(self, x: Any, gpu: int) -> None:
        names = {kind.__module__.partition(".")[0] for kind in type(x).__mro__}
        if not (known := names & {"torch", "cupy"}):
            raise InputError(
                f"a CUDA x must come from PyTorch or CuPy, not be {type(x).__name__}: "
                "torch.from_dlpack or cupy.from_dlpack converts it without a copy"
            )
        self._module, self._gpu = sys.modules[known.pop()], gpu
        self._is_torch = self._module.__name__ == "torch"

    def stream(self) -> int:
        if self._is_torch:
            return int(self._module.cuda.current_stream(self._gpu).cuda_stream)
        return int(self._module.cuda.get_current_stream(self._gpu).ptr)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if self._is_torch:
            kind = getattr(self._module, dtype)
            return self._module.empty(shape, dtype=kind, device=f"cuda:{self._gpu}")
        with self._module.cuda.Gpu(self._gpu):
            return self._module.empty(shape, dtype)
