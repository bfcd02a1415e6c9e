"""The sockets that a host's services listen on."""

import errno
import os
import socket

from space.model.errors import HostError
from space.model.nodes import HostPort
from space.settings import Settings


def for_clients(settings: Settings) -> socket.socket:
    listener = _listen(str(settings.listen), settings.port, "Choose another with --port or SPACE_PORT.")
    # Inherited by each connection, so that a reader that has vanished is found out in the end.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return listener


def for_controllers(settings: Settings) -> socket.socket:
    address = HostPort.parse(str(settings.node_address))
    return _listen(address.host, address.port, "Choose another with the setting node_address.")


def _listen(host: str, port: int, if_taken: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such host"
        hint = if_taken if error.errno == errno.EADDRINUSE else ""
        raise HostError(f"cannot listen on {host} port {port}: {why}", hint=hint) from None
