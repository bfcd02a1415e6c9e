"""What a command or a file call asks of the database, and what holds when those records are late or lost."""

import asyncio
import json
import secrets
from contextlib import asynccontextmanager
from unittest import mock

import pytest
import uvicorn
from starlette.applications import Starlette

from space.api import dependencies
from space.api.http_protocol import ApiServer
from space.control.services import guests, sessions
from space.model import limits
from space.model.errors import ServiceUnavailable
from space.rpc.agent.calls import AgentTooOld
from space.rpc.agent.client import AgentClient
from tests.harness.e2b_box import Box
from tests.harness.http import attach, events, output_of, refusal
from tests.harness.replica import ASYNCHRONOUS, DURABLE, READ, replica_of


@pytest.fixture(scope="module")
def box(shared_server):
    made = Box(shared_server, timeout=3600)
    yield made
    made.native.delete()


@pytest.fixture
def replica(shared_server, box, monkeypatch):
    monkeypatch.setattr(dependencies, "_PREFETCHED_FOR_S", 3600)
    monkeypatch.setattr(sessions, "_RECHECK_EVERY_S", 3600)  # Or a slow command would make more statements.
    with replica_of(shared_server) as started:
        started.request("POST", f"{at(box)}/files:stat", json={"path": "/"})  # It now has the manifest.
        yield started


def at(box):
    return f"/v1/sandboxes/{box.native_id}"


def new_key():
    return {"Idempotency-Key": secrets.token_hex(8)}


class Counted:
    """A command with an idempotency key, which prints how often it has run."""

    def __init__(self, box):
        self.path, self.key, self._file = f"{at(box)}/commands", new_key(), f"/tmp/{secrets.token_hex(8)}"
        self.body = {"command": ["sh", "-c", f"echo >>{self._file}; wc -l <{self._file}"], "stream": True}

    def send(self, client, **changes):
        return client.request("POST", self.path, json=self.body | changes, headers=self.key)

    def run(self, client):
        """Returns the session and the count."""
        first, *rest = events(self.send(client))
        return first["command"], int(output_of(rest))


def stored_state(server, command):
    [[state]] = server.sql("SELECT state FROM sessions WHERE id = $1", command["session_id"])
    return state


def lose(server, command):
    """Does what a crash of the database does to an asynchronous commit."""
    server.sql("DELETE FROM sessions WHERE id = $1", command["session_id"])
    server.sql("DELETE FROM idempotency_keys WHERE resource_id = $1", command["session_id"])


def replayed(server, command):
    with attach(server, command) as response:
        assert response.status_code == 200
        return output_of(events(response))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("has_key", [True, False])
def test_a_command_waits_for_no_durable_commit(replica, box, stream, has_key):
    body, headers = {"command": ["true"], "stream": stream}, new_key() if has_key else {}
    found = replica.statements_of("POST", f"{at(box)}/commands", json=body, headers=headers)
    assert found == [READ, ASYNCHRONOUS]


def test_a_file_call_or_one_of_e2bs_is_one_read(replica, box):
    files, query = f"{at(box)}/files", {"path": "/tmp/one-read"}
    start = json.dumps({"process": {"cmd": "true"}}).encode()
    as_stream = box.headers | {"Content-Type": "application/connect+json"}
    for method, path, options in (
        ("PUT", files, {"params": query, "content": b"x"}),
        ("GET", files, {"params": query}),
        ("POST", f"{files}:stat", {"json": query}),
        ("POST", f"{files}:remove", {"json": query}),
        ("POST", "/files", {"params": query, "content": b"x", "headers": box.headers}),
        ("GET", "/files", {"params": query, "headers": box.headers}),
        ("POST", "/filesystem.Filesystem/Stat", {"json": query, "headers": box.headers}),
        ("POST", "/process.Process/Start", {"content": len(start).to_bytes(5) + start, "headers": as_stream}),
    ):
        assert replica.statements_of(method, path, **options) == [READ], (method, path)


