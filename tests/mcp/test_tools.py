"""What a model can do. One server serves them all, over HTTP."""

import asyncio
import base64
import os
import re
import signal
from contextlib import suppress
from unittest.mock import AsyncMock, Mock

import httpx
import pytest
from mcp import MCPError

from space import AsyncClient, Forbidden
from space.mcp import commands, processes
from tests.harness.mcp import TOKEN, listening, over_http, text_of
from tests.harness.waiting import eventually

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def url(shared_server):
    flags = "-t base --max-output 1000 --max-forks 1 --max-checkpoints 1 --allowed-host mcp.example.com"
    with listening(shared_server, *flags.split(), "--metadata", "test=tools") as (_, url):
        yield url
    assert shared_server.client.list(metadata={"test": "tools"}) == []


@pytest.fixture
async def agent(url):
    async with over_http(url) as agent:
        yield agent


async def read_on(agent, path, offset=0, **arguments):
    """The parts of a file, by doing as each note says."""
    parts = []
    while True:
        part, *notes = (await agent.result("read_file", path=path, offset=offset, **arguments)).content
        parts.append(part.text)
        if not notes:
            return parts
        offset = int(re.search(r"offset=(\d+)", notes[-1].text)[1])


async def test_tools_say_what_they_change_and_take_nothing_about_the_network(agent):
    tools = (await agent.client.list_tools()).tools
    assert {tool.name for tool in tools if tool.annotations.read_only_hint} == {
        "read_file",
        "list_files",
        "glob",
        "grep",
        "list_processes",
    }
    assert {tool.name for tool in tools if tool.annotations.destructive_hint} == {
        "run_command",
        "run_in_shell",
        "kill_process",
        "write_file",
        "edit_file",
        "rollback",
        "discard",
    }
    assert {name for tool in tools for name in tool.input_schema["properties"]} == {
        "sandbox",
        "command",
        "cwd",
        "background",
        "restart",
        "timeout_seconds",
        "path",
        "offset",
        "encoding",
        "content",
        "append",
        "depth",
        "start_line",
        "limit",
        "old_text",
        "new_text",
        "replace_all",
        "pattern",
        "include_ignored",
        "literal",
        "ignore_case",
        "glob",
        "context",
        "max_per_file",
        "name",
        "checkpoint",
        "count",
        "pid",
    }
    assert "network_policy" in await agent.refused("fork", network_policy={"default_action": "allow"})
    with pytest.raises(MCPError, match="run_command"):
        await agent.result("set_network_policy")


async def test_a_failing_command_is_a_result(agent):
    command = "[[ -d $PWD ]] && pwd; echo oh >&2; exit 3"
    said = await agent.call("run_command", command=command, cwd="/etc", timeout_seconds=None)
    assert said == "Exit code 3\nstdout:\n/etc\nstderr:\noh"


async def test_a_timeout_kills_and_keeps_the_output(agent):
    for seconds in (1, 5, 25):  # On a busy host, the shell may not have begun by then.
        said = await agent.refused("run_command", command="echo begun; sleep 100", timeout_seconds=seconds)
        assert said.startswith(f"Timed out after {seconds} seconds")
        if "begun" in said:
            break
    assert said.endswith("begun")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_cancelling_a_call_kills_its_command(url, mode):
    async with over_http(url, mode=mode) as agent:
        async with asyncio.TaskGroup() as tasks:
            call = tasks.create_task(agent.output(f"echo $$ >/tmp/{mode}; exec sleep 40"))
            await agent.output(f"until [ -s /tmp/{mode} ]; do sleep .05; done")
            call.cancel()
        await agent.output(f"while kill -0 $(cat /tmp/{mode}); do sleep .05; done", timeout_seconds=20)


