"""A session's own calls."""

import asyncio
import io
from pathlib import Path

import httpx
import pytest
from agents.sandbox import Manifest, errors
from agents.sandbox.entries import Dir, File, LocalDir, LocalFile
from agents.sandbox.manifest import Environment
from agents.sandbox.session.pty_types import PTY_PROCESSES_MAX
from agents.sandbox.types import Group, User
from pydantic import ValidationError

import space
from space.integrations.openai_agents import SpaceSandboxClient

pytestmark = pytest.mark.anyio


@pytest.fixture
async def session(client, options):
    async with await client.create(options=options(exposed_ports=(8000,))) as started:
        yield started


async def read_until(session, update, text):
    seen = update.output
    while text not in seen:
        assert update.process_id, seen
        update = await session.pty_write_stdin(session_id=update.process_id, chars="")
        seen += update.output
    return seen


async def test_a_manifest(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tool := tmp_path / "project/tool é").parent.mkdir()
    tool.write_text("#!/bin/sh\necho ran\n")
    tool.chmod(0o755)
    manifest = Manifest(
        root="/srv/my work",
        entries={
            "a": Dir(children={"b.bin": File(content=b"\0\xff\r\n")}),
            "p": LocalDir(src=Path("project")),
        },
        environment=Environment(value={"BOTH": "manifest $x"}),
        groups=[Group(name="team", users=[User(name="ann")])],
    )
    client = SpaceSandboxClient(env={"BOTH": "client", "ONE": "client"})
    async with await client.create(manifest=manifest, options=options()) as session:
        assert (await session.read(Path("a/b.bin"))).read() == b"\0\xff\r\n"
        ran = await session.exec('p/tool*; echo "$PWD|$BOTH|$ONE"; id -Gn ann')
        assert ran.stdout == b"ran\n/srv/my work|manifest $x|client\nann team\n"


async def test_exec(session):
    ran = await session.exec(r"printf '\377'; echo err >&2; exit 3")
    assert (ran.stdout, ran.stderr, ran.exit_code) == (b"\xff", b"err\n", 3)
    assert (await session.exec("echo", "$HOME; *", shell=False)).stdout == b"$HOME; *\n"
    assert (await session.exec("missing", shell=False)).exit_code == 127
    assert (await session.exec("whoami", user=User(name="user"))).stdout == b"user\n"
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("sleep 3600", timeout=0.1)
    with pytest.raises(errors.ExecTransportError, match="stranger"):
        await session.exec("true", user="stranger")


async def test_files(session):
    large = bytes(range(256)) * 12_000
    await session.write(Path("new/large"), io.BytesIO(large))
    await session.mv("new/large", "new/moved")
    assert (await session.read(Path("/workspace/new/moved"))).read() == large
    assert await session.read_bounded(Path("new/moved"), max_bytes=3) == b"\0\1\2"
    assert [(each.path, each.size) for each in await session.ls("new")] == [
        ("/workspace/new/moved", len(large))
    ]
    await session.write(Path("empty"), io.BytesIO())
    assert await session.read_bounded(Path("empty"), max_bytes=3) == b""

    await session.exec("chmod 600 new/moved; ln -s /etc outside")
    with pytest.raises(errors.WorkspaceArchiveReadError):
        await session.read(Path("new/moved"), user="user")
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.write(Path("new/moved"), io.BytesIO(b"x"), user="user")
    with pytest.raises(errors.WorkspaceWriteTypeError):
        await session.write(Path("new/moved"), io.StringIO("text"))
    assert (await session.read(Path("new/moved"))).read() == large
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("missing"))
    for path in ("../etc/passwd", "outside/passwd"):
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path(path))


async def test_a_terminal(session):
    update = await session.pty_exec_start("python3", "-q", shell=False, tty=True, yield_time_s=0)
    await read_until(session, update, b">>> ")
    session_id = update.process_id
    code = "import os, time; print(os.isatty(0), 6 * 7); time.sleep(3600)\n"
    await read_until(session, await session.pty_write_stdin(session_id=session_id, chars=code), b"True 42")
    interrupted = await session.pty_write_stdin(session_id=session_id, chars="\x03")
    assert b"True 42" not in await read_until(session, interrupted, b"KeyboardInterrupt")
    ended = await session.pty_write_stdin(session_id=session_id, chars="exit(5)\n", yield_time_s=30)
    assert (ended.process_id, ended.exit_code) == (None, 5)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=session_id, chars="")


