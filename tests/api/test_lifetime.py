"""Interrupts, pipes, threads, exit and leaks, through the public API and the command."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkq
from faulty_driver import TIMEOUT
from tiny_models import write_llama
from vkq.backends.vulkan import loader

SAMPLED = {"max_tokens": 8, "temperature": 1.0, "seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every load builds the kernels afresh, so this model needs few."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **sizes)


@pytest.fixture(scope="module")
def load(folder):
    return lambda: vkq.load(folder, backend="vulkan")


def text_of(model):
    return "".join(model.generate("a", **SAMPLED))


@pytest.fixture(scope="module")
def right_text(load):
    with load() as model:
        text = text_of(model)
    assert text
    return text


def test_loads_and_tokens_leave_no_object_behind(load, driver, right_text):
    for _ in range(3):
        with load() as model:
            assert text_of(model) == right_text
        assert not driver.leaked
    with load() as model:
        text_of(model)
        live = driver.leaked
        for _ in range(20):
            text_of(model)
            pieces = model.generate("a", **SAMPLED)
            next(pieces)
            pieces.close()
        assert driver.leaked == live


def test_ctrl_c_does_not_wait_for_a_busy_device(load, driver, right_text):
    waits = []

    def busy(real, device, count, fences, wait_all, nanoseconds):
        waits.append(nanoseconds / 1e9)
        if len(waits) == 1:
            raise KeyboardInterrupt
        assert sum(waits) < 1
        return TIMEOUT

    with pytest.raises(KeyboardInterrupt), load() as model:
        driver.replaced["vkWaitForFences"] = busy
        text_of(model)
    assert driver.live["Memory"] and not driver.calls["vkQueueWaitIdle"]
    driver.replaced.clear()
    for _ in range(2):
        with load() as model:
            assert text_of(model) == right_text
    assert not driver.leaked


@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_model_goes_on_after_ctrl_c(load, driver, right_text, call):
    def interrupted(real, *arguments):
        result = real(*arguments)
        if driver.calls[call] == at:
            raise KeyboardInterrupt
        return result

    with load() as model:
        driver.replaced[call] = interrupted
        for later in range(1, 7):
            at = driver.calls[call] + later
            with pytest.raises(KeyboardInterrupt):
                text_of(model)
            assert text_of(model) == right_text
    assert not driver.leaked


def test_use_after_close_raises(load):
    model = load()
    pieces = model.generate("a", **SAMPLED)
    next(pieces)
    model.close()
    model.close()
    for use in lambda: list(pieces), lambda: text_of(model), lambda: model.logits([1]):
        with pytest.raises(vkq.Error, match="closed"):
            use()


def test_threads_share_a_model_and_open_their_own(load, right_text):
    x, w = np.ones((1, 64), np.int8), vkq.pack(np.ones((3, 64), int), "binary")

    def alone():
        with load() as model:
            return text_of(model)

    with load() as shared, ThreadPoolExecutor(6) as pool:
        texts = [pool.submit(text_of, shared) for _ in range(4)] + [pool.submit(alone)]
        matmuls = [pool.submit(vkq.matmul, x, w, backend="vulkan") for _ in range(4)]
        assert [text.result() for text in texts] == [right_text] * 5
        assert all(matmul.result().tolist() == [[64] * 3] for matmul in matmuls)


def test_exit_is_clean_with_live_objects_and_a_busy_thread(folder, right_text):
    script = f"""
import contextlib, threading, vkq
model = vkq.load({str(folder)!r}, backend="vulkan")
pieces = model.generate("a", seed=1)
next(pieces)
other, started = vkq.load({str(folder)!r}, backend="vulkan"), threading.Event()
def work():
    with contextlib.suppress(vkq.Error):
        while True:
            for _ in other.generate("a", seed=1):
                started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def command(*arguments, **streams):
    words = [sys.executable, "-m", "vkq", *map(str, arguments), "--backend", "vulkan"]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **streams)


def test_ctrl_c_ends_the_command_quietly(folder, right_text):
    with command("bench", "model", folder, "-p", 0, "-n", 30, "-r", 10**6) as process:
        while "Weights" not in (line := process.stderr.readline()):
            assert line
        process.send_signal(signal.SIGINT)
        try:
            assert "Traceback" not in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130


def test_a_closed_pipe_is_quiet(folder, right_text):
    reader, writer = os.pipe()
    os.close(reader)
    with command("run", folder, "a", "--raw", "--seed", 1, stdout=writer) as process:
        os.close(writer)
        said = process.stderr.read()
    assert "Backend" in said and "Broken" not in said and "Traceback" not in said
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("system", "wanted"),
    [
        ("linux", {"libvulkan.so.1"}),
        ("win32", {"vulkan-1.dll"}),
        ("darwin", {"/opt/homebrew/lib/libvulkan.1.dylib", "/sdk/lib/libMoltenVK.dylib"}),
        ("android", {"libvulkan.so", "/system/lib64/libvulkan.so"}),
    ],
)
def test_the_loader_is_looked_for_where_each_system_keeps_it(monkeypatch, system, wanted):
    with monkeypatch.context() as patch:
        patch.setenv("VULKAN_SDK", "/sdk")
        patch.setattr(sys, "platform", system)
        if system == "android":
            patch.setattr(sys, "getandroidapilevel", lambda: 34, raising=False)
        assert wanted <= set(loader.library_names())


def test_a_loader_can_be_named(tmp_path):
    def listing(library):
        named = os.environ | {"VKQ_VULKAN_LIBRARY": str(library)}
        return subprocess.check_output([sys.executable, "-m", "vkq", "devices"], env=named)

    assert b"correct VKQ_VULKAN_LIBRARY" in listing(tmp_path / "missing.so")
    assert b"vulkan 0: " in listing("libvulkan.so.1")
