"""Revocation and rotation, with real apis' heartbeat handlers, TLS over loopback and PostgreSQL."""

import asyncio
import secrets
import shutil
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import timedelta

import pytest

from space.certificates import Authority, new_authority
from space.control.cluster.authorities import Authorities
from space.control.cluster.heartbeats import HeartbeatHandler
from space.control.cluster.membership import Membership
from space.control.cluster.node_registry import NodeRegistry
from space.control.db import certificates, nodes, schema
from space.control.db.database import Database
from space.control.notifications import Notifications
from space.host.joining import add_authority
from space.model import limits
from space.model.errors import (
    Conflict,
    FailedPrecondition,
    HostError,
    InvalidRequest,
    NotFound,
    ServiceUnavailable,
    Unauthorized,
)
from space.model.nodes import LOCAL, HostPort, Peer, PeerRole
from space.rpc.cluster import tls
from space.rpc.cluster.controller import Enrol, RenewCertificate, calling_controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity, new_pair
from space.rpc.cluster.renewal import Renewal
from space.settings import Settings
from space.tasks import Tasks
from tests.harness.postgres import postgres
from tests.harness.waiting import WAIT_TIMEOUT_S


@pytest.fixture(scope="module")
def database_server():
    with postgres("-c fsync=off") as server:
        yield server


@pytest.fixture
def run(database_server, tmp_path, caplog):
    """Runs `scenario(cluster)`."""
    database_server.sql(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(4)}')}")

    async def with_cluster(scenario):
        url = f"{database_server.url.rpartition('/')[0]}/{name}"
        async with asyncio.timeout(WAIT_TIMEOUT_S), Database.open(url) as database, AsyncExitStack() as stack:
            stack.push_async_callback((tasks := Tasks()).aclose)
            await scenario(Cluster(database, tasks, tmp_path))

    yield lambda scenario: asyncio.run(with_cluster(scenario))
    # Only what was raised: a connection that is cancelled as it opens leaves asyncpg with an unread error.
    errors = [record for record in caplog.get_records("call") if record.exc_info]
    assert [record.message for record in errors if record.exc_info[2]] == []


class Cluster:
    def __init__(self, database, tasks, directory):
        self.database, self.tasks, self.directory = database, tasks, directory
        self.file = directory / "first/keys/cluster.pem"
        self.file.parent.mkdir(parents=True)
        self.file.write_bytes(b"".join(new_authority("Cluster")))
        self.file.with_name("authority.pem").write_text("the gateways'")

    async def api(self, name="first", review_token=None):
        """Its membership. Any but the first has a copy of the first's keys."""
        if not (self.directory / name).exists():
            shutil.copytree(self.directory / "first", self.directory / name)
        await schema.migrate(self.database)
        listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        settings = Settings(data_dir=self.directory / name, controller=[address], node_lease_s=3)
        await (membership := Membership(self.database, settings, review_token)).start()
        registry = NodeRegistry(self.database, membership.identity, self.tasks)
        heartbeats = HeartbeatHandler(
            self.database, registry, membership, None, Notifications(self.database), settings
        )
        self.tasks.start(membership.run(), "membership")
        self.tasks.start(heartbeats.run(listener), "heartbeats")
        membership.address = address
        return membership

    async def node(self, api, name):
        return await self.member(await enrol(await api.invite(name)))

    async def member(self, held):
        await (member := Member(held, self.tasks)).start()
        return member

    def signed(self, peer, api):
        """As `space up` and the chart's Job do, with the first authority's key."""
        return ClusterCredentials.issue(Authority(self.file.read_bytes()), peer, timedelta(1), [api.address])

    async def notice_left(self):
        """The time until the newest authority signs."""
        async with self.database.connection() as connection:
            return await connection.fetchval("SELECT max(signs_from) - now() FROM cluster_authorities")

    async def set_notice_left(self, left):
        query = "UPDATE cluster_authorities SET signs_from = now() + $1::interval WHERE signs_from > now()"
        async with self.database.connection() as connection:
            await connection.execute(query, left)

    async def listed(self):
        async with self.database.connection() as connection:
            return {each.peer.id: each for each in await certificates.list_unexpired(connection)}


