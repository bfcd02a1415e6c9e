"""Opens and closes the guest ports that have an origin of their own."""

from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from space.control.db import ports
from space.control.notifications import Notifications
from space.control.records.callers import Caller
from space.control.records.sessions import PortRecord
from space.control.services.base import Service, query
from space.control.services.sandboxes import SandboxService
from space.control.services.sessions import wait_revoked
from space.guest import protocol
from space.model.errors import InvalidRequest


@dataclass
class PortService(Service):
    _notifications: Notifications
    _sandboxes: SandboxService

    authenticate = query(ports.authenticate)

    async def list_open(self, caller: Caller, sandbox_id: str) -> list[PortRecord]:
        sandbox = await self._sandboxes.get(caller, sandbox_id)
        return await self._database.run(ports.list_for_sandbox, sandbox.id)

    async def open(
        self, caller: Caller, sandbox_id: str, port: int, is_public: bool
    ) -> tuple[PortRecord, str]:
        """Returns the port and a new token for it."""
        if port == protocol.PORT:
            raise InvalidRequest(f"port {port} is the agent's own", field="port")
        sandbox = await self._sandboxes.get(caller, sandbox_id)
        async with self._database.transaction() as connection:
            opened = await ports.upsert(connection, sandbox.id, port, is_public, caller.principal)
        self._notifications.publish(f"{sandbox.id}:{port}")
        return opened

    async def close(self, caller: Caller, sandbox_id: str, port: int) -> None:
        sandbox = await self._sandboxes.get(caller, sandbox_id)
        await self._database.run(ports.delete, sandbox.id, port)
        self._notifications.publish(f"{sandbox.id}:{port}")

    async def wait_revoked(self, sandbox_id: str, port: int, token: str | None) -> NoReturn:
        check = partial(self.authenticate, sandbox_id, port, token)
        await wait_revoked(self._notifications, f"{sandbox_id}:{port}", check)
