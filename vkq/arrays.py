"""Lets one piece of arithmetic run on NumPy's arrays and on PyTorch's tensors.

The two agree in most functions, which `library` finds. The rest are here. PyTorch is never
imported: whoever has a tensor has done that.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # a NumPy array, or a PyTorch tensor on any device


def is_numpy(x: Array) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def library(x: Array) -> ModuleType:
    return np if is_numpy(x) else sys.modules["torch"]


def on_gpu(x: Array) -> bool:
    return not is_numpy(x) and x.device.type != "cpu"


def like(x: Array, values: np.ndarray) -> Array:
    """The values, where `x` is. On a CPU the result may share their memory."""
    if is_numpy(x):
        return values
    return library(x).from_numpy(np.require(values, requirements=["C", "W"])).to(x.device)


def to_numpy(x: Array) -> np.ndarray:
    return x if is_numpy(x) else x.detach().cpu().numpy()


def zeros(x: Array, shape: Sequence[int]) -> Array:
    """Float32 zeros, where `x` is."""
    if is_numpy(x):
        return np.zeros(shape, np.float32)
    return x.new_zeros(shape, dtype=library(x).float32)


def cast(x: Array, dtype: type) -> Array:
    return x.astype(dtype) if is_numpy(x) else x.to(getattr(library(x), np.dtype(dtype).name))


def contiguous(x: Array) -> Array:
    return np.ascontiguousarray(x) if is_numpy(x) else x.contiguous()


def take(x: Array, indices: np.ndarray, axis: int) -> Array:
    return x.take(indices, axis) if is_numpy(x) else x.index_select(axis, like(x, indices))


def pad_columns(x: Array, columns: int) -> Array:
    """The matrix, with zeros added on the right up to so many columns."""
    if x.shape[1] >= columns:
        return x
    return library(x).concatenate([x, zeros(x, (len(x), columns - x.shape[1]))], 1)


def times_sigmoid(factor: Array | float, x: Array) -> Array:
    """The factor times the sigmoid of x. The plain formula's gradient overflows far below 0."""
    return factor / (1 + np.exp(-x)) if is_numpy(x) else factor * x.sigmoid()


def constant(x: Array) -> Array:
    """The same values, through which autograd sends no gradient."""
    return x if is_numpy(x) else x.detach()


def straight_through(rounded: Array, exact: Array) -> Array:
    """The rounded values, with the gradient of the exact ones."""
    return rounded if is_numpy(exact) else rounded.detach() + (exact - exact.detach())


def replay(function: Callable[..., Any], *inputs: Array) -> Any:
    """The function's result, which on CUDA comes from a graph and lasts until the next call."""
    if is_numpy(inputs[0]) or not inputs[0].is_cuda:
        return function(*inputs)
    graph, places, result = _captured(function, inputs[0].device, tuple(x.shape for x in inputs))
    for place, x in zip(places, inputs, strict=True):
        place.copy_(x)
    graph.replay()
    return result


@lru_cache(8)  # each holds its memory
def _captured(
    function: Callable[..., Any], device: Any, shapes: tuple[Any, ...]
) -> tuple[Any, list[Array], Any]:
    torch = sys.modules["torch"]
    places, graph = [torch.zeros(shape, device=device) for shape in shapes], torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_side_stream(device)):
        result = function(*places)
    return graph, places, result


@lru_cache
def _side_stream(device: Any) -> Any:
    """One for all graphs, since cuBLAS keeps a workspace for each stream, made at its first use."""
    torch = sys.modules["torch"]
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)
    return stream
