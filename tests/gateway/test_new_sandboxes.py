import os
import signal

from tests.harness import host
from tests.harness.lab import OTHER
from tests.harness.waiting import eventually

CONNECT = f"import socket; s = socket.create_connection(('{OTHER}', 5432)); print('waits'); s.recv(1)"


def test_what_it_tries_before_the_gateway_knows_it_is_refused_and_logged(lab, server):
    server.client.create().delete()  # So that the gateway's process is there.
    [process] = host.children(server.pid("gateway"))
    os.kill(process, signal.SIGSTOP)
    try:
        sandbox = server.client.create()
        assert next(iter(sandbox.stream(["python3", "-uc", CONNECT]))).data.startswith(b"waits")
    finally:
        os.kill(process, signal.SIGCONT)
    [event] = eventually(sandbox.egress_events, "its refusal")
    assert (event.decision, event.port, lab.seen("tcp")) == ("deny", 5432, [])