def test_a_file_changes_key_is_durable_first_only_if_a_second_run_would_differ(replica, box):
    file = {"path": "/tmp/claimed/a", "data_base64": "eA=="}
    for verb, body, claim in (
        ("mkdir", {"path": "/tmp/claimed", "parents": True}, ASYNCHRONOUS),
        ("write", file, ASYNCHRONOUS),
        ("write_batch", {"entries": [file]}, ASYNCHRONOUS),
        ("mkdir", {"path": "/tmp/claimed/new", "parents": False}, DURABLE),
        ("write", file | {"append": True}, DURABLE),
        ("write_batch", {"entries": [file, file | {"append": True}]}, DURABLE),
        ("rename", {"old_path": "/tmp/claimed/a", "new_path": "/tmp/claimed/b"}, DURABLE),
        ("remove", {"path": "/tmp/claimed", "recursive": True}, DURABLE),
    ):
        found = replica.statements_of("POST", f"{at(box)}/files:{verb}", json=body, headers=new_key())
        assert found == [READ, claim, ASYNCHRONOUS], body


def test_a_session_for_a_later_attach_is_durable_before_its_response(replica, box):
    assert replica.statements_of("POST", f"{at(box)}/commands", json={"command": ["true"]})[-1] == DURABLE


def test_a_sandbox_is_read_again_after_a_slow_body(replica, box, monkeypatch):
    monkeypatch.setattr(dependencies, "_PREFETCHED_FOR_S", 0)
    assert replica.statements_of("POST", f"{at(box)}/files:stat", json={"path": "/"}) == [READ, READ]


def test_the_cache_of_manifests_is_bounded(replica, box, monkeypatch):
    monkeypatch.setattr(guests, "_CACHED_MANIFESTS", 0)
    found = [replica.statements_of("POST", f"{at(box)}/files:stat", json={"path": "/"}) for _ in range(2)]
    assert found == [[READ], [READ, READ]]


def test_another_server_knows_a_command_at_once_even_if_its_own_has_crashed(shared_server, replica, box):
    counted, http = Counted(box), shared_server.http
    command, _ = counted.run(replica)
    assert replayed(shared_server, command) == b"1\n"
    repeat, count = counted.run(http)
    assert (repeat["session_id"], count) == (command["session_id"], 1)
    assert refusal(counted.send(http, command=["true"]))[:2] == (409, "idempotency_conflict")
    listed = http.get(f"{at(box)}/sessions", params={"limit": 1000}).json()["data"]
    assert command["session_id"] in [each["id"] for each in listed]
    assert http.delete(f"{at(box)}/sessions/{command['session_id']}").json()["state"] == "revoked"
    replica.run(replica.services.flush())
    assert stored_state(shared_server, command) == "revoked"


@pytest.mark.parametrize("attaches_later", [False, True])
def test_a_repeat_starts_a_command_whose_server_died_before_it_could(
    shared_server, replica, box, monkeypatch, attaches_later
):
    counted = Counted(box)
    del counted.body["stream"]
    as_stream = counted.key | {"Accept": "text/event-stream"}
    with monkeypatch.context() as patch:
        patch.setattr(AgentClient, "attach", mock.Mock(side_effect=ServiceUnavailable("it died")))
        assert replica.request("POST", counted.path, json=counted.body, headers=as_stream).status_code == 503
    if attaches_later:
        assert replayed(shared_server, counted.send(shared_server.http).json()) == b"1\n"
    counted.key = as_stream
    assert [counted.run(client)[1] for client in (shared_server.http, replica)] == [1, 1]


def test_an_attach_records_a_start_that_a_crash_left_unrecorded(shared_server, box):
    http, process = shared_server.http, box.native.start(["sleep", "3600"])
    session_path = f"{at(box)}/sessions/{process.id}"
    assert http.get(session_path).json()["state"] == "open"  # So the backlog no longer has it.
    shared_server.sql(
        "UPDATE sessions SET state = 'pending', expires_at = now() + interval '1 day' WHERE id = $1",
        process.id,
    )
    with attach(shared_server, http.post(f"{at(box)}/processes/{process.id}:attach").json()) as response:
        assert response.status_code == 200
    session = http.get(session_path).json()
    process.kill()
    assert (session["state"], session["expires_at"]) == ("open", None)


def test_a_commands_state_is_written_behind_and_before_any_read(shared_server, replica, box):
    command, _ = Counted(box).run(replica)
    assert stored_state(shared_server, command) == "pending"
    session = replica.request("GET", f"{at(box)}/sessions/{command['session_id']}").json()
    assert (session["state"], session["expires_at"] is None) == ("closed", False)
    command, _ = Counted(box).run(replica)
    assert replica.statements_of("GET", f"{at(box)}/sessions") == [READ, READ, DURABLE, READ]
    assert stored_state(shared_server, command) == "closed"


