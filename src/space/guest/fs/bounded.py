"""Runs a search in a process of its own, which can be killed however it is stuck.

Nothing inside a process can stop a regular expression in time, or a read from a filesystem that hangs.
"""

import json
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from space.guest.file_limits import MAX_RESULT_BYTES, MAX_SEARCH_MEMORY_BYTES
from space.guest.fs.host_connection import HostConnection
from space.guest.protocol import HEARTBEAT_S, OK, CallError, Message

Search = Callable[[], Iterable[Message]]

# The child ends itself this long after its deadline, in case its parent has been killed.
_GRACE_S = 5


def stopped(reason: str) -> Message:
    return {"type": "stopped", "reason": reason}


def run(host: HostConnection, search: Search, timeout_s: float) -> Message:
    """Queues what the search has found by its end or its deadline, and returns the last reply."""
    (reader, writer), deadline = os.pipe(), time.monotonic() + timeout_s
    try:
        try:
            if not (pid := os.fork()):
                _serve(search, writer, timeout_s)
        except OSError as error:
            raise CallError("rate_limited", f"the sandbox cannot start a process: {error.strerror}") from None
        finally:
            os.close(writer)
        try:
            output, is_late = _collect(host, reader, deadline)
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    finally:
        os.close(reader)
    found: list[Message] = [json.loads(line) for line in output.split(b"\n")[:-1]]
    if not found or found[-1]["type"] not in ("ok", "error"):
        found += [stopped("timeout" if is_late else "killed"), OK]
    host.queue(*found[:-1])
    return found[-1]


def _collect(host: HostConnection, reader: int, deadline: float) -> tuple[bytearray, bool]:
    """Returns the output, and whether the time is up. Raises ConnectionError once nobody wants it."""
    output, beat_at = bytearray(), time.monotonic() + HEARTBEAT_S
    while True:
        (poll := select.poll()).register(reader, select.POLLIN)
        poll.register(host, select.POLLIN)
        ready = dict(poll.poll(max(min(deadline, beat_at) - time.monotonic(), 0) * 1000))
        if reader in ready:
            if not (part := os.read(reader, 1024 * 1024)):
                return output, time.monotonic() >= deadline
            output += part
        elif time.monotonic() >= deadline:
            return output, True
        if host.fileno() in ready:
            host.receive()
        if time.monotonic() >= beat_at:
            host.reply({"type": "heartbeat"})
            beat_at = time.monotonic() + HEARTBEAT_S


def _serve(search: Search, writer: int, timeout_s: float) -> NoReturn:
    try:
        os.closerange(3, writer)
        os.closerange(writer + 1, os.sysconf("SC_OPEN_MAX"))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout_s + _GRACE_S)
        with os.fdopen(writer, "wb") as output:
            for line in _encode(search):
                output.write(line)
                output.flush()  # It may be killed before its next result.
    finally:
        os._exit(0)


def _encode(search: Search) -> Iterable[bytes]:
    last, room = [OK], MAX_RESULT_BYTES
    try:
        _limit_memory()
        for message in search():
            if (room := room - len(line := _line(message))) < 0:
                last.insert(0, stopped("size"))
                break
            yield line
    except MemoryError:
        last.insert(0, stopped("memory"))
    except CallError as error:
        last = [error.reply]
    except Exception as error:  # noqa: BLE001
        last = [CallError("internal", f"the agent failed: {error!r}").reply]
    yield from map(_line, last)


def _line(message: Message) -> bytes:
    return f"{json.dumps(message)}\n".encode()


def _limit_memory() -> None:
    """Takes at most a quarter of the guest's memory, so that no command is killed to make room."""
    page_bytes = os.sysconf("SC_PAGE_SIZE")
    mapped_bytes = int(Path("/proc/self/statm").read_bytes().split()[0]) * page_bytes
    limit = mapped_bytes + min(MAX_SEARCH_MEMORY_BYTES, os.sysconf("SC_PHYS_PAGES") * page_bytes // 4)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
