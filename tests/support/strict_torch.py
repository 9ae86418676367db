"""Makes PyTorch on the CPU refuse what a GPU would: arrays and tensors that were never moved."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class _NoArrays(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name != "__array__", "NumPy read a tensor"
        assert not any(isinstance(x, np.ndarray) for x in tree_leaves((args, kwargs))), name
        out = function(*args, **(kwargs or {}))
        assert getattr(out, "dtype", None) != torch.float64, f"Apple's GPUs have no doubles: {name}"
        # A move to a GPU, or back from one, is a copy.
        return out.clone() if name == "cpu" or (name == "to" and out is args[0]) else out


@contextmanager
def as_on_a_gpu():
    with torch.device("meta"), _NoArrays():  # a tensor that names no device is then of no use
        yield
