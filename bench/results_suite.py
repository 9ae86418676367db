"""The benchmarks behind docs/results.md. Each runs commands, and yields the rows of its table."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import click
from json_output import python_json, vkq_json
from results_page import RECORDS, ROOT

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LAYER_PAIRS = "16:18", "14:22", "12:26", "4:28", "0:30"  # of SmolLM2's 30

Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """What some benchmarks need and vkq does not bring."""

    test_text: str = "wikitext2-test.txt"
    calibration_text: str = "wikitext2-valid.txt"
    llama_bench: tuple[str, ...] = ()
    race_file: tuple[str, ...] = ()


@dataclass
class Run:
    """Runs one benchmark's commands, and notes them and their devices for its record.

    `words` is split at spaces. Each of `more` is one argument, such as a path.
    """

    inputs: Inputs
    commands: list[list[str]] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)

    def vkq(self, words: str, *more: str) -> Any:
        arguments = [*words.split(), *more]
        return self._note(["vkq", *arguments], vkq_json(*arguments))

    def script(self, words: str, *more: str, folder: str = "bench") -> Any:
        name, *arguments = *words.split(), *more
        result = python_json(ROOT / folder / name, *arguments)
        return self._note(["python", f"{folder}/{name}", *arguments], result)

    def _note(self, command: list[str], result: dict[str, Any]) -> dict[str, Any]:
        click.echo(" ".join(command), err=True)
        self.commands.append(command)
        self.devices += [result["device"]] if "device" in result else []
        return result


BENCHMARKS: dict[str, Callable[[Run], Rows]] = {}


def benchmark(function: Callable[[Run], Rows]) -> Callable[[Run], Rows]:
    BENCHMARKS[function.__name__.replace("_", "-")] = function
    return function


def _random_model(run: Run, shape: str, options: str, backend: str = "vulkan") -> dict[str, Any]:
    return run.vkq(f"bench model --shape {shape} --head-bits 4 --backend {backend} {options}")


def _speeds(run: Run, backend: str, *modes: str) -> Rows:
    for shape, mode in [*(("llama-8b", mode) for mode in modes), ("smollm2-135m", "bipolar4")]:
        yield {"shape": shape, "mode": mode} | _random_model(run, shape, f"--mode {mode}", backend)


@benchmark
def vulkan(run: Run) -> Rows:
    """Prefill and decode on Vulkan."""
    yield from _speeds(run, "vulkan", "binary", "quaternary", "bipolar4")


@benchmark
def cuda(run: Run) -> Rows:
    """Prefill and decode on CUDA."""
    yield from _speeds(run, "cuda", "binary", "quaternary", "bipolar4", "fp16")


@benchmark
def race(run: Run) -> Rows:
    """vkq beside llama.cpp, on the same files. Needs llama-bench or llama-cpp-python."""
    options = [word for path in run.inputs.llama_bench for word in ("--llama-bench", path)]
    options += ["--out", os.path.relpath(RECORDS)]
    yield from run.script("race.py", *run.inputs.race_file, *options)["rows"]


@benchmark
def long_prompts(run: Run) -> Rows:
    """Prefill and device memory for longer prompts."""
    for tokens in 2048, 5120:
        options = f"--mode quaternary -n 0 -r 3 -p {tokens}"
        yield {"tokens": tokens} | _random_model(run, "llama-8b", options)


@benchmark
def portable(run: Run) -> Rows:
    """Decode on the portable tier alone."""
    yield from run.script("tiers.py --mode binary --mode quaternary")["rows"]


@benchmark
def breakdown(run: Run) -> Rows:
    """The time of each kernel in a step, and the device's ceilings."""
    result = _random_model(run, "llama-8b", "--mode binary --breakdown")
    for phase, parts in result["breakdown"].items():
        for part in parts:
            yield {"phase": phase, "part": part["name"], "microseconds": 1e6 * part["seconds"]}
    ceilings = result["ceilings"]
    yield {
        "phase": "ceilings",
        "copy_gb_per_s": ceilings["bytes_per_s"] / 1e9,
        "barrier_microseconds": 1e6 * ceilings["barrier_seconds"],
    } | ({"tops": ceilings["operations_per_s"] / 1e12} if ceilings["operations_per_s"] else {})


