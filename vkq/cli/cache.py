"""`vkq cache`."""

from typing import TYPE_CHECKING, Any

import click

from vkq.cli import options
from vkq.cli.tables import print_table
from vkq.cli.terminal import note, print_json

if TYPE_CHECKING:
    from vkq.tools.storage import Entry


@click.group()
def cache() -> None:
    """Show or remove what vkq has stored."""


@cache.command("list")
@options.json_option
def list_entries(as_json: bool) -> None:
    """List downloads, quantized copies and kernels, with their sizes."""
    from vkq.files import cache_dir
    from vkq.tools import storage

    found = storage.entries()
    if as_json:
        print_json({"folder": str(cache_dir()), **_facts(found)})
    else:
        _show(found, "Stored")


@cache.command()
@options.json_option
def prune(as_json: bool) -> None:
    """Remove what is of no more use.

    That is what killed runs left, and quantized copies of models that have changed or gone.
    """
    from vkq.tools import storage

    _report(storage.remove(storage.useless_entries()), as_json)


@cache.command()
@click.argument("model", required=False)
@options.json_option
def clear(model: str | None, as_json: bool) -> None:
    """Remove all that vkq has computed, or MODEL's quantized copies.

    Downloads stay in Hugging Face's cache, which other programs share.
    """
    from vkq.tools import storage

    chosen = storage.entries() if model is None else storage.entries_of(model)
    _report(storage.remove(chosen), as_json)
    if any(entry.kind == storage.DOWNLOAD for entry in chosen):
        note("Downloads stay, as other programs share them: use `hf cache rm model/OWNER/REPO`")


def _report(removed: "list[Entry]", as_json: bool) -> None:
    if as_json:
        print_json(_facts(removed))
    else:
        _show(removed, "Removed")


def _facts(found: "list[Entry]") -> dict[str, Any]:
    rows = [
        {"model": e.model, "kind": e.kind, "details": e.details, "bytes": e.size}
        | {"paths": list(map(str, e.paths))}
        for e in found
    ]
    return {"entries": rows, "bytes": sum(entry.size for entry in found)}


def _show(found: "list[Entry]", verb: str) -> None:
    rows = [
        (e.model or "-", f"{e.kind} ({e.details})" if e.details else e.kind, _megabytes(e.size))
        for e in found
    ]
    if rows:
        print_table(("Model", "Kind", "Size"), rows)
    click.echo(f"{verb}: {_megabytes(sum(e.size for e in found)) if found else 'nothing'}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
