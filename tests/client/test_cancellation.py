"""anyio's scopes, which agent frameworks use, cancel every later await too. The SDK still cleans up."""

import asyncio

import anyio
import pytest

from space import AsyncClient, AsyncSandbox
from space.client import commands, sandboxes
from space.client.http import Http
from tests.harness.waiting import eventually


@pytest.fixture
def cancelled(server, monkeypatch):
    """Runs `work(client)` in a scope that is cancelled when `owner.name` first returns what is `wanted`."""

    def cancelled(work, owner, name, wanted=lambda result: True):
        async def main():
            async def then_cancel(*arguments, **options):
                result = await original(*arguments, **options)
                if wanted(result) and not scope.cancel_called:
                    scope.cancel()
                    await anyio.lowlevel.checkpoint()
                return result

            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, then_cancel)
            async with AsyncClient(server.url, server.api_key) as client:
                with anyio.CancelScope() as scope:
                    await work(client)
            assert scope.cancelled_caught

        asyncio.run(main())
        monkeypatch.undo()

    return cancelled


def ids(server):
    return {info.id for info in server.client.list()}


@pytest.mark.parametrize(
    ("call", "owner", "name"),
    [("run", commands, "_start"), ("run", commands.AsyncProcess, "_read"), ("spawn", commands, "_start")],
)
def test_a_command_is_killed(sandbox, cancelled, call, owner, name):
    async def work(client):
        await getattr(await client.connect(sandbox.id), call)("echo started; sleep 1000")

    cancelled(work, owner, name)
    assert "started" in str(sandbox.history(limit=1)[0].command)
    eventually(lambda: not sandbox.processes(), "the command to end")


@pytest.mark.parametrize("call", ["create", "create_many", "fork"])
def test_no_sandbox_is_left_when_the_reply_is_lost(server, sandbox, cancelled, call):
    async def work(client):
        parent = await client.connect(sandbox.id)
        await {"create": client.create, "create_many": lambda: client.create_many(1), "fork": parent.fork}[
            call
        ]()

    before = ids(server)
    cancelled(work, Http, "call", lambda reply: reply.keys() & {"sandbox_id", "sandbox_ids"})
    eventually(lambda: ids(server) == before, "the new sandbox to go")


def test_no_sandbox_is_left_by_a_wait_for_it(server, cancelled):
    before = ids(server)
    cancelled(lambda client: client.create_many(1), sandboxes, "wait")
    eventually(lambda: ids(server) == before, "the new sandbox to go")


def test_a_with_block_deletes_its_sandbox(server, cancelled):
    async def work(client):
        async with await client.create() as created:
            await created.run("true")

    before = ids(server)
    cancelled(work, commands, "run")
    assert ids(server) == before


@pytest.mark.parametrize(
    ("work", "undoing"),
    [
        (lambda client: AsyncSandbox("sb", client).open_shell(), "DELETE /v1/sandboxes/sb/shells/new"),
        (lambda client: client.templates.save("app", "sb"), "POST /v1/template-builds/new:cancel"),
    ],
)
def test_what_a_late_reply_names_is_undone(monkeypatch, work, undoing):
    answered = []

    async def main():
        async def call(_, method, path, *arguments, **options):
            scope.cancel()
            await anyio.lowlevel.checkpoint()
            answered.append(f"{method} {path}")
            return {"id": "new", "name": "new"}

        monkeypatch.setattr(Http, "call", call)
        async with AsyncClient("http://127.0.0.1", "key") as client:
            with anyio.CancelScope() as scope:
                await work(client)
        assert scope.cancelled_caught

    asyncio.run(main())
    assert answered[1:] == [undoing]