async def test_a_call_that_is_cancelled_before_its_start_is_answered_kills_its_command():
    process, has_begun, may_answer = AsyncMock(), asyncio.Event(), asyncio.Event()

    async def stream():
        has_begun.set()
        await may_answer.wait()
        return process

    call = asyncio.ensure_future(commands._follow(stream(), {}))
    await has_begun.wait()
    call.cancel()
    may_answer.set()
    await asyncio.wait([call])
    assert (call.cancelled(), process.kill.await_count) == (True, 1)


async def test_a_shell_keeps_its_state_and_says_when_that_is_lost(agent):
    def run(command, **arguments):
        return agent.call("run_in_shell", command=command, **arguments)

    assert await run("cd /etc; x=1") == "Exit code 0\nThis is a new shell."
    said = await agent.refused("run_in_shell", command="while :; do :; done", timeout_seconds=0.1)
    assert said.startswith("Timed out after 0.1 seconds")
    assert await asyncio.gather(run("echo $x $PWD"), run("false")) == [
        "Exit code 0\nstdout:\n1 /etc",
        "Exit code 1",
    ]
    assert await run("echo ${x-unset}", restart=True) == "Exit code 0\nstdout:\nunset"
    assert await run("exit 3") == "Exit code 3"
    assert (await run("exec false")).startswith("Exit code 1\nThe shell has ended: it exited with code 1")
    pid = (await run("echo $$")).split()[-1]
    await agent.output(f"kill -KILL {pid}; while kill -0 {pid}; do sleep .05; done")
    assert "nothing was run, since the shell had ended" in await agent.refused("run_in_shell", command="x=2")
    assert await run("echo ${x-unset}") == "Exit code 0\nstdout:\nunset"


async def test_what_a_command_leaves_is_listed_and_killed(agent):
    pid = int(await agent.output("nohup sleep 987 >/dev/null 2>&1 & echo $!"))
    assert re.search(rf"(?m)^pid {pid} .*left by: nohup sleep 987", await agent.call("list_processes"))
    await agent.call("kill_process", pid=pid)
    assert "sleep 987" not in await agent.call("list_processes")
    assert "no background process" in await agent.refused("kill_process", pid=1)


async def test_a_model_in_a_shared_sandbox_neither_kills_nor_reads_what_others_ran(server, sandbox):
    pid = int(sandbox.run("sleep 988 >/dev/null 2>&1 & echo $! # hunter2").stdout)
    config = Mock(sandbox_id=sandbox.id, user="user", max_output_bytes=1000)
    async with AsyncClient(server.url, server.api_key) as client:
        workspace = Mock(config=config, sandbox=lambda _: client.connect(sandbox.id))
        said = text_of(await processes.LIST.call(workspace, Mock()))
        assert (f"pid {pid} " in said, "left by" in said) == (True, False)
        with pytest.raises(Forbidden, match="another user's"):
            await processes.KILL.call(workspace, processes.KillArguments(pid=pid))
    sandbox.kill_background(pid)


async def test_a_background_command_runs_on_until_it_is_stopped_as_told(agent):
    command = "echo $$ >/tmp/job; echo up; sleep 1000; echo never"
    said = await agent.call("run_command", command=command, background=True, timeout_seconds=0.1)
    log, stop = re.search(r"goes to (\S+)\. To stop it, run: (.+)", said).groups()
    await agent.output(f"until [ -s {log} ]; do sleep .05; done")
    assert await agent.call("read_file", path=log) == "up\n"
    await agent.output("kill -0 $(cat /tmp/job)")
    await agent.output(f"{stop}; while kill -0 $(cat /tmp/job); do sleep .05; done", timeout_seconds=20)
    for _ in range(30):  # The reply has a second of output, and on a busy host the shell can take longer.
        said = await agent.call("run_command", command="no-such-server", background=True)
        if "exit code" in said:
            break
    assert "exit code 127" in said


