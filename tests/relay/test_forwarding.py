"""The relay between a remote client and a real worker and gateway, over TLS on loopback."""

import asyncio
import socket
from contextlib import aclosing, asynccontextmanager, closing
from datetime import timedelta

import pytest

from space.certificates import Authority, new_authority
from space.model.errors import Conflict, Forbidden, InvalidRequest, NotFound
from space.model.ids import IdKind, uuid7
from space.model.nodes import HostPort, Peer, PeerRole
from space.relay.calls import CallForwarder
from space.rpc import gateway
from space.rpc.agent.client import AgentClient
from space.rpc.cluster import tls
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity
from space.rpc.worker import calls
from space.rpc.worker.remote import RemoteWorker
from space.tasks import Tasks


@asynccontextmanager
async def relayed(server, role=PeerRole.CONTROLLER):
    authority, node = Authority(b"".join(new_authority("Test"))), Peer(PeerRole.WORKER, "node", "ticket")
    ours, theirs = (
        ClusterIdentity(ClusterCredentials.issue(authority, peer, timedelta(1), []))
        for peer in (Peer(role), node)
    )
    listener = socket.create_server(("127.0.0.1", 0))
    forwarder = CallForwarder(server.worker, server.installation.gateway_socket)
    async with tls.serving(theirs, listener, forwarder.serve), aclosing(Tasks()) as tasks:
        worker = RemoteWorker(ours, node, HostPort(*listener.getsockname()), tasks)
        try:
            yield worker
        finally:
            worker.hang_up()


def test_calls_and_their_errors_pass_through(server):
    async def check():
        async with relayed(server) as worker:
            remote, local = [await each.call(calls.Describe()) for each in (worker, server.worker)]
            assert (remote.environments, remote.templates) == (local.environments, local.templates)
            with pytest.raises(InvalidRequest):
                await worker.call(calls.RemoveSandbox("../sandbox", 1))
            with pytest.raises(Forbidden):
                await worker.call(calls.ExtendLease(0, None))

    asyncio.run(check())


def test_a_blob_streams_both_ways(server):
    owner, data = uuid7(), b"content" * 500_000

    async def parts():
        yield data

    async def check():
        async with relayed(server) as worker:
            digest = await worker.put_blob(owner, parts())
            assert b"".join([part async for part in worker.read_blob(owner, digest)]) == data
            await worker.call(calls.DeleteBlobs(owner))
            with pytest.raises(NotFound):
                await anext(worker.read_blob(owner, digest))

    asyncio.run(check())


def test_a_data_plane_reaches_a_guest_and_watches_it_and_no_more(server):
    sandbox = server.client.create()

    async def check():
        async with relayed(server, PeerRole.DATA_PLANE) as worker:
            await AgentClient(lambda: worker.connect(sandbox.id)).correct_clock()
            with pytest.raises(Forbidden):
                await worker.call(calls.ListMachines())
            is_watching, changes = asyncio.Event(), asyncio.Queue()
            async with asyncio.TaskGroup() as tasks:
                watch = tasks.create_task(worker.watch(is_watching.set, changes.put_nowait))
                await is_watching.wait()
                await asyncio.to_thread(sandbox.pause)
                while (await changes.get()).sandbox_id != sandbox.id:
                    pass
                watch.cancel()

    asyncio.run(check())


def test_the_gateways_calls_pass_through(server):
    grant = gateway.SandboxGrant(IdKind.SANDBOX.new(), 0, None, {})

    async def check():
        async with relayed(server) as worker:
            with closing(await worker.open_gateway("0")) as process:
                assert await process.call(gateway.Grant(grant)) is False
                with pytest.raises(Conflict, match="no machine"):
                    await process.introduce(grant)
                assert grant.sandbox_id not in await process.call(gateway.ListSandboxes())
                assert isinstance(await process.call(gateway.ReadEvents()), gateway.GatewayEventBatch)

    asyncio.run(check())
