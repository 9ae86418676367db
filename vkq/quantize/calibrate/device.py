"""Where calibration computes: on PyTorch's GPU if there is one, or else on NumPy."""

import os
from collections.abc import Callable
from importlib import metadata

import numpy as np

from vkq.arrays import Array
from vkq.errors import InputError
from vkq.extras import install_command
from vkq.graph import reference
from vkq.graph.graph import Block
from vkq.graph.ops import Linear
from vkq.graph.reference import Context, Live
from vkq.quantize.basis import float_weights, out_of_basis
from vkq.weights.float_cache import FloatCache, row_slices
from vkq.weights.projection import Projection

VARIABLE = "VKQ_CALIBRATION_DEVICE"
_OLDEST_TORCH = 2, 11  # as in the `quantize` extra


class Device:
    """NumPy, with the reference's own gradients. `TorchDevice` overrides it for PyTorch."""

    name, is_cpu = "NumPy", True
    out_of_memory: tuple[type[Exception], ...] = ()  # the errors after which the CPU takes over

    def put(self, values: Array) -> Array:
        return values

    def has_room(self, size: int) -> bool:
        """Whether so many bytes of activations may stay here while a layer is fitted."""
        return False

    def free_unused(self) -> None:
        """Gives back memory that is kept for arrays of sizes that will not come soon."""

    def weights(self, projection: Projection, inputs: int) -> Array:
        """The float weights of the untransformed input."""
        return self.put(float_weights(projection, inputs))

    def context(self, length: int, cached: bool = True) -> Context:
        """A context for one block and chunks of this length. `cached` keeps each float matrix."""
        return Context(np.empty(0, np.int32), np.arange(length), FloatCache(cached << 62))

    def differentiate(
        self, block: Block, context: Context, inputs: Live, seed: Callable[[Live], Live]
    ) -> tuple[Live, Live]:
        """The block's values and their gradients. `seed` gives those of its outputs."""
        floats = context.weights
        assert isinstance(floats, FloatCache)

        def transposed(gradient: np.ndarray, projection: Projection, rows: range | None) -> Array:
            own = slice(rows.start, rows.stop) if rows else slice(None)
            if (matrix := floats.cached(projection.matrix)) is not None:
                found = gradient @ matrix[own]
            else:
                parts = row_slices(projection.matrix)
                found = sum(gradient[:, span] @ part.to_float() for span, part in parts)
            found = out_of_basis(found, projection.transform, projection.width)
            return found[:, : widths[projection]]

        widths = {op.projection: op.input_width for op in block.find(Linear)}
        live = reference.trace(block, context, inputs)
        return live, reference.backpropagate(block, live, seed(live), transposed)

    def on_cpu(self, needs_torch: bool) -> "Device":
        return self


def open_device(needs_torch: bool) -> Device:
    asked = os.environ.get(VARIABLE, "").strip()
    if needs_torch and asked == "numpy":
        raise InputError(f"--effort high runs on PyTorch: unset {VARIABLE}, or set it to cpu")
    if asked == "numpy":
        return Device()
    if _torch_version() < _OLDEST_TORCH:
        if needs_torch or asked:
            cause = "--effort high" if needs_torch else f"{VARIABLE}={asked}"
            raise InputError(f"{cause} needs a recent PyTorch: run {install_command('quantize')}")
        return Device()
    from vkq.quantize.calibrate.torch_device import TorchDevice

    device = TorchDevice(asked)
    return device.on_cpu(needs_torch) if device.is_cpu and not asked else device


def _torch_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, metadata.version("torch").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()
