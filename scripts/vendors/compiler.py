"""Compiles tasks for a target in a worker, and keeps the driver's answers by their content."""

import gzip
import hashlib
import json
import subprocess
import tempfile
from dataclasses import is_dataclass
from typing import Any, get_type_hints

import click

from vendors import mesa
from vendors.counts import Counts, read_counts
from vendors.targets import Target
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.limits import require_within, specialization
from vkq.backends.spirv.pipelines import pipeline
from vkq.dispatch.tasks import Task
from vkq.errors import DeviceLimitError
from vkq.files import atomic_write


class Refused(Exception):
    """A task is past the device's limits, or the driver refused it or crashed on it."""


class Compiler:
    def __init__(self, target: Target) -> None:
        self.target, self.version = target, mesa.version(target.driver.architecture)
        self._start()

    def counts(self, task: Task) -> Counts:
        answer = self.answer(task)
        return read_counts(answer["statistics"], answer["assembly"])

    def answer(self, task: Task) -> dict[str, Any]:
        constants = specialization(task, self.caps)
        try:
            require_within(task, constants, self.caps)
        except DeviceLimitError as error:
            raise Refused(error) from None
        facts = repr((self.version, self.target.gpu, self.caps.subgroup, constants)).encode()
        digest = hashlib.sha256(facts + pipeline(task.kernel).code).hexdigest()
        path = mesa.FOLDER / "answers" / f"{digest[:24]}.json.gz"
        if not path.exists():
            answer = self._ask(task)
            with atomic_write(path) as file:
                file.write(gzip.compress(json.dumps(answer).encode(), 1))
        return json.loads(gzip.decompress(path.read_bytes()))

    def close(self) -> None:
        self._worker.kill()
        self._worker.communicate()
        self._log.close()

    def _start(self) -> None:
        python, environment = mesa.python_on(self.target)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        command = [*python, str(mesa.HERE / "worker.py")]
        self._worker = subprocess.Popen(command, env=environment, text=True, **pipes)
        if not (line := self._worker.stdout.readline()):
            raise click.ClickException(f"{self.target.title} does not start: {self._last_words()}")
        self.caps = _capabilities(json.loads(line))

    def _ask(self, task: Task) -> dict[str, Any]:
        print(json.dumps([task.kernel, task.constants]), file=self._worker.stdin, flush=True)
        if not (line := self._worker.stdout.readline()):
            cause = self._last_words()
            self.close()
            self._start()
            raise Refused(f"the driver crashed: {cause}")
        answer = json.loads(line)
        if "refused" in answer:
            raise Refused(answer["refused"])
        return answer

    def _last_words(self) -> str:
        status = self._worker.wait()
        self._log.seek(0)
        return f"status {status}. {self._log.read()[-1000:]}"


def _capabilities(fields: dict[str, Any]) -> Capabilities:
    def rebuilt(kind: Any, value: Any) -> Any:
        if is_dataclass(kind):
            return kind(
                **{name: rebuilt(t, value[name]) for name, t in get_type_hints(kind).items()}
            )
        return kind(value) if isinstance(value, list) else value

    return rebuilt(Capabilities, fields)
