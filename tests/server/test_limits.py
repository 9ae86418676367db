"""The server's guards, its failures, and how it starts and stops."""

import gc
import json
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import openai
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from environment import ROOT
from serving import Running, serving, wait_until
from tiny_models import SPECIAL_TOKENS, write_llama
from toy_backend import toy_engine
from vkq.backends.base import NOT_FINITE
from vkq.cli import main
from vkq.engine.request import Request
from vkq.errors import DeviceError
from vkq.models import open_checkpoint
from vkq.server import listen
from vkq.server.listening import is_exposed

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "seed": 0}
HELLO = [{"role": "user", "content": "a"}]
SHORT = {"model": "any", "prompt": "a", "max_tokens": 2, "seed": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose greedy text never ends."""
    folder = write_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=2048)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][: len(SPECIAL_TOKENS)] = 0
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return open_checkpoint(folder).tokenizer


def slow_engine(sequences, trouble=lambda history, seed: None):
    def rule(history, seed):
        time.sleep(0.002)
        return trouble(history, seed) or 70

    return toy_engine(sequences, rule, context=100_000)


def test_a_full_queue_is_a_429_and_clients_that_leave_free_their_places(tokenizer):
    def kept():
        gc.collect()
        return sum(type(one) is Request and one.sampling.seed == 77 for one in gc.get_objects())

    with serving(slow_engine(2), tokenizer, max_queue=2) as served:
        connections = []
        for count, stream in enumerate([True, False, True, False], 1):
            connections.append(served.begin(ENDLESS | {"stream": stream, "seed": 77}))
            served.wait_for(min(count, 2), max(count - 2, 0))
        assert kept() == 4
        with pytest.raises(openai.RateLimitError) as caught:
            served.client.completions.create(**SHORT)
        assert caught.value.response.headers["retry-after"] == "1"
        for left in (3, 2, 1, 0):
            connections.pop().close()
            served.wait_for(min(left, 2), max(left - 2, 0))
        assert served.client.completions.create(**SHORT).usage.completion_tokens == 2
        wait_until(lambda: served.metrics().get("vkq_requests_total/200") == 1)
        assert [served.metrics()[f"vkq_requests_total/{s}"] for s in (429, 499)] == [1, 4]
        wait_until(lambda: kept() == 0)


def test_a_large_or_unfinished_body_is_refused_without_waiting_for_it(tokenizer):
    with serving(slow_engine(1), tokenizer, max_body=1000, client_seconds=0.3) as served:
        for length, status in [(1001, 413), (1000, 408)]:
            assert served.call("POST", PATH, None, {"Content-Length": str(length)})[0] == status
        assert served.call("POST", PATH, iter([b" " * 600] * 2))[0] == 413  # chunked
        with pytest.raises(openai.APIStatusError, match="413.*1000 bytes"):
            served.client.completions.create(model="any", prompt="a" * 3_000_000)


@pytest.mark.parametrize("path", [PATH, "/v1/chat/completions", "/v1/messages", "/tokenize"])
def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(tokenizer, monkeypatch, path):
    core, encoded = tokenizer._core, []

    def encode_batch(texts, **options):
        encoded.append(len(texts[0]))
        return core.encode_batch(texts, **options)

    text, counting = "1" * 2_000_000, SimpleNamespace(encode_batch=encode_batch)
    body = (
        {"prompt": text}
        if path in (PATH, "/tokenize")
        else {"messages": [{"role": "user", "content": text}]}
    )
    with serving(toy_engine(1, context=4000), tokenizer) as served:
        assert served.client.chat.completions.create(model="", messages=HELLO, max_tokens=1)
        monkeypatch.setattr(tokenizer, "_core", counting)
        status, answer, _ = served.call("POST", path, json.dumps(body))
    assert (status, b"has over" in answer) == (400, True)
    assert 0 < sum(encoded) < 300_000 and max(encoded) < 50_000


def test_a_long_prompt_that_fits_is_tokenized_whole(tokenizer):
    text = "the assistant " * 3000
    ids = tokenizer.encode(text)
    assert tokenizer.encode(text, limit=len(ids)) == ids


def test_connections_that_send_no_request_are_closed(tokenizer):
    with serving(slow_engine(1), tokenizer, header_seconds=0.2) as served, ExitStack() as stack:
        silent, halting, busy = (stack.enter_context(closing(served.connect())) for _ in range(3))
        busy.request("POST", PATH, json.dumps(ENDLESS | {"max_tokens": 200}))
        silent.connect()
        halting.send(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n")
        assert silent.sock.recv(1) == halting.sock.recv(1) == b""
        assert json.load(busy.getresponse())["usage"]["completion_tokens"] == 200


def test_silent_connections_make_way_before_the_files_run_out(tokenizer, monkeypatch):
    monkeypatch.setattr("vkq.server.server.most_connections", lambda: 6)
    with serving(slow_engine(1), tokenizer, header_seconds=600) as served, ExitStack() as stack:
        stack.enter_context(closing(served.begin(ENDLESS)))
        served.wait_for(1, 0)
        silent = [stack.enter_context(closing(served.connect())) for _ in range(30)]
        for connection in silent:
            connection.connect()
        assert [connection.sock.recv(1) for connection in silent[:25]] == [b""] * 25
        assert served.metrics()["vkq_requests_running"] == 1


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Host": "page.test:1", "Origin": "http://page.test:1"}, 403),
        ({}, {"Host": "localhost.page.test", "Origin": "null"}, 403),
        ({}, {"Host": "page.test:1"}, 200),  # a program behind a proxy
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        (
            {"origins": ("http://page.test",)},
            {"Host": "page.test", "Origin": "http://page.test"},
            200,
        ),
        (
            {"api_key": "k"},
            {"Host": "page.test", "Origin": "http://page.test", "x-api-key": "k"},
            200,
        ),
    ],
)
def test_a_page_cannot_get_in_under_a_name_of_its_own(tokenizer, settings, headers, status):
    with serving(slow_engine(1), tokenizer, **settings) as served:
        headers = headers | {"Content-Type": "application/json"}
        assert served.call("POST", PATH, json.dumps(SHORT), headers)[0] == status
        assert served.call("GET", "/metrics", None, headers)[0] == status


def test_the_key_guards_all_but_health(tokenizer):
    with serving(slow_engine(1), tokenizer, api_key="sesame") as served:
        with pytest.raises(openai.AuthenticationError):
            served.client.completions.create(**SHORT)
        for path in ("/v1/models", "/v1/models/tiny", "/metrics"):
            keys = ["", "sesame", "Bearer sésame", "Bearer sesame"]
            got = [served.call("GET", path, None, {"Authorization": key})[0] for key in keys]
            assert got == [401, 401, 401, 200]
        assert served.call("GET", "/health")[0] == 200
        with served.client_with("sesame") as client:
            assert client.completions.create(**SHORT).choices[0].text


@pytest.mark.parametrize("origins", [(), ("http://app.test",)])
def test_browsers_get_in_only_from_the_origins_given(tokenizer, origins):
    with serving(slow_engine(1), tokenizer, origins=origins) as served:
        for origin in ("http://app.test", "http://other.test"):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            for method, path in [("OPTIONS", PATH), ("GET", "/v1/models")]:
                allowed = served.call(method, path, None, headers)[2]["access-control-allow-origin"]
                assert allowed == (origin if origin in origins else None)
        for kind, status in [("text/plain", 415), ("application/json; charset=utf-8", 200)]:
            headers = {"Origin": "http://app.test", "Content-Type": kind}
            assert served.call("POST", PATH, json.dumps(SHORT), headers)[0] == status


def test_a_lost_device_fails_every_request_and_health(tokenizer):
    lost = threading.Event()

    def trouble(history, seed):
        if lost.is_set():
            raise DeviceError("the device was lost")

    with serving(slow_engine(1, trouble), tokenizer) as served:
        stream = served.client.completions.create(model="any", stream=True, **ENDLESS)
        with closing(served.begin(ENDLESS | {"stream": True})) as waiting:
            served.wait_for(1, 1)
            lost.set()
            assert waiting.getresponse().status == 503
        with pytest.raises(openai.APIError, match="was lost"):
            list(stream)
        lost.clear()
        assert served.call("GET", "/health")[0] == 503
        assert served.call("POST", PATH, json.dumps(SHORT))[0] == 503
        assert served.metrics()["vkq_healthy"] == 0


def test_other_failures_leave_the_server_healthy(tokenizer):
    def trouble(history, seed):
        return {1: lambda: NOT_FINITE, 2: lambda: 1 // 0}.get(seed, lambda: None)()

    with serving(slow_engine(2, trouble), tokenizer) as served:
        with closing(served.begin(ENDLESS)):
            served.wait_for(1, 0)
            with pytest.raises(openai.InternalServerError, match="NaN"):
                served.client.completions.create(**SHORT | {"seed": 1})
            served.wait_for(1, 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            served.client.completions.create(**SHORT | {"seed": 2})
        assert served.call("GET", "/health")[0] == 200
        assert served.client.completions.create(**SHORT).choices[0].text


def test_draining_has_a_deadline(tokenizer):
    with serving(slow_engine(1), tokenizer, drain_seconds=0.2) as served:
        stream = served.client.completions.create(model="any", stream=True, **ENDLESS)
        served.server.drain()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)


@contextmanager
def command(folder, *options):
    line = [sys.executable, "-m", "vkq", "serve", folder, "--port", "0", "--backend", "numpy"]
    with ExitStack() as stack:
        process = subprocess.Popen([*line, *options], stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        said = [process.stderr.readline() for _ in range(3)]
        port = re.fullmatch(rf"Serving {folder.name} at http://127.0.0.1:(\d+)/v1\n", said[-1])[1]
        running = Running(int(port))
        stack.enter_context(running.client)
        yield process, running


def test_sigterm_finishes_running_and_waiting_requests(folder):
    long = {"prompt": "the sky", "max_tokens": 1500, "seed": 1, "temperature": 0}
    with command(folder, "--parallel", "1") as (process, served):
        with closing(served.begin(long)) as first, closing(served.begin(long)) as second:
            served.wait_for(1, 1)
            process.send_signal(signal.SIGTERM)
            for connection in (first, second):
                assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1500
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_ctrl_c_cuts_answers_short(folder):
    with command(folder) as (process, served):
        options = {"prompt": "the sky", "max_tokens": 2000, "seed": 1, "temperature": 0}
        stream = served.client.completions.create(model="any", stream=True, **options)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert (process.wait(30), process.stderr.read()) == (130, "\n")


def refusal(*options):
    result = CliRunner().invoke(main, ["serve", "/no/such/model", "--backend", "numpy", *options])
    assert result.exit_code == 1
    return result.stderr


def test_mistakes_are_found_before_the_model_is_looked_for(monkeypatch):
    with listen("127.0.0.1", 0) as taken:
        assert "another --host or --port" in refusal("--port", str(taken.getsockname()[1]))
    assert "API key" in refusal("--port", "0", "--api-key", "")
    assert "parallel" in refusal("--port", "0", "--parallel", "0")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert re.search(r"uvicorn.*\[serve\]", refusal("--port", "0"))


def test_an_exposed_server_with_no_key_warns(monkeypatch):
    for host in ("127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::", "192.0.2.1"):
        named = SimpleNamespace(getsockname=lambda host=host: (host, 1))  # nothing is bound
        assert is_exposed(named) == (not host.startswith(("127.", "::1")))
    assert "Warning" not in refusal("--port", "0")
    monkeypatch.setattr("vkq.server.listening.is_exposed", lambda listener: True)
    assert re.search("Warning.*--api-key", refusal("--port", "0"))
    assert "Warning" not in refusal("--port", "0", "--api-key", "sesame")


def test_the_benchmark_runs_and_its_soak_of_500_requests_finds_no_fault(folder):
    script = ROOT / "bench/serving.py"
    options = "--backend numpy --parallel 4 -n 8 -r 1 --only speculation --only soak --json"
    done = subprocess.run([sys.executable, script, folder, *options.split()], capture_output=True)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
    outcomes = json.loads(done.stdout)["soak"]["outcomes"]
    assert sum(outcomes.values()) == 500
    assert outcomes["the same text as alone"] > 200 and outcomes["dropped"] > 50


def test_origins_are_put_as_a_browser_sends_them():
    import click

    from vkq.cli.serve import serve

    def parsed(origin):
        return serve.make_context("serve", ["model", "--cors-origin", origin]).params["cors_origin"]

    assert parsed("http://LocalHost:3000/") + parsed("*") == ("http://localhost:3000", "*")
    with pytest.raises(click.BadParameter, match="not an origin"):
        parsed("localhost:4000")
