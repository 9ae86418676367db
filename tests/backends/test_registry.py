"""Which backend and device a name leads to."""

import sys
from types import SimpleNamespace

import pytest

from vkq import backends
from vkq.backends import cuda
from vkq.backends.base import DeviceInfo
from vkq.errors import DeviceError, InputError

SOFTWARE = DeviceInfo("vulkan", 0, "llvmpipe", is_gpu=False)
GPU = DeviceInfo("vulkan", 1, "Radeon 780M", is_gpu=True)
OLD_GPU = DeviceInfo("vulkan", 1, "Old", is_gpu=True, usable=False)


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


@pytest.mark.parametrize(("found", "wanted"), [([GPU], "vulkan"), ([SOFTWARE], "cuda")])
def test_auto_takes_cuda_only_if_vulkan_has_no_gpu(monkeypatch, found, wanted):
    pretend_vulkan(monkeypatch, found)
    monkeypatch.setattr(cuda, "devices", lambda: [DeviceInfo("cuda", 0, "H100", is_gpu=True)])
    monkeypatch.setattr(cuda, "open_backend", lambda device: SimpleNamespace(name="cuda"))
    assert backends.open_backend("auto").name == wanted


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
