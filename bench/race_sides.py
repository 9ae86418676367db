"""Each side's figures for one heat, under the same names: speeds, load time and memory."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from race_process import Finished, Heat, HeatError, run_watched

_HERE = Path(__file__).parent
_SPARE_RUNS = 4  # llama-bench's first guess at a warm-up

Figures = dict[str, Any]


def run_vkq(heat: Heat) -> Figures:
    """The second process finds the file in the page cache, and the kernels compiled."""
    first = _run_script("race_vkq.py", heat, "speed", None)
    if heat.sequences > 1 or heat.depth:
        return dict(first.result)
    second = _run_script("race_vkq.py", heat, "start", None)
    return first.result | {
        "load_s": second.result["load_s"],
        "first_token_s": second.result["first_token_at"] - second.started,
        "host_bytes": second.memory.peak(second.result["loaded_at"]),
    }


def choose_peer(heat: Heat, programs: Sequence[str]) -> str | None:
    """The first llama-bench that has the device, or None for llama-cpp-python."""
    name, environment = _peer_device(heat)
    if heat.sequences > 1:
        if find_spec("llama_cpp") is None:
            raise HeatError("llama-bench decodes one sequence: install llama-cpp-python")
        return None
    for program in programs:
        command = [program, "--list-devices"]
        if (
            f"{name}:"
            in subprocess.run(command, capture_output=True, text=True, env=environment).stdout
        ):
            return program
    if find_spec("llama_cpp") is None:
        raise HeatError(f"no llama-bench has a device {name}: give one with --llama-bench")
    return None


def run_peer(heat: Heat, program: str | None) -> Figures:
    name, environment = _peer_device(heat)
    if program:
        run, figures = _run_llama_bench(heat, program)
    else:
        run = _run_script("race_llama_cpp.py", heat, name, environment)
        figures = run.result
    host = run.memory.peak(figures["loaded_at"])
    return figures | _read_log(run, name) | {"host_bytes": host}


def _run_script(
    script: str, heat: Heat, argument: str, environment: dict[str, str] | None
) -> Finished:
    command = [sys.executable, str(_HERE / script), json.dumps(asdict(heat)), argument]
    return run_watched(command, heat.timeout, environment)


def _peer_device(heat: Heat) -> tuple[str, dict[str, str]]:
    """llama.cpp's name for the device, and the environment in which it has that name."""
    if heat.backend == "cuda":
        return f"CUDA{heat.device or 0}", dict(os.environ)
    # llama.cpp numbers only the Vulkan devices that it likes, unless it is given one.
    chosen = {} if heat.device is None else {"GGML_VK_VISIBLE_DEVICES": str(heat.device)}
    return "Vulkan0", os.environ | chosen


def _run_llama_bench(heat: Heat, program: str) -> tuple[Finished, Figures]:
    name, environment = _peer_device(heat)

    def bench(prompt: int, tokens: int, spare: int, depth: int = 0) -> Finished:
        options = f"-dev {name} -ngl 999 -fa 1 -p {prompt} -n {tokens} -r {heat.repeats + spare}"
        options += f" -d {depth}" * bool(depth)
        command = [program, "-m", heat.file, *options.split(), "-v", "-o", "json"]
        return run_watched(command, heat.timeout, environment)

    run = bench(heat.prompt, heat.tokens, _SPARE_RUNS)
    prefill, decode = run.result
    if heat.depth:  # in one run, it would come before the prefill too
        (decode,) = bench(0, heat.tokens, 1, heat.depth).result
    # llama-bench counts runs, not seconds. Decode comes second, and its spare runs are long.
    if sum(prefill["samples_ns"][:_SPARE_RUNS]) < heat.warm_up * 1e9:
        spare = math.ceil(heat.warm_up * 1e9 / min(prefill["samples_ns"]))
        (prefill,) = bench(heat.prompt, 0, spare).result
    start, loaded = (_when(run, words) for words in ("llama_model_loader:", "compute buffer size"))
    return run, {
        "name": f"llama.cpp {prefill['build_commit']}",
        "prefill": statistics.median(prefill["samples_ts"][-heat.repeats :]),
        "decode": statistics.median(decode["samples_ts"][-heat.repeats :]),
        "load_s": loaded - start,
        "loaded_at": loaded,
    }


def _when(run: Finished, words: str) -> float:
    for when, line in run.log:
        if words in line:
            return when
    raise HeatError(f"llama.cpp's log has no {words!r}: try another version")


def _read_log(run: Finished, name: str) -> Figures:
    """The device's own name, and the buffers of the model and of its first context there."""
    log = "".join(line for _, line in run.log)
    if not (used := re.search(rf"using device {name} \((.*?)\) [(-]", log)):
        raise HeatError(f"llama.cpp did not use {name}")  # it would go on, on the CPU
    sizes: dict[str, float] = {}
    for kind, size in re.findall(rf"\b{name} +(\w+) buffer size = +([\d.]+) MiB", log):
        sizes[kind] = sizes.get(kind, 0) + float(size) * 2**20
        if kind == "compute":
            break
    return {
        "device": used[1],
        "device_bytes": sum(sizes.values()) or None,
        "weight_bytes": sizes.get("model"),
    }
