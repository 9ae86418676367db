"""Waves and their dispatches, in the JSON trace format that Perfetto opens."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vkq.dispatch.waves import Wave
from vkq.errors import InputError
from vkq.files import write_result

_CAVEAT = "Times are those of whole waves. A dispatch is drawn across its wave, and may be shorter."


def check_trace(path: Path) -> None:
    """Refuses a trace that cannot be written, before the measurements take their time."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def write_trace(path: Path, device: str, runs: Mapping[str, Iterable[tuple[Wave, float]]]) -> None:
    """Writes each run, of waves with their seconds, as a process that starts at time 0."""
    events = [
        event
        for number, (name, run) in enumerate(runs.items(), 1)
        for event in _events(number, name, run)
    ]
    trace = {"traceEvents": events, "otherData": {"device": device, "caveat": _CAVEAT}}
    try:
        with write_result(path) as file:
            file.write(json.dumps(trace).encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _events(process: int, name: str, run: Iterable[tuple[Wave, float]]) -> list[dict[str, Any]]:
    events, start, widest = [], 0, 0
    for index, (wave, seconds) in enumerate(run):
        length = round(seconds * 1e9)  # whole nanoseconds, so that rounding makes no slices overlap
        span = {"ph": "X", "pid": process, "ts": start / 1e3, "dur": length / 1e3}
        events.append(span | {"tid": 1, "name": f"wave {index}", "args": {"dispatches": len(wave)}})
        for track, task in enumerate(wave, 2):
            facts = {"pipeline": task.kernel, "workgroups": task.grid}
            events.append(span | {"tid": track, "name": task.label, "args": facts})
        start, widest = start + length, max(widest, len(wave))
    tracks = ["waves", *(f"dispatch {n + 1}" for n in range(widest))]
    names = [("process_name", 1, name), *(("thread_name", *pair) for pair in enumerate(tracks, 1))]
    return events + [
        {"ph": "M", "pid": process, "tid": track, "name": kind, "args": {"name": text}}
        for kind, track, text in names
    ]
