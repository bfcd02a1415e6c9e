"""Issues and revokes a cluster's certificates."""

import asyncio
import logging
import re
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from space.certificates import Authority
from space.control.cluster import authorities
from space.control.cluster.authorities import Authorities
from space.control.db import certificates, nodes, notify
from space.control.db.database import Connection, Database
from space.control.loops import wait_set
from space.control.records.nodes import CertificateRecord
from space.model import limits
from space.model.digests import digest_of
from space.model.errors import Conflict, FailedPrecondition, Forbidden, HostError, NotFound, SpaceError
from space.model.nodes import LOCAL, Peer, PeerRole, new_ticket
from space.rpc.cluster.controller import Enrolment, Trust
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity, certify
from space.rpc.cluster.tls import TlsConnection
from space.settings import Settings
from space.tasks import first_of

_INVITATION_LASTS = timedelta(days=1)
STANDING_INVITATION_LASTS = timedelta(days=10 * 365)
_MAX_NAMED = 10

TokenReviewer = Callable[[str], Awaitable[str]]
"""From a Pod's token to the name of its node."""

logger = logging.getLogger(__name__)


class Membership:
    def __init__(self, database: Database, settings: Settings, review_token: TokenReviewer | None) -> None:
        """Call `start` next."""
        self._path = settings.installation.cluster_authority_file
        try:
            self._gateway_authority = self._path.with_name("authority.pem").read_text()
        except (OSError, ValueError):
            raise HostError(
                f"{self._path.parent} must hold the cluster's cluster.pem and authority.pem"
            ) from None
        self.authorities = Authorities(authorities.read_file(self._path))
        self._database = database
        self._controllers = settings.controller
        self._lifetime = timedelta(seconds=settings.certificate_s)
        self._reread_every_s = min(5, settings.node_lease_s / 6, settings.certificate_s / 10)
        self._review_token = review_token
        self._peer, self._issuer = _new_controller(), ""
        self._reading = asyncio.Lock()
        self._version, self._has_changed = "", asyncio.Event()
        self._last_error: str | None = None
        self.identity = ClusterIdentity(
            ClusterCredentials.issue(self.authorities.signing, self._peer, self._lifetime, [])
        )

    async def start(self) -> None:
        if self._review_token:  # The chart's Job signs these, and has no database to tell.
            async with self._database.connection() as connection:
                for role in (PeerRole.INVITED, PeerRole.DATA_PLANE):
                    await certificates.insert_if_absent(
                        connection, Peer(role), _after(STANDING_INVITATION_LASTS)
                    )
        await self.refresh()

    async def run(self) -> None:
        is_stale = asyncio.Event()

        async def follow() -> None:
            last_error = None
            while True:
                await wait_set(is_stale, self._reread_every_s)
                is_stale.clear()
                try:
                    await self.refresh()
                    last_error = None
                except SpaceError as error:
                    if last_error != (last_error := error.message):
                        logger.warning("cannot read the cluster's certificates: %s", last_error)
                except Exception:
                    logger.exception("cannot read the cluster's certificates")

        await first_of(self._database.listen(notify.CERTIFICATES_CHANGED, lambda _: is_stale.set()), follow())

    async def refresh(self) -> None:
        """Afterwards this api refuses every certificate that was revoked or retired before the call."""
        async with self._reading, self._database.connection() as connection:
            notice = timedelta(seconds=3 * self._reread_every_s)
            current = await Authorities.reconcile(connection, self._read_file(), notice)
            if current.missing not in (None, self.authorities.missing):
                logger.warning(
                    "keys/cluster.pem lacks the authority %s, which another api has", current.missing
                )
            revoked = [*sorted(current.retired), *await certificates.list_revoked_ids(connection)]
            credentials = replace(self.identity.credentials, authority=current.bundle, revoked=revoked)
            try:
                credentials = await self._with_own_certificate(connection, credentials, current)
            finally:
                self.authorities = current
                self.identity.update(credentials)
            if self._version != (version := digest_of([credentials.authority, revoked, current.signing.id])):
                self._has_changed.set()
                self._version, self._has_changed = version, asyncio.Event()

    async def invite(self, name: str) -> ClusterCredentials:
        async with self._database.transaction() as connection:
            peer = Peer(PeerRole.INVITED, name, await nodes.invite(connection, name))
            await certificates.delete_for_node(connection, name)
            return await self._invitation(connection, peer, _INVITATION_LASTS, name)

    async def invite_many(self, role: PeerRole) -> ClusterCredentials:
        """Returns a reusable invitation: for data planes, or for all of a DaemonSet's Pods."""
        if role is PeerRole.INVITED and not self._review_token:
            raise FailedPrecondition("this cluster is not on Kubernetes; invite each node by its name")
        async with self._database.transaction() as connection:
            standing = [each for each in await self._valid(connection) if not each.node]
            if len(standing) >= limits.MAX_STANDING_INVITATIONS:
                raise FailedPrecondition(
                    f"a cluster may have {limits.MAX_STANDING_INVITATIONS} standing invitations; revoke one"
                )
            return await self._invitation(
                connection, Peer(role, ticket=new_ticket()), STANDING_INVITATION_LASTS
            )

    async def admit(self, link: TlsConnection) -> None:
        """Checks a peer before its first call. Unlike the TLS check, this cannot lag behind the database."""
        peer = link.peer
        if peer.role is PeerRole.INVITED and not self._review_token:
            return  # It is checked as it is redeemed.
        async with self._database.transaction() as connection:
            if (peer.role, peer.name) == (PeerRole.WORKER, LOCAL):
                # Each `space up` signs one with the authority's key. It replaces those before it.
                for earlier in set(await certificates.list_peers_for_node(connection, LOCAL)) - {peer}:
                    await certificates.revoke(connection, earlier.id)
                await nodes.upsert_ticket(connection, LOCAL, peer.ticket)
            if peer.role is PeerRole.WORKER:
                await nodes.require_member(connection, peer)
            node = peer.name if peer.role is PeerRole.WORKER else None
            await certificates.upsert(connection, peer, None, link.expires_at, node)

    async def enrol(self, invited: Peer, public_key: str, token: str | None) -> Enrolment:
        """All of a DaemonSet's Pods share one invitation, which counts only with a Pod's own token."""
        if bool(token) != bool(self._review_token):
            raise Forbidden("a worker shows its Pod's token on Kubernetes, and nowhere else")
        name = await self._review_token(token) if self._review_token and token else invited.name
        async with self._database.transaction() as connection:
            if token:
                await nodes.upsert_ticket(connection, name, ticket := new_ticket())
            else:
                ticket = await nodes.redeem_invitation(connection, invited)
            peer, authority = Peer(PeerRole.WORKER, name, ticket), self.authorities.signing
            certificate = certify(authority, public_key, peer, self._lifetime)
            await certificates.delete_for_node(connection, name)
            await certificates.upsert(connection, peer, authority.id, _after(self._lifetime), name)
        return Enrolment(certificate, self._gateway_authority)

    async def renew(self, link: TlsConnection, public_key: str) -> str:
        peer = link.peer
        certificate = certify(self._next_issuer(link), public_key, peer, self._lifetime)
        async with self._database.transaction() as connection:
            if peer.role is PeerRole.WORKER:
                await nodes.require_member(connection, peer)
            await certificates.upsert(connection, peer, link.issuer, _after(self._lifetime))
        return certificate

    async def trust(self, link: TlsConnection, known_version: str | None) -> Trust:
        """If the caller is up to date, this first waits a few seconds for a change."""
        if not known_version:
            await self._database.run(certificates.upsert, link.peer, link.issuer, link.expires_at)
        elif known_version == self._version:
            await wait_set(self._has_changed, 2 * self._reread_every_s)
        credentials = self.identity.credentials
        return Trust(
            self._version,
            credentials.authority,
            credentials.revoked,
            self._next_issuer(link).id != link.issuer,
        )

    async def revoke(self, name_or_id: str) -> None:
        async with self._database.transaction() as connection:
            if "_" in name_or_id:
                await certificates.revoke(connection, name_or_id)
            elif not await self._revoke_node(connection, name_or_id):
                raise NotFound(f"no node named {name_or_id} has a certificate or an invitation")
        await self.refresh()

    async def remove_node(self, name: str) -> None:
        async with self._database.transaction() as connection:
            await self._revoke_node(connection, name)
            await nodes.delete(connection, name)

    async def retire(self, *, force: bool) -> None:
        """Retires every authority but the newest."""
        await self.refresh()
        *older, newest = self.authorities.in_use
        if not older:
            raise Conflict("there is only one authority; `space admin authorities add` makes its successor")
        if newest is not self.authorities.signing:
            raise Conflict(
                f"the authority {newest.id} does not sign yet; it will, seconds after every api has it"
            )
        async with self._database.transaction() as connection:
            left = [each.peer.id for each in await self._valid(connection) if each.authority != newest.id]
            if left and not force:
                raise Conflict(
                    f"{len(left)} would be shut out, since they are from an older authority: "
                    f"{', '.join(left[:_MAX_NAMED])}{', ...' * (len(left) > _MAX_NAMED)}",
                    hint="A node that is up renews by itself. Invitations must be replaced and revoked.",
                )
            await certificates.retire_authorities(connection, [authority.id for authority in older])
        await self.refresh()

    def is_retired(self, authority_id: str | None) -> bool:
        """Whether the authority is retired, or missing from the file."""
        return authority_id not in (None, *(authority.id for authority in self.authorities.in_use))

    async def _valid(self, connection: Connection) -> list[CertificateRecord]:
        """Returns the valid certificates, except those of apis, which sign their own."""
        return [
            each
            for each in await certificates.list_unexpired(connection)
            if not (
                each.revoked_at or self.is_retired(each.authority) or each.peer.role is PeerRole.CONTROLLER
            )
        ]

    async def _revoke_node(self, connection: Connection, name: str) -> bool:
        for peer in (credentials := await certificates.list_peers_for_node(connection, name)):
            await certificates.revoke(connection, peer.id)
        return bool(credentials)

    async def _invitation(
        self, connection: Connection, peer: Peer, lifetime: timedelta, node: str | None = None
    ) -> ClusterCredentials:
        current = self.authorities
        await certificates.upsert(connection, peer, current.signing.id, _after(lifetime), node)
        invitation = ClusterCredentials.issue(current.signing, peer, lifetime, self._controllers)
        return replace(invitation, authority=current.bundle, revoked=sorted(current.retired))

    def _next_issuer(self, link: TlsConnection) -> Authority:
        """A data plane keeps its invitation's authority, so retiring that ends all of its certificates."""
        if link.peer.role is PeerRole.WORKER:
            return self.authorities.successor_of(link.issuer)
        return self.authorities.get(link.issuer)

    async def _with_own_certificate(
        self, connection: Connection, credentials: ClusterCredentials, current: Authorities
    ) -> ClusterCredentials:
        """Renews this api's certificate from the oldest authority in use, which every node trusts."""
        authority, is_revoked = current.in_use[0], self._peer.id in credentials.revoked
        if authority.id == self._issuer and not is_revoked and not credentials.needs_renewal:
            return credentials
        peer = _new_controller() if is_revoked else self._peer
        issued = ClusterCredentials.issue(authority, peer, self._lifetime, [])
        await certificates.delete_expired(connection)
        await certificates.upsert(connection, peer, authority.id, _after(self._lifetime))
        self._peer, self._issuer = peer, authority.id
        return replace(credentials, certificate=issued.certificate, key=issued.key)

    def _read_file(self) -> list[Authority]:
        """Keeps the last good authorities if the file is damaged, so that revocations still work."""
        try:
            found, self._last_error = authorities.read_file(self._path), None
        except HostError as error:
            if self._last_error != error.message:
                logger.warning("keeping the authorities in use: %s", error.message)
            found, self._last_error = self.authorities.every, error.message
        return found


def _new_controller() -> Peer:
    return Peer(
        PeerRole.CONTROLLER, re.sub("[^a-z0-9.-]", "-", socket.gethostname().lower()) or "any", new_ticket()
    )


def _after(lifetime: timedelta) -> datetime:
    return datetime.now(UTC) + lifetime
