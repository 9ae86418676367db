"""Runs benchmarks into bench/results/, and writes docs/results.md and the README's figures.

\b
    python bench/results.py                  # only writes the pages
    python bench/results.py speed overlap    # measures these again first
    python bench/results.py --list
"""

import platform
import shlex
from typing import Any

import click
from results_page import RECORDS, rendered_pages
from results_record import current_commit, new_record, record_text, write
from results_suite import BENCHMARKS, Inputs, Run


def measure(name: str, inputs: Inputs, hardware: str | None, commit: str) -> dict[str, Any]:
    """A record: the benchmark's rows, and how they were obtained."""
    run = Run(inputs)
    rows = list(BENCHMARKS[name](run))
    hardware = hardware or ", ".join(dict.fromkeys(run.devices)) or platform.machine()
    return new_record([shlex.join(command) for command in run.commands], hardware, commit, rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--list", "listing", is_flag=True, help="Say what each benchmark measures.")
@click.option("--hardware", help="What the page calls this machine.  [default: the device's name]")
@click.option("--commit", help="Of the code that is measured.  [default: from git]")
@click.option("--test-text", default=Inputs.test_text, help="For perplexity.")
@click.option("--calibration-text", default=Inputs.calibration_text)
@click.option("--llama-bench", multiple=True, help="For the race, as bench/race.py takes it.")
@click.option("--race-file", multiple=True, help="A GGUF for the race.  [default: random weights]")
@click.option("--render/--no-render", default=True, help="Write the pages afterwards.")
def main(
    names: tuple[str, ...],
    listing: bool,
    hardware: str | None,
    commit: str | None,
    render: bool,
    **inputs: Any,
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
