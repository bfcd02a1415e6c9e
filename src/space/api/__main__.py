"""Runs the api: `python -m space.api LISTENER_FD`. It keeps no state of its own."""

import os
import signal
import socket
import sys

import uvloop

from space.api.server import serve
from space.service import as_service
from space.settings import load_settings

with as_service():
    # As process 1 of its jail, it gets no signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    operator_key = bytes.fromhex(os.environ["SPACE_LOCAL_KEY_FINGERPRINT"])
    uvloop.run(serve(load_settings(), socket.socket(fileno=int(sys.argv[1])), operator_key))
