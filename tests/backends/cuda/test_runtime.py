"""Finding a GPU, compiling for it, and cuBLAS."""

import ctypes
import subprocess
import sys
from contextlib import closing, nullcontext
from math import inf

import numpy as np
import pytest
from cuda.bindings import driver as cu

import op_cases
from emulator import EmulatedDevice
from environment import ON_GPU
from every_format import CONTEXT, FORMATS, gated_model, irregular_model, projection
from gguf_blocks import encode
from gguf_files import tensors_of, write_gguf
from matrices import relative_error
from vkq.backends import cuda, open_backend
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.backends.cuda import compiler, driver
from vkq.backends.cuda.backend import CudaBackend
from vkq.backends.cuda.blas import Gemm
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.launch import SOURCES, Kernel, Launch, Pointer
from vkq.backends.cuda.one_token import one_token_tiles
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.dispatch.offload import offloaded
from vkq.dispatch.speculation import Speculation
from vkq.errors import DeviceError, DeviceMemoryError
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="cuBLAS and the driver need a GPU")
MERGE = Kernel.of("merge", THREADS=32)


class KernelLister(EmulatedDevice):
    """Runs nothing."""

    def __init__(self):
        super().__init__(processors=100)
        self.kernels = []

    def prepare(self, kernels):
        pass

    def run(self, work, stream=None):
        if isinstance(work, Launch):
            self.kernels.append(work.kernel)


@pytest.fixture(scope="module")
def model_kernels():
    """Each kernel of a model, once as it first and once as it last turns up."""
    backend, rng = CudaBackend(KernelLister()), np.random.default_rng(0)
    positions, table = np.arange(300, dtype=np.int32), np.arange(6, dtype=np.int32)[None]
    for graph, bits in (gated_model(), 16), (irregular_model(), 8):
        runner = backend.load(graph, CacheShape(1, CONTEXT, 6, bits))
        runner.forward(Step(positions, positions * 0, positions, table))
        list(runner.generate([299], [Sampling()], 2))
    list(runner.generate([299], [Sampling()], 1, lambda: [None], lambda scores: None))
    draft = Step(positions[:4], positions[:4] * 0, positions[:4], table)
    list(runner.speculate(Speculation(draft, 0, Sampling(), end=9)))
    for name in (
        "soft_caps",
        "norms_of_rows",
        "ropes",
        "attention",
        "hadamard_transforms",
        "experts",
        "matmuls_of_one_input",
        "rotated_matmuls",
        "delta_rule",
    ):
        runner = backend.load(op_cases.graph_of(name), CacheShape(1, op_cases.CONTEXT, 2))
        runner.forward(Step(positions[:9], positions[:9] * 0, positions[:9], table[:, :2]))
    runner.forward(Step(positions[:1], positions[:1], positions[:1], table[:, :2]))  # fused
    runner.forward(Step(positions[:40], positions[:40] * 0, positions[:40], table[:, :2]))
    backend.project(np.ones((1, 64), np.float32), projection(rng, 32, 64, "float16"))
    runner = backend.load(op_cases.low_bit_experts(mode="ternary"), CacheShape(1, 64, 1))
    for rows in 1, 40:
        runner.forward(Step(positions[:rows], positions[:rows] * 0, positions[:rows], table[:, :1]))
        backend.project(np.ones((rows, 384), np.float32), FORMATS["SQ"](rng, 32))
    runner = backend.load(offloaded(op_cases.graph_of("experts"), inf, inf), CacheShape(1, 64, 1))
    runner.forward(Step(positions[:9], positions[:9] * 0, positions[:9], table[:, :1]))
    kernels = backend.gpu.kernels
    return {
        one for order in (kernels, kernels[::-1]) for one in {k.name: k for k in order}.values()
    }


