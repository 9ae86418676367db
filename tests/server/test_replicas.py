"""The choices behind replicas that need no Ray. on_ray.py has the rest."""

import json
import socket
import sys

import pytest
from click.testing import CliRunner

from vkq.api.options import Options
from vkq.backends.base import DeviceInfo
from vkq.cli import main
from vkq.errors import DeviceError, InputError
from vkq.server import Settings
from vkq.server.replicas import replica
from vkq.server.replicas.cluster import deployed
from vkq.server.replicas.router import conversation_key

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
