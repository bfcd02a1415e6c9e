"""The calls that open, list and close a guest's persistent shells. A command names one to run in it."""

from dataclasses import asdict, dataclass

from space.guest import protocol
from space.guest.protocol import Op
from space.model.errors import NotFound
from space.rpc.agent.client import AgentClient, CommandSpec
from space.rpc.agent.replies import Ok, ShellEntry

# Shells that are ending count towards neither limit.
_MAX_LISTED = 2 * (protocol.MAX_SHELLS + protocol.MAX_ENDED_SHELLS)


@dataclass(frozen=True)
class ShellsClient:
    _agent: AgentClient

    async def open(self, name: str, options: CommandSpec, once: str) -> ShellEntry:
        """`options` has its variables, directory and user. A repeat of `once` gets the same shell."""
        return await self._agent.call_with_retry(
            Op.OPEN_SHELL,
            lambda call: call.expect(ShellEntry),
            version=3,
            name=name,
            options=asdict(options),
            once=once,
        )

    async def get(self, name: str) -> ShellEntry:
        for entry in await self.list():
            if entry.name == name:
                return entry
        raise NotFound(f"the sandbox has no shell {name!r}")

    async def list(self) -> list[ShellEntry]:
        return await self._agent.call_with_retry(
            Op.LIST_SHELLS, lambda call: call.gather(ShellEntry, _MAX_LISTED), version=3
        )

    async def close(self, name: str) -> None:
        await self._agent.call_with_retry(Op.CLOSE_SHELL, lambda call: call.expect(Ok), version=3, name=name)