@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_every_kernel_of_a_model_compiles(model_kernels, architecture):
    names = {path.stem for path in SOURCES.glob("*.cu") if not path.stem.startswith("bits")}
    # The next tests have these.
    names -= {"repack", "nibbles", "decode_half", "decode_matrix", "prefill_half", "prefill_signed"}
    names -= {"decode_bits"}
    assert {kernel.name for kernel in model_kernels} == names
    assert all(code[:4] == b"\x7fELF" for code in compiler.binaries(model_kernels, architecture))


@pytest.mark.parametrize(("kind", "architecture"), [("Q4_K", 90), ("IQ2_S", 90), ("IQ4_XS", 80)])
def test_the_kernels_of_gguf_types_compile(tmp_path, kind, architecture):
    path = write_gguf(tmp_path / "w.gguf", {}, {"w": encode(np.ones((64, 256)), kind)})
    layer = Projection("w", read_matrix(tensors_of(path)["w"]), InputTransform())
    backend = CudaBackend(KernelLister())
    backend.gpu.architecture = architecture
    for rows in 1, 4, 9, 100:
        backend.project(np.ones((rows, 256), np.float32), layer)
    assert {"decode_half", "decode_matrix"} <= {kernel.name for kernel in backend.gpu.kernels}
    kernels = [*backend.gpu.kernels, Kernel.of("repack", THREADS=256)]
    assert kernels[-2].name == ("prefill_half" if architecture == 90 else "prefill")
    assert all(code[:4] == b"\x7fELF" for code in compiler.binaries(kernels, architecture))


@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize("mode", ["quaternary", "mixed"])
def test_the_largest_prefill_tiles_compile(architecture, mode):
    backend = CudaBackend(KernelLister())
    backend.gpu.architecture, backend.gpu.processors = architecture, 1
    layer = projection(np.random.default_rng(0), 256, 256, mode)
    backend.project(np.ones((256, 256), np.float32), layer)
    kernel = backend.gpu.kernels[-1]
    on_warpgroups = kernel.name == "prefill_signed" or dict(kernel.constants)["WARPGROUPS"]
    assert on_warpgroups == (architecture == 90)
    assert compiler.binary(kernel, architecture)[:4] == b"\x7fELF"


@pytest.mark.parametrize(("mode", "group"), [("binary", 128), ("ternary", 64)])
def test_the_kernel_for_one_token_compiles(mode, group):
    backend = CudaBackend(KernelLister())
    backend.gpu.architecture, backend.choose = 90, one_token_tiles
    layer = projection(np.random.default_rng(0), 256, 256, mode, group)
    backend.project(np.ones((1, 256), np.float32), layer)
    (kernel,) = backend.gpu.kernels
    assert kernel.name == "decode_bits" and compiler.binary(kernel, 90)[:4] == b"\x7fELF"


def test_compiled_code_is_kept_and_a_damaged_copy_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))
    code = compiler.binary(MERGE, 80)
    (path,) = (tmp_path / "cuda").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    assert compiler.binary(MERGE, 80) == code and path.read_bytes() == whole
    assert compiler.binary(MERGE, 90) != code
    monkeypatch.delattr(compiler, "_compile")
    assert compiler.binary(MERGE, 80) == code


def test_a_kernel_that_does_not_compile_says_why():
    with pytest.raises(DeviceError, match="(?s)merge.*THREADS.* is undefined"):
        compiler.binary(Kernel("merge"), 80)


def test_a_missing_extra_gets_the_command_that_installs_it():
    code = "import sys, vkq; sys.modules['cuda'] = None; vkq.load('none', backend='cuda')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert '-m pip install "vkq[cuda]"' in done.stderr.splitlines()[-1]


def test_other_packages_named_cuda_are_not_taken_for_the_extra(monkeypatch, tmp_path):
    (tmp_path / "cuda.py").touch()
    code = "import vkq; vkq.load('none', backend='cuda')"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    )
    assert '-m pip install "vkq[cuda]"' in done.stderr.splitlines()[-1]
    monkeypatch.setattr("vkq.backends.cuda.version", lambda package: "12.9.4")
    with pytest.raises(DeviceError, match="cuda-bindings is 12.9.4.*pip install"):
        open_backend("cuda")


