"""Runs a build's commands, with their output in its log."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import astuple

from space.builds.workspace import BuildWorkspace
from space.control.db import egress_events
from space.gateway.masking import Mask, StreamMasker
from space.model.errors import OperationFailed
from space.model.ids import IdKind
from space.model.limits import MAX_MASKED_LINES
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.replies import OutputEvent, ProcessExit

_MAX_DENIALS = 10
_LEAST_MASKED_LINE_BYTES = 4
_LEAST_MASKED_VALUE_BYTES = 8


async def run_command(
    workspace: BuildWorkspace, sandbox_id: str, command: CommandSpec, name: str, secrets: Iterable[bytes] = ()
) -> None:
    """Raises OperationFailed, which calls it `name`, unless it succeeds. What it leaves running is killed."""
    agent, process_id = workspace.plane.fleet.agent(sandbox_id), IdKind.SESSION.new()
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    if is_withheld := len(lines) > MAX_MASKED_LINES:
        workspace.log.say(
            f"Note: the output is left out, since the secrets have over {MAX_MASKED_LINES} lines"
        )
    mask = None if is_withheld else _mask_of(lines)
    streams = {stream: StreamMasker(mask) for stream in ("stdout", "stderr")} if mask else {}
    async with agent.attach(process_id, command) as attachment:
        while not isinstance(event := await attachment.next(), ProcessExit):
            if isinstance(event, OutputEvent) and not (is_withheld or workspace.log.is_full):
                workspace.log.relay(streams[event.stream].feed(event.data) if streams else event.data)
    for stream in streams.values():
        workspace.log.relay(stream.finish())
    await agent.kill(process_id)
    if event.exit_code:
        await _repeat_denials(workspace, sandbox_id)
        why = "; it ran out of memory" if event.out_of_memory else ""
        raise OperationFailed(f"{name} exited with code {event.exit_code}{why}")


def _mask_of(lines: set[bytes]) -> Mask | None:
    """For each line, and for a value that a line gives after = or :."""
    values = (re.split(rb"[=:]\s*", line.rstrip(b"="))[-1].strip(b"\"',") for line in lines)
    texts = {line for line in lines if len(line) >= _LEAST_MASKED_LINE_BYTES}
    texts |= {value for value in values if len(value) >= _LEAST_MASKED_VALUE_BYTES}
    return Mask(texts) if texts else None


async def _repeat_denials(workspace: BuildWorkspace, sandbox_id: str) -> None:
    """Most programs report only that a name did not resolve."""
    await workspace.plane.gateways.collect(sandbox_id)
    async with workspace.plane.database.connection() as connection:
        denied = await egress_events.list_denied_by_default(
            connection, workspace.caller.organization_id, sandbox_id
        )
    hosts = (
        # A name alone allows those two ports, but an address alone allows all.
        (name or address) if port is None or (name and port in (80, 443)) else f"{name or address}:{port}"
        for name, address, port in map(astuple, denied)
    )
    for host in list(dict.fromkeys(map(str, hosts)))[:_MAX_DENIALS]:
        workspace.log.say(f"Egress to {host} was refused; to allow it, add --allow {shlex.quote(host)}")