def test_what_a_crash_of_the_database_loses_is_written_again(shared_server, replica, box):
    counted = Counted(box)
    command, _ = counted.run(replica)
    lose(shared_server, command)
    replica.run(replica.services.flush())
    assert stored_state(shared_server, command) == "closed"
    assert replayed(shared_server, command) == b"1\n"
    assert counted.run(shared_server.http)[0]["session_id"] == command["session_id"]


def test_the_guest_knows_a_repeat_whose_key_the_database_has_lost(shared_server, replica, box):
    counted = Counted(box)
    command, _ = counted.run(replica)
    lose(shared_server, command)
    repeat, count = counted.run(shared_server.http)
    assert (repeat["session_id"] != command["session_id"], count) == (True, 1)
    assert replayed(shared_server, repeat) == b"1\n"
    replica.run(replica.services.flush())
    assert replayed(shared_server, command) == b"1\n"
    counted.key = new_key()
    assert counted.run(replica)[1] == 2


def test_for_an_old_agent_the_key_is_durable_before_the_command_starts(replica, box, monkeypatch):
    attach_to_current = AgentClient.attach

    @asynccontextmanager
    async def attach_to_old(agent, process_id, command, *others, **options):
        if command.once:
            raise AgentTooOld("it is too old")
        async with attach_to_current(agent, process_id, command, *others, **options) as attachment:
            yield attachment

    monkeypatch.setattr(AgentClient, "attach", attach_to_old)
    body = {"command": ["true"], "stream": False}
    found = replica.statements_of("POST", f"{at(box)}/commands", json=body, headers=new_key())
    assert found == [READ, ASYNCHRONOUS, DURABLE, ASYNCHRONOUS]


def test_an_old_agent_refuses_cwd_as_root(replica, box, monkeypatch):
    attach_to_current = AgentClient.attach

    def attach_to_old(agent, process_id, command, *others, **options):
        if command.version > 1:
            raise AgentTooOld("it is too old", reason="agent_too_old")
        return attach_to_current(agent, process_id, command, *others, **options)

    def run(**more):
        body = {"command": "pwd", "cwd": "/tmp", "stream": False, **more}
        return replica.request("POST", f"{at(box)}/commands", json=body, headers=new_key())

    monkeypatch.setattr(AgentClient, "attach", attach_to_old)
    assert (run().status_code, run(cwd_as_root=True).status_code) == (200, 412)


def test_with_a_full_backlog_a_command_waits_for_the_disk(shared_server, replica, box, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNWRITTEN_SESSIONS", 2)
    first, _ = Counted(box).run(replica)
    assert stored_state(shared_server, first) == "pending"
    Counted(box).run(replica)
    assert stored_state(shared_server, first) == "closed"


def test_a_change_through_another_server_holds_for_the_very_next_call(server, replica):
    sandbox = server.client.create()
    key = server.http.post("/v1/api-keys", json={"name": secrets.token_hex(4), "role": "member"}).json()

    def listing(secret):
        body, headers = {"path": "/tmp", "passive": True}, {"Authorization": f"Bearer {secret}"}
        return replica.request("POST", f"/v1/sandboxes/{sandbox.id}/files:list", json=body, headers=headers)

    assert listing(key["key"]).status_code == 200
    server.http.delete(f"/v1/api-keys/{key['id']}").raise_for_status()
    assert listing(key["key"]).status_code == 401
    for change, status in ((sandbox.pause, 409), (sandbox.wake, 200), (sandbox.delete, 404)):
        change()
        assert listing(server.api_key).status_code == status


def test_a_server_flushes_once_it_has_stopped_serving():
    steps = []

    async def serve():
        async def before():
            steps.append(("before", server.servers[0].is_serving()))

        async def after():
            steps.append(("after", server.servers[0].is_serving()))

        # With this limit it stops at its first tick.
        config = uvicorn.Config(Starlette(), port=0, lifespan="off", log_config=None, limit_max_requests=0)
        server = ApiServer(config, before, after)
        await server.serve()

    asyncio.run(serve())
    assert steps == [("before", True), ("after", False)]