class Member:
    """It follows the controller as a relay or a data plane does, and echoes what its callers send."""

    def __init__(self, held, tasks):
        self.identity, self.saved, self._tasks = ClusterIdentity(held), held, tasks
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._address = HostPort(*self._listener.getsockname())
        tasks.start(self._serve(), "echo")

    async def start(self):
        renewal = Renewal(self.identity, self.saved.controllers, lambda held: setattr(self, "saved", held))
        self.following = self._tasks.start(renewal.run(), "renewal")
        await renewal.has_revocations.wait()

    @asynccontextmanager
    async def called_by(self, caller):
        link = await tls.TlsConnection.open(caller.identity, self._address, lambda _: True)
        try:
            await echo(link)
            yield link
        finally:
            link.hang_up()

    async def answers(self, caller):
        async with self.called_by(caller) as link:
            return link

    async def _serve(self):
        async def answer(link):
            while True:
                await link.send({"result": await link.receive()})

        async with tls.serving(self.identity, self._listener, answer):
            await asyncio.Event().wait()


class Holder:
    """Has a certificate, and heeds no revocation."""

    def __init__(self, held):
        self.identity = ClusterIdentity(held)


async def echo(link):
    await link.send("hello")
    assert await link.result() == "hello"


async def assert_ends(link):
    with pytest.raises(ConnectionError):
        await link.receive()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def enrol(invitation, token=None):
    key, public_key = new_pair()
    async with calling_controller(ClusterIdentity(invitation), invitation.controllers) as controller:
        return replace(
            invitation, certificate=(await controller.call(Enrol(public_key, token))).certificate, key=key
        )


async def renew(held, api):
    async with calling_controller(ClusterIdentity(held), [api.address]) as controller:
        return await held.renewed(lambda key: controller.call(RenewCertificate(key)))


async def renew_with_retry(held, api):
    """An api that learns of a revocation during the call hangs up, and gives its reason to the next."""
    try:
        return await renew(held, api)
    except ServiceUnavailable:
        return await renew(held, api)


async def id_of(cluster, role):
    [found] = [name for name, each in (await cluster.listed()).items() if each.peer.role is role]
    return found


async def retire_when_ready(api):
    while True:
        try:
            return await api.retire(force=False)
        except Conflict:
            await asyncio.sleep(0.1)


def test_a_revoked_node_is_cut_off_by_every_api_and_data_plane_until_it_is_invited_again(run):
    async def scenario(cluster):
        first, second = await cluster.api(), await cluster.api("second")
        node, other = await cluster.node(first, "a"), await cluster.node(first, "b")
        plane = await cluster.member(await first.invite_many(PeerRole.DATA_PLANE))
        renewed = await renew(node.saved, second)
        async with (
            node.called_by(second) as from_api,
            node.called_by(plane) as from_plane,
            other.called_by(second) as spared,
        ):
            await first.revoke("a")
            await assert_ends(from_api)
            await assert_ends(from_plane)
            await echo(spared)
        for held in (node.saved, renewed):
            with pytest.raises(Unauthorized, match=r"worker_a_\w+ has been revoked.*new invitation"):
                await renew(held, second)
        with pytest.raises(ConnectionRefusedError, match="has been revoked"):
            await node.answers(plane)
        async with cluster.database.connection() as connection:
            with pytest.raises(Unauthorized):  # So it gets no lease, even from an api that has not heard.
                await nodes.require_member(connection, Peer.from_id(first.identity.credentials.revoked[0]))

        await (await cluster.node(first, "a")).answers(second)
        for unknown in ("c", "worker_c_0", "_"):
            with pytest.raises(NotFound):
                await first.revoke(unknown)

    run(scenario)


def test_a_revoked_invitation_of_a_data_plane_takes_its_renewals_and_their_connections(run):
    async def scenario(cluster):
        api = await cluster.api()
        node, invitation = await cluster.node(api, "a"), await api.invite_many(PeerRole.DATA_PLANE)
        revoked, replica = await id_of(cluster, PeerRole.DATA_PLANE), Holder(await renew(invitation, api))
        other = Holder(await api.invite_many(PeerRole.DATA_PLANE))
        async with node.called_by(replica) as link, node.called_by(other) as spared:
            await api.revoke(revoked)
            await assert_ends(link)
            await echo(spared)
        await api.revoke(revoked)  # Again.
        restarted = Member(node.saved, cluster.tasks)
        for callee in (node, restarted):
            for caller in (replica, Holder(invitation)):
                with pytest.raises(Unauthorized, match="has been revoked"):
                    await callee.answers(caller)
        with pytest.raises(Unauthorized, match="has been revoked"):
            await renew(invitation, api)

    run(scenario)