@benchmark
def cpu(run: Run) -> Rows:
    """Decode on the NumPy backend."""
    yield run.vkq(f"bench model {SMOL} --bits 4.5 --backend numpy -p 0")


@benchmark
def batching(run: Run) -> Rows:
    """Throughput by batch size, and the cost of HTTP. Needs the serve extra."""
    result = run.script("serving.py --shape llama-8b --mode quaternary --only batch --only http")
    for sequences, speed in result["batch"].items():
        row = {"sequences": int(sequences), "tokens_per_s": speed}
        yield row | ({"http_share": result["http"]["share"]} if row["sequences"] == 1 else {})


def _speculation(result: dict[str, Any]) -> Rows:
    for task in "rewriting", "chat":
        got = result[task]
        yield {"task": task, "accepted_share": got["accepted"] / max(got["drafted"], 1)} | got


@benchmark
def speculation_cpu(run: Run) -> Rows:
    """The gain from drafts on NumPy. Needs the serve extra."""
    options = "--only speculation --backend numpy -n 128 --cpu-time"
    yield from _speculation(run.script(f"serving.py {SMOL} {options}"))


@benchmark
def draft_model_cpu(run: Run) -> Rows:
    """SmolLM2-135M drafting for SmolLM2-1.7B on NumPy. Set VKQ_NUMPY_CACHE_MB=8192."""
    options = f"--draft {SMOL} --backend numpy --cpu-time -n 64 --prompts 3"
    yield from run.script(f"drafting.py HuggingFaceTB/SmolLM2-1.7B-Instruct {options}")["rows"]


@benchmark
def near_ties(run: Run) -> Rows:
    """The margins at which drafts change a greedy answer. Needs the serve extra."""
    options = "--draft lookup --bits 4.5 --backend numpy --cpu-time"
    for row in run.script(f"drafting.py {SMOL} {options}")["rows"]:
        yield from ({"task": row["task"]} | change for change in row["changes"])


def _small_model(run: Run) -> str:
    run.vkq(f"quantize {SMOL} -o build/smol-3.1 --bits 3.1 --head-bits 4")
    return "build/smol-3.1"


@benchmark
def speculation_gpu(run: Run) -> Rows:
    """The gain from drafts on Vulkan. Needs the serve extra."""
    options = "--only speculation --backend vulkan -r 7"
    yield from _speculation(run.script(f"serving.py {_small_model(run)} {options}"))


@benchmark
def agreement(run: Run) -> Rows:
    """How far Vulkan's and CUDA's logits are from NumPy's."""
    model = _small_model(run)
    for backend in "vulkan", "cuda":
        yield run.script(f"agreement.py {model} --backend {backend}")


@benchmark
def overlap(run: Run) -> Rows:
    """A model's steps with and without shared waves."""
    models = {"smollm2-135m": "--bits 4.5", "llama-8b": "--mode binary --head-bits 4 -r 7"}
    for shape, options in models.items():
        results = run.vkq(f"bench overlap --shape {shape} {options}")["results"]
        serial = {r["work"]: r["microseconds"] for r in results if r["arrangement"] == "serial"}
        for result in results:
            yield {"shape": shape, "serial_microseconds": serial[result["work"]]} | result


@benchmark
def overlap_layers(run: Run) -> Rows:
    """Independent square layers with and without barriers."""
    for result in run.vkq("bench overlap")["results"]:
        work, schedule = result["work"], result["arrangement"]
        if schedule == "serial":
            continue
        if " + " in work:
            case = dict(zip(("first", "second"), work.split(" + "), strict=True))
        else:
            case = {"size": work.rpartition("N = ")[2], "schedule": schedule}
        yield case | {"speed_up": result["speed_up"], "spread": result["spread"]}


