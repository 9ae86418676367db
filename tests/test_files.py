"""Locks, atomic writes, and what a killed run leaves."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tiny_models import write_llama
from vkq.dispatch.tuning import KernelConfig, TuningCache
from vkq.files import atomic_write, is_locked, locked, sweep, write_result
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import quantize_graph

WRITER = """
import sys, pathlib, vkq.files
with vkq.files.atomic_write(pathlib.Path(sys.argv[1])) as file:
    print(flush=True)
    sys.stdin.read()
"""


def test_the_next_write_removes_what_a_killed_run_left_and_nothing_else(tmp_path):
    others = {tmp_path / name for name in ("notes.txt", f".a.{'0' * 32}.partial", "b.lock")}
    for path in others:
        path.write_text("mine")
    (tmp_path / ".notes.txt.vkq-lock").touch()
    command = [sys.executable, "-c", WRITER, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        sweep(tmp_path)
        assert len(set(tmp_path.iterdir()) - others) == 2  # its file, and its lock
        writer.kill()
    with atomic_write(tmp_path / "next") as file:
        file.write(b"whole")
    assert set(tmp_path.iterdir()) == {*others, tmp_path / "next"}


def test_a_lock_keeps_others_out_and_leaves_no_file(tmp_path):
    path = tmp_path / "file"
    with locked(path):
        assert is_locked(path)
        with pytest.raises(TimeoutError), locked(path, timeout=0):
            pass
        assert is_locked(path)
    assert not is_locked(path) and not any(tmp_path.iterdir())


def test_a_result_goes_through_a_link_or_a_pipe_and_replaces_neither(tmp_path):
    (link := tmp_path / "link").symlink_to("target")
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in link, pipe:
            with write_result(path) as file:
                file.write(b"result")
        assert reader.read() == (tmp_path / "target").read_bytes() == b"result"
    assert link.is_symlink() and pipe.is_fifo()


def test_two_tuners_keep_each_others_results(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))

    def opened():
        return TuningCache("device", "digest", lambda pipeline: {})

    keys = [(kind, (64, 64, 1)) for kind in "ab"]
    for key, tuner in zip(keys, [opened(), opened()], strict=True):
        tuner.store(key, KernelConfig.of(key[0]))
    assert [opened().nearest(key, lambda *_: True).pipeline for key in keys] == ["a", "b"]


def test_a_second_run_waits_for_the_first_ones_quantized_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))
    graph = build_graph(open_checkpoint(write_llama(tmp_path / "model", tokenizer=False)))
    waiting, second, its_reports = Event(), [], []
    monkeypatch.setattr("vkq.quantize.cache._log.warning", lambda message: waiting.set())

    def quantize(report):
        return quantize_graph(graph, fingerprint="weights", head_bits=8, report=report)

    def start_the_second(done, total):
        if not second:
            second.append(pool.submit(quantize, lambda *call: its_reports.append(call)))
            assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        quantize(start_the_second)
    assert second[0].result() and not its_reports
    assert len(list((tmp_path / "cache" / "quantized").iterdir())) == 1
