"""Gives out a cluster's certificates."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from space.certificates import Authority
from space.control import nodes
from space.control.database import Database
from space.model.errors import Forbidden, HostError
from space.model.nodes import Peer, Role
from space.rpc.controller import Enrolment
from space.rpc.identity import Identity, Pass, certify
from space.settings import Settings

_INVITATION_LASTS = timedelta(days=1)
STANDING_INVITATION_LASTS = timedelta(days=10 * 365)

Vouch = Callable[[str], Awaitable[str]]
"""From a Pod's token to the name of its node."""


class Membership:
    def __init__(self, database: Database, settings: Settings, vouch: Vouch | None) -> None:
        path = settings.installation.cluster_authority_file
        try:
            self._authority = Authority(path.read_bytes())
            self._gateway_authority = path.with_name("authority.pem").read_text()
        except (OSError, ValueError):
            raise HostError(f"{path.parent} must hold the cluster's cluster.pem and authority.pem") from None
        self._database = database
        self._controllers = settings.controller
        self._lifetime = timedelta(seconds=settings.certificate_s)
        self._vouch = vouch
        self.identity = Identity(Pass.issue(self._authority, Peer(Role.CONTROLLER), self._lifetime, []))

    async def run(self) -> None:
        async def certify_ourselves(public_key: str) -> str:
            return certify(self._authority, public_key, Peer(Role.CONTROLLER), self._lifetime)

        await self.identity.keep_fresh(certify_ourselves)

    async def invite(self, name: str) -> Pass:
        async with self._database.connection() as connection:
            peer = Peer(Role.INVITED, name, await nodes.invite(connection, name))
        return Pass.issue(self._authority, peer, _INVITATION_LASTS, self._controllers)

    def invite_data_plane(self) -> Pass:
        return Pass.issue(
            self._authority, Peer(Role.DATA_PLANE), STANDING_INVITATION_LASTS, self._controllers
        )

    async def enrol(self, invited: Peer, public_key: str, token: str | None) -> Enrolment:
        """All of a DaemonSet's Pods share one invitation, which counts only with a Pod's own token."""
        certify(self._authority, public_key, invited, timedelta())  # A bad key must not use the ticket up.
        if bool(token) != bool(self._vouch):
            raise Forbidden("a worker shows its Pod's token on Kubernetes, and nowhere else")
        name = await self._vouch(token) if self._vouch and token else invited.name
        async with self._database.connection() as connection:
            ticket = await (nodes.enrol(connection, name) if token else nodes.redeem(connection, invited))
        certificate = certify(self._authority, public_key, Peer(Role.WORKER, name, ticket), self._lifetime)
        return Enrolment(certificate, self._gateway_authority)

    async def renew(self, peer: Peer, public_key: str) -> str:
        if peer.role is Role.WORKER:
            async with self._database.connection() as connection:
                await nodes.require_member(connection, peer)
        return certify(self._authority, public_key, peer, self._lifetime)
