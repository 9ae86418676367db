"""Compiles the pipelines that vkq would choose on other vendors' GPUs, with Mesa and no GPU.

Nothing runs: these are a compiler's counts, and not speeds. Without a TARGET, it takes all but the
slow ones: hd-620, and under qemu mali-g610 and pi-5. It exits with 1 if a pipeline is refused,
spills beyond its budget, or misses the GPU's dot or matrix instructions.
"""

import json
from contextlib import closing
from typing import Any

import click
from vendors import studies
from vendors.compiler import Compiler
from vendors.sweep import Sweep
from vendors.targets import TARGETS, USUAL

_COLUMNS = "instr.", "regs", "occup.", "spills", "scratch", "dot", "matrix"


def _line(cells: tuple[object, ...], title: object) -> str:
    return "".join(f"{cell:>8}" for cell in cells) + f"  {title}"


def _sweep(compiler: Compiler, sample: bool, quiet: bool) -> tuple[dict[str, Any], list[str]]:
    def say(line: str) -> None:
        if not quiet:
            click.echo(line)

    say(f"\n{compiler.target.title}, with Mesa {compiler.version}\n{_line(_COLUMNS, 'pipeline')}")
    sweep = Sweep(compiler)
    for use, counts in sweep.run(sample):
        say(_line(counts, use))
    row, each = sweep.summary(), studies.chosen_per_weight(compiler)
    known = {form: count for form, count in each.items() if count}
    listed = ", ".join(f"{form} {count}" for form, count in known.items())
    say(f"Instructions for each weight in decode: {listed or 'not counted'}")
    say(
        f"{row['matmuls_that_spill']} of the {row['matmuls']} matmuls that must fit spill, "
        f"and {row['others_that_spill']} of {row['others']} other pipelines."
    )
    return row | known, sweep.faults


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)), metavar="[TARGET]...")
@click.option(
    "--sample", is_flag=True, help="Only the 8B's gate and up matmul, head and attention."
)
@click.option("--paper", is_flag=True, help="Compare pipelines and variants on the Adreno 740.")
@click.option("--no-budgets", is_flag=True, help="List the faults, and exit with 0 all the same.")
@click.option("--json", "as_json", is_flag=True, help="Print only a summary of each target.")
def main(
    names: tuple[str, ...], sample: bool, paper: bool, no_budgets: bool, as_json: bool
) -> None:
    rows, faults, versions = [], [], {}
    for name in ["adreno-740"] if paper else names or USUAL:
        with closing(Compiler(TARGETS[name])) as compiler:
            versions[compiler.version] = None
            if paper:
                rows += studies.paper(compiler)
            else:
                row, found = _sweep(compiler, sample, quiet=as_json)
                rows, faults = [*rows, row], faults + found
    if as_json or paper:
        device = f"no GPU, only the compilers of Mesa {' and '.join(versions)}"
        click.echo(json.dumps({"device": device, "rows": rows}, indent=None if as_json else 1))
    for fault in faults:
        click.echo(fault, err=True)
    if faults and not no_budgets:
        raise click.ClickException(f"{len(faults)} faults, listed above")


if __name__ == "__main__":
    main()
