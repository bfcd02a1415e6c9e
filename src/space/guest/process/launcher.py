"""A long-lived fork of the agent that starts commands and reports their exits.

Its main thread stays root and only waits, because `kill -1` and `pkill -u` go by that thread's ids. A user
can signal the other thread, by its own id, only while it starts that user's command. A launcher is never the
parent of two users' commands at once, so that harms only processes that the user could have killed anyway.
"""

import gc
import json
import os
import select
import signal
import socket
import struct
import threading
from contextlib import suppress
from enum import IntEnum
from typing import NoReturn

from space.guest.kernels.interface import GuestKernel
from space.guest.process.launch import DirectoryError, Launch, launch

PACKET_BYTES = 64 * 1024
"""A request is sent in packets of at most this size. The last one carries the command's streams."""
REPORT = struct.Struct("Bii")
"""A ReportKind, a pid, and an errno or a wait status."""

_ANCILLARY_BYTES = socket.CMSG_SPACE(struct.calcsize("3i"))


class ReportKind(IntEnum):
    STARTED = 1
    FAILED = 2
    BAD_DIRECTORY = 3
    EXITED = 4


def main(agent: socket.socket, kernel: GuestKernel) -> NoReturn:
    """Serves the agent until it hangs up."""
    try:
        gc.freeze()  # Collecting one of the agent's sockets would close a number that has been reused.
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        # The descriptors include other commands' stdin, which would not end while this process held it.
        os.closerange(3, agent.fileno())
        os.closerange(agent.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        (thread := threading.Thread(target=_serve, args=(agent, kernel, signals))).start()
        thread.join()
    finally:
        os._exit(0)


def _serve(agent: socket.socket, kernel: GuestKernel, signals: int) -> NoReturn:
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        running: set[int] = set()
        poller = select.poll()
        for fd in (signals, agent.fileno()):
            poller.register(fd, select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                if fd == signals:
                    os.read(signals, 4096)
                    _report_exits(agent, running)
                else:
                    agent.send(_serve_request(agent, kernel, running))
    finally:
        os._exit(0)


def _serve_request(agent: socket.socket, kernel: GuestKernel, running: set[int]) -> bytes:
    request, streams = _receive(agent)
    group_name, fields = json.loads(request)
    try:
        running.add(pid := launch(Launch(*fields), streams, kernel.group(group_name)))
        return REPORT.pack(ReportKind.STARTED, pid, 0)
    except OSError as error:
        kind = ReportKind.BAD_DIRECTORY if isinstance(error, DirectoryError) else ReportKind.FAILED
        return REPORT.pack(kind, 0, error.errno)
    finally:
        for fd in streams:
            os.close(fd)


def _receive(agent: socket.socket) -> tuple[bytes, list[int]]:
    packets = []
    while True:
        # Not `socket.recv_fds`, which ignores its flags.
        packet, attached, _, _ = agent.recvmsg(PACKET_BYTES, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
        if not packet:
            raise EOFError
        packets.append(packet)
        if attached:
            return b"".join(packets), list(memoryview(attached[0][2]).cast("i"))


def _report_exits(agent: socket.socket, running: set[int]) -> None:
    with suppress(ChildProcessError):
        while (changed := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = changed
            # A command can give its parent other children, and one that asks to be traced reports its stops.
            if pid in running and not os.WIFSTOPPED(status):
                running.remove(pid)
                agent.send(REPORT.pack(ReportKind.EXITED, pid, status))
