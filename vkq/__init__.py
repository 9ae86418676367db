"""Run low-bit language models on any Vulkan GPU. docs/reference/python.md describes these names."""

from typing import TYPE_CHECKING

from vkq.errors import Error

if TYPE_CHECKING:
    from vkq.api.matmul import matmul
    from vkq.api.model import Model, load
    from vkq.text.reply import Reply
    from vkq.weights.pack import pack

    __version__: str

__all__ = ["Error", "Model", "Reply", "load", "matmul", "pack"]

# Imported at first use, so that `import vkq` and `vkq --help` do not wait for NumPy.
_HOMES = {
    "Model": "vkq.api.model",
    "Reply": "vkq.text.reply",
    "load": "vkq.api.model",
    "matmul": "vkq.api.matmul",
    "pack": "vkq.weights.pack",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__version__":
        return import_module("importlib.metadata").version("vkq")
    if name not in _HOMES:
        raise AttributeError(f"module 'vkq' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