def test_an_api_whose_certificate_is_revoked_goes_on_with_another(run):
    async def scenario(cluster):
        api = await cluster.api()
        node, copy = await cluster.node(api, "a"), Holder(api.identity.credentials)
        async with node.called_by(copy) as link:
            await api.revoke(await id_of(cluster, PeerRole.CONTROLLER))
            await assert_ends(link)
        with pytest.raises(Unauthorized, match="has been revoked"):
            await node.answers(copy)
        await node.answers(api)
        await renew(node.saved, api)

    run(scenario)


def test_an_unused_invitation_can_be_revoked_and_a_bad_key_does_not_use_one_up(run):
    async def scenario(cluster):
        api = await cluster.api()
        revoked, kept = await api.invite("a"), await api.invite("b")
        await api.revoke("a")
        with pytest.raises(Unauthorized, match="has been revoked"):
            await enrol(revoked)
        async with calling_controller(ClusterIdentity(kept), kept.controllers) as controller:
            with pytest.raises(InvalidRequest, match="elliptic curve"):
                await controller.call(Enrol("not a key", None))
        await enrol(kept)
        with pytest.raises(FailedPrecondition, match="not on Kubernetes"):
            await api.invite_many(PeerRole.INVITED)

    run(scenario)


def test_the_charts_invitations_can_be_revoked_and_replaced(run, monkeypatch):
    async def node_of_token(token):
        return token

    async def scenario(cluster):
        api = await cluster.api(review_token=node_of_token)
        charts = cluster.signed(Peer(PeerRole.INVITED), api)
        joined = await enrol(charts, "a")
        for name in ("invited_any_none", "data-plane_any_none"):  # The second has never been used.
            await api.revoke(name)
        with pytest.raises(Unauthorized, match="has been revoked"):
            await enrol(charts, "b")
        with pytest.raises(Unauthorized, match="has been revoked"):
            await renew(cluster.signed(Peer(PeerRole.DATA_PLANE), api), api)
        await renew(joined, api)

        replacement = await api.invite_many(PeerRole.INVITED)
        for name in ("a", "b"):
            await enrol(replacement, name)
        with pytest.raises(Unauthorized, match="removed or replaced"):
            await renew(joined, api)
        assert sorted(each.node for each in (await cluster.listed()).values() if each.node) == ["a", "b"]
        monkeypatch.setattr(limits, "MAX_STANDING_INVITATIONS", 1)
        with pytest.raises(FailedPrecondition, match="revoke one"):
            await api.invite_many(PeerRole.DATA_PLANE)

    run(scenario)


def test_each_certificate_of_the_first_hosts_node_revokes_the_one_before(run):
    async def scenario(cluster):
        api = await cluster.api()
        first, second, third = (cluster.signed(Peer(PeerRole.WORKER, LOCAL, each), api) for each in "123")
        await renew(first, api)
        await renew(second, api)
        with pytest.raises(Unauthorized, match="worker_local_1 has been revoked"):
            await renew_with_retry(first, api)
        await renew(second, api)
        await api.revoke(LOCAL)
        with pytest.raises(Unauthorized, match="`space up` there"):
            await renew(second, api)
        await renew(third, api)

    run(scenario)


