"""Which CUDA kernel a matmul gets, and the commands that time and tune them."""

from dataclasses import replace

import numpy as np
import pytest

from commands import result_of, vkq
from emulator import EmulatedDevice
from vkq.backends.cuda import compiler
from vkq.backends.cuda.launch import SOURCES, Pointer
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.problem import F16
from vkq.backends.cuda.standalone import StandaloneMatmul
from vkq.backends.cuda.tasks import Program
from vkq.backends.cuda.tuned import TunedPlans, default_configs, neighbours, plan_of
from vkq.tools import random_weights
from vkq.tools.benchmarks import cuda_suite
from vkq.tools.random_weights import Recipe, Shape, random_matrix
from vkq.tools.tune import cuda, search
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))
    monkeypatch.setattr(search, "_WARM_SECONDS", 0)
    monkeypatch.setattr(cuda_suite, "_WARM_SECONDS", 0)
    for name, value in {"_MAX_COPIES": 2, "_MIN_MATMULS": 2, "_ROUNDS": 1}.items():
        monkeypatch.setattr(cuda, name, value)


class Idle(EmulatedDevice):
    """Plans for a GPU of any architecture, and runs nothing."""

    def __init__(self, architecture=90):
        super().__init__(processors=132)
        self.architecture, self.launches = architecture, []
        self.shared_bytes = {80: 163, 89: 99, 90: 227}[architecture] << 10

    def run(self, work, stream=None):
        self.launches.append(work)


def problem_of(device, tokens, mode="bipolar2", act_bits=2, by_row=True, group=None):
    matrix = random_matrix(np.random.default_rng(0), 32, 4096, Recipe.named(mode, group))
    if by_row:
        matrix = replace(matrix, group=0, scales=matrix.scales[:, :1])
    transform = InputTransform(act_bits, token_scale=by_row)
    standalone = StandaloneMatmul(
        Heap(device), Projection("w", matrix, transform), 4096, integers=False
    )
    frame = standalone.frame(Pointer(0), Pointer(0), tokens, F16, F16)
    return replace(standalone.loaded.problem(frame), rows=4096)


@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_the_default_1_bit_kernels_compile(architecture):
    device = Idle(architecture)
    for tokens, by_row in (2, True), (4, False), (64, True), (64, False), (1024, True):
        problem = problem_of(device, tokens, "ternary", by_row=by_row)
        tasks = TunedPlans(device).choose(problem, device).tasks(problem)
        device.launches += Program([[task] for task in tasks]).works(Pointer(0))
    kernels = {launch.kernel for launch in device.launches}
    assert {kernel.name for kernel in kernels} == {path.stem for path in SOURCES.glob("bits*.cu")}
    assert all(code[:4] == b"\x7fELF" for code in compiler.binaries(kernels, architecture))


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "mixed"},
        {"mode": "sq:0.75", "by_row": False},
        {"group": 64, "by_row": False},
        {"act_bits": 16},
    ],
)
def test_what_the_1_bit_kernels_cannot_do_goes_to_the_others(settings):
    for tokens in 1, 40, 600:
        configs = default_configs(problem_of(Idle(), tokens, **settings), Idle())
        assert configs and not any(config.pipeline.startswith("bits") for config in configs)


def test_gpus_after_hopper_get_the_1_bit_kernels_only_from_tuning():
    problem, later = problem_of(Idle(), 64), Idle()
    later.architecture = 120
    assert default_configs(problem, Idle())[0].pipeline == "bits_many"
    first, *others = (config.pipeline for config in default_configs(problem, later))
    assert first == "prefill" and "bits_many" in others


def test_a_tuned_kernel_serves_only_its_own_batch():
    device = Idle()
    one, two = problem_of(device, 1), problem_of(device, 2)
    TunedPlans(device).remember(one, tuned := default_configs(one, device)[-1])
    assert TunedPlans(device).config(replace(one, rows=5000), device) == tuned
    assert TunedPlans(device).config(two, device) == default_configs(two, device)[0] != tuned


def test_any_default_or_neighbour_can_be_remembered():
    device = Idle()
    for tokens in 1, 9, 600:
        problem = problem_of(device, tokens)
        for default in default_configs(problem, device):
            for config in default, *neighbours(default, problem, device)[::5]:
                TunedPlans(device).remember(problem, config)
                assert TunedPlans(device).config(problem, device) == config


@pytest.mark.parametrize(
    ("old", "new"), [("{", ""), ('"shaders": "', '"shaders": "0'), ('"tiles": ', '"tiles": 9')]
)
def test_a_damaged_or_stale_tuning_cache_is_rebuilt(old, new):
    problem = problem_of(device := Idle(), 64)
    default, other, *_ = default_configs(problem, device)
    (tuned := TunedPlans(device)).remember(problem, other)
    tuned.path.write_text(tuned.path.read_text().replace(old, new))
    assert TunedPlans(device).config(problem, device) == default
    TunedPlans(device).remember(problem, other)
    assert TunedPlans(device).choose(problem, device) == plan_of(other, problem, device)
    device.identity = "another driver"
    assert TunedPlans(device).config(problem, device) == default


def test_tune_saves_what_later_runs_use(cuda_by_name, monkeypatch):
    monkeypatch.setitem(random_weights.SHAPES, "smollm2-135m", Shape(1, 128, 128, 4, 2, 256))
    monkeypatch.setattr(search, "_MAX_MOVES", 0)
    timing = "bench matmul --backend cuda --size 256x128 --mode binary --batch 1"
    assert result_of(timing)["products"][0]["kernel"].startswith("decode")

    def bits_win(self, configs, warm):
        return [1e-6 if "bits" in config.pipeline else 1.0 for config in configs]

    with monkeypatch.context() as patch:
        patch.setattr(cuda.CudaBench, "seconds", bits_win)
        tuned = result_of("tune --backend cuda --shape smollm2-135m --mode binary --batch 1")
    assert {matmul["kernel"].split()[0] for matmul in tuned["products"]} == {"bits_few"}
    assert result_of(timing)["products"][0]["kernel"].startswith("bits_few")


def test_auto_times_cuda_where_a_model_would_run_on_it(cuda_by_name, monkeypatch):
    monkeypatch.setattr("vkq.cli.bench_backends.choose_backend", lambda device: "cuda")
    assert "Backend: cuda" in vkq("bench matmul --size 256x128 --mode binary --batch 1").stderr


def test_tune_says_when_there_is_nothing_to_tune(cuda_by_name):
    result = vkq("tune --backend cuda --shape smollm2-135m --mode fp16 --head-bits 16")
    assert result.exit_code == 1 and "give --bits or --mode" in result.stderr


def test_the_apt_suite_times_only_what_is_right(cuda_by_name, monkeypatch):
    monkeypatch.setattr(cuda_suite, "_APT_MATMULS", {(20, 64, 256): [(1, 2)]})
    matmuls = result_of("bench matmul --suite apt")["products"]
    assert [(p["mode"], p["scales"]) for p in matmuls] == [("W1A2", "row"), ("W1A2", "group")]
    assert all(p[time] > 0 for p in matmuls for time in ("packed", "cublas_fp16", "cublas_int8"))
    assert "20x64x256 W1A2" in vkq("bench matmul --suite apt").stdout
    monkeypatch.setattr(InputTransform, "apply", lambda self, x, columns, width: x)
    assert "wrong results" in vkq("bench matmul --suite apt").stderr
    assert "takes no --size" in vkq("bench matmul --suite apt --batch 2").stderr
    assert "--backend cuda" in vkq("bench matmul --suite apt --backend vulkan").stderr
