"""What a model file tells the reader about its family's Hugging Face folders."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vkq.checkpoints.safetensors.shards import Shards
from vkq.errors import ModelError


@dataclass(frozen=True)
class Layout:
    # Starts of tensors' names, and what replaces each. The first that matches counts.
    prefixes: Mapping[str, str] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)  # of other parts, applied in order
    skipped_prefixes: tuple[str, ...] = ()
    skipped_endings: tuple[str, ...] = ()
    transposed_endings: tuple[str, ...] = ()  # of matrices stored as [inputs, outputs]
    stop_tokens: tuple[str, ...] = ()  # which end a turn, even where no config says so

    def regularize(self, shards: Shards) -> Shards:
        """The tensors with the names and the axes that the model file asks for."""
        tensors = {}
        for stored, tensor in shards.tensors.items():
            if stored.startswith(self.skipped_prefixes) or stored.endswith(self.skipped_endings):
                continue
            old = next((prefix for prefix in self.prefixes if stored.startswith(prefix)), "")
            name = self.prefixes.get(old, "") + stored.removeprefix(old)
            for part, new in self.renames.items():
                name = name.replace(part, new)
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                name += ".weight"
            if name in tensors:
                raise ModelError(
                    f"tensor {name} is stored under two names: get an undamaged checkpoint"
                )
            tensors[name] = replace(tensor, transposed=name.endswith(self.transposed_endings))
        return replace(shards, tensors=tensors)
