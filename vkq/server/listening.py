"""The server's socket. It opens before the model loads, so that a taken port fails at once."""

import ipaddress
import os
import socket

from vkq.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    listener = None
    try:
        # asyncio turns Nagle's delay off only on sockets that name their protocol.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # on Windows this would let two servers share a port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot listen on {host!r}, port {port} ({cause}): use another --host or --port"
        ) from None
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_exposed(listener: socket.socket) -> bool:
    """Whether other machines may reach this socket."""
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
