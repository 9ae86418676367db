"""Starts or joins a Ray, and deploys the replicas on it."""

import logging
import os
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vkq.api.options import Options
from vkq.errors import DeviceError, InputError
from vkq.server.replicas.replica import Replica, gpus_of
from vkq.server.settings import Settings

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_LOG_TO_STDERR": "0"}
# Whoever reaches Ray's ports can run code. These put most on loopback, and all behind a token.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_HEALTH_SECONDS = 1
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Deployment:
    name: str
    handle: Any  # Ray's, to the replicas
    context: int

    def running(self) -> int:
        """How many replicas take requests now."""
        from ray import serve

        application = serve.status().applications.get(self.name)
        deployments = application.deployments.values() if application else ()
        return sum(one.replica_states.get("RUNNING", 0) for one in deployments)


@contextmanager
def deployed(
    model: str, options: Options, settings: Settings, replicas: int, address: str | None
) -> Iterator[Deployment]:
    """With no address, it starts a Ray on this machine, and stops that at the end."""
    gpus = 0 if address else len(gpus_of(options))
    if 0 < gpus < replicas:
        raise InputError(f"each replica needs a GPU, and there are {gpus}: lower --replicas")
    if address:
        _require_reachable(address)
    os.environ.update(_QUIET | ({} if address else _PRIVATE))  # Ray reads these at its import
    import ray
    from ray import serve

    with ExitStack() as stack:
        where = {"address": address} if address else {"address": "local", "num_gpus": gpus}
        try:
            ray.init(
                **where, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
            )
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"cannot reach Ray at {address or 'this machine'}: {error}") from None
        stack.callback(ray.shutdown)
        gpus = 0 if options.backend == "numpy" else int(ray.cluster_resources().get("GPU", 0))
        # Clients come in through vkq's own server, with its limits and its errors.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
        name = f"vkq-{uuid.uuid4().hex[:8]}"
        if address:
            stack.callback(serve.delete, name)
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": min(gpus, 1)},
            # With its batch full, a replica passes a request on to the next one in the ring.
            max_ongoing_requests=int(options.parallel),
            max_queued_requests=max(settings.max_queue, 1),
            request_router_config={
                "request_router_class": _ROUTER,
                "request_router_kwargs": {"num_fallback_replicas": replicas - 1},
            },
            max_constructor_retry_count=1,  # at the first start; later it goes on trying
            health_check_period_s=_HEALTH_SECONDS,
            logging_config={"enable_access_log": False},
        )
        try:
            application = deployment.bind(model, options, replace(settings, api_key=None))
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            status = serve.status().applications[name]
            raise _cause([str(error), *(d.message for d in status.deployments.values())]) from None
        yield Deployment(name, handle, handle.context.remote().result())


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying a wrong address for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdecimal():  # it may also be "auto"
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(f"cannot reach Ray at {address} ({error}): check --ray-address") from None


def _cause(reports: list[str]) -> DeviceError:
    """Ray gives a replica's error as the text of a traceback."""
    text = "\n".join(reports).strip()
    causes = re.findall(r"^vkq\.errors\.\w+: (.*)", text, re.MULTILINE) or text.splitlines()
    return DeviceError(f"a replica could not start: {causes[-1]}")
