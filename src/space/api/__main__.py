"""Runs the api: `python -m space.api LISTENER_FD`. It keeps no state of its own."""

import os
import socket
import sys

from space import startup

with startup.importing():
    startup.import_httpx()

    import uvloop

    from space.api.server import serve
    from space.service import as_service

with as_service("api", exit_on_sigterm=True) as settings:
    operator_key = bytes.fromhex(os.environ["SPACE_LOCAL_KEY_FINGERPRINT"])
    uvloop.run(serve(settings, socket.socket(fileno=int(sys.argv[1])), operator_key))
