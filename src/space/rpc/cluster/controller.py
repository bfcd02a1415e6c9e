"""Every call from a node to the controller, which is any api that serves management, and their client."""

import asyncio
import random
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from space.model.errors import ServiceUnavailable, Unauthorized
from space.model.nodes import HostPort, PeerRole
from space.rpc.call import Call, Reply
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.cluster.tls import TlsConnection
from space.rpc.worker.messages import Heartbeat, Lease, NodeRegistration

_TIMEOUT_S = 30
_MEMBERS = (PeerRole.WORKER, PeerRole.DATA_PLANE)
# OpenSSL's codes for a signature that does not verify, and for the ways in which an issuer is unknown.
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)


@dataclass(frozen=True)
class Enrolment:
    certificate: str
    gateway_authority: str = field(repr=False)
    """Every node's gateway signs with it, since a guest trusts it wherever it wakes."""


@dataclass(frozen=True)
class Trust:
    version: str
    authority: str
    revoked: list[str]
    must_renew: bool
    """Whether a newer authority than the caller's own is signing."""


class ControllerCall(Call[Reply]):
    """Hosts of two releases meet during an upgrade, so no name on the wire may change."""


class Enrol(ControllerCall[Enrolment], method="enrol", callers=(PeerRole.INVITED,)):
    public_key: str
    token: str | None = field(repr=False)
    """On Kubernetes, the token of the worker's Pod, which identifies its node."""


class RenewCertificate(ControllerCall[str], method="renew", callers=_MEMBERS):
    public_key: str


class GetTrust(ControllerCall[Trust], method="trust", callers=_MEMBERS):
    """Returns as soon as the trust differs from the known version, or else within a few seconds."""

    known_version: str | None


class RegisterNode(ControllerCall[None], method="greet", callers=(PeerRole.WORKER,)):
    """Comes before the first heartbeat. That api manages the node for as long as the connection lasts."""

    registration: Annotated[NodeRegistration, Field(alias="hello")]


class SendHeartbeat(ControllerCall[Lease], method="beat", callers=(PeerRole.WORKER,)):
    heartbeat: Annotated[Heartbeat, Field(alias="pulse")]


class ControllerClient:
    def __init__(self, connection: TlsConnection) -> None:
        self.timeout_s: float = _TIMEOUT_S
        self._connection = connection

    async def call(self, call: ControllerCall[Reply]) -> Reply:
        async with asyncio.timeout(self.timeout_s):
            await self._connection.send(call.encode())
            return call.decode_reply(await self._connection.result())


@asynccontextmanager
async def calling_controller(
    identity: ClusterIdentity, addresses: list[str]
) -> AsyncIterator[ControllerClient]:
    """Connects to the first controller that answers. The order is random, to spread the nodes."""
    untrusted = []
    for address in random.sample(addresses, len(addresses)):
        try:
            connection = await TlsConnection.open(
                identity, HostPort.parse(address), lambda peer: peer.role is PeerRole.CONTROLLER
            )
            break
        except OSError as error:
            reason = f"{address}: {str(error) or 'it did not answer'}"
            if isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _UNKNOWN_ISSUER:
                untrusted.append(address)
    else:
        if untrusted:
            raise Unauthorized(
                f"the controller at {min(untrusted)} is from an authority that this host does not know: "
                "the host missed a rotation, or is of another cluster; it needs a new invitation"
            )
        raise ServiceUnavailable(f"cannot reach the controller at {reason}")
    try:
        yield ControllerClient(connection)
    except OSError as error:
        raise ServiceUnavailable(f"the controller at {address} hung up, or fell silent") from error
    finally:
        connection.hang_up()


async def renew(identity: ClusterIdentity, addresses: list[str], public_key: str) -> str:
    async with calling_controller(identity, addresses) as controller:
        return await controller.call(RenewCertificate(public_key))
