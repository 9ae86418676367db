"""Small pieces of work whose right results NumPy knows. Those here use what all models do."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial

import numpy as np

from vkq.backends.base import PAGE, CacheShape, Runner, Sampling, Step
from vkq.backends.numpy.backend import NumpyBackend
from vkq.backends.numpy.sampler import sample
from vkq.backends.spirv.tasks import spirv_task
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.fallback import DISPATCH_BASE
from vkq.backends.vulkan.op_probes import OP_PROBES
from vkq.backends.vulkan.repack import VulkanRepacker
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.backends.vulkan.tolerance import is_close
from vkq.dispatch.upload import upload_whole
from vkq.dispatch.waves import schedule
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.graph.ops import Rotary
from vkq.weights.converter import Converter
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.dense import DenseMatrix
from vkq.weights.modes import BINARY, QUATERNARY, TERNARY, Mode, bipolar
from vkq.weights.pack import pack
from vkq.weights.projection import Projection
from vkq.weights.transform import FLOAT_ACTIVATIONS, INT8, InputTransform

_PREFILL_ROWS = 40
_MANY_ROWS = 130  # too many for `decode_matrix`
_FAR_POSITION = 1100  # attention is split there
_WIDTH, _VOCABULARY = 128, 700

Probe = tuple[str, Callable[[], bool]]


def probes(backend: VulkanBackend) -> Generator[Probe, None, None]:
    """Yields the self-test's probes. Each must be called before the next is asked for."""
    if "subgroups" in backend.capabilities.features:
        yield "subgroup size", partial(_subgroups, backend)
    for rows in 1, 16, _MANY_ROWS:
        yield f"scaled matmul, M = {rows}", partial(_scaled_matmul, backend, rows)
    yield "matmul in small groups", partial(_small_groups, backend)
    yield "matmul of floats", partial(_uniform_matmul, backend, TERNARY, 1, FLOAT_ACTIVATIONS)
    if backend.capabilities.subgroup > 64:  # too wide to fuse the scaled matmul's short rows
        yield "matmul of long rows", partial(_uniform_matmul, backend, bipolar(4), 1)
    if 0 < (planes := backend.capabilities.family.popcount_planes) < 8:
        # Popcount and dot products share the widths, and the other matmuls here have 4 planes.
        mode = TERNARY if planes < 4 else bipolar(8)
        for rows in 1, 4, _PREFILL_ROWS:
            yield f"{mode.name} matmul, M = {rows}", partial(_uniform_matmul, backend, mode, rows)
    for rows in 4, 16, _MANY_ROWS:
        yield f"exact matmul, M = {rows}", partial(_exact_matmul, backend, rows)
    if backend.capabilities.dispatch_base:
        yield DISPATCH_BASE, partial(_split_matmul, backend)
    yield "repacking", partial(_repacking, backend)

    # Attention uses subgroups only if one can hold a head, at eight elements a thread.
    graph = _model(head_size=32 if backend.capabilities.subgroup == 4 else 64)
    shape = CacheShape(1, _FAR_POSITION + 2, 1)
    with closing(backend.load(graph, shape)) as runner:
        step = partial(_step, runner, NumpyBackend().load(graph, shape), shape)
        yield "embedding and prefill", partial(step, 0, _PREFILL_ROWS)
        yield "decode", partial(step, _PREFILL_ROWS, 1)
        yield "sampling", partial(_sampling, runner)
        yield "a small batch", partial(step, _PREFILL_ROWS + 1, 12)
        yield "decode far into the context", partial(step, _FAR_POSITION, 1)
    for name, probe in OP_PROBES.items():
        yield name, partial(probe, backend)


