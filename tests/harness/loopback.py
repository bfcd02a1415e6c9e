"""Servers that a test starts on loopback."""

import socket
from contextlib import ExitStack

import httpx

from tests.harness.waiting import eventually


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def free_port():
    return free_ports(1)[0]


def wait_answering(process, url, log=None, auth=None):
    def answers():
        assert process.poll() is None, log and log.read_text()
        try:
            return httpx.get(url, auth=auth, trust_env=False).is_success
        except httpx.TransportError:
            return False

    eventually(answers, url)
