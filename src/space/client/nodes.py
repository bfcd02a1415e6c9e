"""The SDK's nodes."""

import builtins
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from space.client.blocking import Blocking, blocking
from space.client.http import Http, fields_of, segment


@dataclass(frozen=True)
class NodeInfo:
    name: str
    state: str
    problem: str | None
    address: str | None
    runtimes: list[str]
    environments: list[str]
    capacity_mib: int
    committed_mib: int
    sandboxes: int
    heard_at: datetime | None
    used_mib: int | None = None

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(**fields_of(cls, body, "heard_at"))


class AsyncNodes:
    def __init__(self, http: Http) -> None:
        self._http = http

    async def list(self) -> builtins.list[NodeInfo]:
        return [NodeInfo.from_json(each) for each in (await self._http.call("GET", "/v1/nodes"))["data"]]

    async def invite(self, name: str) -> str:
        """The content of the file for `space up --join`. It is a secret, and works once, within a day."""
        return await self._invite({"name": name})

    async def invite_data_plane(self) -> str:
        """The content of the file that an api needs in order to serve only streams and ports."""
        return await self._invite({"role": "data-plane"})

    async def cordon(self, name: str) -> NodeInfo:
        """Keeps new sandboxes off it."""
        return await self._act(name, "cordon")

    async def uncordon(self, name: str) -> NodeInfo:
        return await self._act(name, "uncordon")

    async def drain(self, name: str) -> NodeInfo:
        """Cordons it, and begins to suspend its sandboxes. Its state is `drained` once they all are."""
        return await self._act(name, "drain")

    async def remove(self, name: str) -> None:
        """Removes a node that is lost, or has never joined."""
        await self._http.delete(f"/v1/nodes/{segment(name)}")

    async def _invite(self, body: dict[str, str]) -> str:
        return str((await self._http.call("POST", "/v1/nodes:invite", body))["invitation"])

    async def _act(self, name: str, verb: str) -> NodeInfo:
        return NodeInfo.from_json(await self._http.call("POST", f"/v1/nodes/{segment(name)}:{verb}"))


class Nodes(Blocking[AsyncNodes]):
    """The hosts that run sandboxes."""

    list = blocking(AsyncNodes.list)
    invite = blocking(AsyncNodes.invite)
    invite_data_plane = blocking(AsyncNodes.invite_data_plane)
    cordon = blocking(AsyncNodes.cordon)
    uncordon = blocking(AsyncNodes.uncordon)
    drain = blocking(AsyncNodes.drain)
    remove = blocking(AsyncNodes.remove)
