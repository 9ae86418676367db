"""Times vkq and llama.cpp's Vulkan back end in turn, on the same device.

    python bench/race.py --llama-bench PATH --out FOLDER

It writes race.png, and without --json also race.md. docs/guides/measuring.md has the method.
"""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from synthetic_gguf import HEAD_TYPE, bits_of, write_gguf

from vkq.files import atomic_write
from vkq.tools.plots.bars import check_plot, plot_bars
from vkq.tools.random_weights import SHAPES
from vkq.tools.speed import WARM_UP_SECONDS


@dataclass(frozen=True)
class Heat:
    """One run of llama.cpp, and the vkq formats that are set against it."""

    shape: str
    peer_type: str
    formats: tuple[str, ...]
    depth: int = 0


HEATS = [
    Heat("llama-8b", "Q1_0", ("--mode binary",)),
    Heat(
        "llama-8b", "Q2_K", ("--mode ternary", "--mode quaternary", "--mode mixed", "--bits 2.63")
    ),
    Heat("llama-8b", "Q4_0", ("--mode bipolar4", "--bits 4.5")),
    Heat("llama-8b", "Q2_K", ("--mode quaternary",), depth=4096),
    Heat("smollm2-135m", "Q4_0", ("--mode bipolar4", "--bits 4.5")),
]


def output_of(command: list[str], **environment: str) -> Any:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def run_peer(program: str, model: Path, counts: dict[str, int], device: int) -> dict[str, Any]:
    """Medians of the runs that follow a warm-up as long as vkq's."""

    def bench(changes: dict[str, int]) -> Any:
        command = [program, "-m", str(model), "-fa", "1", "-o", "json", *words(counts | changes)]
        return output_of(command, GGML_VK_VISIBLE_DEVICES=str(device))

    repeats = counts["-r"]
    runs = bench({"-r": repeats + 4})
    # With no Vulkan device it quietly uses the CPU.
    if "Vulkan" not in runs[0]["backends"] or not runs[0]["gpu_info"]:
        raise click.ClickException(f"{program} found no Vulkan device: try it with --list-devices")
    result = {"device": runs[0]["gpu_info"]}
    for run in runs:
        phase, other = ("prefill", "-n") if run["n_prompt"] else ("decode", "-p")
        if sum(run["samples_ns"][:-repeats]) < WARM_UP_SECONDS * 1e9:
            extra = math.ceil(WARM_UP_SECONDS * 1e9 / min(run["samples_ns"]))
            (run,) = bench({"-r": repeats + extra, other: 0})
        result[phase] = statistics.median(run["samples_ts"][-repeats:])
    return result


def words(counts: dict[str, int]) -> list[str]:
    return [str(word) for pair in counts.items() for word in pair]


def run_vkq(shape: str, options: list[str], device: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "vkq", "bench", "model", "--shape", shape, "--head-bits", "4"]
    result: dict[str, Any] = output_of(
        [*command, *options, "--backend", "vulkan", "--device", str(device), "--json"]
    )
    return result


@click.command(help=__doc__)
@click.option("--llama-bench", "program", default="llama-bench", help="Built with Vulkan.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--device", default=0, help="A Vulkan index, from `vkq devices`.")
@click.option(
    "--shape", type=click.Choice(sorted({heat.shape for heat in HEATS})), help="Only this one."
)
@click.option("--prompt", "-p", default=512)
@click.option("--tokens", "-n", default=128)
@click.option("--repeats", "-r", default=9, help="Runs to take the median of, after warming up.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(
    program: str,
    out: Path,
    device: int,
    shape: str | None,
    prompt: int,
    tokens: int,
    repeats: int,
    as_json: bool,
) -> None:
    if shutil.which(program) is None:
        raise click.ClickException(
            f"cannot run {program}: install llama.cpp, or give --llama-bench"
        )
    out.mkdir(parents=True, exist_ok=True)
    check_plot(out / "race.png")
    lines: dict[str, list[str]] = {"decode": [], "prefill": []}
    rows = []
    bars: dict[str, dict[tuple[str, str], float]] = {"decode": {}, "prefill": {}}
    with tempfile.TemporaryDirectory() as folder:
        for heat in [heat for heat in HEATS if shape in (None, heat.shape)]:
            model = Path(folder, f"{heat.shape}-{heat.peer_type}.gguf")
            if not model.exists():
                write_gguf(model, SHAPES[heat.shape], heat.peer_type)
            counts = {
                "-p": 0 if heat.depth else prompt,
                "-n": tokens,
                "-d": heat.depth,
                "-r": repeats,
            }
            peer = run_peer(program, model, counts, device)
            for options in heat.formats:
                ours = run_vkq(heat.shape, options.split() + words(counts), device)
                if ours["device"] not in peer["device"]:
                    raise click.ClickException(
                        f"vkq ran on {ours['device']}, but llama.cpp on {peer['device']}"
                    )
                for phase in lines.keys() & peer.keys():
                    work = f"{heat.shape} {phase}" + (
                        f" after {heat.depth:,}" if heat.depth else ""
                    )
                    speed = ours[f"{phase}_tokens_per_s"]
                    rows.append(
                        {"shape": heat.shape, "phase": phase, "depth": heat.depth}
                        | {"options": options, "bits": ours["bits_per_weight"]}
                        | {"tokens_per_s": speed, "peer": heat.peer_type}
                        | {"peer_bits": bits_of(heat.peer_type), "peer_tokens_per_s": peer[phase]}
                        | {"ratio": speed / peer[phase]}
                    )
                    cells = [work, f"`{options}`", f"{ours['bits_per_weight']:.3f}", number(speed)]
                    cells += [heat.peer_type, f"{bits_of(heat.peer_type):.3f}", number(peer[phase])]
                    cells.append(f"**{speed / peer[phase]:.2f}×**")
                    lines[phase].append(f"| {' | '.join(cells)} |")
                    click.echo(lines[phase][-1], err=True)
                    bars[phase][work, f"llama.cpp {heat.peer_type}"] = peer[phase]
                    bars[phase][work, f"vkq {options}"] = speed
    plot_bars(out / "race.png", bars["decode"] | bars["prefill"], ours["device"], "tokens/s")
    if as_json:
        click.echo(json.dumps({"device": ours["device"], "rows": rows}))
        return
    table = [
        f"{ours['device']}.",
        f"Medians of {repeats}: prefill of {prompt} tokens, decode of {tokens}.",
        f"Head: {ours['head_bits_per_weight']:.1f} bits, against {bits_of(HEAD_TYPE):.1f}.",
        "",
        "| Work | vkq | Bits | Tokens/s | llama.cpp | Bits | Tokens/s | Ratio |",
        "|---|---|--:|--:|---|--:|--:|--:|",
        *lines["decode"],
        *lines["prefill"],
    ]
    with atomic_write(out / "race.md") as file:
        file.write("\n".join([*table, ""]).encode())
    click.echo("\n".join(table))


def number(speed: float) -> str:
    return f"{speed:,.{0 if speed >= 100 else 2}f}"


if __name__ == "__main__":
    main()
