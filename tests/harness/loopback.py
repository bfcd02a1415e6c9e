"""Servers that a test starts on loopback."""

import socket

import httpx

from tests.harness.waiting import eventually

_reservations = []


def free_port():
    """Reserves a port until this process ends, for a server that binds it with SO_REUSEADDR, as most do.

    The kernel gives a bound port to nobody who asks for any free one, however late that server starts.
    """
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


def free_ports(count):
    return [free_port() for _ in range(count)]


def wait_answering(process, url, log=None, auth=None):
    def answers():
        assert process.poll() is None, log and log.read_text()
        try:
            return httpx.get(url, auth=auth, trust_env=False).is_success
        except httpx.TransportError:
            return False

    eventually(answers, url)