def test_a_missing_or_old_driver_gets_the_command_that_installs_one(monkeypatch):
    def missing():
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    for version in missing, lambda: (cu.CUresult.CUDA_SUCCESS, 12080):
        monkeypatch.setattr(cu, "cuDriverGetVersion", version)
        with pytest.raises(DeviceError, match="apt install nvidia-driver"):
            open_backend("cuda")


def test_a_copys_source_lasts_until_the_stream_has_read_it(monkeypatch):
    """On a driver that reads a source as late as it may."""
    queued, arrived = [], []

    def call(function, *arguments):
        if function is cu.cuMemcpyHtoDAsync:
            queued.append(arguments[1:3])
        while function is cu.cuStreamSynchronize and queued:
            arrived.append(set(ctypes.string_at(*queued.pop(0))))
        return 0

    for name in "call", "driver.call":
        monkeypatch.setattr(f"vkq.backends.cuda.gpu.{name}", call)
    monkeypatch.setattr(driver, "gpu_name", str)
    monkeypatch.setattr(Gpu, "current", nullcontext)
    gpu, sizes, still_queued = Gpu(0), [64, 64, 3 << 20, *[400_000] * 3], []
    for index, size in enumerate(sizes):
        array = np.full(size, index, np.uint8)
        gpu.write(Pointer(0), array)
        array[:] = 255
        still_queued.append(len(queued))
    assert arrived == [{index} for index in range(len(sizes))]
    assert still_queued == [1, 2, 0, 1, 2, 0]  # a step's writes do not stall the host


def test_an_old_or_unknown_gpu_is_refused(monkeypatch):
    for name, value in ("cuDriverGetVersion", 13000), ("cuInit", 0), ("cuDeviceGetCount", 1):
        monkeypatch.setattr(cu, name, lambda *_, value=value: (cu.CUresult.CUDA_SUCCESS, value))
    monkeypatch.setattr(driver, "gpu_name", lambda index: "Tesla T4")
    monkeypatch.setattr(driver, "architecture", lambda index: 75)
    with pytest.raises(DeviceError, match="Tesla T4 is sm_75.*vulkan"):
        open_backend("cuda")
    with pytest.raises(DeviceError, match="no CUDA device matches 'A100'"):
        open_backend("cuda", "A100")


@pytest.fixture
def gpu(cuda_by_name):
    with closing(cuda.open_device()) as device:
        yield device


@needs_gpu
def test_too_large_an_allocation_is_a_memory_error(gpu):
    with pytest.raises(DeviceMemoryError, match="smaller file"):
        gpu.allocate(2 * gpu.free_bytes() + (1 << 40))


@needs_gpu
@pytest.mark.parametrize(
    ("precision", "least", "most"), [("fp32", 0, 1e-6), ("tf32", 1e-5, 1e-3), ("fp16", 0, 1e-6)]
)
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_cublas_multiplies_row_major_matrices_in_a_graph(gpu, precision, least, most, transposed):
    rng, kind = np.random.default_rng(0), np.float16 if precision == "fp16" else np.float32
    a, b = rng.normal(size=(256, 128)).astype(kind), rng.normal(size=(128, 384)).astype(kind)
    stored = [gpu.upload(x.T if flip else x) for x, flip in zip((a, b), transposed, strict=True)]
    out = gpu.allocate(4 * 256 * 384)
    gpu.replay(gpu.record([Gemm(*stored, out, 256, 384, 128, precision, *transposed)]))
    got = gpu.read(out, 4 * 256 * 384).view(np.float32).reshape(256, 384)
    assert least <= relative_error(got, a.astype(np.float64) @ b) < most
