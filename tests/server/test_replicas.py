"""The choices behind replicas that need no Ray. on_ray.py has the rest."""

import json
import socket
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from serving import running
from vkq.api.options import Options
from vkq.backends.base import DeviceInfo
from vkq.cli import main
from vkq.errors import DeviceError, InputError
from vkq.server import Settings
from vkq.server.replicas import replica
from vkq.server.replicas.cluster import deployed
from vkq.server.replicas.router import Router, conversation_key

VULKAN, CUDA = Options(backend="vulkan"), Options(backend="cuda")


@pytest.fixture(autouse=True)
def _two_gpus_and_no_ray(monkeypatch):
    devices = [DeviceInfo("vulkan", index, "", is_gpu=index > 0) for index in range(3)]
    visible = DeviceInfo("cuda", 0, "", is_gpu=True)
    monkeypatch.setattr(replica, "list_devices", lambda: [*devices, visible])
    monkeypatch.setitem(sys.modules, "ray", None)


def test_each_replica_takes_the_gpu_that_ray_gave_it():
    assert [replica.on_gpu(VULKAN, ids).device for ids in ([0], ["1"], [])] == [1, 2, None]
    assert replica.on_gpu(CUDA, [1]) == CUDA
    with pytest.raises(DeviceError, match="not among"):
        replica.on_gpu(VULKAN, [2])
    with (
        pytest.raises(InputError, match="there are 2"),
        deployed("m", VULKAN, Settings("m"), 3, None),
    ):
        pass


def test_turns_of_one_conversation_have_one_key():
    def key(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return conversation_key("/v1/chat/completions", json.dumps({"messages": messages}).encode())

    assert key("be", "a") == key("be", "a", "b", "c") != key("be", "other")


def test_a_replica_that_dies_between_its_status_and_its_body_gives_a_503(monkeypatch):
    class RayError(Exception):
        pass

    async def answer(path, body):
        yield {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"9")]}
        raise RayError

    others = dict.fromkeys(("BackPressureError", "RayServeException"), LookupError)
    for name in ("ray.exceptions", "ray.serve.exceptions"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(RayError=RayError, **others))
    post = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=answer))
    deployment = SimpleNamespace(handle=SimpleNamespace(post=post), context=9, running=lambda: 1)
    with running(Router(deployment, Settings("m", drain_seconds=0))) as served:
        status, body, _ = served.call("POST", "/v1/completions", '{"prompt": "a"}')
    assert (status, json.loads(body)["error"]["code"]) == (503, "replica_failed")


@pytest.mark.parametrize(("option", "cure"), [([], "vkq[ray]"), (["--device", "0"], "--device")])
def test_mistakes_are_named_before_ray_starts(option, cure):
    done = CliRunner().invoke(main, ["serve", "m", "--port", "0", "--replicas", "2", *option])
    assert done.exit_code == 1 and cure in done.stderr


def test_an_address_where_no_ray_listens_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        deployment = deployed("m", VULKAN, Settings("m"), 1, f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match="cannot reach Ray"), deployment:
            pass