@benchmark
def parallel_layers(run: Run) -> Rows:
    """Decode with layers side by side."""
    models = {
        "smollm2-135m": ("--bits 4.5", LAYER_PAIRS),
        "llama-8b": ("--mode binary --head-bits 4", ["0:32"]),
    }
    for shape, (options, spans) in models.items():
        command = f"bench model --shape {shape} {options} --backend vulkan -p 0"
        plain = run.vkq(command)["decode_tokens_per_s"]
        for span in spans:
            speed = run.vkq(f"{command} --parallel-layers {span}")["decode_tokens_per_s"]
            yield {"shape": shape, "layers": span, "tokens_per_s": speed, "speed_up": speed / plain}


@benchmark
def ablation(run: Run) -> Rows:
    """Variants of the matmul kernels."""
    times: dict[str, dict[str, dict[str, float]]] = {}  # by study, case and variant
    for row in run.vkq("bench ablation")["results"]:
        cases = times.setdefault(row["study"], {})
        cases.setdefault(row["case"], {})[row["variant"]] = row["microseconds"]
    if cases := times.get("branching"):
        gap = max(abs(t["switch"] / t["if-cascade"] - 1) for t in cases.values())
        yield {"study": "branching", "difference": gap}
    if cases := times.get("padding"):
        gains = [t["not padded"] / t["padded"] for t in cases.values()]
        yield {"study": "padding", "least": min(gains), "most": max(gains)}
    for case, t in times["pipelines"].items():
        if case.startswith(("batch 1,", "batch 8,")):
            yield {"study": "pipelines", "case": case, "ratio": t["binary"] / t["quaternary"]}


@benchmark
def cuda_matmul(run: Run) -> Rows:
    """CUDA's low-bit matmuls beside cuBLAS."""
    for row in run.vkq("bench matmul --suite apt")["products"]:
        yield row | {"kernel": row["kernel"].split()[0], "gain": row["cublas_fp16"] / row["packed"]}


@benchmark
def sq_matmul(run: Run) -> Rows:
    """SQ-format's matmuls beside W8A8 and W4A8."""
    yield from run.vkq("bench matmul --suite sq --size 14336x4096")["products"]


@benchmark
def mixed_matmul(run: Run) -> Rows:
    """Matrices of mixed modes beside uniform ones."""
    result = run.vkq("bench matmul --suite mixed --size 14336x4096 --size 16384x16384 --batch 1")
    yield from (row for row in result["products"] if row["time_over"])


@benchmark
def training(run: Run) -> Rows:
    """GPT-2 training in TF32 and FP16. Needs PyTorch for CUDA."""
    rows = run.script("training.py")["rows"]
    for name in dict.fromkeys(row["matmuls"] for row in rows):
        own = [row for row in rows if row["matmuls"] == name]
        worst = {"cosine": min, "relative_l2": max, "cosine_of_change": min}
        yield {
            "matmuls": name,
            **{f"batch_{row['batch']}": row["tokens_per_s"] for row in own},
            **{key: pick(row[key] for row in own) for key, pick in worst.items()},
        }


def _perplexity(run: Run, model: str, options: str) -> dict[str, float]:
    result = run.vkq(f"perplexity {model} --backend numpy {options}", run.inputs.test_text)
    return {"perplexity": result["perplexity"]}


@benchmark
def uncalibrated(run: Run) -> Rows:
    """Perplexity as stored, and with --bits alone. Needs --test-text."""
    for model, options in (SMOL, ""), (SMOL, "--bits 4.5"), (GPT2, ""), (GPT2, "--head-bits 8"):
        weights = f"`{options}`" if options else "as stored"
        yield {"model": model, "weights": weights} | _perplexity(
            run, model, f"--chunks 16 {options}"
        )


