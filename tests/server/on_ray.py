"""Replicas on a real Ray. `make ray-test` runs this, in a network that has only loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest

from environment import ROOT
from serving import Running, wait_until

MODEL = ROOT / "tests/data/saved-v1"
VKQ = [sys.executable, "-m", "vkq", "serve", MODEL, "--port", "0", "--backend", "numpy"]
# With so many choices, an answer lasts until its client leaves.
ENDLESS = {"model": "any", "n": 128, "max_tokens": 200, "logit_bias": {"2": -100}, "stream": True}


@pytest.fixture(scope="module", autouse=True)
def _isolated(tmp_path_factory):
    assert {name for _, name in socket.if_nameindex()} == {"lo"}, "run `make ray-test`"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray keeps its token there
        yield


@contextmanager
def command(*options):
    with ExitStack() as stack:
        process = subprocess.Popen([*VKQ, *options], stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.terminate)
        said = ""
        while not (address := re.search(r"Serving .*:(\d+)/v1", said)):
            said += (line := process.stderr.readline())
            assert line, said
        running = Running(int(address[1]))
        stack.enter_context(running.client)
        yield process, running


@pytest.fixture(scope="module")
def two():
    with command("--replicas", "2", "--parallel", "2", "--max-queue", "1") as (process, served):
        yield psutil.Process(process.pid), served
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
        assert not psutil.wait_procs(children, timeout=30)[1]


def replicas_of(process):
    children = process.children(recursive=True)
    return [one for one in children if "ServeReplica" in " ".join(one.cmdline())]


def ask(served, messages):
    return served.client.chat.completions.create(
        model="any", messages=messages, max_tokens=2, seed=1
    )


def test_conversations_go_back_to_their_caches(two):
    for number in range(6):
        messages = [{"role": "user", "content": f"{number} " + "the sky " * 20}]
        first = ask(two[1], messages)
        second = ask(two[1], [*messages, first.choices[0].message, *messages])
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_the_other_routes_and_errors_are_those_of_one_server(two):
    _, served = two
    assert served.client.models.retrieve("saved-v1").max_model_len == 256
    assert json.loads(served.call("POST", "/tokenize", '{"content": "the"}')[1])["count"] == 1
    with pytest.raises(openai.BadRequestError, match="context holds 256"):
        served.client.completions.create(model="any", prompt=[5] * 300)
    status, body, _ = served.call("POST", "/v1/messages", "{}")
    assert (status, json.loads(body)["type"]) == (400, "error")


def test_a_full_queue_is_a_429_and_clients_that_leave_free_their_places(two):
    _, served = two
    streams = [served.client.completions.create(prompt="a", **ENDLESS) for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        more = [pool.submit(ask, served, [{"role": "user", "content": "a"}]) for _ in range(2)]
        wait_until(lambda: any(one.done() for one in more))
        for stream in streams:
            stream.close()
        assert {type(one.exception()) for one in more} == {openai.RateLimitError, type(None)}


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(two):
    process, served = two
    streams = [served.client.completions.create(prompt=str(n), **ENDLESS) for n in range(4)]
    victim, survivor = replicas_of(process)
    victim.kill()

    def fails(stream):
        try:
            with stream:
                return not any(chunk.choices[0].index == 8 for chunk in stream)
        except openai.APIError as error:
            return error.code

    with ThreadPoolExecutor(4) as pool:
        outcomes = sorted(pool.map(fails, streams), key=str)
    assert outcomes == [False, False, "replica_failed", "replica_failed"]
    for number in range(8):
        assert ask(served, [{"role": "user", "content": str(number)}]).choices
    assert served.call("GET", "/health")[0] == 200
    wait_until(lambda: len(replicas_of(process)) == served.metrics()["vkq_replicas"] == 2)
    assert survivor in replicas_of(process)
    for stream in [served.client.completions.create(prompt="a", **ENDLESS) for _ in range(4)]:
        stream.close()  # four could begin only on two replicas


def test_a_local_ray_needs_a_token_and_reports_no_usage(two):
    process, _ = two
    for starter in process.children():
        if starter.status() != psutil.STATUS_ZOMBIE:
            variables = starter.environ()
            assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_AUTH_MODE"]) == (
                "0",
                "token",
            )
    beyond_loopback = [
        owner
        for owner in (process, *process.children(recursive=True))
        for one in owner.net_connections()
        if one.status == psutil.CONN_LISTEN and not one.laddr.ip.endswith(("127.0.0.1", "::1"))
    ]
    assert beyond_loopback == replicas_of(process)  # Ray Serve has no setting for that port


def test_a_ray_that_is_running_can_be_joined_and_a_replicas_error_is_named():
    start = "start --head --block --port 6390 --include-dashboard false --disable-usage-stats"
    variables = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    line, address = [Path(sys.executable).with_name("ray"), *start.split()], "127.0.0.1:6390"
    subprocess.run([line[0], "get-auth-token", "--generate"], check=True, capture_output=True)
    with subprocess.Popen(line, env=variables, stdout=subprocess.PIPE, text=True) as head:
        try:
            assert any("runtime started" in line for line in head.stdout)
            with command("--ray-address", address) as (_, served):
                assert ask(served, [{"role": "user", "content": "a"}]).choices
            wait_until(lambda: not replicas_of(psutil.Process(head.pid)))
            too_long = [*VKQ, "--ray-address", address, "--context", "9999"]
            done = subprocess.run(too_long, capture_output=True, text=True)
            assert done.returncode == 1 and "Traceback" not in done.stderr
            assert "could not start: a context of 9999" in done.stderr
        finally:
            for process in (*psutil.Process(head.pid).children(recursive=True), head):
                with suppress(psutil.NoSuchProcess):
                    process.kill()  # a gentler stop waits half a minute
