"""Every step's tasks as text, planned for an H100 on devices that only take notes.

A runner is driven through the plugin protocol, so the text shows what a real GPU would be given.
As a script, this pins the digests, and writes each case to the folder that it is given.
"""

import hashlib
import json
import sys
import threading
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from environment import DATA
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.backends.cuda.backend import CudaBackend
from vkq.backends.cuda.blas import Gemm
from vkq.backends.cuda.launch import Pointer
from vkq.backends.spirv.capabilities import TIER_FEATURES, Capabilities
from vkq.backends.spirv.limits import specialization
from vkq.backends.spirv.overlap import default_overlap
from vkq.backends.spirv.profiles import PROFILES, held_to
from vkq.backends.spirv.tasks import push_bytes, slots_of
from vkq.backends.spirv.tiles import default_config
from vkq.backends.vulkan.device import VulkanDevice
from vkq.checkpoints import Checkpoint
from vkq.checkpoints.config import Config
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.tasks import Buffer
from vkq.graph.passes.parallel_layers import side_by_side
from vkq.models import build_graph
from vkq.tools.random_weights import Recipe, random_matrix
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

H100 = Capabilities(
    features=frozenset().union(*TIER_FEATURES.values()),
    threads=1024,
    shared_bytes=48 << 10,
    binding_bytes=2**32 - 1,
    alignment=16,
    subgroup=32,
    int8_unit=(16, 16, 32),
    half_unit=(16, 16, 16),
    units=132,
)
CONTEXT, SEQUENCES = 2048, 64
DIGESTS = DATA / "task-digests.json"


