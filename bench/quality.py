"""Perplexity against bits for `vkq quantize`: the tables and the plot in docs/results.md.

    python bench/quality.py MODEL CALIBRATION_FILE TEST_FILE --results FILE --plot FILE

Each case is `file` or `sampled`, a colon, and a budget, a mode or `sq`. More options of
`vkq quantize` may follow after commas, as in `file:sq,sparsity=0.75`. Cases that the results file
already holds are not run again. Times and memory are measured as on Linux. Beside the perplexity
stand KL divergences from the float model: on held-out text, on code and on chat.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import vkq
from vkq.files import atomic_write
from vkq.models import open_checkpoint

BUDGETS = ("4.5", "3.44", "2.63", "2.06")
CASES = [f"sampled:{bits}" for bits in BUDGETS]
LABELS = {"file": "vkq, calibration file", "sampled": "vkq, default calibration"}
# None of these is among the openings of the default calibration text.
REQUESTS = (
    "How does a refrigerator keep food cold?",
    "Give me advice for my first job interview.",
    "Describe a good day out with two small children.",
    "What are the arguments for and against nuclear power?",
    "Write a toast for my brother's wedding.",
    "Why did the Roman Empire fall?",
    "How do I start to learn the guitar?",
    "Explain compound interest, with an example.",
)
KL_CHUNKS = 4


def run_vkq(*arguments: object) -> dict:
    """The command's JSON, and what it cost."""
    command = [sys.executable, "-m", "vkq", *map(str, arguments), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return json.loads(output) | {
        "wall_s": time.perf_counter() - start,
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * 1024 / 1e6,
    }


def write_texts(options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """The float model's greedy answers in its chat template, if it has one, and Python code."""
    texts = {"code": Path(textwrap.__file__)}
    tokenizer = open_checkpoint(options.model).tokenizer
    if tokenizer.has_chat_template:
        turns = []
        with vkq.load(options.model, backend=options.backend, context=4096) as model:
            for request in REQUESTS:
                turns.append({"role": "user", "content": request})
                answer = model.generate(turns[-1:], max_tokens=320, temperature=0)
                turns.append({"role": "assistant", "content": "".join(answer)})
        texts["chat"] = folder / "chat.txt"
        texts["chat"].write_text(tokenizer.spell(tokenizer.encode_chat(turns)), "utf-8")
    return texts


def measure(case: str, texts: dict[str, Path], options: argparse.Namespace) -> dict:
    text, _, rest = case.partition(":")
    size, *more = rest.split(",")
    kind = "--bits" if size[0].isdigit() else "--format" if size == "sq" else "--mode"
    settings = [kind, size, *(f"--{option}" for option in more), "--backend", options.backend]
    if text == "file":
        settings += ["--calibration", options.calibration]
    with tempfile.TemporaryDirectory() as folder:
        made = run_vkq("quantize", options.model, "-o", folder, *settings)
        scored = run_vkq(
            "perplexity", folder, options.test, "--chunks", 16, "--backend", options.backend
        )
        for kind, path in texts.items():
            settings = ["--text", path, "--chunks", KL_CHUNKS, "--backend", options.backend]
            made[f"{kind}_kl"] = run_vkq("compare", options.model, folder, *settings)[
                "kl_divergence"
            ]
    return made | {"perplexity": scored["perplexity"]}


def plot(results: dict[str, dict], options: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    lines = {"llama.cpp": [tuple(map(float, point.split("="))) for point in options.peer]}
    for case, result in results.items():
        text, _, size = case.partition(":")
        kind = "" if size[0].isdigit() else ", SQ" if size.startswith("sq") else ", one mode"
        label = LABELS[text] + kind + ", high effort" * ("effort=high" in size)
        lines.setdefault(label, []).append((result["bits_per_weight"], result["perplexity"]))
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        if points:
            style = "x" if label.endswith("one mode") else "o-"
            axes.plot(*zip(*sorted(points), strict=True), style, label=label, markersize=5)
    if options.original:
        axes.axhline(options.original, color="gray", linestyle=":", label="float")
    axes.set(xlabel="Bits per weight", ylabel="Perplexity", yscale="log", title=options.model)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:g}"[0] in "235" else "")
    axes.legend()
    with atomic_write(options.plot) as file:
        figure.savefig(file, format=options.plot.suffix[1:], dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--cases", nargs="*", default=CASES, metavar="TEXT:SIZE")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the results in")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--peer", nargs="*", default=[], metavar="BITS=PERPLEXITY")
    parser.add_argument("--original", type=float, help="the float model's perplexity, to plot")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    options = parser.parse_args()
    if wrong := [case for case in options.cases if not re.match(r"(file|sampled):\w", case)]:
        parser.error(f"case {wrong[0]} must be like file:4.5 or sampled:bipolar3")

    kept = options.results and options.results.exists()
    results = json.loads(options.results.read_text()) if kept else {}
    scratch = tempfile.TemporaryDirectory()
    texts = write_texts(options, Path(scratch.name))
    columns = ["bits_per_weight", "perplexity", "kl_divergence", *(f"{kind}_kl" for kind in texts)]
    columns += "wall_s", "cpu_s", "peak_mb"
    out = sys.stderr if options.json else sys.stdout
    print("case", *columns, sep="\t", file=out)
    for case in options.cases:
        if case not in results:
            results[case] = measure(case, texts, options)
            if options.results:
                with atomic_write(options.results) as file:
                    file.write(json.dumps(results, indent=1).encode())
        print(
            case, *(f"{results[case][key]:.4g}" for key in columns), sep="\t", file=out, flush=True
        )
    if options.plot:
        plot({case: results[case] for case in options.cases}, options)
    if options.json:
        rows = [
            dict(zip(("text", "size"), case.split(":", 1), strict=True))
            | {key: results[case][key] for key in columns}
            for case in options.cases
        ]
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
