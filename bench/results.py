"""Runs benchmarks into bench/results/, and writes docs/results.md and the README's figures.

\b
    python bench/results.py                  # only writes the pages
    python bench/results.py speed overlap    # measures these again first
    python bench/results.py --list
"""

import json
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

import click
from results_page import RECORDS, ROOT, rendered_pages
from results_suite import BENCHMARKS, Inputs, Run

from vkq.files import atomic_write


def current_commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise click.UsageError("git cannot name this commit: give --commit") from None


def measure(name: str, inputs: Inputs, hardware: str | None, commit: str) -> dict[str, Any]:
    """A record: the benchmark's rows, and how they were obtained."""
    run = Run(inputs)
    rows = list(BENCHMARKS[name](run))
    return {
        "commands": [shlex.join(command) for command in run.commands],
        "hardware": hardware or ", ".join(dict.fromkeys(run.devices)) or platform.machine(),
        "commit": commit,
        "carried_over": False,
        "rows": rows,
    }


def record_text(record: dict[str, Any]) -> str:
    """JSON with a line for each command and each row, so that a diff is easy to read."""

    def text(value: object) -> str:
        if not isinstance(value, list):
            return json.dumps(value, ensure_ascii=False)
        return "[\n" + ",\n".join(f"    {text(item)}" for item in value) + "\n  ]"

    return "{\n" + ",\n".join(f'  "{key}": {text(v)}' for key, v in record.items()) + "\n}\n"


def write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--list", "listing", is_flag=True, help="Say what each benchmark measures.")
@click.option("--hardware", help="What the page calls this machine.  [default: the device's name]")
@click.option("--commit", help="Of the code that is measured.  [default: from git]")
@click.option("--test-text", default=Inputs.test_text, help="For perplexity.")
@click.option("--calibration-text", default=Inputs.calibration_text)
@click.option("--llama-bench", default=Inputs.llama_bench, help="Built with Vulkan, for the race.")
@click.option("--render/--no-render", default=True, help="Write the pages afterwards.")
def main(
    names: tuple[str, ...],
    listing: bool,
    hardware: str | None,
    commit: str | None,
    render: bool,
    **inputs: str,
) -> None:
    if listing:
        for name, benchmark in BENCHMARKS.items():
            click.echo(f"{name:<22}{benchmark.__doc__}")
        return
    for name in names:
        commit = commit or current_commit()  # once, as a new record makes the tree dirty
        record = measure(name, Inputs(**inputs), hardware, commit)
        write(RECORDS / f"{name}.json", record_text(record))
    if render:
        for path, text in rendered_pages().items():
            write(path, text)


if __name__ == "__main__":
    main()
