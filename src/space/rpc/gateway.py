"""Every call to the egress gateway, and its client. Replies are bare JSON, with no envelope."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from space.model.egress.decision import DecisionReason
from space.model.errors import ServiceUnavailable
from space.rpc.call import Call, Reply
from space.rpc.channel import Channel, Frames

_TIMEOUT_S = 15
_NOT_ANSWERING = "the egress gateway is not answering; it may be restarting"

Text = Annotated[str, Field(max_length=1024, pattern=r"^[ -~]*$")]


@dataclass(frozen=True)
class GrantedSecret:
    id: str
    value: str = field(repr=False)
    rate_limit_per_minute: int | None
    hosts: tuple[str, ...] = ()
    """The only hosts that it is sent to, whatever a policy says."""
    headers: tuple[str, ...] = ()
    """The headers that it may go in, besides the usual ones for credentials."""
    query_parameters: tuple[str, ...] = ()


@dataclass(frozen=True)
class SandboxGrant:
    """All that the gateway knows of a sandbox."""

    sandbox_id: str
    revision: int
    """Grants may arrive out of order, and the highest revision wins."""
    policy: dict[str, Any] | None
    secrets: dict[str, GrantedSecret] = field(repr=False)
    profiles: dict[str, list[Any]] = field(default_factory=dict)
    """The stored profiles that the policy names."""


@dataclass(frozen=True)
class GatewayEvent:
    """One egress decision. The gateway parses what guests write, so its output is validated too."""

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
    """Several apis may read one batch. Its source and number show whether it is already stored."""

    source: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    number: Annotated[int, Field(ge=0, lt=2**63)]
    tallies: list[Tally]


GetListeners = Callable[[str], Awaitable[list[socket.socket]]]


class GatewayCall(Call[Reply]):
    """Hosts of two releases meet during an upgrade, so no name on the wire may change."""


class Grant(GatewayCall[bool], method="grant"):
    """Returns False if the gateway lacks the sandbox's listeners, which `introduce` attaches to this call."""

    grant: SandboxGrant


class Introduce(GatewayCall[dict[str, Any] | None], method="introduce"):
    """Served by the relay, which gets the listeners from its worker. Returns the error, if there is one."""

    grant: SandboxGrant


class Drop(GatewayCall[None], method="drop"):
    """Stops serving the sandbox, unless its grant has the revision `before` or a later one."""

    sandbox_id: str
    before: int | None = None


class ListSandboxes(GatewayCall[list[str]], method="sandboxes"):
    pass


class WaitEvents(GatewayCall[None], method="wait_events"):
    """Returns when there are events, or after a few seconds."""


class ReadEvents(GatewayCall[GatewayEventBatch], method="events"):
    """Returns the same batch until it is acknowledged."""


class AcknowledgeEvents(GatewayCall[None], method="acknowledge"):
    number: int


class GatewayUnreachable(ServiceUnavailable):
    pass


class GatewayClient(ABC):
    """One connection to one of the gateway's processes. After a failure it stays closed."""

    def __init__(self, channel: Frames) -> None:
        self.is_closed = False
        self._channel = channel
        self._lock = asyncio.Lock()
        self._is_reply_unread = False

    async def call(self, call: GatewayCall[Reply]) -> Reply:
        return await self._exchange(call, lambda: self._channel.send(call.encode()))

    @abstractmethod
    async def introduce(self, grant: SandboxGrant) -> None:
        """Sends a grant together with the listeners of the sandbox's machine."""

    def close(self) -> None:
        self.is_closed = True
        self._channel.hang_up()

    async def _exchange(self, call: GatewayCall[Reply], send: Callable[[], Awaitable[None]]) -> Reply:
        async with self._lock:
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    if self._is_reply_unread:  # Its caller was cancelled.
                        await self._receive_reply()
                    await send()
                    self._is_reply_unread = True
                    reply = await self._receive_reply()
            except BaseException as error:
                if isinstance(error, asyncio.CancelledError) and self._is_reply_unread:
                    raise  # Other callers share the connection, and closing it would fail them.
                self.close()  # Its reply would be taken for the next call's.
                if isinstance(error, OSError):
                    raise GatewayUnreachable(_NOT_ANSWERING) from error
                raise
        try:
            return call.decode_reply(reply)
        except ValidationError:
            raise GatewayUnreachable("the egress gateway sent a malformed reply") from None

    async def _receive_reply(self) -> Any:
        reply = await self._channel.receive()
        self._is_reply_unread = False
        return reply


class LocalGatewayClient(GatewayClient):
    """The client of a gateway process on this host."""

    def __init__(self, channel: Channel, listen: GetListeners | None) -> None:
        super().__init__(channel)
        self._local = channel
        self._listen = listen

    @classmethod
    async def open(cls, socket_path: Path, key: str, listen: GetListeners | None = None) -> Self:
        """Starts the process for this key if there is none."""
        connection = socket.socket(socket.AF_UNIX)
        supervisor = Channel(connection)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                connection.connect(str(socket_path))
                await supervisor.send({"key": key})
                await supervisor.receive()
            return cls(Channel(supervisor.take_sockets()[0]), listen)
        except OSError as error:
            raise GatewayUnreachable(_NOT_ANSWERING) from error
        finally:
            supervisor.close()

    async def introduce(self, grant: SandboxGrant) -> None:
        assert self._listen
        call = Grant(grant)
        with ExitStack() as opened:
            sockets = map(opened.enter_context, await self._listen(grant.sandbox_id))
            await self._exchange(call, lambda: self._local.send(call.encode(), *sockets))