async def test_long_output_is_cut_and_the_note_leads_to_the_rest(agent):
    whole = "".join(f"{number}€€€\n" for number in range(300))
    shown = await agent.output("for n in $(seq 0 299); do echo $n€€€; done")
    head, path, offset, tail = re.fullmatch(
        r"(?s)(.*)\n\[.* in (/\S+) .*offset=(\d+)\.\]\n(.*)", shown
    ).groups()
    assert 990 < len((head + tail).encode()) <= 1000
    assert whole.endswith(tail + "\n")
    assert head + "".join(await read_on(agent, path, int(offset))) == whole


async def test_of_a_flood_only_the_start_is_saved(agent):
    shown = await agent.output("yes | head -c 17000000; echo end")
    assert shown.endswith("y\nend")
    path = re.search(r"first 16777216 bytes are in (\S+)", shown)[1]
    assert await agent.output(f"wc -c <{path}; rm {path}") == "16777216"


async def test_files_are_written_read_and_listed(agent):
    await agent.call("write_file", path="/srv/a/b.txt", content="é")
    await agent.call("write_file", path="/srv/a/b.txt", content="\n", append=True)
    assert await agent.call("read_file", path="/srv/a/b.txt") == "é\n"
    await agent.output(r"ln -s a /srv/link; touch $'/srv/\xff\n'")
    assert (await agent.call("list_files", path="/srv", depth=2)).splitlines() == [
        "/srv/a/",
        "/srv/a/b.txt  3 bytes",
        "/srv/link -> a",
        r"/srv/\udcff\n  0 bytes",
    ]


async def test_files_are_searched_edited_and_read_by_line(agent):
    await agent.output(
        "mkdir /opt/code; cd /opt/code; seq 300 >kept; echo 7 >ignored; echo ignored >.gitignore"
    )
    assert await agent.call("grep", pattern="^7$", path="/opt/code") == "/opt/code/kept:7:7"
    assert "ignored:1:7" in await agent.call("grep", pattern="^7$", path="/opt/code", include_ignored=True)
    assert "git ignores" in await agent.call("glob", pattern="ign*", path="/opt/code")
    assert await agent.call("glob", pattern="*ignore*", path="/opt/code") == "/opt/code/.gitignore  8 bytes"
    *_, stopped, crowded = (await agent.call("grep", pattern=".", path="/opt/code")).splitlines()
    assert ("stopped early" in stopped, "more lines do not fit" in crowded) == (True, True)

    edit = {"path": "/opt/code/kept", "new_text": "x"}
    assert "at lines 7, 17" in await agent.refused("edit_file", old_text="7", **edit)
    assert await agent.call("edit_file", old_text="299", **edit) == "Replaced 1 in /opt/code/kept"
    lines, note = (await agent.result("read_file", path="/opt/code/kept", start_line=298, limit=2)).content
    assert lines.text == "298\nx\n"
    assert note.text == "[Lines 298 to 299 of 300. For more, call read_file with start_line=300.]"


async def test_a_long_listing_goes_on_where_it_says(agent):
    await agent.output("mkdir /opt/many; cd /opt/many; touch $(seq 100 159)")
    *first, note = (await agent.call("list_files", path="/opt/many")).splitlines()
    rest = await agent.call("list_files", path="/opt/many", offset=int(re.search(r"offset=(\d+)", note)[1]))
    assert first + rest.splitlines() == [f"/opt/many/{number}  0 bytes" for number in range(100, 160)]


