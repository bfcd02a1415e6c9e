"""Sandboxes and templates on their way between hosts, through S3."""

import pytest

from space import Client, Forbidden, InvalidRequest, NotFound, OperationFailed
from space.api.e2b.addresses import e2b_id
from space.linux import files
from tests.harness.counter import Counter
from tests.harness.images import busybox_layer, load
from tests.harness.s3 import SECRET_KEY, serving
from tests.harness.server import installed
from tests.harness.waiting import eventually


@pytest.mark.parametrize(
    "runtime",
    [
        pytest.param("gvisor", marks=pytest.mark.slow),
        pytest.param("qemu", marks=pytest.mark.exhaustive),
        pytest.param("firecracker", marks=pytest.mark.firecracker),
    ],
)
def test_a_wake_on_a_worker_that_has_only_s3(data_dirs, s3, runtime):
    with installed(data_dirs(), runtimes=runtime, **s3.settings("s3://ours/hosts")) as server:
        if runtime == "firecracker":
            why = server.cli("setup", check=False).stderr.partition("no runtime works on this host:")[2]
            if why:
                pytest.skip(why.strip())
        server.up()
        sandbox = server.client.create(memory_mib=256)
        counter = Counter(sandbox)
        sandbox.run("echo unsynced >/root/file")
        counter.process.detach()
        server.down()

        installation = server.installation
        for path in ("store", "store.btrfs", "templates", "artifacts", "environments"):
            files.remove(installation.data_dir / path)
        server.up()
        # Set-up has just made the same template again.
        files.remove(next(installation.templates_dir.iterdir()))
        assert not installation.objects_dir.exists()

        sandbox = server.client.connect(sandbox.id)
        sandbox.wake()
        counter.process = sandbox.process(counter.id)
        counter.last = 0
        counter.assert_counts_on(sandbox)
        assert sandbox.run("cat /root/file").stdout == "unsynced\n"
        assert len(list(installation.templates_dir.iterdir())) == 1
        assert SECRET_KEY not in server.logs()


@pytest.mark.exhaustive
def test_a_retired_environment_is_fetched_or_left_behind(own_server, gvisor_copy, s3):
    own_server.configure(gvisor_dir=gvisor_copy, **s3.settings("s3://ours/hosts"))
    own_server.up()
    made = own_server.client.create_many(2, memory_mib=256)
    old = made[0].info().environment
    for sandbox in made:
        sandbox.run("echo kept >/root/file; echo remembered >/dev/shm/file")
    own_server.down()

    with (gvisor_copy / "runsc").open("ab") as program:
        program.write(b"a later release")
    for path in ("store", "store.btrfs", "artifacts", "environments"):
        files.remove(own_server.installation.data_dir / path)
    own_server.up()
    stays, moves = (own_server.client.connect(sandbox.id) for sandbox in made)
    stays.wake()
    assert (stays.info().environment, stays.run("cat /root/file /dev/shm/file").stdout) == (
        old,
        "kept\nremembered\n",
    )
    moves.start_from_disk()
    assert moves.info().environment == own_server.runtimes().usable[0].environment != old
    assert moves.run("cat /root/file /dev/shm/file").stdout == "kept\n"
    moves.suspend()
    moves.wake()
    assert moves.run("cat /root/file").stdout == "kept\n"


@pytest.mark.slow
def test_a_store_that_is_away_loses_nothing(own_server, tmp_path):
    own_server.may_log_tracebacks = True
    with serving(tmp_path / "s3", "ours") as s3:
        own_server.configure(**s3.settings("s3://ours"))
        own_server.up()
        running, suspended = own_server.client.create_many(2, memory_mib=256)
        suspended.run("echo kept >/dev/shm/file")
        suspended.suspend()
    counter = Counter(running)
    own_server.empty_cache()
    for attempt in (running.suspend, running.checkpoint, suspended.wake):
        with pytest.raises(OperationFailed, match="the object store cannot be reached"):
            attempt()
    connect = f"/sandboxes/{e2b_id(suspended.id)}/connect"
    assert own_server.http.post(connect, json={"timeout": 600}).status_code == 503
    assert [running.info().state, suspended.info().state, running.snapshots()] == ["running", "suspended", []]
    assert running.fork()[0].run("true").exit_code == 0
    eventually(lambda: not own_server.cached(), "what the failed saves left to go")
    refused = own_server.cli("down", check=False)
    assert "cannot be reached" in refused.stderr
    assert "--no-suspend" in refused.stderr
    counter.assert_counts_on(running)

    with serving(tmp_path / "s3", port=int(s3.url.rpartition(":")[2])):
        suspended.wake()
        assert suspended.run("cat /dev/shm/file").stdout == "kept\n"
    assert SECRET_KEY not in own_server.logs()


@pytest.mark.slow
def test_a_template_is_registered_only_from_a_trusted_bucket(data_dirs, own_server, s3, tmp_path):
    with installed(data_dirs(), runtimes="gvisor", **s3.settings("s3://theirs/public")) as theirs:
        theirs.cli("setup")
        theirs.add_template("special:latest", env={"ORIGIN": "theirs"})
        theirs.up()
        digest = theirs.cli("template", "store", "special").stdout.strip()
        # An organization's own is encrypted there, under keys that never come here.
        load(theirs, tmp_path, "tiny", busybox_layer(theirs, "sh"))
        private = theirs.client.store_template("tiny")

    own_server.configure(
        trusted_template_buckets="Other, S3://theirs/public/", **s3.settings("s3://ours/hosts")
    )
    own_server.up()
    client = own_server.client
    for bucket in ("s3://theirs", "s3://theirs/publicity", "s3://ours/hosts"):
        with pytest.raises(Forbidden, match="trusted_template_buckets does not list"):
            client.register_template("mine", bucket=bucket, digest=digest)
    for bucket in ("s3://theirs/public/../private", "/var/lib", s3.url):
        with pytest.raises(InvalidRequest, match="must look like s3://"):
            client.register_template("mine", bucket=bucket, digest=digest)
    with pytest.raises(NotFound, match="has no template"):
        client.register_template("mine", bucket="s3://theirs/public", digest=f"sha256:{'0' * 64}")

    own_server.cli("template", "register", "base", "s3://theirs/public", digest)
    assert client.create().run("echo $ORIGIN").stdout == "theirs\n"
    client.register_template("tiny", bucket="s3://theirs/public", digest=private)
    assert client.create("tiny").run("test ! -e /etc/debian_version").exit_code == 0
    with Client(own_server.url, own_server.key_for("another")) as another:
        assert another.create().run("echo $ORIGIN").stdout == "\n"
        with pytest.raises(InvalidRequest, match="there is no template"):
            another.create(f"base@{digest}")