async def test_output_keeps_its_order_and_whole_characters(session):
    script = r"echo a; echo b >&2; printf 'c\303'; until [ -e go ]; do sleep 0.1; done; printf '\251'"
    update = await session.pty_exec_start(script, yield_time_s=0)
    assert await read_until(session, update, b"c") == b"a\nb\nc"
    with pytest.raises(RuntimeError, match="stdin is not available"):
        await session.pty_write_stdin(session_id=update.process_id, chars="x")
    await session.exec("touch go")
    ended = await session.pty_write_stdin(session_id=update.process_id, chars="", yield_time_s=30)
    assert (ended.output.decode(), ended.exit_code) == ("é", 0)

    flood = await session.pty_exec_start("seq 500000", yield_time_s=30)
    assert flood.output.startswith(b"[some output was skipped]\n")
    assert flood.output.endswith(b"\n500000\n")
    short = await session.pty_exec_start("seq 5000", yield_time_s=30, max_output_tokens=20)
    assert len(short.output) < 200 < short.original_token_count


async def test_input_for_a_command_that_has_ended_gives_its_end(session):
    update = await session.pty_exec_start(
        "until [ -e go ]; do sleep 0.1; done; exit 4", tty=True, yield_time_s=0
    )
    await session.exec("touch go")
    sandbox = space.Sandbox.connect(session.state.sandbox_id)
    sandbox.process(session.state.commands[update.process_id].process_id).wait()
    assert (await session.pty_write_stdin(session_id=update.process_id, chars="late\n")).exit_code == 4


async def test_the_least_recently_used_command_makes_room(session):
    def start():
        return session.pty_exec_start("sleep", "3600", shell=False, yield_time_s=0)

    oldest = await start()
    await asyncio.gather(*(start() for _ in range(PTY_PROCESSES_MAX - 1)))
    await start()
    assert len(space.Sandbox.connect(session.state.sandbox_id).processes()) == PTY_PROCESSES_MAX
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=oldest.process_id, chars="")


async def test_a_port(client, options):
    async with await client.create(options=options(exposed_ports=(8000,))) as session:
        await session.write(Path("index.html"), io.BytesIO(b"served"))
        await read_until(
            session, await session.pty_exec_start("python3 -um http.server", yield_time_s=0), b"8000"
        )
        url = (await session.resolve_exposed_port(8000)).url_for("http")
        async with httpx.AsyncClient(timeout=240) as http:
            assert (await http.get(url)).text == "served"
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8001)
    with pytest.raises(httpx.ConnectError):
        await asyncio.to_thread(httpx.get, url)


async def test_the_network_is_closed_unless_a_policy_opens_it(session, client, options):
    assert space.Sandbox.connect(session.state.sandbox_id).network_policy() is None
    async with await client.create(options=options(network_policy=space.policy(["example.com"]))) as allowed:
        assert "example.com" in str(space.Sandbox.connect(allowed.state.sandbox_id).network_policy())


async def test_a_start_that_fails_leaves_no_sandbox(client, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest = Manifest(entries={"file": LocalFile(src=Path("missing"))})
    with pytest.raises(errors.LocalFileReadError):
        async with await client.create(manifest=manifest, options=options(on_exit="suspend")):
            pass
    with pytest.raises(errors.WorkspaceStartError, match="no-such-template"):
        await (await client.create(options=options(template="no-such-template"))).start()


async def test_a_deleted_sandbox_is_not_replaced_under_its_session(session):
    space.Sandbox.connect(session.state.sandbox_id).delete()
    assert not await session.running()
    with pytest.raises(errors.ExecTransportError):
        await session.exec("true")
    with pytest.raises(errors.WorkspaceStartError, match="was deleted"):
        await session.start()


async def test_options_that_would_lose_files_are_refused(client, options):
    with pytest.raises(ValidationError, match="never saved"):
        options(on_exit="checkpoint", volumes={"/data": "notes"})
    with pytest.raises(errors.MountConfigError, match="overlaps the workspace"):
        await client.create(options=options(volumes={"/workspace/data": "notes"}))
    with pytest.raises(ValidationError, match="env") as refused:
        options(env={"TOKEN": "hunter2"})
    assert "hunter2" not in str(refused.value)
