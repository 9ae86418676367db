"""Writes a record: a benchmark's rows, and how they were obtained."""

import json
import subprocess
from pathlib import Path
from typing import Any

import click
from results_page import ROOT

from vkq.files import atomic_write


def current_commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise click.UsageError("git cannot name this commit: give --commit") from None


def new_record(
    commands: list[str], hardware: str, commit: str, rows: list[dict[str, Any]]
) -> dict[str, Any]:
    return {
        "commands": commands,
        "hardware": hardware,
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
