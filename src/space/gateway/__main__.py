"""Runs the gateway: `python -m space.gateway LISTENER_FD`, or with `--process FD`, one of its processes."""

import os
import socket
import sys

import uvloop

from space import startup
from space.linux.libc import forbid_tracing
from space.service import as_service

with as_service("gateway", exit_on_sigterm=True) as settings:
    # The gateway's processes share a user, and none may read another's secrets.
    forbid_tracing()
    inherited = socket.socket(fileno=int(sys.argv[-1]))
    if "--process" in sys.argv:
        with startup.importing():
            from space.gateway.process import serve
        uvloop.run(serve(settings, inherited))
    else:
        from space.gateway.supervisor import GatewaySupervisor

        uvloop.run(GatewaySupervisor(api_uid=int(os.environ["SPACE_API_UID"])).serve(inherited))
