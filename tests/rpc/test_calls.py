"""The typed calls: their names on the wire, who may make them, and the validation of their arguments."""

import asyncio
import dataclasses
import inspect
import socket
from unittest import mock

import pytest
from pydantic import TypeAdapter

from space.model.errors import Forbidden, InvalidRequest
from space.model.ids import IdKind
from space.model.nodes import PeerRole
from space.model.runtimes import AvailableRuntimes, Isolation, RuntimeInfo
from space.rpc.call import Request
from space.rpc.channel import Channel
from space.rpc.cluster.controller import ControllerCall, SendHeartbeat
from space.rpc.gateway import GatewayCall
from space.rpc.worker import calls
from space.rpc.worker.calls import WorkerCall
from space.rpc.worker.messages import FencingToken, Lease, PodRef, WorkerInfo
from space.worker.server import WorkerServer

# Hosts of two releases meet during an upgrade. Add to these, and change none.
WIRE = {
    WorkerCall: """
        memory_shortage(wait_s) check_host_mounts(environment,mounts)
        describe() statuses() pulse() extend(until_s,keeps) memory_mib(environment,shape)
        disk_usage() collect_disk(everything)
        set_pools(pools,keys) warm(berth,spec,keys)
        start(sandbox_id,generation,spec,berth,keys,shared_volumes)
        start_from_disk(turn,spec,fallback,has_own,shared_volumes) delete_volume_images(volume_id)
        pause(turn) resume(turn) remove(sandbox_id,generation)
        capture(turn,snapshot_id,source) store(turn,snapshot_id) restore(turn,saved,is_new)
        forget(snapshot_id,may_be_stored) mount_volumes(turn,mounts,owner)
        save_volumes(turn,mounts,fallback,cause) back_up_volumes(sandbox_id,mounts,snapshot,keys)
        forget_volume(volume_id) store_template(digest,keys,is_published) import_template(digest,bucket,keys)
        forget_template(digest) reencrypt_snapshot(snapshot_id,digest,keys)
        reencrypt_volume(volume_id,keys,may_be_plaintext,is_saved) reencrypt_template(digest,users) sweep()
        has_blob(owner,digest) forget_blobs(owner) flatten(owner,stack,base,pull) import_archive(owner,blob)
        export(owner,sandbox_id,directory,base)
        export_clone(owner,sandbox_id) configure(template,manifest,keys)
        select(owner,source,is_template,selector,keys) place(sandbox_id,owner,blob,how) put_blob(owner)
        read_blob(owner,digest) watch() connect(sandbox_id) listen(sandbox_id) gateway(key)
        expect_reuse(spec) prefetch(digest,keys) cached_share(digest,layers)
        capture_disk(turn,snapshot_id,source) check_resize(sandbox_id,environment,shape) resize(turn,shape)
    """,
    ControllerCall: "enrol(public_key,token) renew(public_key) trust(known_version) greet(hello) beat(pulse)",
    GatewayCall: """
        grant(grant) introduce(grant) drop(sandbox_id,before) sandboxes() wait_events() events()
        acknowledge(number)
    """,
}


@pytest.mark.parametrize("service", WIRE)
def test_the_names_on_the_wire_stay(service):
    found = [
        f"{kind.method}({','.join(TypeAdapter(kind).json_schema()['properties'])})"
        for kind in service.__subclasses__()
    ]
    assert sorted(found) == sorted(WIRE[service].split())


def test_a_call_keeps_its_value_across_the_wire():
    pod = PodRef("0" * 36, "a" * 32)
    call = calls.Pause(FencingToken(IdKind.SANDBOX.new(), 1, "operation", pod))
    assert call.encode()["arguments"]["turn"]["berth"] == dataclasses.asdict(pod)
    assert WorkerCall.decode(Request(**call.encode())) == call


def test_renamed_fields_keep_their_stored_and_sent_names():
    assert SendHeartbeat(None).encode_reply(Lease(1, ["a"])) == {"length_s": 1, "keeps": ["a"]}
    gvisor = RuntimeInfo("gvisor", Isolation.USERSPACE_KERNEL, "digest")
    info = WorkerInfo(AvailableRuntimes([gvisor], {}), [], {}, {}, [])
    stored = TypeAdapter(WorkerInfo).dump_python(info, mode="json")
    assert stored["menu"]["offers"] == [dataclasses.asdict(gvisor)]
    assert calls.Describe().encode_reply(info) == stored
    assert calls.Describe().decode_reply(stored) == info


def allowed(service, role):
    """The methods that the role is not forbidden, whatever their arguments."""
    found = set()
    for kind in service.__subclasses__():
        with pytest.raises((Forbidden, InvalidRequest)) as refused:
            service.decode_from(role, Request(kind.method, {"unknown": 1}))
        if refused.type is InvalidRequest:
            found.add(kind.method)
    return found


def test_each_role_may_make_only_its_own_calls():
    every = {kind.method for kind in WorkerCall.__subclasses__()}
    assert {role: allowed(WorkerCall, role) for role in PeerRole} == {
        PeerRole.CONTROLLER: every - {"extend", "listen", "check_host_mounts"},
        PeerRole.DATA_PLANE: {"connect", "watch"},
        PeerRole.WORKER: set(),
        PeerRole.INVITED: set(),
    }
    assert {role: allowed(ControllerCall, role) for role in PeerRole} == {
        PeerRole.CONTROLLER: set(),
        PeerRole.DATA_PLANE: {"renew", "trust"},
        PeerRole.WORKER: {"renew", "trust", "greet", "beat"},
        PeerRole.INVITED: {"enrol"},
    }


@pytest.mark.parametrize(
    "change",
    [
        {"method": "enrol"},
        {"method": ""},
        {"arguments": {}},
        {"arguments": {"volume_id": "../private"}},
        {"arguments": {"volume_id": IdKind.VOLUME.new(), "private": 1}},
    ],
)
def test_a_bad_call_is_refused_and_not_quoted(change):
    good = calls.DeleteVolume(IdKind.VOLUME.new())
    assert WorkerCall.decode(Request(**good.encode())) == good
    with pytest.raises(InvalidRequest) as refused:
        WorkerCall.decode(Request(**good.encode() | change))
    assert "private" not in str(refused.value)
    assert refused.value.__context__ is None


@pytest.mark.parametrize("frame", [b"", b"[]", b'{"method": "pause"}', b'{"method": 1, "arguments": {}}'])
def test_a_malformed_request_is_refused(frame):
    async def receive():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            await Channel(theirs).send_frame(frame)
            await Request.receive(Channel(ours))

    with pytest.raises(InvalidRequest, match="malformed"):
        asyncio.run(receive())


def test_the_worker_has_a_handler_for_each_plain_call():
    server = WorkerServer(*(mock.Mock() for _ in inspect.signature(WorkerServer).parameters))
    special = {
        calls.PutBlob,
        calls.ReadBlob,
        calls.WatchMachines,
        calls.ConnectAgent,
        calls.Listen,
        calls.OpenGateway,
    }
    assert server._handlers.keys() == set(WorkerCall.__subclasses__()) - special
