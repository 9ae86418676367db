"""The benchmarks and the tuner run and report consistently. No test here judges a speed."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from commands import result_of, vkq
from devices import LARGE
from tiny_models import write_llama
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.launches import MatmulProblem, candidates
from vkq.backends.spirv.lowering import ROW_BUCKETS
from vkq.backends.spirv.overlap import stored_overlap
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tiles import default_config, default_configs
from vkq.backends.spirv.tuned import TunedConfigs
from vkq.backends.vulkan import find_device
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.tuning import KernelConfig
from vkq.errors import KernelError
from vkq.tools import random_weights, speed
from vkq.tools.benchmarks.ablation import Ablation
from vkq.tools.benchmarks.comparison import Comparison, Result, summarize
from vkq.tools.benchmarks.overlap_model import Case
from vkq.tools.profile import breakdown
from vkq.tools.random_weights import Recipe, Shape, random_matrix, random_transform
from vkq.tools.tune import search
from vkq.tools.tune.vulkan import MatmulBench
from vkq.weights.format import Format
from vkq.weights.layout import format_of
from vkq.weights.projection import Projection

PROBLEM = MatmulProblem(4096, Format(4096, 128, 128, 0, 1, 1), 1, 8, can_fuse_input=True)
DESKTOP = Capabilities(frozenset({"integer_dot", "subgroups"}), 1024, 48 << 10, subgroup=32)
FASTEST = KernelConfig.of("decode_dot", PAIRS=4, SLICES=64, AHEAD=4)


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(speed, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(breakdown, "_SECONDS", 0)
    monkeypatch.setattr(search, "_WARM_SECONDS", 0)
    monkeypatch.setitem(random_weights.SHAPES, "smollm2-135m", Shape(2, 128, 128, 4, 2, 256))


def test_breakdown_counts_every_wave_and_weight():
    arguments = "bench model --shape smollm2-135m --mode ternary -p 4 -n 3 -r 1"
    arguments += " --backend vulkan --breakdown"
    result = result_of(arguments)
    assert result["bits_per_weight"] == 2.125
    assert min(result["prefill_tokens_per_s"], result["decode_tokens_per_s"]) > 0
    assert min(result["ceilings"].values()) > 0
    parts = {part["name"]: part for part in result["breakdown"]["decode"]}
    assert parts["barriers"]["count"] == 1 + 2 * 5 + 3
    weights = 2 * 128 * (256 + 128 + 256 + 128) + 256 * 128
    assert (
        sum(p["operations"] for name, p in parts.items() if name.startswith("decode"))
        == 2 * weights
    )
    assert {"barriers", "host", "sample"} <= set(vkq(arguments).stdout.split())


def slices_of(trace):
    """The waves and the dispatches of a trace, by process."""
    events = json.loads(trace.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return {
        name: [
            [e for e in events if e["ph"] == "X" and e["pid"] == pid and (e["tid"] == 1) == waves]
            for waves in (True, False)
        ]
        for pid, name in names.items()
    }


def test_a_trace_holds_every_wave_in_order(tmp_path):
    trace = tmp_path / "steps.json"
    arguments = "bench model --shape smollm2-135m --mode ternary -p 4 -n 3 -r 1 --backend vulkan"
    result_of(f"{arguments} --parallel-layers 0:2 --trace", trace)
    found = slices_of(trace)
    assert list(found) == ["prefill", "decode"]
    waves, dispatches = found["decode"]
    assert (len(waves), len(dispatches)) == (1 + 6 + 3, 1 + 11 + 3)
    assert sum(wave["dur"] for wave in waves) > 0
    for wave, later in itertools.pairwise(waves):
        assert wave["ts"] + wave["dur"] == pytest.approx(later["ts"])


def test_a_run_is_traced_only_where_there_are_timestamps(tmp_path):
    folder, trace = write_llama(tmp_path / "model"), tmp_path / "run.json"
    arguments = "run --raw -n 2 --trace", trace, folder, "the"
    assert "--backend vulkan" in vkq(*arguments, "--backend", "numpy").output
    assert "--context of 3" in vkq(*arguments, "--backend", "vulkan", "-c", 2).output
    assert not trace.exists()
    result_of(*arguments, "--backend", "vulkan", "-c", 3)
    assert [bool(waves) for waves, _ in slices_of(trace).values()] == [True, True]


def test_overlap_of_layers_gives_depths_and_pairs(tmp_path):
    plot, trace = tmp_path / "overlap.svg", tmp_path / "overlap.json"
    result = result_of("bench overlap --quick --plot", plot, "--trace", trace)
    serial, _, deepest, *pairs = result["results"]
    assert serial["waves"] == 8 * deepest["waves"]
    assert result["overlap"] == pytest.approx(1 - deepest["microseconds"] / serial["microseconds"])
    assert result["speed_up"] == pytest.approx(serial["microseconds"] / deepest["microseconds"])
    assert len({one["work"] for one in pairs}) == 16
    for label in "Against depth", "Against size", "Second layer", "Overlap", "1×":
        assert label in plot.read_text()
    assert len(slices_of(trace)) == 2


def test_overlap_of_a_model_saves_its_best_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(Case, "best_value", lambda case, results: max(case.values.values()))
    folder = write_llama(tmp_path / "model", num_hidden_layers=1)
    assert "needs -r 7" in vkq("bench overlap --quick --save", folder).output
    result = result_of("bench overlap -p 40 -r 7 --quick --save --plot", tmp_path / "a.svg", folder)
    assert all(one["work"] in (tmp_path / "a.svg").read_text() for one in result["results"])
    assert len({one["work"] for one in result["results"]}) == 4
    saved = stored_overlap(find_device().identity, find_device().capabilities)
    assert saved == OverlapConfig(decode_stagger=9, prefetch_bytes=24 << 20)


@pytest.mark.parametrize(
    ("overlap", "spread", "wanted"), [(0.3, 0, 5), (0.3, 0.2, 0), (0.205, 0, 0)]
)
def test_a_schedule_must_win_by_more_than_the_noise(overlap, spread, wanted):
    case = Case(None, "decode_stagger", {"default": 0, "other": 5})
    results = [Result("default", 1, 1, 0.2, 1, 0), Result("other", 1, 1, overlap, 1, spread)]
    assert case.best_value(results) == wanted


@pytest.mark.parametrize(
    ("own", "serial", "noisy"),
    [
        ([50, 51, 49], [100, 100, 100], False),
        ([100, 101, 99], [100, 100, 100], False),  # surely no gain
        ([50, 100, 200], [100, 200, 400], False),  # a drift that both share
        ([98, 103, 93], [100, 100, 100], True),  # a gain within the spread
        ([5, 8, 3], [100, 100, 100], True),  # surely a gain, but of 12 to 33 times
        ([50], [100], True),
    ],
)
def test_a_result_that_noise_swamps_is_marked(own, serial, noisy):
    result = summarize("depth 2", 1, np.array(own), np.array(serial))
    assert result.noisy == noisy
    assert result.speed_up_quartiles[0] <= result.speed_up <= result.speed_up_quartiles[1]


@pytest.mark.parametrize("rounds", [2, 3, 4, 15])
def test_a_plotted_point_lies_on_its_bar(rounds):
    for own, serial in np.random.default_rng(rounds).lognormal(size=(50, 2, rounds)):
        result = summarize("depth 2", 1, own, serial)
        low, high = result.speed_up_quartiles
        assert serial.min() / own.max() < low <= result.speed_up <= high < serial.max() / own.min()


@pytest.mark.parametrize(("jitter", "warned"), [(0, False), (9, True)])
def test_overlap_warns_of_noise(monkeypatch, jitter, warned):
    def measure(comparison, rounds):
        times = 1 + jitter * np.arange(rounds)
        return [summarize(name, 1, times, np.ones(rounds)) for name in comparison.schedules]

    monkeypatch.setattr(Comparison, "measure", measure)
    done = vkq("bench overlap --quick")
    assert ("noise swamps 18 of the 18" in done.stderr) == ("×?" in done.stdout) == warned
    assert done.exit_code == 0


def test_ablation_times_each_variant():
    result = result_of("bench ablation --size 128 --batch 1")
    variants = {(one["study"], one["variant"]) for one in result["results"]}
    assert {("branching", "switch"), ("branching", "if-cascade")} < variants
    assert sum(study == "pipelines" for study, _ in variants) == 4
    assert all(one["microseconds"] > 0 for one in result["results"])


def test_the_ablation_of_padding_builds_two_kernels(open_vulkan, monkeypatch):
    backend, seen = open_vulkan("matrix"), set()
    with backend.workspace() as space:
        build = space.kernels.for_tasks

    def spy(tasks):
        built = build(tasks)
        seen.update(str(handle) for task, handle in built.items() if "matrix" in task.kernel)
        return built

    monkeypatch.setattr(space.kernels, "for_tasks", spy)
    (times,) = Ablation(backend, 128, 8).padding([32]).values()
    assert len(times) == len(seen) == 2


def test_a_real_model_is_timed_on_any_backend(tmp_path):
    folder = write_llama(tmp_path / "model")
    result = result_of("bench", "model", folder, "-p", 0, "-n", 2, "-d", 9, "--backend", "numpy")
    assert (result["backend"], result["prefill_tokens_per_s"]) == ("numpy", None)
    assert result["decode_tokens_per_s"] > 0


def test_matmuls_are_timed_and_drawn(tmp_path):
    plot = tmp_path / "times.png"
    result = result_of("bench matmul --size 70x100 --mode mixed --batch 3 --plot", plot)
    (matmul,) = result["products"]
    assert matmul["tops"] == pytest.approx(2 * 3 * 70 * 100 / matmul["microseconds"] / 1e6)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_suites_set_each_time_against_the_right_ones(monkeypatch):
    def by_bytes(timers, rows, columns, batch, case):
        matrix = random_matrix(np.random.default_rng(0), rows, columns, Recipe.named(case.mode))
        return {"mode": case.name, "microseconds": matrix.bits_per_weight}

    with monkeypatch.context() as patch:
        patch.setattr("vkq.tools.benchmarks.matmul._measure", by_bytes)
        sq, mixed = (
            result_of("bench matmul --size 2048x2048 --batch 1 --suite", suite)["products"]
            for suite in ("sq", "mixed")
        )
    ratios = {matmul["mode"]: matmul["time_over"] for matmul in sq + mixed}
    assert ratios["sq:0.75"] == {"W8A8": 6.1875 / 8.125, "W4A8": 6.1875 / 4.125}
    for name in "mixed", "calibrated:2", "calibrated:4":
        assert ratios[name]["uniform"] == pytest.approx(1, abs=0.03)
    (matmul,) = result_of("bench matmul --size 300x100 --mode sq:0.9375 --batch 1")["products"]
    assert matmul["microseconds"] > 0


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ("bench model", "MODEL or --shape"),
        ("bench model --shape llama-8b", "--mode"),
        ("bench model --shape llama-8b --bits 0.5", "at least"),
        ("bench matmul --size 12", "4096x14336"),
        ("bench matmul --mode trinary", "unknown mode"),
        ("bench matmul --mode sq", "as in sq:0.75"),
        ("bench matmul --mode calibrated:9", "from 2 to 7"),
        ("bench matmul --suite sq --mode binary", "not both"),
        ("bench matmul --plot times.txt", ".png"),
        ("tune --backend numpy", "--backend vulkan"),
    ],
)
def test_mistakes_are_named(arguments, complaint):
    done = vkq(arguments)
    assert done.exit_code != 0
    assert complaint in done.stderr


def test_tune_saves_what_later_runs_use(monkeypatch):
    monkeypatch.setattr(search, "_MAX_MOVES", 0)

    def popcount_wins(self, configs, warm=0):
        return [1e-6 if "popcount" in config.pipeline else 1.0 for config in configs]

    monkeypatch.setattr(MatmulBench, "seconds", popcount_wins)
    tuned = result_of("tune --shape smollm2-135m --mode binary --batch 1")["products"]
    assert [p["kernel"].split()[0] for p in tuned] == ["decode_popcount"] * 3
    (used,) = result_of("bench matmul --size 300x128 --mode binary --batch 1")["products"]
    assert used["kernel"].startswith("decode_popcount")


def test_the_search_climbs_and_never_times_a_wrong_kernel():
    class Pretend:
        # Its default lies within reach of the best, as the search makes only a few moves.
        problem = replace(PROBLEM, format=Format(4096, 128, 128, 1, 2, 2))

        def compile(self, configs):
            pass

        def is_right(self, config):
            return dict(config.settings)["AHEAD"] < 4

        def seconds(self, configs, warm):
            assert all(map(self.is_right, configs))
            return [1 / dict(c.settings)["AHEAD"] + dict(c.settings)["PAIRS"] for c in configs]

    outcome = search.search(Pretend(), DESKTOP)
    assert {("AHEAD", 2), ("PAIRS", 4)} <= set(outcome.best.settings)
    assert outcome.wrong and outcome.best_seconds < outcome.default_seconds


def test_the_search_also_climbs_from_a_close_second_kernel():
    first, (second, step, hidden) = (
        KernelConfig.of("a", N=1),
        (KernelConfig.of("b", N=n) for n in (1, 2, 3)),
    )
    near = {first: [], second: [step], step: [hidden], hidden: []}.__getitem__

    def best(second_seconds):
        times = {first: 1.0, second: second_seconds, step: 1.0, hidden: 0.5}
        bench = SimpleNamespace(
            compile=lambda configs: None,
            is_right=lambda config: True,
            seconds=lambda configs, warm: [times[config] for config in configs],
        )
        return search.climb(bench, [first, second], near).best

    assert (best(1.1), best(2.0)) == (hidden, first)


def test_the_search_skips_a_kernel_that_does_not_compile():
    default, refused, fast = (KernelConfig.of("a", N=n) for n in (1, 2, 3))

    def build(configs):
        if refused in configs:
            raise KernelError("a", "this driver", "does not compile")
        return True

    bench = SimpleNamespace(
        compile=build,
        is_right=lambda config: build([config]),
        seconds=lambda configs, warm: [1 / dict(config.settings)["N"] for config in configs],
    )
    outcome = search.climb(bench, [default], lambda config: [refused, fast])
    assert (outcome.best, outcome.wrong) == (fast, [refused])


def is_tunable(config):
    tunable, settings = pipeline(config.pipeline).tunable, dict(config.settings)
    return settings.keys() == tunable.keys() and all(settings[k] in tunable[k] for k in tunable)


@pytest.mark.parametrize("subgroup", [16, 32, 64])
@pytest.mark.parametrize("mode", ["binary", "bipolar8", "mixed", "sq:0.75"])
def test_the_search_can_start_from_every_default(mode, subgroup):
    device = replace(LARGE, subgroup=subgroup, units=60, shared_bytes=64 << 10)
    for columns, rows, tokens in itertools.product((128, 4096), (64, 4096, 28672), ROW_BUCKETS):
        form = format_of(random_matrix(np.random.default_rng(0), 32, columns, Recipe.named(mode)))
        problem = MatmulProblem(rows, form, tokens, 8, True)
        defaults = default_configs(problem, device)
        assert defaults and all(map(is_tunable, defaults))
        if (columns, rows) == (4096, 4096) and tokens in (1, 512):  # listing them all is slow
            assert set(defaults) <= set(candidates(problem, device))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_sample_of_tile_settings_is_right(open_vulkan, tokens):
    backend, rng = open_vulkan("matrix"), np.random.default_rng(tokens)
    matrix = random_matrix(rng, 150, 640, Recipe.named("quaternary"))
    with backend.workspace() as space:
        bench = MatmulBench(space, Projection("w", matrix, random_transform(rng, 640)), 640, tokens)
        sizes = lambda c: [n for key, n in c.settings if key.endswith("UNITS")] + [1]  # noqa: E731
        small = [
            c for c in candidates(bench.problem, backend.capabilities) if np.prod(sizes(c)) <= 2
        ]
        for default in default_configs(bench.problem, backend.capabilities):
            same = [c for c in small if c.pipeline == default.pipeline]
            for index in rng.choice(len(same), 2, replace=False):
                assert bench.is_right(same[index]), same[index]
        bench._wanted[0] *= 1.1
        assert not bench.is_right(same[index])


def test_an_unseen_shape_takes_the_nearest_entry():
    tuned, other = TunedConfigs("card"), KernelConfig.of("decode_dot", PAIRS=8, SLICES=8, AHEAD=4)
    tuned.remember(PROBLEM, FASTEST)
    tuned.remember(replace(PROBLEM, rows=16384), other)
    choose = TunedConfigs("card").choose
    assert [choose(replace(PROBLEM, rows=n), DESKTOP) for n in (3000, 7000, 9000)] == [
        FASTEST,
        FASTEST,
        other,
    ]
    for problem, device in (replace(PROBLEM, rows=64), DESKTOP), (PROBLEM, Capabilities()):
        assert choose(problem, device) == default_config(problem, device)
    assert TunedConfigs("another card").choose(PROBLEM, DESKTOP) != FASTEST


def test_an_entry_for_another_batch_does_not_change_the_kernel():
    tuned, small = TunedConfigs("batches"), KernelConfig.of("decode_matrix", PAIRS=16, SLICES=4)
    tall = replace(PROBLEM, rows=1 << 17, tokens=32)
    tuned.remember(replace(tall, tokens=8), small)
    tuned.remember(replace(tall, rows=1024), small)
    assert tuned.choose(tall, LARGE).pipeline == "prefill_matrix"


@pytest.mark.parametrize(
    "old, new",
    [
        ('"shaders": "', '"shaders": "0'),
        ("}]}", ""),
        ('"PAIRS": 4', '"PAIRS": 0'),
        ("decode_dot", "gone"),
        ("[4096,", "[null,"),
        ("[4096,", "[1e999,"),
    ],
)
def test_a_stale_or_damaged_tuning_cache_is_rebuilt(old, new):
    tuned = TunedConfigs("card")
    tuned.remember(PROBLEM, FASTEST)
    tuned.path.write_text(tuned.path.read_text().replace(old, new))
    assert TunedConfigs("card").choose(PROBLEM, DESKTOP) == default_config(PROBLEM, DESKTOP)
    TunedConfigs("card").remember(PROBLEM, FASTEST)
    assert TunedConfigs("card").choose(PROBLEM, DESKTOP) == FASTEST
