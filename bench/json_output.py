"""Runs vkq, or another script, in a process of its own, and reads the JSON that it prints."""

import json
import subprocess
import sys
from typing import Any

import click


def python_json(*arguments: object) -> Any:
    """The result of `python ARGUMENTS --json`. Its warnings are passed on."""
    command = [sys.executable, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    for line in done.stderr.splitlines():
        if line.startswith("Warning"):  # such as a tier that the self-test took away
            click.echo(line, err=True)
    return json.loads(done.stdout)


def vkq_json(*arguments: object) -> Any:
    return python_json("-m", "vkq", *arguments)
