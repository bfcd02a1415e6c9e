"""Runs as root in a guest: takes the agent's place, and breaks the protocol as each command's name says."""

import json
import os
import signal
import socket
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path


def frame(kind, payload):
    return struct.pack(">BI", kind, len(payload)) + payload


def answer(connection):
    with connection, suppress(OSError, ValueError):
        request = json.loads(connection.recv(65_536)[5:])
        mode = request["command"]["argv"][0] if request["call"] == "attach" else "endless"
        connection.sendall(frame(1, b'{"type": "started", "pid": 1}'))
        while mode == "endless":
            connection.sendall(frame(2, bytes(65_536)))
        replies = {"oversized": b"\x02\xff\xff\xff\xff", "truncated": frame(2, bytes(100))[:50]}
        connection.sendall(replies.get(mode, frame(1, b"\xff")))


threading.Event().wait(3)  # So that the command that started this is answered first.
for outside in ("/sys/fs/cgroup/cgroup.procs", "/sys/fs/cgroup/cpu/cgroup.procs"):
    if Path(outside).exists():
        Path(outside).write_text("0")
os.kill(int(sys.argv[1]), signal.SIGKILL)
listener = None
while not listener:
    with suppress(OSError):
        listener = socket.create_server(("192.0.0.2", 999))
while True:
    threading.Thread(target=answer, args=listener.accept()[:1]).start()
