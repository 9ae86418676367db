"""`vkq.matmul`: multiplies by a packed matrix, on any backend."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from vkq.backends import check_choice, is_named, open_backend
from vkq.backends.base import Backend, DeviceInfo
from vkq.backends.cuda import arrays
from vkq.errors import DeviceError, InputError
from vkq.weights.modes import Mode
from vkq.weights.pack import as_numbers
from vkq.weights.packed import WHOLE_ROW, PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform, check_act_bits

if TYPE_CHECKING:
    from vkq.backends.cuda.backend import CudaBackend

_INT32_MAX = 2**31 - 1

# Opening a device costs far more than most matmuls, so each stays open until exit.
_opened: dict[tuple[str, int | str | None, str | None], Backend] = {}
_lock = threading.Lock()


def matmul(
    x: ArrayLike | PackedMatrix,
    w: PackedMatrix,
    *,
    backend: str = "auto",
    device: int | str | None = None,
    profile: str | None = None,
    act_bits: int = 8,
    token_scale: bool = False,
) -> Any:
    """x [M, K] times the transpose of w [N, K], as [M, N]. A vector [K] gives [N].

    Integers (that fit int8, or from `vkq.pack`) give exact int32, or float32 if `w` has scales.
    Floats are rounded to `act_bits` (1 to 8; 16 leaves them as floats) and give float32. They get
    a scale for each block of columns, or with `token_scale` one for each row of x.

    A CUDA array from PyTorch or CuPy stays on its GPU and gives another, on the current stream.
    There float16 gives float16.
    """
    check_choice(backend, device, profile)
    check_act_bits(act_bits)
    if not isinstance(w, PackedMatrix):
        raise InputError(f"w must come from vkq.pack, not be {type(w).__name__}")
    if (gpu := arrays.gpu_of(x)) is not None:
        if backend not in ("auto", "cuda") or profile is not None:
            raise InputError("x is a CUDA array: use the cuda backend, or copy x to the host")
        return _on_gpu(x, w, gpu, device, int(act_bits), bool(token_scale))
    values, grid = _activations(x)
    _check_shape(values.shape, w)
    rows = np.ascontiguousarray(np.atleast_2d(values))
    if grid is not None:
        _refuse_overflow(_largest(rows), w)
    with _borrow(backend, device, profile) as opened:
        if not len(rows):
            exact = grid is not None and w.scales is None
            return np.empty((0, w.shape[0]), np.int32 if exact else np.float32)
        if grid is None:
            transform = InputTransform(int(act_bits), token_scale=bool(token_scale))
            out = opened.project(rows, Projection("matmul", w, transform))
        else:
            out = _multiply(opened, rows, grid, w)
    return out.reshape(*values.shape[:-1], w.shape[0])


def _on_gpu(
    x: Any, w: PackedMatrix, gpu: int, device: int | str | None, act_bits: int, token_scale: bool
) -> Any:
    seen = arrays.view(x)
    _check_shape(seen.shape, w)
    arrays.check_array(seen)
    if seen.dtype == "int8":  # reading its values would mean waiting for the stream
        _refuse_overflow(-INT8.lowest, w)
    with _borrow("cuda", gpu, None) as opened:
        if not is_named(DeviceInfo("cuda", gpu, opened.device, is_gpu=True), device):
            raise InputError(f"x is on GPU {gpu} ({opened.device}), not on device {device!r}")
        return cast("CudaBackend", opened).multiply_array(x, seen, w, act_bits, token_scale)


def _check_shape(shape: tuple[int, ...], w: PackedMatrix) -> None:
    if len(shape) not in (1, 2) or shape[-1] != w.shape[1]:
        raise InputError(
            f"x of shape {shape} does not fit w of shape {w.shape}: "
            f"x must be [M, {w.shape[1]}] or [{w.shape[1]}]"
        )


def _activations(x: ArrayLike | PackedMatrix) -> tuple[np.ndarray, Mode | None]:
    """The input as integers with the grid that they lie on, or as float32 with None."""
    if isinstance(x, PackedMatrix):
        if x.scales is not None:
            raise InputError("a packed x cannot have scales: pack it without them, or pass floats")
        return x.values(), x.modes_used[0] if len(x.modes_used) == 1 else INT8
    array = as_numbers(x, "x")
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            floats = array.astype(np.float32, copy=False)
        _require(array, np.isfinite(floats), "is not finite in float32")
        return floats, None
    if array.dtype != np.int8:
        fits = (array >= INT8.lowest) & (array <= INT8.highest)
        _require(array, fits, "does not fit int8 (-128 to 127): pass floats")
    return array.astype(np.int8, copy=False), INT8


def _require(x: np.ndarray, good: np.ndarray, complaint: str) -> None:
    if not good.all():
        index = np.unravel_index(np.argmin(good), good.shape)
        raise InputError(f"value {x[index]} at {[int(i) for i in index]} of x {complaint}")


def _largest(values: np.ndarray) -> int:
    return max(int(values.max(initial=0)), -int(values.min(initial=0)))


def _refuse_overflow(x_top: int, w: PackedMatrix) -> None:
    if w.scales is not None and w.group != WHOLE_ROW:
        return  # integer sums end with each group
    columns = w.shape[1]
    if columns * x_top * max(mode.highest for mode in w.modes_used) <= _INT32_MAX:
        return  # the usual case, settled without unpacking w
    w_top = _largest(w.values())
    if (bound := columns * x_top * w_top) > _INT32_MAX:
        raise InputError(
            f"the sums could overflow int32: K = {columns} with |x| up to {x_top} and |w| up to "
            f"{w_top} can reach {bound}, above {_INT32_MAX}. Split K, or pass floats"
        )


def _multiply(backend: Backend, x: np.ndarray, grid: Mode, w: PackedMatrix) -> np.ndarray:
    if x.min() >= INT8.lowest and x.max() <= INT8.highest:
        return backend.multiply(x.astype(np.int8, copy=False), grid, w)
    # Only bipolar8 goes beyond int8. Both parts of x = 2 * (x >> 1) + (x & 1) fit.
    high, low = (backend.multiply(part.astype(np.int8), INT8, w) for part in (x >> 1, x & 1))
    wide = np.int64 if w.scales is None else np.float64
    return (2 * high.astype(wide) + low).astype(high.dtype)


@contextmanager
def _borrow(name: str, device: int | str | None, profile: str | None) -> Iterator[Backend]:
    """An open backend, for this thread alone."""
    key = name, device, profile
    with _lock:
        if key not in _opened:
            _opened[key] = open_backend(*key)
        try:
            yield _opened[key]
        except DeviceError:
            if name == "cuda":
                raise  # the caller's graphs may still use the matrices that it holds
            # The device may be lost, so the next call opens it afresh.
            with suppress(DeviceError):
                _opened.pop(key).close()
            raise


@atexit.register
def _close_all() -> None:
    with _lock:
        while _opened:
            _opened.popitem()[1].close()


def _forget_all() -> None:
    """A forked child must neither use nor close its parent's devices."""
    global _lock
    _lock = threading.Lock()
    _opened.clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_forget_all)
