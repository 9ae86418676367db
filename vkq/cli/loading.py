"""Loads a model for a command, and tells the user what they got."""

from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING, Any

from vkq.backends.spirv.capabilities import Capabilities
from vkq.cli.terminal import format_modes, note, progress_bar
from vkq.dispatch.progress import following_loads

if TYPE_CHECKING:
    from vkq.api.loader import Loader
    from vkq.engine import Engine

_SLOW_SECONDS = 2  # a quicker load needs no bar
_FEW_BITS = 4


def open_loader(model: str, **options: Any) -> "AbstractContextManager[Loader]":
    """The quick half of loading. The keywords are the fields of `Options`."""
    from vkq.api.loader import Loader
    from vkq.api.options import Options

    return closing(Loader(model, Options(**options)))


def start(loader: "Loader") -> "Engine":
    """The slow half: quantize, and load onto the device, each behind a progress bar."""
    with (
        progress_bar("Quantizing") as report,
        progress_bar("Loading", after=_SLOW_SECONDS) as loading,
        following_loads(loading),
    ):
        engine = loader.start(report)
    note(f"Backend: {loader.backend.name} on {loader.backend.device}")
    note(f"Weights: {loader.bits_per_weight:.2f} bits each ({format_modes(loader.modes)})")
    if loader.options.context is None and loader.context < loader.max_context:
        note(f"Context: {loader.context} tokens (--context takes up to {loader.max_context})")
    asked = loader.options.bits or (loader.options.mode and loader.bits_per_weight)
    if asked and asked < _FEW_BITS:
        note("Rounding to under 4 bits ruins most models: `vkq quantize` loses less")
    capabilities = getattr(loader.backend, "capabilities", None)
    if isinstance(capabilities, Capabilities) and not capabilities.is_gpu:
        note("This driver runs on the CPU, and may compile kernels for minutes before it answers")
    if loader.options.act_bits not in (None, 16) and loader.bits_per_weight >= 16:
        note("--act-bits changes nothing in float layers: add --bits or --mode")
    return engine
