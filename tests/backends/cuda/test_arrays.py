"""`vkq.matmul` on CUDA arrays. On the emulator, PyTorch's CPU tensors stand in for them."""

import gc
from contextlib import closing

import numpy as np
import pytest
import torch

import vkq
from environment import ON_GPU
from vkq.api import matmul
from vkq.backends import open_backend
from vkq.backends.cuda import arrays
from vkq.errors import DeviceError, InputError

GPU = "cuda" if ON_GPU else "cpu"
RNG = np.random.default_rng(0)
VALUES, X = RNG.integers(-1, 2, (40, 256)), RNG.integers(-128, 128, (5, 256)).astype(np.int8)
W = vkq.pack(VALUES, "ternary")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="streams and CuPy need a real GPU")


@pytest.fixture(autouse=True)
def backend(cuda_by_name, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(arrays, "gpu_of", lambda x: 0 if torch.is_tensor(x) else None)
        monkeypatch.setattr(arrays.Library, "stream", lambda self: 7)
        monkeypatch.setattr(
            arrays.Library,
            "empty",
            lambda _, shape, kind: torch.empty(shape, dtype=getattr(torch, kind)),
        )
    with closing(open_backend("cuda", 0)) as opened:
        monkeypatch.setattr(matmul, "_opened", {("cuda", 0, None): opened})
        yield opened


def on_gpu(array):
    return torch.from_numpy(array).to(GPU, copy=True)


def test_integers_give_exact_int32_on_the_same_device(monkeypatch):
    monkeypatch.setattr("vkq.backends.cuda.resident._MAX_TOKENS", 4)
    for x in X, X[0], X[:0]:
        y = vkq.matmul(on_gpu(x), W)
        assert (y.dtype, y.device.type) == (torch.int32, GPU)
        assert np.array_equal(y.cpu().numpy(), x.astype(int) @ VALUES.T)


@pytest.mark.parametrize(
    ("given", "got", "options"),
    [
        (torch.float16, torch.float16, {"act_bits": 2, "token_scale": True}),
        (torch.bfloat16, torch.float32, {"act_bits": 3}),
        (torch.float32, torch.float32, {"act_bits": 16}),
    ],
)
def test_floats_give_what_numpy_gives_and_nan_stays_in_its_row(given, got, options):
    x = torch.randn(5, 256, generator=torch.manual_seed(0)).to(GPU, given)
    wanted = vkq.matmul(x.float().cpu().numpy(), W, backend="numpy", **options)
    x[3, 100], x[4, 7] = torch.nan, torch.inf
    y = vkq.matmul(x, W, **options).cpu()
    assert y.dtype == got
    assert np.linalg.norm(y[:3].numpy() - wanted[:3]) <= 1e-3 * np.linalg.norm(wanted[:3])
    assert not y[3:].isfinite().any()


def test_weights_go_up_once_and_leave_with_their_matrix(backend, monkeypatch):
    calls = []
    for name in "allocate", "write", "read", "release":
        real = getattr(backend.gpu, name)
        monkeypatch.setattr(backend.gpu, name, lambda *a, n=name, f=real: calls.append(n) or f(*a))
    w = vkq.pack(VALUES, "ternary")
    vkq.matmul(on_gpu(X[:4]), w)
    first = [*calls]
    vkq.matmul(on_gpu(X[:4]), w), vkq.matmul(on_gpu(X).float(), w, act_bits=16)
    assert calls == first
    assert (first.count("write"), first.count("read")) == (1, 0)
    del w
    gc.collect()
    assert calls.count("release") == calls.count("allocate")


def test_launches_get_the_librarys_stream_and_a_failed_one_frees_no_weights(backend, monkeypatch):
    def fail(work, stream=None):
        raise DeviceError(f"on stream {stream}")

    vkq.matmul(x := on_gpu(X), W)
    freed = []
    with monkeypatch.context() as patch:
        patch.setattr(arrays.Library, "stream", lambda self: 7)
        patch.setattr(backend.gpu, "run", fail)
        patch.setattr(backend.gpu, "release", freed.append)
        with pytest.raises(DeviceError, match="on stream 7"):
            vkq.matmul(x, W)
    assert not freed
    assert np.array_equal(vkq.matmul(x, W).cpu().numpy(), X.astype(int) @ VALUES.T)


@pytest.mark.parametrize(
    ("change", "options", "complaint"),
    [
        (lambda x: x.long(), {}, "not int64"),
        (lambda x: x.double(), {}, "not float64"),
        (lambda x: x[:, :100], {}, r"must be \[M, 256\]"),
        (lambda x: x[0, 0], {}, r"must be \[M, 256\]"),
        (lambda x: x[::2], {}, "contiguous"),
        (lambda x: x.T.contiguous().T, {}, "contiguous"),
        (lambda x: x.flatten()[1:257], {}, "multiple of 16 bytes"),
        (lambda x: x.float().requires_grad_(), {}, "detach"),
        (lambda x: x, {"backend": "numpy"}, "copy x to the host"),
        (lambda x: x, {"device": 5}, "x is on GPU 0"),
    ],
)
def test_mistakes_are_named(change, options, complaint):
    with pytest.raises(InputError, match=complaint):
        vkq.matmul(change(on_gpu(X)), W, **options)


def test_a_sum_that_could_overflow_is_refused():
    w = vkq.pack(np.full((1, 70_000), 255), "bipolar8")
    with pytest.raises(InputError, match="overflow"):
        vkq.matmul(on_gpu(np.ones(70_000, np.int8)), w)


@needs_gpu
def test_the_work_joins_the_callers_stream_and_graph():
    x, late = on_gpu(0 * X), on_gpu(X)
    vkq.matmul(x, W)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 29)
        y = vkq.matmul(x.copy_(late), W)
        assert not stream.query()
        assert np.array_equal(y.cpu().numpy(), X.astype(int) @ VALUES.T)
    fresh = vkq.pack(-VALUES, "ternary")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = vkq.matmul(x, fresh)
    x.copy_(late.flip(0))
    graph.replay()
    assert np.array_equal(y.cpu().numpy(), X[::-1].astype(int) @ -VALUES.T)


@needs_gpu
def test_cupy_arrays_give_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True):
        with stream:
            y = vkq.matmul(cupy.asarray(X), W)
            assert isinstance(y, cupy.ndarray)
            assert np.array_equal(y.get(), X.astype(int) @ VALUES.T)
