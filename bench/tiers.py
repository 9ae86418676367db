"""Decode speed of the portable tier alone, beside the tiers that the device would use.

    python bench/tiers.py

It prints a Markdown table. docs/devices.md has the results.
"""

import json
import subprocess
import sys
from typing import Any

import click

from vkq.tools.random_weights import SHAPES

COLUMNS = {"Portable": "portable", "Portable, at the floor": "android-baseline", "Default": None}


def decode(profile: str | None, arguments: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "vkq", "bench", "model", "--backend", "vulkan", "--json"]
    command += [*arguments, *(["--profile", profile] if profile else [])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    for line in done.stderr.splitlines():
        if line.startswith("Warning"):  # such as a tier that the self-test took away
            click.echo(line, err=True)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="llama-8b")
@click.option("--mode", "modes", multiple=True, default=["binary", "ternary", "quaternary"])
@click.option("--device", help="An index or part of a name, from `vkq devices`.")
@click.option("--tokens", "-n", default=128)
@click.option("--repeats", "-r", default=9, help="Runs to take the median of, after warming up.")
def main(shape: str, modes: list[str], device: str | None, tokens: int, repeats: int) -> None:
    # The head is race.py's, so these figures can be set beside llama.cpp's from there.
    common = ["--shape", shape, "--head-bits", "4", "-p", "0", "-n", str(tokens)]
    common += ["-r", str(repeats), *(["--device", device] if device else [])]
    click.echo(f"| Mode | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for mode in modes:
        results = [decode(profile, [*common, "--mode", mode]) for profile in COLUMNS.values()]
        speeds = (f"{result['decode_tokens_per_s']:,.1f}" for result in results)
        click.echo(f"| {mode} | {' | '.join(speeds)} |")
    click.echo(f"\nTokens/s of {shape} on {results[-1]['device']}, medians of {repeats}.")


if __name__ == "__main__":
    main()
