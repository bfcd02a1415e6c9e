"""What the control plane tells the gateway, and what it hears back."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError

from space.model.egress.decision import DecisionReason
from space.model.errors import ServiceUnavailable
from space.rpc.channel import Channel, Frames

_WITHIN_S = 15
_NOT_ANSWERING = "the egress gateway is not answering; it may be restarting"

Text = Annotated[str, Field(max_length=1024, pattern=r"^[ -~]*$")]


@dataclass(frozen=True)
class GrantedSecret:
    id: str
    value: str = field(repr=False)
    rate_limit_per_minute: int | None
    hosts: tuple[str, ...] = ()
    """It goes to no other, whatever a policy says."""
    headers: tuple[str, ...] = ()
    """Those that it may go in, besides the usual ones for credentials."""


@dataclass(frozen=True)
class SandboxGrant:
    """All that the gateway knows of a sandbox."""

    sandbox_id: str
    revision: int
    """Grants may overtake each other, and the highest stands."""
    policy: dict[str, Any] | None
    secrets: dict[str, GrantedSecret] = field(repr=False)
    profiles: dict[str, list[Any]] = field(default_factory=dict)
    """The stored ones that its policy names."""


@dataclass(frozen=True)
class GatewayEvent:
    """A decision. The gateway reads what guests write, so its own words are checked too."""

    kind: Literal["dns", "tcp", "tls", "http"]
    is_allowed: bool
    ground: DecisionReason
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
    event: GatewayEvent
    first_at: Annotated[float, Field(ge=0, le=2**35)]
    count: Annotated[int, Field(ge=1, lt=2**31)]


@dataclass(frozen=True)
class GatewayEventBatch:
    """Several apis may read one. Its source and number tell them whether it has been written."""

    source: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    number: Annotated[int, Field(ge=0, lt=2**63)]
    tallies: list[Tally]


Listen = Callable[[str], Awaitable[list[socket.socket]]]

_BATCH = TypeAdapter(GatewayEventBatch)


class GatewayUnreachable(ServiceUnavailable):
    pass


class GatewayClient(ABC):
    """One connection to one of the gateway's processes. After a failure it stays closed."""

    def __init__(self, channel: Frames) -> None:
        self.is_closed = False
        self._channel = channel
        self._turn = asyncio.Lock()

    async def grant(self, grant: SandboxGrant) -> bool:
        """False if it must be introduced to the sandbox first."""
        return bool(await self._call("grant", grant=grant))

    @abstractmethod
    async def introduce(self, grant: SandboxGrant) -> None:
        """A grant, with the listeners of the sandbox's machine."""

    async def drop(self, sandbox_id: str, before: int | None = None) -> None:
        """Unless its grant has this revision or a later one."""
        await self._call("drop", sandbox_id=sandbox_id, before=before)

    async def sandboxes(self) -> list[str]:
        return [str(sandbox_id) for sandbox_id in await self._call("sandboxes")]

    async def events(self) -> GatewayEventBatch:
        """The same batch until it is acknowledged."""
        try:
            return _BATCH.validate_python(await self._call("events"))
        except ValidationError:
            raise GatewayUnreachable("the egress gateway sent a malformed event") from None

    async def acknowledge(self, number: int) -> None:
        await self._call("acknowledge", number=number)

    async def wait_events(self) -> None:
        """Returns when there are some, or after a few seconds."""
        await self._call("wait_events")

    async def forward(self, method: str, arguments: dict[str, object]) -> object:
        return await self._call(method, **arguments)

    def close(self) -> None:
        self.is_closed = True
        self._channel.hang_up()

    async def _call(self, method: str, /, **arguments: object) -> Any:
        return await self._exchange(partial(self._channel.send, {"method": method, "arguments": arguments}))

    async def _exchange(self, send: Callable[[], Awaitable[None]]) -> Any:
        async with self._turn:
            try:
                async with asyncio.timeout(_WITHIN_S):
                    await send()
                    return await self._channel.receive()
            except BaseException as error:
                self.close()  # Its reply would be taken for the next call's.
                if isinstance(error, OSError):
                    raise GatewayUnreachable(_NOT_ANSWERING) from error
                raise


class ProcessClient(GatewayClient):
    """For the gateway of this host."""

    def __init__(self, channel: Channel, listen: Listen | None) -> None:
        super().__init__(channel)
        self._local = channel
        self._listen = listen

    @classmethod
    async def open(cls, socket_path: Path, key: str, listen: Listen | None = None) -> Self:
        """Starts the process for this key if there is none."""
        connection = socket.socket(socket.AF_UNIX)
        front = Channel(connection)
        try:
            async with asyncio.timeout(_WITHIN_S):
                connection.connect(str(socket_path))
                await front.send({"key": key})
                await front.receive()
            return cls(Channel(front.take_sockets()[0]), listen)
        except OSError as error:
            raise GatewayUnreachable(_NOT_ANSWERING) from error
        finally:
            front.close()

    async def introduce(self, grant: SandboxGrant) -> None:
        assert self._listen
        request = {"method": "grant", "arguments": {"grant": grant}}
        with ExitStack() as opened:
            sockets = map(opened.enter_context, await self._listen(grant.sandbox_id))
            await self._exchange(partial(self._local.send, request, *sockets))
