"""Tests run on lavapipe from .tools, under the validation layer, and fail on any of its messages.

CUDA kernels run on an emulator. With VKQ_TEST_GPU=1 both run on the system's best device.
"""

import ctypes
import gc
import os
import shutil
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from environment import ON_GPU, TOOLS

SCRATCH = Path(tempfile.mkdtemp(prefix="vkq-tests-"))
LOG = SCRATCH / "validation.log"
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_PATH": str(TOOLS / "share/vulkan/explicit_layer.d"),
    "VK_LAYER_VALIDATE_SYNC": "1",
    "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
    "VK_LAYER_ENABLE_MESSAGE_LIMIT": "0",
    "VK_LAYER_REPORT_FLAGS": "error,warn",
    "VK_LAYER_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG",
    "VK_LAYER_LOG_FILENAME": str(LOG),
}

# Workers share the cores, and a threaded BLAS all but stops when its threads are not running.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# PyTorch and transformers bring very many objects, which every full collection walks.
gc.set_threshold(20_000)

settings.register_profile("vkq", derandomize=True, deadline=None, database=None)
settings.load_profile("vkq")


def compile_quickly():
    """Most kernels run once, so lavapipe's LLVM is told to leave out its slowest optimizations."""
    options = b"llvm -optimize-regalloc=false -enable-misched=false -disable-machine-sink".split()
    llvm = ctypes.CDLL(str(next((TOOLS / "lib").glob("libLLVM.so*"))))
    llvm.LLVMParseCommandLineOptions(len(options), (ctypes.c_char_p * len(options))(*options), None)
    # Such code is slower, so it stays out of the cache that a benchmark would read.
    os.environ.setdefault("MESA_SHADER_CACHE_DIR", str(TOOLS / "shader-cache"))


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["VKQ_CACHE"] = str(SCRATCH / "cache")
    os.environ.setdefault("VKQ_EMULATOR_CACHE", str(SCRATCH))  # workers inherit it, and share it
    # Or every test with a cache of its own would pay for it. test_self_test.py turns it on.
    os.environ["VKQ_SELF_TEST"] = "0"
    os.environ["VKQ_CALIBRATION_DEVICE"] = "numpy"  # which spares commands the import of PyTorch
    if ON_GPU:
        return
    if not TOOLS.is_dir():
        raise pytest.UsageError("lavapipe and the validation layer are missing: run `make test`")
    driver = str(next((TOOLS / "share/vulkan/icd.d").glob("lvp_icd*.json")))
    os.environ["VK_DRIVER_FILES"] = os.environ["VK_ICD_FILENAMES"] = driver
    for library in "libvulkan.so.1", "libVkLayer_khronos_validation.so":
        ctypes.CDLL(str(TOOLS / "lib" / library))  # later look-ups by name then find these
    compile_quickly()
    # Only this process gets the layer: a child would overwrite the log.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VALIDATION.items():
            patch.setenv(name, value)
        from vkq.backends.vulkan.physical import instance

        instance()


def pytest_unconfigure(config):
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def validation_log():
    """`read()` gives the layer's messages since the last call."""
    with Path(os.devnull if ON_GPU else LOG).open() as log:
        yield log


@pytest.fixture(autouse=True)
def _validation_is_silent(validation_log):
    yield
    assert validation_log.read() == ""


@pytest.fixture(scope="session")
def open_vulkan(validation_log):
    """Backends by tier. "portable" is also held to the floor of limits."""
    from vkq.backends.vulkan import VulkanBackend, find_device

    physical, opened = find_device(), {}

    def open_tier(tier):
        if tier not in opened:
            full = physical.capabilities
            if ON_GPU and tier not in full.tiers:
                pytest.skip(f"{physical.name} has no {tier} tier")
            assert tier in full.tiers
            held = full.at_floor() if tier == "portable" else full.up_to(tier)
            opened[tier] = VulkanBackend(physical, held)
        return opened[tier]

    yield open_tier
    for backend in opened.values():
        backend.close()
    assert validation_log.read() == ""


@pytest.fixture
def driver(monkeypatch):
    """Counts the calls to Vulkan, and lets a test replace any of them."""
    from faulty_driver import FaultyDriver

    return FaultyDriver(monkeypatch)


@pytest.fixture(params=["portable", "dot", "matrix"])
def vulkan(request, open_vulkan):
    return open_vulkan(request.param)


@pytest.fixture
def cuda_by_name(monkeypatch):
    """Makes the name "cuda" lead to a device."""
    from emulator import EmulatedDevice
    from vkq.backends import cuda
    from vkq.errors import DeviceError

    if not ON_GPU:
        monkeypatch.setattr(cuda, "open_device", lambda device=None: EmulatedDevice())
        return
    try:
        cuda.devices()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def cuda(cuda_by_name):
    from vkq.backends import open_backend

    with closing(open_backend("cuda")) as backend:
        yield backend


@pytest.fixture
def hopper(cuda):
    if not ON_GPU:
        cuda.gpu.architecture, cuda.gpu.shared_bytes = 90, 227 << 10
    if cuda.gpu.architecture != 90:
        pytest.skip("only Hopper has warpgroup instructions")
    return cuda