def test_a_rotation_waits_for_every_api_and_member_and_then_shuts_the_old_key_out(run, monkeypatch):
    # A notice of an hour, which only `set_notice_left` shortens. One of seconds would run out during a stall.
    reconcile = Authorities.reconcile
    monkeypatch.setattr(
        Authorities,
        "reconcile",
        lambda connection, every, _: reconcile(connection, every, timedelta(hours=1)),
    )

    async def scenario(cluster):
        first, second = await cluster.api(), await cluster.api("second")
        await cluster.set_notice_left(timedelta(0))
        node, away = await cluster.node(first, "a"), await cluster.node(first, "away")
        away.following.cancel()
        await first.invite_many(PeerRole.DATA_PLANE)
        old_invitation, old = await id_of(cluster, PeerRole.DATA_PLANE), first.authorities.signing.id
        forged = Holder(cluster.signed(Peer(PeerRole.CONTROLLER, "any", "forged"), first))
        with pytest.raises(Conflict, match="only one authority"):
            await first.retire(force=True)

        new = add_authority(cluster.file)
        await until(lambda: second.authorities.missing == new)
        await cluster.set_notice_left(timedelta(minutes=10))
        await second.refresh()  # It lacks the new authority, so the notice starts again.
        assert await cluster.notice_left() > timedelta(minutes=50)
        with pytest.raises(Conflict, match="does not sign yet"):
            await first.retire(force=True)
        assert (await node.answers(second)).issuer == old

        shutil.copy(cluster.file, cluster.directory / "second/keys")
        await second.refresh()
        await cluster.set_notice_left(timedelta(minutes=10))
        await second.refresh()
        assert await cluster.notice_left() <= timedelta(minutes=10)
        await cluster.set_notice_left(timedelta(0))
        await until(lambda: first.authorities.signing.id == new)
        with pytest.raises(Conflict, match=f"{old_invitation}.*worker_away_"):
            await first.retire(force=False)
        plane = await cluster.member(await first.invite_many(PeerRole.DATA_PLANE))
        await first.revoke(old_invitation)
        await away.start()
        forged.identity.update(replace(forged.identity.credentials, authority=first.authorities.bundle))
        async with node.called_by(forged) as link:
            await retire_when_ready(first)
            await assert_ends(link)

        await until(lambda: all(old in each.identity.credentials.revoked for each in (second, away, plane)))
        with pytest.raises(Unauthorized, match="authority that has been retired"):
            await node.answers(forged)
        restarted = await cluster.member(away.saved)
        for callee in (node, restarted):
            for caller in (first, second, plane, await cluster.api("third")):
                assert (await callee.answers(caller)).issuer == new

        (stale := cluster.directory / "stale/keys/cluster.pem").parent.mkdir(parents=True)
        shutil.copy(cluster.file.with_name("authority.pem"), stale.parent)
        stale.write_text("".join(cluster.file.read_text().partition("END CERTIFICATE-----\n")[:2]))
        with pytest.raises(HostError, match="has been retired"):
            await cluster.api("stale")

    run(scenario)


def test_a_node_that_missed_a_rotation_is_told_so_and_can_be_invited_again(run):
    async def scenario(cluster):
        api = await cluster.api()
        unaware, invitation = await enrol(await api.invite("a")), await api.invite("b")
        new = add_authority(cluster.file)
        await until(lambda: api.authorities.signing.id == new)
        aware = replace(unaware, authority=api.authorities.bundle)
        await api.retire(force=True)
        for attempt in (renew(unaware, api), enrol(invitation)):
            with pytest.raises(Unauthorized, match=r"missed a rotation.*needs a new invitation"):
                await attempt
        with pytest.raises(Unauthorized, match=r"has been retired.*needs a new invitation"):
            await renew(aware, api)
        await (await cluster.node(api, "a")).answers(api)

    run(scenario)


def test_a_damaged_file_of_authorities_is_not_added_to_and_holds_up_no_revocation(run):
    async def scenario(cluster):
        api = await cluster.api()
        held = await enrol(await api.invite("a"))
        for damaged in (b"", new_authority("No key")[1], cluster.file.read_bytes()[:-200]):
            cluster.file.write_bytes(damaged)
            with pytest.raises(HostError, match="must hold the key and the certificate"):
                add_authority(cluster.file)
            assert cluster.file.read_bytes() == damaged
        await api.revoke("a")
        assert len(api.identity.credentials.revoked) == 1
        with pytest.raises(Unauthorized, match="has been revoked"):
            await renew(held, api)

    run(scenario)


def test_what_a_cluster_gave_out_before_it_kept_a_list_still_works_and_can_be_revoked(run, tmp_path):
    (earlier := tmp_path / "migrations").mkdir()
    for migration in schema.MIGRATIONS_DIR.glob("000[1-8]_*"):
        shutil.copy(migration, earlier)

    async def scenario(cluster):
        await schema.migrate(cluster.database, earlier)
        async with cluster.database.connection() as connection:
            await connection.execute("INSERT INTO nodes (name, ticket, address) VALUES ('a', '1', 'a:7071')")
            await connection.execute("INSERT INTO nodes (name, ticket) VALUES ('b', '2')")
        api = await cluster.api()
        peers = [Peer(PeerRole.WORKER, "a", "1"), Peer(PeerRole.DATA_PLANE)]
        assert {"controller_any_none", "invited_b_2", *(peer.id for peer in peers)} < set(
            await cluster.listed()
        )
        await enrol(cluster.signed(Peer(PeerRole.INVITED, "b", "2"), api))
        for peer in peers:
            await renew(held := cluster.signed(peer, api), api)
            await api.revoke(peer.id)
            with pytest.raises(Unauthorized, match="has been revoked"):
                await renew(held, api)

        new = add_authority(cluster.file)
        await until(lambda: api.authorities.signing.id == new)
        await api.retire(force=True)
        assert api.is_retired((await cluster.listed())["controller_any_none"].authority)

    run(scenario)
