"""A template's start command, and the wait until what it serves is ready."""

import asyncio
import secrets
from contextlib import suppress

from space.guest.protocol import under_bash
from space.model.errors import Conflict, FailedPrecondition
from space.model.template import START_PROCESS_ID, Manifest, StartCommand
from space.model.text import printable
from space.rpc.agent.client import AgentClient, Attachment, CommandSpec
from space.rpc.agent.replies import OutputEvent, ProcessExit
from space.worker.machines.machine import Machine

_POLL_INTERVAL_S = 0.1
_TAIL_BYTES = 400


async def run(machine: Machine, manifest: Manifest) -> None:
    """Starts the command, unless this machine has already started it, and waits until it is ready."""
    if start := manifest.start:
        async with machine.agent.attach(START_PROCESS_ID, _command(manifest, start.command, is_service=True)):
            pass
        if start.ready_command or start.ready_port:
            await machine.unless_ended(_wait_ready(machine.agent, manifest, start))


async def _wait_ready(agent: AgentClient, manifest: Manifest, start: StartCommand) -> None:
    output = bytearray()
    async with agent.attach(START_PROCESS_ID, None) as attachment:
        ended = asyncio.ensure_future(_follow(attachment, output))
        try:
            async with asyncio.timeout(start.ready_timeout_s):
                while not await _is_ready(agent, manifest, start):
                    # With 0, it may have left a server in the background.
                    if ended.done() and (code := ended.result().exit_code):
                        raise _failure(f"exited with code {code} before it was ready", output)
                    await asyncio.sleep(_POLL_INTERVAL_S)
        except TimeoutError:
            raise _failure(f"was not ready within {start.ready_timeout_s:g} s", output) from None
        finally:
            ended.cancel()
            await asyncio.gather(ended, return_exceptions=True)


async def _is_ready(agent: AgentClient, manifest: Manifest, start: StartCommand) -> bool:
    with suppress(Conflict):
        if start.ready_port:
            async with agent.tunnel(start.ready_port):
                pass
        if not start.ready_command:
            return True
        check = _command(manifest, start.ready_command)
        async with agent.attach(f"ready-{secrets.token_hex(4)}", check) as attachment:
            return (await attachment.wait_exit()).exit_code == 0
    return False


async def _follow(attachment: Attachment, output: bytearray) -> ProcessExit:
    while not isinstance(event := await attachment.next(), ProcessExit):
        if isinstance(event, OutputEvent):
            output[:] = (output + event.data)[-_TAIL_BYTES:]
    return event


def _command(manifest: Manifest, argv: list[str], *, is_service: bool = False) -> CommandSpec:
    cwd = manifest.cwd or "/"
    return CommandSpec(
        argv,
        manifest.env,
        cwd,
        manifest.user,
        None,
        is_service=is_service,
        is_in_workdir=True,
        accepts_any_shell=argv == under_bash(argv[-1]),
    )


def _failure(what: str, output: bytearray) -> FailedPrecondition:
    tail = printable(output.decode(errors="replace").strip())
    return FailedPrecondition(f"the template's start command {what}" + f": {tail}" * bool(tail))
