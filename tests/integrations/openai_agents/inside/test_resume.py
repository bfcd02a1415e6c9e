"""Sessions that are serialised, ended and resumed."""

import asyncio
import io
import json
from pathlib import Path

import pytest
from agents.sandbox import Manifest, errors
from agents.sandbox.entries import File
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient
from agents.sandbox.snapshot import LocalSnapshot, LocalSnapshotSpec
from agents.sandbox.types import User

from space.integrations.openai_agents import SpaceSandboxClient

pytestmark = pytest.mark.anyio

COUNTER = 'n=0; while read line; do n=$((n + 1)); echo "count $n"; [ "$line" = last ] && exit; done'


def through_json(client, session):
    return client.deserialize_session_state(
        json.loads(json.dumps(client.serialize_session_state(session.state)))
    )


async def sh(session, command, **options):
    ran = await session.exec(command, **options)
    assert ran.ok(), ran.stderr
    return ran.stdout.decode()


async def test_a_portable_snapshot_restores_the_workspace_in_a_new_sandbox(client, options, tmp_path):
    entries = {"kept": File(content=b"first"), "token": File(content=b"short-lived", ephemeral=True)}
    manifest = Manifest(entries=entries, users=[User(name=name) for name in ("ann", "bob", "cy")])
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await client.create(manifest=manifest, snapshot=snapshot, options=options()) as first:
        await sh(
            first, "echo changed >kept; ln kept hard; ln -s /usr/bin/env link; mkfifo pipe; touch /outside"
        )
        await sh(first, r"""mkdir -m 700 own; touch 'own/a\b' "own/$(printf '\377')"; chown -R bob own""")
    assert b"short-lived" not in next(tmp_path.iterdir()).read_bytes()

    async with await client.resume(through_json(client, first)) as second:
        assert await sh(second, "ls; cat kept hard token; test ! -e /outside") == (
            "hard\nkept\nlink\nown\ntoken\nchanged\nchanged\nshort-lived"
        )
        assert await sh(second, "readlink link; stat -c '%U %a' own; ls -b own") == (
            "/usr/bin/env\nbob 700\na\\\\b\n\\377\n"
        )


async def test_a_portable_snapshot_moves_to_another_provider_and_back(client, options, tmp_path):
    snapshot = LocalSnapshot(id="shared", base_path=tmp_path / "snapshots")
    async with await client.create(snapshot=snapshot, options=options()) as first:
        await sh(first, "echo space >notes; ln notes hard")
    manifest = Manifest(root=str(tmp_path / "workspace"))
    async with await UnixLocalSandboxClient().create(snapshot=snapshot, manifest=manifest) as local:
        assert (await local.read(Path("hard"))).read() == b"space\n"
        await local.write(Path("notes"), io.BytesIO(b"local"))
    async with await client.create(snapshot=snapshot, options=options()) as last:
        assert await sh(last, "cat hard notes") == "space\nlocal"


async def test_a_suspended_session_keeps_its_processes_and_their_later_writes(
    client, options, space, tmp_path
):
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await client.create(snapshot=snapshot, options=options(on_exit="suspend")) as first:
        counter = (await first.pty_exec_start(COUNTER, tty=True, yield_time_s=0)).process_id
        await first.pty_write_stdin(session_id=counter, chars="one\n")
    await client.delete(first)
    sandbox = space.connect(first.state.sandbox_id)
    assert sandbox.info().state == "suspended"
    sandbox.files.write("/workspace/later", "than the tar")

    async with await SpaceSandboxClient().resume(through_json(client, first)) as second:
        last = await second.pty_write_stdin(session_id=counter, chars="last\n", yield_time_s=30)
        assert (b"count 2" in last.output, await sh(second, "cat later")) == (True, "than the tar")
    await client.discard(second.state)


async def test_each_resume_of_a_checkpoint_is_a_copy_with_its_processes(client, options, space, tmp_path):
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await client.create(snapshot=snapshot, options=options(on_exit="checkpoint")) as first:
        counter = (await first.pty_exec_start(COUNTER, tty=True, yield_time_s=0)).process_id
        await first.pty_write_stdin(session_id=counter, chars="one\n")
    state = through_json(client, first)

    async def retry(name):
        async with await client.resume(state) as session:
            last = await session.pty_write_stdin(session_id=counter, chars="last\n", yield_time_s=30)
            assert (b"count 2" in last.output, await sh(session, f"touch {name}; ls")) == (True, f"{name}\n")
        return session.state

    states = [state, *await asyncio.gather(retry("a"), retry("b")), await retry("c")]
    async with await client.create(options=options(checkpoint=states[1].checkpoint_id)) as fresh:
        assert await sh(fresh, "ls") == "a\n"
    for each in states:
        await client.discard(each)
    assert not {each.checkpoint_id for each in states} & {each.id for each in space.snapshots()}


@pytest.mark.parametrize("on_exit", ["suspend", "checkpoint"])
async def test_what_is_gone_falls_back_on_the_tar_or_fails(client, options, tmp_path, caplog, on_exit):
    snapshot = LocalSnapshotSpec(base_path=tmp_path)
    async with await client.create(snapshot=snapshot, options=options(on_exit=on_exit)) as first:
        await sh(first, "echo work >notes")
    await client.discard(first.state)
    async with await client.resume(through_json(client, first)) as second:
        assert await sh(second, "cat notes") == "work\n"
    assert "with only its workspace" in caplog.text

    await client.discard(second.state)
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(errors.WorkspaceStartError, match="no longer exists"):
        await (await client.resume(second.state)).start()


async def test_a_session_that_was_never_ended_is_found_again_even_if_its_sandbox_stopped(
    client, options, space
):
    abandoned = await client.create(options=options())
    await abandoned.start()
    sleeper = (await abandoned.pty_exec_start("sleep 3600", yield_time_s=0)).process_id
    await sh(abandoned, "echo work >notes")
    space.connect(abandoned.state.sandbox_id).stop()
    async with await client.resume(through_json(client, abandoned)) as resumed:
        assert await sh(resumed, "cat notes") == "work\n"
        lost = await resumed.pty_write_stdin(session_id=sleeper, chars="")
        assert (lost.exit_code, b"was lost" in lost.output) == (1, True)
    await abandoned.shutdown()


async def test_a_resume_that_fails_or_is_cancelled_keeps_the_suspended_sandbox(client, options, space):
    async with await client.create(options=options(on_exit="suspend")) as first:
        pass
    with pytest.raises(errors.WorkspaceStartError):
        await (await SpaceSandboxClient(api_key="wrong").resume(first.state)).start()
    second = await client.resume(first.state)
    await second.start()
    await second.shutdown()  # As the runner does after a cancellation, with no stop.
    assert space.connect(first.state.sandbox_id).info().state == "suspended"
    await client.discard(first.state)
