"""How a model file declares itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from vkq.checkpoints import Architecture, Layout
from vkq.checkpoints.config import Config
from vkq.graph.graph import Graph
from vkq.models.layers import Weights

Build = Callable[[Config, Weights], Graph]


@dataclass(frozen=True)
class Family:
    builds: Mapping[str, Build]  # by the model_type of config.json
    gguf: tuple[Architecture, ...] = ()
    safetensors: Layout = field(default_factory=Layout)
