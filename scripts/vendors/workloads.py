"""Plans real models' steps for a device, with no weights, and lists the pipelines that they use."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.limits import specialization
from vkq.backends.spirv.lowering import SpirvLowering
from vkq.backends.spirv.tiles import default_config
from vkq.checkpoints import Checkpoint
from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.checkpoints.gguf.tensor_types import TYPES
from vkq.checkpoints.gguf.tensors import Tensor
from vkq.dispatch import upload
from vkq.dispatch.model import DeviceModel
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.steps import StepRows
from vkq.dispatch.tasks import Task, scratch
from vkq.graph.graph import Graph
from vkq.graph.state import CacheShape
from vkq.models import build_graph
from vkq.tools.random_weights import Recipe, head_recipe, random_matrix
from vkq.weights.packed import BLOCK_ROWS, ceil_div
from vkq.weights.projection import Matrix, Projection
from vkq.weights.transform import InputTransform

_CONTEXT = 4096
_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_GGUF_TYPES = {kind.name: kind for kind in TYPES.values()}


def _config(model_type: str, sizes: tuple[int, ...], **more: object) -> dict[str, object]:
    named = dict(zip(_SIZES, sizes, strict=True)) | {"max_position_embeddings": _CONTEXT}
    return {"model_type": model_type, "num_hidden_layers": 1, **named, **more}


MODELS = {
    "llama-8b": _config("llama", (4096, 14336, 32, 8), vocab_size=128256),
    "smollm2-135m": _config("llama", (576, 1536, 9, 3), vocab_size=49152),
    "qwen3.5-35b-a3b": _config(
        "qwen3_5_moe_text",
        (2048, 512, 16, 2),
        vocab_size=248320,
        head_dim=256,
        num_experts=256,
        num_experts_per_tok=8,
        num_hidden_layers=2,
        full_attention_interval=2,
    ),
}
PIPELINES = "binary", "ternary", "quaternary", "bipolar4"  # the four
FORMATS = *PIPELINES, "mixed", "Q4_K"
CASES = [("llama-8b", form) for form in FORMATS]
CASES += [("smollm2-135m", "ternary"), ("qwen3.5-35b-a3b", "Q4_K")]
STEPS = {
    "decode": ("decode", StepRows(1, 200, 1, 1)),
    "long decode": ("decode", StepRows(1, 3000, 1, 1)),
    "long drafts": ("body", StepRows(4, 3000, 1, 1)),
    "batch of 8": ("decode", StepRows(8, 200, 8, 8)),
    "prefill": ("body", StepRows(512, 512, 1, 1)),
}


@dataclass(frozen=True)
class Use:
    model: str
    form: str
    step: str
    task: Task

    @property
    def is_matmul(self) -> bool:
        return self.task.kernel.startswith(("decode", "prefill"))

    @property
    def is_head(self) -> bool:
        return (
            self.is_matmul and self.task.arguments["out_stride"] == MODELS[self.model]["vocab_size"]
        )

    @property
    def is_narrow_decode(self) -> bool:
        is_narrow = self.form in ("binary", "ternary")
        return self.is_matmul and self.step.endswith("decode") and is_narrow

    @property
    def is_sampled(self) -> bool:
        """Whether it stands for the rest: the 8B's gate and up matmul, a head, or attention."""
        if self.is_matmul and not self.is_head:
            return self.task.label.endswith(" 28672x4096")
        return self.model == "llama-8b" and self.task.kernel.startswith(("attention", "decode"))

    def __str__(self) -> str:
        return f"{self.model} {self.form}, {self.step}: {self.task.label}{' (head)' * self.is_head}"


def uses(caps: Capabilities) -> Iterator[Use]:
    """One use of each pipeline. The 8B's attention output is left out, as it is like the rest."""
    seen = set()
    for model, form in CASES:
        for step, tasks in planned(model, form, caps).items():
            for task in tasks:
                key = task.kernel, specialization(task, caps)
                if key not in seen and not task.label.endswith(" 4096x4096"):
                    seen.add(key)
                    yield Use(model, form, step, task)


def planned(model: str, form: str, caps: Capabilities) -> dict[str, list[Task]]:
    """The tasks of each step."""
    lowering = SpirvLowering(NOWHERE, CacheShape(8, _CONTEXT, 64), caps, default_config)
    with without_uploads():
        loaded = DeviceModel(_graph(model, form), lowering)
    keys = {name: lowering.step_key(*step, OverlapConfig()) for name, step in STEPS.items()}
    return {
        name: [task for wave in loaded.waves(key, scratch(4096), lowering) for task in wave]
        for name, key in keys.items()
    }


NOWHERE = SimpleNamespace(
    allocate=scratch,
    zeros=scratch,
    write=len,
    upload=lambda arrays: scratch(sum(array.nbytes for array in arrays)),
)


def without_uploads() -> mock._patch:
    def shard(_: object, start: int, stop: int, *__: object) -> upload.Shard:
        return upload.Shard(scratch(4), {"rows": stop - start, "first_row": start})

    return mock.patch.object(upload, "_upload_shard", shard)


def projection(name: str, rows: int, columns: int, form: str) -> Projection:
    """As GGUF has it, or as `vkq quantize` makes it: rotated, and smoothed but for the head."""
    if form in _GGUF_TYPES:
        return Projection(name, _gguf_matrix(rows, columns, form), InputTransform())
    recipe = head_recipe(8) if form == "head" else Recipe.named(form)
    tile = random_matrix(np.random.default_rng(0), 8 * BLOCK_ROWS, columns, recipe)
    matrix = replace(
        tile,
        shape=(rows, tile.shape[1]),
        modes=np.resize(tile.modes, (ceil_div(rows, BLOCK_ROWS), tile.modes.shape[1])),
        scales=np.broadcast_to(tile.scales[0], (rows, tile.scales.shape[1])),
    )
    smoothing = None if form == "head" else np.ones(columns, np.float32)
    return Projection(name, matrix, InputTransform(rotate=True, smoothing=smoothing))


def _gguf_matrix(rows: int, columns: int, name: str) -> Matrix:
    kind = _GGUF_TYPES[name]
    untouched = np.zeros(kind.size((rows, columns)), np.uint8)  # so it takes no memory
    return read_matrix(Tensor(name, kind, (rows, columns), untouched))


class _Weightless(Checkpoint):
    """Has each tensor that a model asks for. Only its format is real."""

    def __init__(self, model: str, form: str) -> None:
        super().__init__(Config(MODELS[model], model), None, lambda: SimpleNamespace(names=()))
        self._form = form

    def has(self, name: str) -> bool:
        merged = "gate_up_proj", "qkv_and_z", "b_and_a", ".query.", ".output_gate."
        return name.endswith(".weight") and not any(part in name for part in merged)

    def vector(self, name: str, size: int) -> np.ndarray:
        return np.ones(size, np.float32)

    def filters(self, name: str, channels: int, taps: int) -> np.ndarray:
        return np.ones((taps, channels), np.float32)

    def table(self, name: str, rows: int, columns: int) -> np.ndarray:
        return np.ones((rows, columns), np.float32)

    def projection(self, name: str, rows: int, columns: int, *, bias: bool = False) -> Projection:
        head = "Q6_K" if self._form in _GGUF_TYPES else "head"
        form = head if name.endswith(("lm_head", "embed_tokens")) else self._form
        return projection(f"{name}.weight", rows, columns, form)

    def require_all_used(self, *_: object, **__: object) -> None:
        pass


@cache
def _graph(model: str, form: str) -> Graph:
    return build_graph(_Weightless(model, form))
