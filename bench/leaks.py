"""Loads and closes a model many times, then generates for long, and watches the process grow.

    python bench/leaks.py MODEL --mode binary

It needs Linux and glibc. It fails if anything grows.
"""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import click

import vkq

# Allocators keep some slack, so memory may wander by this much.
ALLOWED = {"resident KiB": 8192, "files": 0, "threads": 0, "mappings": 8, "Python objects": 200}


def usage() -> dict[str, int]:
    gc.collect()
    # glibc keeps freed memory in an arena for each thread, and each device starts new threads.
    ctypes.CDLL(None).malloc_trim(0)
    own = Path("/proc/self")
    return {
        "resident KiB": int((own / "status").read_text().partition("VmRSS:")[2].split()[0]),
        "files": len(list((own / "fd").iterdir())),
        "threads": len(list((own / "task").iterdir())),
        "mappings": len((own / "maps").read_text().splitlines()),
        "Python objects": len(gc.get_objects()),
    }


def watch(what: str, total: int, work: Callable[[], int]) -> bool:
    """`work` returns how many it did. A tenth as many come first, to fill caches."""

    def repeat(count: int) -> None:
        while count > 0:
            count -= work()

    repeat(total // 10)
    before = usage()
    repeat(total)
    growth = {name: value - before[name] for name, value in usage().items()}
    changes = ", ".join(f"{name} {before[name]:,} {growth[name]:+,}" for name in growth)
    click.echo(f"{total:,} {what}: {changes}")
    return all(growth[name] <= most for name, most in ALLOWED.items())


@click.command(help=__doc__)
@click.argument("model")
@click.option("--loads", default=200)
@click.option("--tokens", default=20_000)
@click.option("--backend", default="vulkan")
@click.option("--mode", help="As in `vkq run`. Binary kernels are the quickest to compile.")
def main(model: str, loads: int, tokens: int, backend: str, mode: str | None) -> None:
    def generate(loaded: vkq.Model, count: int) -> int:
        "".join(loaded.generate("a", max_tokens=count, temperature=1.0))
        return loaded.statistics.generated_tokens if loaded.statistics else 0

    def load_and_close() -> int:
        with vkq.load(model, backend=backend, mode=mode) as loaded:
            generate(loaded, 2)
        return 1

    try:
        steady = watch("loads", loads, load_and_close)
        with vkq.load(model, backend=backend, mode=mode) as loaded:
            steady &= watch("tokens", tokens, lambda: generate(loaded, 200))
    except vkq.Error as error:
        raise click.ClickException(str(error)) from None
    if not steady:
        raise click.ClickException("the process grew")


if __name__ == "__main__":
    main()
