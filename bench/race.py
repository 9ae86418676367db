"""Gives vkq and llama.cpp the same GGUF files, on the same device, and compares them.

\b
    python bench/race.py FILE.gguf... --out FOLDER

llama.cpp is llama-bench or llama-cpp-python. Each heat, which is one file on one backend, is added
to FOLDER/race.json as it ends. docs/guides/measuring.md has the method.
"""

import json
import shlex
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from race_process import Heat, HeatError
from race_sides import Figures, choose_peer, run_peer, run_vkq
from results_page import environment
from results_record import current_commit, new_record, record_text, write

from vkq.backends import list_devices
from vkq.checkpoints.gguf.parts import all_parts, first_part, open_part
from vkq.errors import Error
from vkq.tools.random_weights import SHAPES
from vkq.tools.speed import WARM_UP_SECONDS

BACKENDS = {"vulkan": "Vulkan", "cuda": "CUDA"}

Row = dict[str, Any]


def run_heat(heat: Heat, programs: list[str]) -> Row:
    """A row of the record. The peer's figures have the same keys as vkq's, after `peer_`."""
    parts = all_parts(first_part(open_part(Path(heat.file)), None), None)
    size = sum(part.path.stat().st_size for part in parts)
    program = choose_peer(heat, programs)
    ours = run_vkq(heat)
    click.echo(f"  vkq: {json.dumps(_columns(ours, size))}", err=True)
    peer = run_peer(heat, program)
    click.echo(f"  {peer['name']}: {json.dumps(_columns(peer, size))}", err=True)
    if ours["device"] not in peer["device"]:
        raise HeatError(
            f"vkq ran on {ours['device']}, but llama.cpp on {peer['device']}: give --device"
        )
    return (
        {"file": Path(heat.file).name, "file_mb": size / 1e6, "backend": BACKENDS[heat.backend]}
        | {"device": ours["device"], "peer": peer["name"]}
        | {"prompt": heat.prompt, "tokens": heat.tokens, "repeats": heat.repeats}
        | ({"sequences": heat.sequences} if heat.sequences > 1 else {})
        | ({"depth": heat.depth} if heat.depth else {})
        | _columns(ours, size)
        | {f"peer_{key}": value for key, value in _columns(peer, size).items()}
        | {f"{phase}_ratio": round(ours[phase] / peer[phase], 3) for phase in ("decode", "prefill")}
    )


def _columns(figures: Figures, file_bytes: int) -> dict[str, float]:
    """A side's figures in the record's units, without those that could not be had."""
    units = {
        "decode_tokens_per_s": ("decode", 1),
        "prefill_tokens_per_s": ("prefill", 1),
        "load_s": ("load_s", 1),
        "first_token_s": ("first_token_s", 1),
        "device_mb": ("device_bytes", 1e6),
        "weights_to_file": ("weight_bytes", file_bytes),
        "host_mb": ("host_bytes", 1e6),
    }
    known = {key: unit for key, unit in units.items() if figures.get(unit[0]) is not None}
    return {key: round(figures[name] / unit, 3) for key, (name, unit) in known.items()}


def add_heat(path: Path, row: Row, hardware: str | None) -> None:
    """Keeps the record's other heats on this device, so that one heat can be run again alone."""
    earlier = json.loads(path.read_bytes())["rows"] if path.exists() else []
    heats = {
        (r["file"], r["backend"]): r for r in [*earlier, row] if r.get("device") == row["device"]
    }
    rows = list(heats.values())
    commands, commits = (list(dict.fromkeys(r[key] for r in rows)) for key in ("command", "commit"))
    record = new_record(commands, hardware or row["device"], ", ".join(commits), rows)
    write(path, record_text(record))


def random_files(shape: str, folder: Path) -> list[Path]:
    from synthetic_gguf import write_gguf

    paths = {kind: folder / f"{shape}-{kind}.gguf" for kind in ("Q1_0", "Q2_K", "Q4_0")}
    for kind, path in paths.items():
        write_gguf(path, SHAPES[shape], kind)
    return list(paths.values())


