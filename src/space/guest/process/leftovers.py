"""The background processes that commands have left running after their own end."""

import asyncio
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from space.guest.accounts import names_by_id
from space.guest.kernels.interface import KILL_WAIT_S, Group, signal_all
from space.guest.protocol import CallError, Message

_MAX_LISTED_CHARS = 4096
_MIN_PRUNED = 64


class _Origin(NamedTuple):
    group: Group
    command: list[str]


class _Status(NamedTuple):
    name: str
    parent_pid: int
    uid: str


class Leftovers:
    """Finds them by their command's cgroup, which a daemon stays in however it detaches."""

    def __init__(self) -> None:
        self._origins: dict[str, _Origin] = {}
        self._prune_at = _MIN_PRUNED

    def adopt(self, process_id: str, command: list[str], group: Group) -> None:
        """Takes the group of a command that has just ended."""
        if group.members():
            self._origins[process_id] = _Origin(group, command)
            if len(self._origins) > self._prune_at:
                self._prune_at = _MIN_PRUNED + len(self._members())

    def group_of(self, process_id: str) -> Group | None:
        return self._origins[process_id].group if process_id in self._origins else None

    def describe(self, after_pid: int, limit: int) -> list[Message]:
        listed: list[Message] = []
        users = names_by_id("passwd")
        for pid, process_id in sorted(self._members().items()):
            if pid > after_pid and len(listed) < limit and (status := _read_status(pid)):
                listed.append(
                    {
                        "type": "background_process",
                        "pid": pid,
                        "parent_pid": status.parent_pid,
                        "command": _read_arguments(pid) or [status.name],
                        "user": users.get(status.uid, status.uid)[:256],
                        "origin_id": process_id,
                        "origin_command": self._origins[process_id].command,
                    }
                )
        return listed

    async def signal(self, pid: int, number: int) -> None:
        """Signals the process and its descendants. After SIGKILL it waits until they are gone."""
        if not (process_id := self._members().get(pid)):
            raise CallError("not_found", f"no background process has the pid {pid}")
        group = self._origins[process_id].group
        if number != signal.SIGKILL:
            signal_all(_with_descendants({pid}, group.members()), number)
            return
        victims: set[int] = set()
        try:
            async with asyncio.timeout(KILL_WAIT_S):
                # All are stopped first, since the children of a killed process could no longer be found.
                while new := _with_descendants(victims | {pid}, group.members()) - victims:
                    signal_all(new, signal.SIGSTOP)
                    victims |= new
                    await asyncio.sleep(0.005)
                signal_all(victims, signal.SIGKILL)
                while any(map(_read_status, victims.intersection(group.members()))):  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        except TimeoutError:
            raise CallError("conflict", f"process {pid} has not ended after {KILL_WAIT_S} s") from None
        finally:  # Even if the host hangs up, none may stay stopped.
            signal_all(victims.intersection(group.members()), signal.SIGKILL)

    def _members(self) -> dict[int, str]:
        """Returns each pid's command, and forgets the commands that have none left."""
        found: dict[int, str] = {}
        for process_id, origin in list(self._origins.items()):
            found |= dict.fromkeys(pids := origin.group.members(), process_id)
            if not pids:
                self._origins.pop(process_id).group.release()
        return found


def shorten(argv: list[str]) -> list[str]:
    """Cuts a command to the length that listings have."""
    kept: list[str] = []
    room = _MAX_LISTED_CHARS
    for argument in argv:
        if len(argument) >= room:
            return [*kept, argument[:room] + "..."]
        kept.append(argument)
        room -= len(argument) + 1
    return kept


def _with_descendants(roots: set[int], among: Iterable[int]) -> set[int]:
    children = defaultdict(list)
    for pid in among:
        if status := _read_status(pid):
            children[status.parent_pid].append(pid)
    found, pending = set(), list(roots)
    while pending:
        found.add(pid := pending.pop())
        pending += children.pop(pid, [])
    return found


def _read_status(pid: int) -> _Status | None:
    """Returns None if the process has ended."""
    with suppress(OSError, LookupError, ValueError):
        lines = Path(f"/proc/{pid}/status").read_bytes().decode(errors="replace").split("\n")
        fields = {name: value for name, _, value in (line.partition(":\t") for line in lines)}
        # A process whose first thread has ended looks like a zombie, and runs on.
        if not fields["State"].startswith(("Z", "X")) or int(fields["Threads"]) > 1:
            return _Status(fields["Name"], int(fields["PPid"]), fields["Uid"].split()[1])
    return None


def _read_arguments(pid: int) -> list[str]:
    with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
        # A program that sets its own title pads it with NUL.
        text = file.read(4 * _MAX_LISTED_CHARS).rstrip(b"\0").decode(errors="replace")
        return shorten(text.split("\0")) if text else []
    return []
