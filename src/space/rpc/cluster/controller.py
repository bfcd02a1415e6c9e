"""What a node asks of the controller, which is any api that manages."""

import asyncio
import random
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from space.model.errors import ServiceUnavailable, Unauthorized
from space.model.nodes import HostPort, PeerRole
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.cluster.tls import TlsConnection
from space.rpc.worker.messages import Heartbeat, Lease, NodeRegistration

_WITHIN_S = 30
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
    """A newer authority than the caller's own is signing."""


class ControllerClient:
    """One connection."""

    def __init__(self, link: TlsConnection) -> None:
        self.within_s: float = _WITHIN_S
        self._link = link

    async def enrol(self, public_key: str, token: str | None) -> Enrolment:
        """On Kubernetes, the token of the worker's Pod says which node it is."""
        return Enrolment(**await self._call("enrol", public_key=public_key, token=token))

    async def renew(self, public_key: str) -> str:
        return str(await self._call("renew", public_key=public_key))

    async def trust(self, known_version: str | None) -> Trust:
        """Answered as soon as it differs from the version known, or else within a few seconds."""
        return Trust(**await self._call("trust", known_version=known_version))

    async def greet(self, hello: NodeRegistration) -> None:
        """Before the first heartbeat. That api looks after the node for as long as the connection lasts."""
        await self._call("greet", hello=hello)

    async def beat(self, pulse: Heartbeat) -> Lease:
        return Lease(**await self._call("beat", pulse=pulse))

    async def _call(self, method: str, /, **arguments: object) -> Any:
        async with asyncio.timeout(self.within_s):
            await self._link.send({"method": method, "arguments": arguments})
            return await self._link.result()


@asynccontextmanager
async def calling_controller(
    identity: ClusterIdentity, addresses: list[str]
) -> AsyncIterator[ControllerClient]:
    """Whichever answers first, in an order of chance, so that they share the nodes."""
    strangers = []
    for address in random.sample(addresses, len(addresses)):
        try:
            link = await TlsConnection.open(
                identity, HostPort.parse(address), lambda peer: peer.role is PeerRole.CONTROLLER
            )
            break
        except OSError as error:
            why = f"{address}: {str(error) or 'it did not answer'}"
            if isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _UNKNOWN_ISSUER:
                strangers.append(address)
    else:
        if strangers:
            raise Unauthorized(
                f"the controller at {min(strangers)} is from an authority that this host does not know: "
                "the host missed a rotation, or is of another cluster; it needs a new invitation"
            )
        raise ServiceUnavailable(f"cannot reach the controller at {why}")
    try:
        yield ControllerClient(link)
    except OSError as error:
        raise ServiceUnavailable(f"the controller at {address} hung up, or fell silent") from error
    finally:
        link.hang_up()


async def renew(identity: ClusterIdentity, addresses: list[str], public_key: str) -> str:
    async with calling_controller(identity, addresses) as controller:
        return await controller.renew(public_key)