def _config(model_type, hidden, inner, heads, kv_heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": 8192}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    fixed = {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    return {"model_type": model_type, **sizes, **fixed, **more}


FAMILIES = {
    "llama-8b": _config("llama", 4096, 14336, 32, 8),
    "llama-135m": _config("llama", 576, 1536, 9, 3, tie_word_embeddings=True),
    "mistral": _config("mistral", 1024, 2816, 8, 2, sliding_window=512),
    "qwen2": _config("qwen2", 896, 2432, 14, 2),
    "qwen3": _config("qwen3", 1024, 3072, 16, 8, tie_word_embeddings=True),
    "bitnet": _config("bitnet", 1280, 3456, 10, 5),
    "gpt2": _config("gpt2", 768, 3072, 12, 12),
}
# A recipe's name, its group, and the input transform. "split" gives v and up another format.
FORMATS = {
    "fp16": None,
    "binary": ("binary", None, {"rotate": True}),
    "ternary": ("ternary", None, {"token_scale": True}),
    "q4": ("bipolar4", 32, {}),
    "mixed": ("mixed", None, {"rotate": True, "act_bits": 4}),
    "sq": ("sq:0.75", None, {}),
    "split": ("quaternary", 16, {"act_bits": 16}),
}
VARIANTS = "kv8", "pairs", "serial"


def cases():
    """Names of the form family/format/device, some with /variant."""
    for family in FAMILIES:
        large = family == "llama-8b"
        for form in ("binary", "q4") if large else FORMATS:
            devices = ["vulkan", "cuda", *(PROFILES if large or form == "binary" else ())]
            yield from (f"{family}/{form}/{device}" for device in devices)
        for variant in VARIANTS:
            yield from (f"{family}/binary/{device}/{variant}" for device in ("vulkan", "cuda"))
    for form in FORMATS.keys() - {"binary"}:
        yield from (f"llama-135m/{form}/{profile}" for profile in PROFILES)


@cache
def _matrix(rows, columns, mode, group):
    if mode is None:
        return DenseMatrix(np.zeros((rows, columns), np.float16))
    return random_matrix(np.random.default_rng(0), rows, columns, Recipe.named(mode, group))


class _MadeUp(Checkpoint):
    """A checkpoint that has whatever tensor the model asks for."""

    def __init__(self, family, form):
        super().__init__(Config(FAMILIES[family], family), None, None)
        self._form = form

    def has(self, name):
        return name != "lm_head.weight"

    def vector(self, name, size):
        return np.ones(size, np.float32)

    def table(self, name, rows, columns):
        return np.ones((rows, columns), np.float32)

    def projection(self, name, rows, columns, *, bias=False):
        form = self._form
        if form == "split" and name.endswith(("v_proj", "up_proj")):
            form = "q4"
        mode, group, transform = FORMATS[form] or (None, None, {"act_bits": 16})
        matrix = replace(_matrix(rows, columns, mode, group))
        offsets = self.vector(name, rows) if bias else None
        return Projection(f"{name}.weight", matrix, InputTransform(**transform), offsets)

    def require_all_used(self, *_, **__):
        pass


class _Notes:
    """The lines of the dump. Buffers are numbered as each step first uses them."""

    def __init__(self):
        self.lines, self._numbers = [], {}

    def begin(self, title):
        self.lines.append(title)
        self._numbers = {}

    def number(self, buffer):
        return self._numbers.setdefault(buffer, len(self._numbers))


class _Gpu:
    """A CUDA device whose addresses hold the number of an allocation in their upper bits."""

    index, name, identity, stream = 0, "H100", "notes", 1
    architecture, processors, shared_bytes, cache_bytes = 90, 132, 227 << 10, 50 << 20

    def __init__(self, notes):
        self._notes, self._sizes = notes, [0]

    def __getattr__(self, name):
        return lambda *_: None

    def free_bytes(self):
        return 80 << 30

    def allocate(self, size):
        self._sizes.append(size)
        return Pointer(len(self._sizes) - 1 << 40)

    def allocate_on_host(self, size):
        return self.allocate(size), np.zeros(size, np.uint8)

    def upload(self, array):
        return self.allocate(array.nbytes)

    def read(self, at, size):
        return np.zeros(size, np.uint8)

    def record(self, works, after):
        for work, edges in zip(works, after, strict=True):
            if isinstance(work, Gemm):
                facts = "cublas", self._text(tuple(vars(work).values()))
            else:
                facts = work.kernel.name, *work.kernel.defines, work.blocks, work.threads
                facts += work.shared_bytes, work.early, self._text(tuple(work.arguments))
            self._notes.lines.append(" ".join(map(str, (edges, *facts))))

    def _text(self, argument):
        if isinstance(argument, tuple):
            return f"({', '.join(map(self._text, argument))})"
        if not isinstance(argument, Pointer):
            return str(argument or 0)
        allocation, offset = divmod(argument.address, 1 << 40)
        return f"b{self._notes.number(allocation)}[{self._sizes[allocation]}]+{offset}"


class _Workspace:
    """A Vulkan workspace that is its own heap, and each of its programs."""

    closed = False

    def __init__(self, notes, caps):
        self._notes, self._caps = notes, caps
        self.device = SimpleNamespace(lock=threading.RLock(), capabilities=caps)
        self.heap = self

    def __getattr__(self, name):
        return lambda *_, **__: True

    def allocate(self, size):
        return Buffer(size, "placed").whole()

    zeros = allocate

    def upload(self, arrays):
        return self.allocate(sum(array.nbytes for array in arrays))

    def mapped(self, size):
        return self.allocate(size), np.zeros(size, np.uint8)

    def read(self, at):
        return np.zeros(at.size, np.uint8)

    def record_best(self, plan):
        waves = plan(self._caps)
        offsets, _ = plan_scratch(waves, self._caps.alignment)
        for index, wave in enumerate(waves):
            for task in wave:
                ranges = [
                    f"b{self._notes.number(at.buffer)}@{offsets.get(at.buffer)}"
                    f"+{at.offset}:{at.size}{'w' * (at in task.writes)}"
                    for at in slots_of(task)
                ]
                # Constants go by their ids and push constants by their bytes, as to a driver.
                constants = [f"{i}={value + 0}" for i, value in specialization(task, self._caps)]
                facts = task.kernel, *sorted(constants), task.grid, push_bytes(task).hex()
                cost = tuple(vars(task.cost).values())
                self._notes.lines.append(" ".join(map(str, (index, *facts, *ranges, cost))))
        return self


def _runner(case, notes):
    family, form, device, variant = [*case.split("/"), None][:4]
    graph = build_graph(_MadeUp(family, form))
    if variant == "pairs":
        graph = side_by_side(graph, range(2))
    # So many pages that a phone's bindings split the 8B's cache.
    shape = CacheShape(SEQUENCES, CONTEXT, 1024, 8 if variant == "kv8" else 16)
    order = "serial" if variant == "serial" else "overlap"
    if device == "cuda":
        return CudaBackend(_Gpu(notes)).load(graph, shape, order)
    caps = H100 if device == "vulkan" else held_to(H100, device)
    overlap = replace(default_overlap(caps), serial=order == "serial")
    return DeviceRunner(
        VulkanDevice(_Workspace(notes, caps), shape, default_config), graph, overlap
    )


def dump(case):
    """The case's lines: a title for each call, then the tasks of any step that it recorded."""
    notes, table = _Notes(), np.zeros((SEQUENCES, CONTEXT // 64), np.int32)

    def forward(sequences, positions):
        sequences, positions = np.broadcast_arrays(sequences, positions)
        runner.forward(Step(0 * positions, sequences, positions, table))

    with closing(_runner(case, notes)) as runner:
        notes.begin(f"at most {runner.max_rows} rows, and {runner.max_sampled} sampled")
        for rows in 3, 16, 30, 100, 200, 512, 1024:
            notes.begin(f"a prompt of {rows}")
            forward(0, np.arange(min(rows, runner.max_rows)))
        for rows in 1, 2, 4, 8, 16, 32, 64:
            for position in 5, 1500:
                notes.begin(f"{rows} sequences at {position}")
                forward(np.arange(rows), position)
                notes.begin("their logits")
                runner.logits(range(rows))
                notes.begin("their next tokens")
                list(runner.generate(range(rows), [Sampling()] * rows, 2))
    return notes.lines


def digest(lines):
    text = "\n".join(lines)
    return f"{len(lines)} lines, {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def pin(folder):
    folder.mkdir(parents=True, exist_ok=True)
    digests = {}
    for case in sorted(cases()):
        lines = dump(case)
        (folder / case.replace("/", "_")).write_text("\n".join(lines) + "\n")
        digests[case] = digest(lines)
    DIGESTS.write_text(json.dumps(digests, indent=0) + "\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