@benchmark
def head_bits(run: Run) -> Rows:
    """Perplexity with a narrower head. Needs --test-text."""
    for model in SMOL, GPT2:
        for bits in 16, 8, 6, 4:
            score = _perplexity(run, model, f"--chunks 4 --head-bits {bits}")
            yield {"model": model, "head_bits": bits} | score


@benchmark
def activations_4_bit(run: Run) -> Rows:
    """KL divergence by the columns that share an activation scale. Needs --test-text."""
    for model, chunks in (SMOL, 4), ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2):
        command = f"activation_scales.py {model} --chunks {chunks} --round 4 128 --round 4 64"
        for row in run.script(command, run.inputs.test_text)["rows"]:
            yield {"model": model.partition("/")[2]} | row


@benchmark
def parallel_quality(run: Run) -> Rows:
    """Perplexity with layers side by side. Needs --test-text."""
    for span in LAYER_PAIRS:
        options = f"--chunks 16 --bits 4.5 --parallel-layers {span}"
        yield {"layers": span} | _perplexity(run, SMOL, options)


def _calibrated(run: Run, model: str, *options: str) -> Rows:
    texts = run.inputs.calibration_text, run.inputs.test_text
    yield from run.script(f"quality.py {model}", *texts, *options)["rows"]


@benchmark
def quality(run: Run) -> Rows:
    """Perplexity against bits for vkq quantize. Needs both texts."""
    peer = json.loads((RECORDS / "quality-llama-cpp.json").read_bytes())["rows"]
    points = (f"{row['size']}={row['perplexity']}" for row in peer)
    plot = os.path.relpath(RECORDS / "quality.png")
    yield from _calibrated(run, SMOL, "--plot", plot, "--peer", *points)


@benchmark
def quality_cost(run: Run) -> Rows:
    """Time and memory of vkq quantize. Needs both texts, and an empty VKQ_CACHE."""
    yield from _calibrated(run, SMOL, "--cases", "sampled:4.5")


@benchmark
def quality_high(run: Run) -> Rows:
    """Perplexity with a calibration file and high effort. Needs both texts, and PyTorch."""
    cases = (f"file:{bits},effort=high" for bits in (4.5, 3.44, 2.63, 2.06))
    yield from _calibrated(run, SMOL, "--cases", *cases)


@benchmark
def quality_formats(run: Run) -> Rows:
    """Perplexity of one mode, SQ-format and narrow activations. Needs both texts."""
    sizes = ["bipolar3", "3.233", "sq,sparsity=0.5", "8.34", "sq,sparsity=0.75", "6.34"]
    sizes += ["sq,sparsity=0.875", "5.34", "bipolar4", "bipolar4,act-bits=4"]
    sizes += ["bipolar4,act-sparsity=0.75", "bipolar4,act-sparsity=0.75,act-masks=dynamic"]
    yield from _calibrated(run, SMOL, "--cases", *(f"file:{size}" for size in sizes))


@benchmark
def quality_gpt2(run: Run) -> Rows:
    """Perplexity of vkq quantize on GPT-2. Needs both texts."""
    sizes = "sq", "4.5", "4.5,act-sparsity=0.75", "4.5,act-bits=4"
    yield from _calibrated(run, GPT2, "--cases", *(f"file:{size}" for size in sizes))


@benchmark
def vendors(run: Run) -> Rows:
    """Spills and instructions in Mesa's compilers for other vendors' GPUs. It needs no GPU."""
    for slow in "", "mali-g610 pi-5":
        yield from run.script(f"check_vendors.py {slow} --no-budgets", folder="scripts")["rows"]


@benchmark
def adreno_740(run: Run) -> Rows:
    """Instructions of the four pipelines and of two variants, as compiled for an Adreno 740."""
    yield from run.script("check_vendors.py --paper", folder="scripts")["rows"]