def _subgroups(backend: VulkanBackend) -> bool:
    """Whether subgroups are full, of the promised size, and numbered as kernels expect."""
    caps = backend.capabilities
    for size in filter(None, (caps.subgroup, caps.widest_subgroup)):
        threads = min(2 * size, caps.threads)
        with backend.workspace() as space:
            bindings = {"source": space.heap.upload([np.ones(threads, np.uint32)])}
            bindings["result"] = space.heap.zeros(16 * threads)
            constants = {"THREADS": threads, "SUBGROUP": size}
            space.record([[spirv_task("subgroup_size", constants, bindings, (1, 1, 1))]]).run()
            got = space.heap.read(bindings["result"]).view(np.uint32).reshape(threads, 4)
        wanted = [[thread, size, thread ^ size // 2, threads // size] for thread in range(threads)]
        if sorted(got.tolist()) != wanted:
            return False
    return True


def _mixed_values() -> np.ndarray:
    """Weights with blocks for each of the four pipelines, and a last tile that is not full."""
    random, modes = np.random.default_rng(0), [BINARY, TERNARY, QUATERNARY, bipolar(4)]
    blocks = [
        [random.integers(mode.levels, size=(32, 128)) * mode.step - mode.zero for mode in row]
        for row in (modes[:3], modes[1:], modes[::-1][:3])
    ]
    return np.block(blocks)[:90]


def _scaled_matmul(backend: VulkanBackend, rows: int) -> bool:
    random, values = np.random.default_rng(1), _mixed_values()
    scales = random.uniform(0.5, 1, (len(values), 3)).astype(np.float16)
    smoothing = random.uniform(0.5, 2, values.shape[1:]).astype(np.float32)
    transform = InputTransform(rotate=True, smoothing=smoothing)
    projection = Projection("probe", pack(values, scales=scales), transform)
    x = random.normal(size=(rows, values.shape[1])).astype(np.float32)
    return is_close(backend.project(x, projection), NumpyBackend().project(x, projection))


def _uniform_matmul(backend: VulkanBackend, mode: Mode, rows: int, act_bits: int = 8) -> bool:
    """Its input is long enough for a fused kernel's workgroup to hold a subgroup of 128."""
    random = np.random.default_rng(7)
    values = random.integers(mode.levels, size=(40, 16 * _WIDTH)) * mode.step - mode.zero
    transform = InputTransform(act_bits, rotate=True)
    projection = Projection("probe", pack(values, mode.name, scales=0.5), transform)
    x = random.normal(size=(rows, values.shape[1])).astype(np.float32)
    return is_close(backend.project(x, projection), NumpyBackend().project(x, projection))


def _small_groups(backend: VulkanBackend) -> bool:
    """Probes the kernel that GGUF's types prefill on: with matrix units, the f16 one."""
    random = np.random.default_rng(5)
    values = 2 * random.integers(-8, 8, (90, 256)) + 1
    scales = random.uniform(0.5, 1, (len(values), 8)).astype(np.float16)
    projection = Projection("probe", pack(values, bipolar(4).name, scales=scales), InputTransform())
    x = random.normal(size=(_MANY_ROWS, values.shape[1])).astype(np.float32)
    return is_close(backend.project(x, projection), NumpyBackend().project(x, projection))


def _repacking(backend: VulkanBackend) -> bool:
    """Probes the kernel that loads files, on codes that are stored as bytes."""
    codes = np.random.default_rng(6).integers(0, 8, (64, _WIDTH), np.uint8)
    converter = Converter(_WIDTH, bipolar(3), _WIDTH, lambda a, b: codes[a:b], lambda a, b: {})
    raw = converter.raw("probe", 8 * np.arange(_WIDTH), _WIDTH, codes, order=np.arange(len(codes)))
    projection = Projection(
        "probe", DeferredMatrix((len(codes), _WIDTH), lambda: converter, lambda: raw)
    )
    with backend.workspace() as space, closing(VulkanRepacker(backend.workspace())) as repacker:
        (shard,) = upload_whole([projection], space.heap, False, repacker).shards
        got = space.heap.read(shard.at).view(np.uint32)
    return np.array_equal(got, converter(0, len(codes)).words)


def _exact_matmul(backend: VulkanBackend, rows: int) -> bool:
    values = _mixed_values()
    x = np.random.default_rng(2).integers(-128, 128, (rows, values.shape[1]))
    return np.array_equal(backend.multiply(x.astype(np.int8), INT8, pack(values)), x @ values.T)


def _split_matmul(backend: VulkanBackend) -> bool:
    """Probes split dispatches.

    The kernels are those of the probe before, so only the splitting can be at fault.
    """
    values = _mixed_values()
    x = np.random.default_rng(3).integers(-128, 128, (_MANY_ROWS, values.shape[1]))
    projection = Projection("probe", pack(values), InputTransform())
    with backend.workspace() as space:
        matmul = VulkanMatmul(space, projection, x.shape[1], len(x), INT8)
        matmul.write(x)
        matmul.poison()
        space.record(schedule(matmul.tasks(backend.choose))).run_by_workgroup()
        return np.array_equal(matmul.read(len(x)).view(np.int32), x @ values.T)


def _model(head_size: int) -> Graph:
    """Half a layer that rounds only its first input, so that no small difference grows."""
    random = np.random.default_rng(4)

    def dense(rows: int) -> Projection:
        data = random.normal(0, 1.3 * _WIDTH**-0.5, (rows, _WIDTH)).astype(np.float16)
        return Projection("probe", DenseMatrix(data))

    def packed(rows: int, scale: float, transform: InputTransform) -> Projection:
        values = 2 * random.integers(-4, 4, (rows, _WIDTH)) + 1
        return Projection("probe", pack(values, scales=scale), transform)

    table = packed(_VOCABULARY, 0.05, InputTransform(FLOAT_ACTIVATIONS, rotate=True))
    q, k, v = (packed(rows, 0.025, InputTransform()) for rows in (_WIDTH, 64, 64))
    gain = random.uniform(0.5, 1.5, _WIDTH).astype(np.float32)
    rotary, g = Rotary(10000.0 ** -np.linspace(0, 1, head_size // 2)), Builder()
    x = g.embed(table, _WIDTH)
    for _ in g.layers(1):
        h = x.norm(gain, 1e-5)
        queries, keys = (h.matmul(one).rope(rotary, head_size) for one in (q, k))
        h = queries.attend(keys, h.matmul(v), head_size).norm(gain, 1e-5)
        x = h.matmul(dense(_WIDTH)).activate("silu") * h.matmul(dense(_WIDTH))
    return g.graph(x.norm(gain, 1e-5).matmul(table), _FAR_POSITION + 2)


def _step(runner: Runner, reference: Runner, shape: CacheShape, first: int, rows: int) -> bool:
    positions = np.arange(first, first + rows, dtype=np.int32)
    # One page stands for all, so a far position has keys to attend to.
    table = np.zeros((1, shape.pages_per_sequence), np.int32)
    assert first % PAGE + rows <= PAGE
    step = Step(positions * 17 % _VOCABULARY, 0 * positions, positions, table)
    logits = []
    for one in runner, reference:
        one.forward(step)
        logits.append(np.vstack([one.logits([row]) for row in range(rows - 1, -1, -7)]))
    return is_close(*logits)


def _sampling(runner: Runner) -> bool:
    """Probes the sampler on the device's own logits, after the decode step."""
    (logits,), history = runner.logits([0]), np.arange(_PREFILL_ROWS + 1) * 17 % _VOCABULARY
    settings = [Sampling(), Sampling(3.0, top_p=0.9, seed=1), Sampling(3.0, min_p=0.01, seed=2)]
    settings.append(Sampling(3.0, top_k=40, top_p=0.95, repeat_penalty=1.5, seed=3))
    return all(
        list(runner.generate([0], [one], 1)) == [[sample(logits, history, one)]] for one in settings
    )
