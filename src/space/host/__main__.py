"""Runs the supervisor: `python -m space.host [LISTENER_FD]`."""

import socket
import sys

from space.host.supervisor import supervise
from space.service import as_service

with as_service("supervisor") as settings:
    supervise(settings, socket.socket(fileno=int(sys.argv[1])) if sys.argv[1:] else None)
