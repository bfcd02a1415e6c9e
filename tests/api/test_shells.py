"""The routes of persistent shells, and the asyncio SDK's use of them."""

import asyncio

import pytest

from space import AsyncClient, Conflict, FailedPrecondition, InvalidRequest, NotFound
from space.model.ids import IdKind
from tests.harness.http import refusal


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"name": "a b"}, "name"),
        ({"name": ".."}, "name"),
        ({"name": "x" * 65}, "name"),
        ({"workdir": "/"}, "workdir"),
    ],
)
def test_a_bad_shell_names_its_field(api, body, field):
    assert refusal(api.http.post(f"/v1/sandboxes/{IdKind.SANDBOX.new()}/shells", json=body))[::2] == (
        400,
        field,
    )


def test_a_repeated_request_opens_one_shell_and_runs_once_in_it(shared_server, sandbox):
    def repeated(route, **body):
        path, key = f"/v1/sandboxes/{sandbox.id}/{route}", {"Idempotency-Key": f"{route}-{sandbox.id}"}
        first, second = (shared_server.http.post(path, json=body, headers=key).json() for _ in range(2))
        assert first == second
        return first

    opened = repeated("shells")
    assert (opened["state"], opened["user"], opened["is_bash"]) == ("idle", "root", True)
    assert (
        repeated("commands", command="echo $((++n))", shell=opened["name"], stream=False)["stdout"] == "1\n"
    )
    assert sandbox.shell(opened["name"]).run("echo $n").stdout == "1\n"
    assert [each.command[-1] for each in sandbox.history()].count("echo $((++n))") == 1
    sandbox.shell(opened["name"]).close()


def test_each_refusal_says_what_to_do(sandbox):
    with pytest.raises(InvalidRequest, match="/absent"):
        sandbox.open_shell("main", cwd="/absent")
    with pytest.raises(InvalidRequest, match="no user 'nobody-here'"):
        sandbox.open_shell("main", user="nobody-here")
    for attempt in (sandbox.shell("main").info, sandbox.shell("main").close):
        with pytest.raises(NotFound, match="no shell 'main'"):
            attempt()
    with sandbox.open_shell("main") as shell:
        with pytest.raises(Conflict, match="already open; use it, or close it"):
            sandbox.open_shell("main")
        assert shell.run("exec sh -c 'exit 3'").exit_code == 3
        for data in (None, "input"):
            with pytest.raises(FailedPrecondition, match=r"exited with code 3.*open a new shell"):
                shell.run("true", input=data)
    assert ("main", "ended") in [(each.name, each.state) for each in sandbox.shells()]


def test_calls_at_once_take_turns_and_a_cancelled_one_leaves_the_shell(shared_server, sandbox):
    async def check():
        async with AsyncClient(shared_server.url, shared_server.api_key) as client:
            async with await (await client.connect(sandbox.id)).open_shell() as shell:
                results = await asyncio.gather(*(shell.run("echo $((++n))") for _ in range(5)))
                assert sorted(each.stdout for each in results) == [f"{number}\n" for number in range(1, 6)]
                endless = asyncio.ensure_future(shell.run("touch /tmp/begun; while :; do :; done"))
                await (await client.connect(sandbox.id)).run("until [[ -e /tmp/begun ]]; do sleep .05; done")
                assert (await shell.info()).state == "busy"
                endless.cancel()
                assert (await shell.run("echo $n")).stdout == "5\n"
            assert (await shell.info()).state == "ended"

    asyncio.run(check())
