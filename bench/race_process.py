"""Runs one side of the race in a process of its own, and watches it from outside."""

import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from host_memory import HostMemory


class HeatError(Exception):
    """One heat has failed. The others go on."""


@dataclass(frozen=True)
class Heat:
    """One file on one backend, and the work that both sides do with it."""

    file: str
    backend: str
    device: int | None
    prompt: int
    tokens: int
    repeats: int
    warm_up: float  # in seconds, as is the limit for each process
    timeout: float
    sequences: int = 1  # that decode together
    depth: int = 0  # tokens in the cache before decode

    @property
    def context(self) -> int:
        return max(self.prompt, self.depth + self.tokens) + 1


@dataclass(frozen=True)
class Finished:
    """What a process printed. Times are `time.time()`, which processes share."""

    started: float
    result: Any  # the JSON on its standard output
    log: list[tuple[float, str]]  # each line of its standard error, with the time it came
    memory: HostMemory


def run_watched(
    command: list[str], timeout: float, environment: Mapping[str, str] | None
) -> Finished:
    with tempfile.TemporaryFile() as output:
        started = time.time()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, env=environment)
        limit = threading.Timer(timeout, process.kill)
        with process, closing(HostMemory(process.pid)) as memory:
            limit.start()
            try:
                log = [(time.time(), line.decode(errors="replace")) for line in process.stderr]
                process.wait()
            finally:
                limit.cancel()
                process.kill()
        name = " ".join(Path(word).name for word in command[:2])
        if process.returncode and time.time() - started >= timeout:
            raise HeatError(f"{name} took over {timeout:g} s: raise --timeout")
        if process.returncode:
            ending = "".join(line for _, line in log[-8:]).rstrip()
            raise HeatError(f"{name} ended with status {process.returncode}:\n{ending}")
        output.seek(0)
        try:
            return Finished(started, json.load(output), log, memory)
        except ValueError as error:
            raise HeatError(f"{name} printed no JSON ({error})") from None
