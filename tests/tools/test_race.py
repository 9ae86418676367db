"""bench/race.py runs vkq for real, beside a stand-in for llama-bench."""

import importlib
import json
import shutil
import sys

import pytest
from click.testing import CliRunner

from environment import ROOT
from vkq.backends.vulkan import find_device
from vkq.tools.random_weights import Shape

# The log has the form that llama.cpp 9222 prints. It makes a context for each test.
LLAMA_BENCH = """#!{python}
import json, sys
if "--list-devices" in sys.argv:
    sys.exit(print("Vulkan0: {device} (900 MiB, 800 MiB free)"))
context = ["Vulkan0 KV buffer size = 2.00 MiB", "Vulkan_Host compute buffer size = 64.00 MiB"]
context += ["Vulkan0 compute buffer size =     1.00 MiB"]
print("llama_model_loader: using device Vulkan0 ({device}) (unknown id) - 800 MiB", file=sys.stderr)
print("CPU_Mapped model buffer size = 32.00 MiB", file=sys.stderr)
print("Vulkan0 model buffer size = 4.00 MiB", *context, *context, sep="\\n", file=sys.stderr)
run = dict(build_commit="abc", samples_ns=[10**9] * 5)
print(json.dumps([run | dict(samples_ts=[7, 7, 7, 7, last]) for last in (1e-3, 1e9)]))
"""


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def test_a_race_outlives_a_failed_heat_and_the_readme_shows_where_vkq_is_behind(
    bench, tmp_path, monkeypatch
):
    model, bad, peer = (tmp_path / name for name in ("tiny.gguf", "bad.gguf", "llama-bench"))
    bench("synthetic_gguf").write_gguf(model, Shape(1, 256, 256, 4, 2, 256), "Q4_0")
    bad.write_text("not a model")
    peer.write_text(LLAMA_BENCH.format(python=sys.executable, device=find_device().name))
    peer.chmod(0o755)
    records = shutil.copytree(ROOT / "bench" / "results", tmp_path / "results")
    options = "--backend vulkan -p 1 -n 2 -r 1 --warm-up 0 --commit abc".split()  # noqa: SIM905
    options += [bad, model, "--llama-bench", peer, "--out", records]
    result = CliRunner().invoke(bench("race").main, list(map(str, options)))
    assert result.exit_code == 1
    assert "these heats failed: bad.gguf on Vulkan\n" in result.output

    (row,) = json.loads((records / "race.json").read_text())["rows"]
    assert (row["peer_prefill_tokens_per_s"], row["peer_decode_tokens_per_s"]) == (1e-3, 1e9)
    assert row["peer_device_mb"] == pytest.approx(7 * 2**20 / 1e6, abs=1e-3)
    assert 0.9 < row["weights_to_file"] < 1.05
    assert 0 < row["load_s"] < row["first_token_s"]

    monkeypatch.setattr("results_page.RECORDS", records)
    readme = bench("results_page").rendered_pages()[ROOT / "README.md"]
    assert "\n| tiny | " in readme
    assert "- Decode takes" in readme
    assert "- Prefill takes" not in readme


def test_a_heat_replaces_only_its_own_row(bench, tmp_path):
    path, source = tmp_path / "race.json", {"device": "gpu", "command": "race", "commit": "abc"}
    for backend, speed in ("Vulkan", 1), ("CUDA", 2), ("Vulkan", 3):
        row = {"file": "a.gguf", "backend": backend, "speed": speed}
        bench("race").add_heat(path, row | source, None)
    assert [row["speed"] for row in json.loads(path.read_text())["rows"]] == [3, 2]


def test_a_process_that_hangs_fails_its_heat(bench):
    process = bench("race_process")
    with pytest.raises(process.HeatError, match="raise --timeout"):
        process.run_watched([sys.executable, "-c", "import time; time.sleep(600)"], 0.1, None)
