"""Tells a call that failed because its sandbox ended from any other failure.

The SDKs choose their exception by that, and the error that reaches us depends on what noticed the end first.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from space.api.e2b.addresses import e2b_id
from space.api.e2b.management.routing import Json
from space.control.records.sandboxes import SandboxRecord
from space.control.services.guests import GuestService, is_not_running
from space.model.errors import NotFound, ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.rpc.agent.calls import Disconnected

_ENDED = (State.STOPPED, State.FAILED)
_RECORDED_WITHIN_S = 15
"""A worker reports a crash once it has removed the machine, which takes seconds on a busy host."""


async def has_ended(guests: GuestService, sandbox: SandboxRecord, error: SpaceError) -> bool:
    """Whether the sandbox has ended, as `/health` would now report too.

    A crash breaks connections before the database knows of it, so this waits if the error may be one.
    """
    may_be_a_crash = isinstance(error, Disconnected) or (
        is_not_running(error) and "state" not in error.details
    )
    with guests.subscribe(sandbox.id) as subscription, suppress(ServiceUnavailable):
        deadline = asyncio.get_running_loop().time() + _RECORDED_WITHIN_S * may_be_a_crash
        while True:
            try:
                sandbox = await guests.reload(sandbox)
            except NotFound:
                return True
            if sandbox.desired_state == State.DELETED or sandbox.state in _ENDED:
                return True
            left_s = deadline - asyncio.get_running_loop().time()
            if left_s <= 0 or sandbox.state not in (State.RUNNING, State.STOPPING):
                break
            await subscription.wait(min(left_s, 0.25))
    return False


async def until_ended(
    guests: GuestService, sandbox: SandboxRecord, messages: AsyncGenerator[Json]
) -> AsyncGenerator[Json]:
    """Passes a stream on. If the sandbox ends under it, it ends as E2B's proxy ends one."""
    has_started = False
    try:
        async with aclosing(messages):
            async for message in messages:
                has_started = True
                yield message
    except SpaceError as error:
        if not has_started or not await has_ended(guests, sandbox, error):
            raise
        # Without "was not found", which is for a sandbox that was gone before the call.
        raise ServiceUnavailable(
            f"the connection to sandbox {e2b_id(sandbox.id)} ended before the stream completed: "
            "the sandbox was killed or reached its end of life"
        ) from None
