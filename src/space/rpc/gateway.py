"""What the control plane tells the gateway, and what it hears back."""

import asyncio
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError

from space.model.egress.decision import Ground
from space.model.errors import ServiceUnavailable
from space.rpc.channel import Channel

_WITHIN_S = 15

Text = Annotated[str, Field(max_length=1024, pattern=r"^[ -~]*$")]


@dataclass(frozen=True)
class Secret:
    id: str
    value: str = field(repr=False)
    rate_limit_per_minute: int | None


@dataclass(frozen=True)
class Grant:
    """All that the gateway knows of a sandbox."""

    sandbox_id: str
    revision: int
    """Grants may overtake each other, and the highest stands."""
    policy: dict[str, Any] | None
    secrets: dict[str, Secret] = field(repr=False)


@dataclass(frozen=True)
class Event:
    """A decision. The gateway reads what guests write, so its own words are checked too."""

    kind: Literal["dns", "tcp", "tls", "http"]
    is_allowed: bool
    ground: Ground
    reason: Text
    rule: Text | None
    name: Text | None
    address: Text | None
    port: Annotated[int, Field(ge=0, le=65_535)] | None
    method: Text | None = None
    path: Text | None = None
    secrets: tuple[Text, ...] = ()


@dataclass
class Tally:
    sandbox_id: str
    event: Event
    first_at: Annotated[float, Field(ge=0, le=2**35)]
    count: Annotated[int, Field(ge=1, lt=2**31)]


_TALLIES = TypeAdapter(list[Tally])


class GatewayUnreachable(ServiceUnavailable):
    pass


class ProcessClient:
    """One connection to one of the gateway's processes. After a failure it stays closed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turn = asyncio.Lock()

    @classmethod
    async def open(cls, socket_path: Path, key: str) -> Self:
        """Starts the process for this key if there is none."""
        connection = socket.socket(socket.AF_UNIX)
        front = Channel(connection)
        try:
            async with asyncio.timeout(_WITHIN_S):
                connection.connect(str(socket_path))
                await front.send({"key": key})
                await front.receive()
            return cls(Channel(front.take_sockets()[0]))
        except OSError as error:
            raise GatewayUnreachable("the egress gateway is not answering; it may be restarting") from error
        finally:
            front.close()

    async def grant(self, grant: Grant, listeners: Sequence[socket.socket] = ()) -> bool:
        """False if it needs the sandbox's listeners first."""
        return bool(await self._call("grant", listeners, grant=grant))

    async def drop(self, sandbox_id: str) -> None:
        await self._call("drop", sandbox_id=sandbox_id)

    async def sandboxes(self) -> list[str]:
        return [str(sandbox_id) for sandbox_id in await self._call("sandboxes")]

    async def events(self) -> list[Tally]:
        """The same batch until it is acknowledged."""
        try:
            return _TALLIES.validate_python(await self._call("events"))
        except ValidationError:
            raise GatewayUnreachable("the egress gateway sent a malformed event") from None

    async def acknowledge(self) -> None:
        await self._call("acknowledge")

    async def wait_events(self) -> None:
        """Returns when there are some, or after a few seconds."""
        await self._call("wait_events")

    def close(self) -> None:
        self._channel.hang_up()

    async def _call(self, method: str, attached: Sequence[socket.socket] = (), /, **arguments: object) -> Any:
        async with self._turn:
            try:
                async with asyncio.timeout(_WITHIN_S):
                    await self._channel.send({"method": method, "arguments": arguments}, *attached)
                    return await self._channel.receive()
            except BaseException as error:
                self.close()  # Its reply would be taken for the next call's.
                if isinstance(error, OSError):
                    raise GatewayUnreachable(
                        "the egress gateway is not answering; it may be restarting"
                    ) from error
                raise
