"""All that the last release stored opens whole in this one. Each test has its own sandbox and volume."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard

from space import FailedPrecondition
from tests.harness.guest import curl
from tests.harness.lab import RESOLVER, running_lab
from tests.harness.server import installed
from tests.harness.waiting import eventually
from tests.upgrade.file_calls import (
    check_envd_calls,
    check_later_calls_are_refused,
    check_native_calls,
    check_volume_calls,
)
from tests.upgrade.release import FIRECRACKER_DIR, Release


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("gvisor", marks=pytest.mark.slow),
        pytest.param("qemu", marks=pytest.mark.exhaustive),
        pytest.param("firecracker", marks=pytest.mark.firecracker),
    ],
)
def upgraded(request, data_dirs, tmp_path_factory):
    """The upgrade steps of docs/production.md. Set-up runs apart, since the lab reaches no mirror."""
    runtime = request.param
    if runtime == "firecracker" and not (FIRECRACKER_DIR and os.environ.get("SPACE_FIRECRACKER_DIR")):
        pytest.skip("it needs both SPACE_FIRECRACKER_DIR and SPACE_TESTS_RELEASED_FIRECRACKER_DIR")
    with (
        running_lab(tmp_path_factory.mktemp("lab")) as lab,
        installed(data_dirs(), runtimes=runtime, runtime=runtime, gateway_processes=1) as server,
    ):
        server.configure(egress_resolvers=RESOLVER, egress_ca_file=lab.authority)
        print("Starting the last release")  # In the emulated host, each step takes minutes.
        release = Release(server)
        release.cli("setup")
        with lab.host.entered():
            release.cli("up", "--detach")
            print("Storing data with the last release")
            made = json.loads(release.python(Path(__file__).with_name("before.py"), runtime))
            assert readable_in_store(server, made["markers"]) >= {"template", "volume", "file"}
            assert readable_in_database(server, made["markers"]) == {"env"}
            release.cli("down")
        print("Upgrading")
        server.cli("setup")
        with lab.host.entered():
            server.up()
            yield SimpleNamespace(server=server, lab=lab, **made)


def readable_in_store(server, markers):
    """The names of the markers that anyone can find there."""
    found = set()
    for path in server.installation.objects_dir.rglob("*"):
        with suppress(IsADirectoryError, FileNotFoundError):
            content = path.read_bytes()
            if content.startswith(zstandard.FRAME_HEADER):
                content = zstandard.decompress(content)
            found |= {name for name, marker in markers.items() if marker.encode() in content}
    return found


def readable_in_database(server, markers):
    tables = server.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    rows = "".join(row[0] for (table,) in tables for row in server.sql(f"SELECT t::text FROM {table} t"))
    return {name for name, marker in markers.items() if marker in rows or marker.encode().hex() in rows}


def listing(upgraded, sandbox, directory):
    return sandbox.run(["sh", "-c", upgraded.list, "sh", directory]).check().stdout


def assert_has_template(upgraded, sandbox):
    assert sandbox.run("echo $BUILT; cat /opt/built").stdout == f"yes\n{upgraded.markers['template']}"


def assert_has_files_and_env(upgraded, sandbox, made):
    assert_has_template(upgraded, sandbox)
    assert listing(upgraded, sandbox, "work") == made["files"]
    assert listing(upgraded, sandbox, "/data") == made["volume"]
    assert sandbox.run("test ! -e /etc/issue && echo $KEPT").stdout == f"{upgraded.markers['env']}\n"


def assert_runs_on(upgraded, sandbox, made):
    assert_has_files_and_env(upgraded, sandbox, made)
    process, question, said = sandbox.process(made["process"]), secrets.token_hex(4), ""
    process.write(f"{question}\n")
    for output in process:
        if question in (said := said + output.data.decode()):
            break
    process.detach()
    assert said.endswith(question + made["answer"])


def assert_sends_the_secret(upgraded, sandbox):
    upgraded.lab.reset()
    assert curl(sandbox, "https://allowed.test") == "allowed.test\n"
    [request] = upgraded.lab.seen("http")
    assert request["headers"]["authorization"] == f"Bearer {upgraded.markers['secret']}"


def assert_leaves_its_volume(upgraded, writer, volume):
    """With what it wrote before the upgrade, and after."""
    writer.run("echo later >/data/later").check()
    written = listing(upgraded, writer, "/data")
    writer.delete()
    with upgraded.server.client.create("kept", volumes={"/data": volume}) as reader:
        assert listing(upgraded, reader, "/data") == written


def test_no_plaintext_is_left(upgraded):
    """First, so that the others open what has been encrypted."""
    server = upgraded.server
    eventually(lambda: not server.sql("SELECT FROM reencryptions"), "every object to be encrypted")
    server.cli("admin", "gc")
    plaintext = server.installation.objects_dir / "v1"
    assert not [path for shelf in ("snapshots", "volumes") for path in plaintext.glob(f"{shelf}/*")]
    assert readable_in_store(server, upgraded.markers) == set()
    assert readable_in_database(server, upgraded.markers) == set()
    assert server.stored("volumes")


def test_a_suspended_sandbox_forks_and_wakes_and_is_saved_again(upgraded):
    made = upgraded.woken
    sandbox = upgraded.server.client.connect(made["id"])
    with sandbox.fork()[0] as child:
        assert_runs_on(upgraded, child, made)

    sandbox.wake()
    assert_runs_on(upgraded, sandbox, made)
    assert_sends_the_secret(upgraded, sandbox)
    with sandbox.fork()[0] as child:
        assert_runs_on(upgraded, child, made)

    sandbox.files.write("/tmp/new", content := os.urandom(200_000))
    sandbox.suspend()
    upgraded.server.empty_cache()
    sandbox.wake()
    assert_runs_on(upgraded, sandbox, made)
    assert sandbox.files.read("/tmp/new") == content

    # The old agent still runs in it, and serves the file calls of both APIs.
    check_native_calls(sandbox)
    check_later_calls_are_refused(sandbox)
    assert sandbox.run("[[ -n $BASH_VERSION ]] && source /dev/null; echo $? $#").stdout == "0 0\n"
    for attempt in (sandbox.open_shell, lambda: sandbox.shell("main").run("true")):
        with pytest.raises(FailedPrecondition, match="earlier release"):
            attempt()
    check_envd_calls(upgraded.server, sandbox)
    check_volume_calls(upgraded.server, "woken")
    assert_leaves_its_volume(upgraded, sandbox, "woken")


def test_a_checkpoint_is_rolled_back_to_and_created_from(upgraded):
    made, client = upgraded.rolled_back, upgraded.server.client
    upgraded.server.empty_cache()
    (sandbox := client.connect(made["id"])).rollback("earlier")
    assert_runs_on(upgraded, sandbox, made)
    with client.create(snapshot=upgraded.checkpoint) as copy:
        assert_runs_on(upgraded, copy, made)
    assert_leaves_its_volume(upgraded, sandbox, "rolled-back")


def test_a_suspended_sandbox_starts_from_its_files(upgraded):
    made = upgraded.started
    upgraded.server.empty_cache()
    upgraded.server.cli("start", made["id"])
    sandbox = upgraded.server.client.connect(made["id"])
    assert made["process"] not in [process.id for process in sandbox.processes()]
    assert_has_files_and_env(upgraded, sandbox, made)
    assert_sends_the_secret(upgraded, sandbox)
    assert_leaves_its_volume(upgraded, sandbox, "started")


def test_a_new_sandbox_has_the_template_and_the_volume(upgraded):
    sandbox = upgraded.server.client.create("kept", volumes={"/data": "saved"})
    assert_has_template(upgraded, sandbox)
    assert listing(upgraded, sandbox, "/data") == upgraded.saved
    assert_leaves_its_volume(upgraded, sandbox, "saved")