async def test_images_are_shown_and_other_binaries_are_not(agent):
    binary = bytes(range(256)) * 5
    for path, data in (("/tmp/plot", PNG), ("/tmp/false.png", binary), ("/tmp/latin", b"caf\xe9")):
        await agent.call("write_file", path=path, content=base64.b64encode(data).decode(), encoding="base64")
    (shown,) = (await agent.result("read_file", path="/tmp/plot")).content
    assert (shown.mime_type, base64.b64decode(shown.data)) == ("image/png", PNG)
    assert "binary data of 1280 bytes" in await agent.call("read_file", path="/tmp/false.png")
    assert base64.b64decode("".join(await read_on(agent, "/tmp/false.png", encoding="base64"))) == binary
    assert "not UTF-8" in await agent.call("read_file", path="/tmp/latin")

    await agent.output("truncate -s 600000 /tmp/plot")
    assert (await agent.result("read_file", path="/tmp/plot")).content[0].type == "image"
    await agent.output("truncate -s 600001 /tmp/plot")
    assert "smaller copy" in await agent.refused("read_file", path="/tmp/plot")


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("read_file", {"path": __file__}, "No such file"),
        ("read_file", {"path": "/etc"}, "directory"),
        ("read_file", {}, "path: Field required"),
        ("write_file", {"path": "x", "content": "?", "encoding": "base64"}, "not valid base64"),
        ("run_command", {"command": "true", "cwd": "/nowhere"}, "/nowhere"),
        ("run_command", {"command": "true", "timeout_seconds": 1e9}, "3600"),
        ("discard", {}, "main cannot be discarded"),
    ],
)
async def test_an_error_names_its_cause(agent, tool, arguments, cause):
    assert cause in await agent.refused(tool, **arguments)


async def test_checkpoints_and_forks_within_their_limits(agent):
    await agent.output("echo saved >/tmp/state")
    await agent.call("checkpoint", name="one")
    assert "limit is 1 checkpoints" in await agent.refused("checkpoint", name="two")
    await agent.output("echo later >/tmp/state")
    both = await asyncio.gather(agent.result("fork"), agent.result("fork"))
    made, refused = map(text_of, sorted(both, key=lambda result: result.is_error))
    assert "fork-1" in made
    assert "limit is 1 forks" in refused

    await agent.call("rollback", checkpoint="one")
    assert await agent.output("cat /tmp/state") == "saved"
    assert await agent.output("cat /tmp/state", sandbox="fork-1") == "later"
    assert "no checkpoint" in await agent.refused("rollback", sandbox="fork-1", checkpoint="one")

    await agent.call("discard", sandbox="fork-1")
    await agent.call("discard", checkpoint="one")
    assert "no sandbox" in await agent.refused("list_files", sandbox="fork-1")
    assert "no checkpoint" in await agent.refused("rollback", checkpoint="one")


async def test_no_other_sandbox_can_be_named(agent, sandbox):
    for tool in ("list_files", "fork", "discard"):
        assert "the sandboxes are: main" in await agent.refused(tool, sandbox=sandbox.id)
    assert sandbox.info().state == "running"


@pytest.mark.slow
async def test_a_sandbox_that_has_crashed_is_started_again(agent, shared_server):
    await agent.call("list_files")
    (info,) = shared_server.client.list(metadata={"test": "tools"})
    sandbox = shared_server.client.connect(info.id)
    for pid in shared_server.machine(sandbox)[1].pids():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: sandbox.info().state == "failed", "the sandbox to fail")
    assert "has been started again" in await agent.refused("list_files")
    assert await agent.output("echo back") == "back"


async def test_a_sandbox_that_is_deleted_from_outside_is_replaced(agent, shared_server):
    await agent.output("touch /tmp/old")
    await asyncio.to_thread(shared_server.client.delete_many, metadata={"test": "tools"})
    assert "deleted from outside" in await agent.refused("list_files")
    await agent.output("! test -e /tmp/old")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "mcp.example.com"}, 200),
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": f"Bearer {TOKEN[:-1]}"}, 401),
        ({"Host": "rebound.example.com"}, 421),
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
    ],
)
def test_http_needs_the_token_and_its_own_name(url, headers, status):
    assert url.startswith("http://127.0.0.1:")
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    usual = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"}
    for method, params, era in (
        ("initialize", hello, {}),
        ("tools/list", {"_meta": meta}, {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/list"}),
    ):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        assert (
            httpx.post(url, json=body, headers=usual | era | headers, trust_env=False).status_code == status
        )
