"""Notices a guest that has stopped while its runtime runs on, as after `halt`."""

import asyncio
import socket
from contextlib import suppress

from space.guest.waiting import wait_readable
from space.model.errors import SpaceError
from space.rpc.agent.client import AgentClient
from space.worker.machines.machine import Machine
from space.worker.node.lease import NodeLease
from space.worker.node.watchdog import now_s

_CLOCK_INTERVAL_S = 600
_AGENT_RESTART_TIMEOUT_S = 30


async def watch(machine: Machine, silence_s: int, lease: NodeLease) -> None:
    """Holds one idle connection, whose keepalives the guest's kernel answers however busy the guest is."""
    timeout_s = silence_s
    while True:
        try:
            with await machine.connect(timeout_s) as connection:
                await _wait_broken(machine, connection, silence_s)
            timeout_s = max(silence_s, _AGENT_RESTART_TIMEOUT_S)  # It was the kernel that hung up.
        except (SpaceError, TimeoutError):
            # A guest that the lease watchdog froze could not answer.
            if not lease.is_expired and now_s() > lease.thawed_at_s + 2 * silence_s:
                break
        await asyncio.sleep(1)  # The agent has hung up, so it may be restarting.
    with suppress(SpaceError):
        machine.request_stop(machine.slot.console.explain() or f"the guest did not answer for {silence_s} s")


async def _wait_broken(machine: Machine, connection: socket.socket, silence_s: int) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(silence_s // 3, 1))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, silence_s * 1000)
    while True:
        try:
            async with asyncio.timeout(_CLOCK_INTERVAL_S):
                await wait_readable(connection.fileno())
            break
        except TimeoutError:
            with suppress(SpaceError):
                # Through a client of its own, whose calls do not release the idle throttle.
                await AgentClient(machine.connect).correct_clock()
    with suppress(ConnectionError):
        connection.recv(1)  # Raises TimeoutError if the keepalives went unanswered.
