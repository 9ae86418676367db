"""Calibration on a PyTorch device: the reference's forward functions, and autograd."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from vkq.arrays import Array, like
from vkq.errors import InputError
from vkq.graph import reference
from vkq.graph.graph import Block
from vkq.graph.reference import Context, Live
from vkq.quantize.calibrate.device import VARIABLE, Device
from vkq.weights.dense import DenseMatrix
from vkq.weights.float_cache import row_slices
from vkq.weights.projection import Matrix, Projection
from vkq.weights.transform import FLOAT_ACTIVATIONS, InputTransform

_MAX_RESIDENT = 7 << 30


class TorchWeights:
    """Float copies of the matrices that it meets."""

    def __init__(self) -> None:
        self.floats: dict[Projection, Tensor] = {}
        self.experts: dict[Projection, tuple[Tensor, ...]] = {}

    def project(self, x: Tensor, projection: Projection, rows: range | None = None) -> Tensor:
        if projection not in self.floats:
            self.floats[projection] = decoded(projection, x)
        matrix, bias = self.floats[projection], projection.bias
        if rows:
            if projection not in self.experts:  # a slice's gradient would have the whole's size
                self.experts[projection] = torch.split(matrix, len(rows))
            matrix = self.experts[projection][rows.start // len(rows)]
            bias = None if bias is None else bias[rows.start : rows.stop]
        out = (self.prepare(x, projection).to(matrix.dtype) @ matrix.T).float()
        return out if bias is None else out + like(x, bias)

    def prepare(self, x: Tensor, projection: Projection) -> Tensor:
        return projection.prepare(x)


def decoded(projection: Projection, beside: Tensor) -> Tensor:
    floats = beside.new_empty(projection.matrix.shape, dtype=torch.float32)
    spans, parts = zip(*row_slices(projection.matrix), strict=True)
    with ThreadPoolExecutor() as pool:
        for rows, data in zip(spans, pool.map(_as_floats, parts), strict=True):
            is_bfloat = data.dtype == np.uint16
            own = like(beside, data.view(np.int16) if is_bfloat else data)
            floats[rows] = own.view(torch.bfloat16) if is_bfloat else own
    return floats


def _as_floats(matrix: Matrix) -> np.ndarray:
    """Stored floats stay narrow, as the device widens them faster than NumPy."""
    return matrix.data if isinstance(matrix, DenseMatrix) else matrix.to_float()


class TorchDevice(Device):
    out_of_memory = (torch.OutOfMemoryError,)

    def __init__(self, name: str) -> None:
        """The device of this name, or with none the best."""
        best = torch.accelerator.current_accelerator(check_available=True)
        try:
            self._anchor = torch.ones(1, device=name or best or "cpu")
            self._anchor.item()
        except (AssertionError, ImportError, RuntimeError) as error:  # as the builds differ
            raise InputError(
                f"PyTorch cannot use {name or best} ({str(error).splitlines()[0]}): "
                f"set {VARIABLE} to another device, or to numpy"
            ) from None
        self.name = f"PyTorch on {self._anchor.device}"
        self.is_cpu = self._anchor.device.type == "cpu"

    @property
    def fast_type(self) -> torch.dtype:
        """bfloat16 where the device multiplies it in hardware. Emulated, it is far slower."""
        if self.is_cpu:
            native = torch.cpu.get_capabilities().get("avx512_bf16")
        else:
            native = self._anchor.is_cuda and torch.cuda.is_bf16_supported(
                including_emulation=False
            )
        return torch.bfloat16 if native else torch.float32

    def put(self, values: Array) -> Tensor:
        return values if isinstance(values, Tensor) else like(self._anchor, values)

    def has_room(self, size: int) -> bool:
        if self._anchor.is_cuda:  # the rest is for Hessians and weights
            return size <= min(torch.cuda.mem_get_info(self._anchor.device)[1] // 2, _MAX_RESIDENT)
        return self.is_cpu

    def free_unused(self) -> None:
        if not self.is_cpu:
            getattr(torch, self._anchor.device.type).empty_cache()

    def weights(self, projection: Projection, inputs: int) -> Tensor:
        if projection.transform.agrees_with(InputTransform(FLOAT_ACTIVATIONS)):
            return decoded(projection, self._anchor)[:, :inputs]
        return self.put(super().weights(projection, inputs))

    def context(self, length: int, cached: bool = True) -> Context:
        return Context(np.empty(0, np.int32), np.arange(length), TorchWeights(), self.put)

    def differentiate(
        self, block: Block, context: Context, inputs: Live, seed: Callable[[Live], Live]
    ) -> tuple[Live, Live]:
        leaves = {value: x.detach().requires_grad_() for value, x in inputs.items()}
        graph = reference.trace(block, context, leaves)
        live = {value: x.detach() for value, x in graph.items()}
        given = seed(live)
        outputs = [graph[value] for value in given]
        varying = {value: x for value, x in graph.items() if x.requires_grad}
        found = torch.autograd.grad(outputs, list(varying.values()), list(given.values()))
        return live, dict(zip(varying, found, strict=True))

    def on_cpu(self, needs_torch: bool) -> Device:
        return TorchDevice("cpu") if needs_torch else Device()
