"""How a model file declares itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from vkq.checkpoints import Architecture, Layout
from vkq.checkpoints.config import Config
from vkq.graph.graph import Drafter, Graph
from vkq.models.layers import Weights

Build = Callable[[Config, Weights], Graph]
BuildMtp = Callable[[Config, Weights, Graph], Drafter | None]  # None if the files have no such head


@dataclass(frozen=True)
class Family:
    builds: Mapping[str, Build]  # by the model_type of config.json
    gguf: tuple[Architecture, ...] = ()
    safetensors: Layout = field(default_factory=Layout)
    mtp: Mapping[str, BuildMtp] = field(default_factory=dict)  # by model_type
