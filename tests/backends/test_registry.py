"""Which backend and device a name leads to."""

import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest

from commands import vkq
from tiny_models import write_llama
from vkq import backends, load
from vkq.backends import cuda, vulkan
from vkq.backends.base import DeviceInfo
from vkq.backends.cuda.lowering import CudaLowering
from vkq.errors import DeviceError, InputError
from vkq.graph.ops import Attention

SOFTWARE = DeviceInfo("vulkan", 0, "llvmpipe", is_gpu=False)
GPU = DeviceInfo("vulkan", 1, "Radeon 780M", is_gpu=True)
OLD_GPU = DeviceInfo("vulkan", 1, "Old", is_gpu=True, usable=False)
H100 = DeviceInfo("cuda", 0, "H100", is_gpu=True)


def pretend_vulkan(monkeypatch, found):
    def devices():
        if found is None:
            raise DeviceError("no Vulkan loader: install one")
        return found

    def open_backend(device):
        devices()
        return SimpleNamespace(name="vulkan")

    module = SimpleNamespace(devices=devices, open_backend=open_backend)
    monkeypatch.setitem(sys.modules, "pretend_vulkan", module)
    monkeypatch.setitem(backends.BACKENDS, "vulkan", "pretend_vulkan")
    monkeypatch.setattr(cuda, "devices", list)


@pytest.mark.parametrize(
    ("found", "device", "wanted"),
    [
        ([SOFTWARE, GPU], None, "vulkan"),
        ([SOFTWARE, GPU], "cpu", "numpy"),
        ([SOFTWARE, GPU], 1, "vulkan"),
        ([SOFTWARE], "LLVM", "vulkan"),
        ([SOFTWARE], None, "numpy"),
        ([SOFTWARE, OLD_GPU], None, "numpy"),
        (None, None, "numpy"),
    ],
)
def test_auto_takes_a_real_gpu_else_numpy(monkeypatch, found, device, wanted):
    pretend_vulkan(monkeypatch, found)
    assert backends.open_backend("auto", device).name == wanted


def pretend_cuda(monkeypatch, info=H100):
    monkeypatch.setattr(cuda, "devices", lambda: [info])
    monkeypatch.setattr(cuda, "open_backend", lambda device: SimpleNamespace(name="cuda"))


@pytest.mark.parametrize(
    ("found", "gpu", "device", "wanted"),
    [
        ([GPU], H100, None, "cuda"),
        ([SOFTWARE], H100, None, "cuda"),
        ([GPU], replace(H100, usable=False), None, "vulkan"),
        ([replace(GPU, index=0)], H100, 0, "vulkan"),
        ([GPU], H100, "H100", "cuda"),
    ],
)
def test_auto_takes_cuda_unless_a_device_means_vulkan(monkeypatch, found, gpu, device, wanted):
    pretend_vulkan(monkeypatch, found)
    pretend_cuda(monkeypatch, gpu)
    assert backends.open_backend("auto", device).name == wanted


@pytest.mark.parametrize(("missing", "wanted"), [("", "cuda"), ("nvidia-cublas", "vulkan")])
def test_auto_prefers_cuda_only_with_the_whole_extra(monkeypatch, missing, wanted):
    def version(name):
        if name == missing:
            raise PackageNotFoundError(name)
        return "13.0"

    devices = cuda.devices
    pretend_vulkan(monkeypatch, [GPU])
    monkeypatch.setattr(cuda, "devices", devices)
    monkeypatch.setattr(cuda, "version", version)
    monkeypatch.setattr("vkq.backends.cuda.driver.list_gpus", lambda: [H100])
    assert backends.choose_backend(None) == wanted


def test_auto_goes_on_from_a_gpu_that_cuda_cannot_open(monkeypatch, caplog):
    def busy(device):
        raise DeviceError("CUDA_ERROR_DEVICE_UNAVAILABLE")

    pretend_vulkan(monkeypatch, [GPU])
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(cuda, "open_backend", busy)
    assert backends.open_backend("auto").name == "vulkan"
    assert "UNAVAILABLE" in caplog.text
    with pytest.raises(DeviceError, match="UNAVAILABLE"):
        backends.open_backend("cuda")


@pytest.fixture
def both_gpus(monkeypatch, cuda_by_name):
    """Both backends really open, and both claim a GPU."""
    monkeypatch.setattr(cuda, "devices", lambda: [H100])
    monkeypatch.setattr(vulkan, "devices", lambda: [GPU])


def test_auto_goes_on_from_a_model_that_cuda_cannot_run(both_gpus, tmp_path, monkeypatch):
    monkeypatch.delitem(CudaLowering.loaders, Attention)
    folder = write_llama(tmp_path, tokenizer=False, num_hidden_layers=1)
    with load(folder, context=64) as model:
        assert model.backend == "vulkan"
    with pytest.raises(DeviceError, match="Attention"):
        load(folder, context=64, backend="cuda")


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("run MODEL hi", "cuda"),
        ("run MODEL hi --trace TRACE", "vulkan"),
        ("run MODEL hi --profile portable", "vulkan"),
        ("bench model MODEL", "cuda"),
        ("bench model MODEL --trace TRACE", "vulkan"),
        ("bench model MODEL --breakdown", "vulkan"),
    ],
)
def test_options_that_need_vulkan_keep_auto_there(both_gpus, monkeypatch, tmp_path, words, wanted):
    def refuse(name, *arguments):
        raise InputError(f"opened {name}")

    for name, module in ("cuda", cuda), ("vulkan", vulkan):
        monkeypatch.setattr(module, "open_backend", partial(refuse, name))
    places = {"MODEL": tmp_path, "TRACE": tmp_path / "trace.json"}
    output = vkq("", *(places.get(word, word) for word in words.split())).output
    assert output.endswith(f"Error: opened {wanted}\n")


def test_a_named_backend_is_never_swapped(monkeypatch):
    pretend_vulkan(monkeypatch, None)
    with pytest.raises(DeviceError, match="install one"):
        backends.open_backend("vulkan")
    missing, *_, cpu = backends.list_devices()
    assert not missing.usable and "install one" in missing.notes[0]
    assert cpu.usable


def test_unknown_backends_and_devices_are_refused(monkeypatch):
    pretend_vulkan(monkeypatch, [GPU])
    with pytest.raises(InputError, match="'metal'.*vulkan"):
        backends.open_backend("metal")
    with pytest.raises(InputError, match="1.5"):
        backends.open_backend("auto", 1.5)
    for name in ("auto", "numpy"):
        with pytest.raises(DeviceError, match="GeForce"):
            backends.open_backend(name, "GeForce")