def _command() -> str:
    """This command for the record, with each path cut down to its last name."""
    words = (Path(word).name if Path(word).is_absolute() else word for word in sys.argv[1:])
    return shlex.join(["python", "bench/race.py", *words])


def _programs(given: tuple[str, ...]) -> list[str]:
    for program in given:
        if shutil.which(program) is None:
            raise click.ClickException(f"cannot run {program}: check --llama-bench")
    programs = [program for program in given or ["llama-bench"] if shutil.which(program)]
    if not programs and find_spec("llama_cpp") is None:
        raise click.ClickException(
            "llama.cpp is missing: give --llama-bench, or install llama-cpp-python"
        )
    return programs


def _usable_backends() -> list[str]:
    usable = {info.backend for info in list_devices() if info.usable}
    if not usable & BACKENDS.keys():
        raise click.ClickException("there is no Vulkan or CUDA device: see `vkq devices`")
    return [name for name in BACKENDS if name in usable]


_COUNT = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--shape",
    type=click.Choice(list(SHAPES)),
    default="llama-8b",
    help="With no FILES: of temporary ones with random weights.",
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    type=click.Choice(list(BACKENDS)),
    help="[default: each that has a device]",
)
@click.option("--device", type=int, help="An index, from `vkq devices`.")
@click.option("--llama-bench", "given", multiple=True, help="Repeat it for each backend's build.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--prompt", "-p", type=_COUNT, default=512)
@click.option("--tokens", "-n", type=_COUNT, default=128)
@click.option(
    "--sequences", type=_COUNT, default=1, help="Decode so many at once, into race-batch.json."
)
@click.option(
    "--depth",
    "-d",
    type=click.IntRange(min=0),
    default=0,
    help="Decode after so many tokens, into race-depth.json.",
)
@click.option("--repeats", "-r", type=_COUNT, default=5, help="Runs to take the median of.")
@click.option("--warm-up", default=WARM_UP_SECONDS, help="Seconds of work before those runs.")
@click.option("--timeout", default=900.0, help="Seconds after which a process is stopped.")
@click.option("--hardware", help="What the record calls this machine.  [default: the device]")
@click.option("--commit", help="Of the code that is measured.  [default: from git]")
@click.option("--note", help="A sentence about the files, for the results page.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(
    files: tuple[Path, ...],
    shape: str,
    backends: tuple[str, ...],
    given: tuple[str, ...],
    out: Path,
    hardware: str | None,
    commit: str | None,
    note: str | None,
    as_json: bool,
    **work: Any,
) -> None:
    if work["depth"] and work["sequences"] > 1:
        raise click.UsageError("--depth is for one sequence: leave out --sequences")
    kind = "-depth" if work["depth"] else "-batch" if work["sequences"] > 1 else ""
    programs, chosen = _programs(given), backends or _usable_backends()
    note = note or ("" if files else "The files hold random weights.")
    source = {"note": note, "commit": commit or current_commit(), "command": _command()}
    out.mkdir(parents=True, exist_ok=True)
    rows, failed, record = [], [], f"race{kind}.json"
    with tempfile.TemporaryDirectory() as folder:
        for file in files or random_files(shape, Path(folder)):
            for backend in chosen:
                click.echo(title := f"{file.name} on {BACKENDS[backend]}", err=True)
                try:
                    rows.append(run_heat(Heat(str(file), backend, **work), programs) | source)
                except (HeatError, Error) as error:
                    click.echo(f"  failed: {error}", err=True)
                    failed.append(title)
                else:
                    add_heat(out / record, rows[-1], hardware)
    if rows and as_json:
        click.echo(json.dumps({"device": rows[0]["device"], "rows": rows}))
    elif rows:
        tables = environment().get_template("race-tables.md.j2").module
        click.echo(f"{tables.speed(rows)}\n\n{tables.loading(rows)}")
    if failed:
        raise click.ClickException(f"these heats failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
