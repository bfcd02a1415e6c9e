"""Runs a build's commands, with their output in its log."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import astuple

from space.builds.workspace import BuildWorkspace
from space.gateway.masking import Mask, StreamMasker
from space.model.errors import OperationFailed
from space.model.ids import uuid7
from space.model.limits import MAX_MASKED_LINES
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.replies import OutputEvent, ProcessExit

_MAX_DENIALS = 10
_MIN_MASKED_LINE_BYTES = 4
_MIN_MASKED_VALUE_BYTES = 8


async def run_command(
    workspace: BuildWorkspace, sandbox_id: str, command: CommandSpec, name: str, secrets: Iterable[bytes] = ()
) -> None:
    """Runs a command, and kills what it leaves running. Raises OperationFailed, with `name`, if it fails."""
    # No route takes such an id, so only the log has the output, with its secrets masked.
    agent, process_id = workspace.services.guests.agent(sandbox_id), f"step-{uuid7()}"
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    if is_withheld := len(lines) > MAX_MASKED_LINES:
        workspace.log.note(
            f"Note: the output is left out, since the secrets have over {MAX_MASKED_LINES} lines"
        )
    mask = None if is_withheld else _mask_of(lines)
    streams = {stream: StreamMasker(mask) for stream in ("stdout", "stderr")} if mask else {}
    async with agent.attach(process_id, command) as attachment:
        while not isinstance(event := await attachment.next(), ProcessExit):
            if isinstance(event, OutputEvent) and not (is_withheld or workspace.log.is_full):
                workspace.log.add_output(streams[event.stream].feed(event.data) if streams else event.data)
    for stream in streams.values():
        workspace.log.add_output(stream.finish())
    await agent.kill(process_id)
    if event.exit_code:
        await _log_denials(workspace, sandbox_id)
        why = "; it ran out of memory" if event.out_of_memory else ""
        raise OperationFailed(f"{name} exited with code {event.exit_code}{why}")


def _mask_of(lines: set[bytes]) -> Mask | None:
    """Returns a mask for each line, and for the value that a line has after = or :."""
    values = (re.split(rb"[=:]\s*", line.rstrip(b"="))[-1].strip(b"\"',") for line in lines)
    texts = {line for line in lines if len(line) >= _MIN_MASKED_LINE_BYTES}
    texts |= {value for value in values if len(value) >= _MIN_MASKED_VALUE_BYTES}
    return Mask(texts) if texts else None


async def _log_denials(workspace: BuildWorkspace, sandbox_id: str) -> None:
    """Logs the denied hosts, since most programs report only that a name did not resolve."""
    denied = await workspace.services.egress.list_denied(workspace.caller, sandbox_id)
    hosts = (
        # A name alone allows those two ports, but an address alone allows all.
        (name or address) if port is None or (name and port in (80, 443)) else f"{name or address}:{port}"
        for name, address, port in map(astuple, denied)
    )
    for host in list(dict.fromkeys(map(str, hosts)))[:_MAX_DENIALS]:
        workspace.log.note(f"Egress to {host} was refused; to allow it, add --allow {shlex.quote(host)}")
