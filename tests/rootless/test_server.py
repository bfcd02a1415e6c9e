"""A private server, run by a real uid that has no privileges, no subordinate ids and no account."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from space import FailedPrecondition, Unauthorized, credential, policy
from tests.harness import host, oci
from tests.harness.guest import curl
from tests.harness.lab import HOST, RESOLVER, SHARED, running_lab
from tests.harness.server import http_client
from tests.harness.users import new_user
from tests.harness.waiting import eventually

COUNT = "echo $$ >/tmp/pid; exec sleep 9999"
IS_ALIVE = 'kill -0 "$(cat /tmp/pid)"'
NO_CAPABILITIES = ["0" * 16]


@pytest.fixture(scope="module")
def owner_in_lab(requires_root, tmp_path_factory):
    with new_user() as user, running_lab(tmp_path_factory.mktemp("lab")) as lab:
        user.copy_downloads()
        shutil.copyfile(lab.authority, authority := user.top / "authority.pem")
        authority.chmod(0o644)
        user.configure(egress_resolvers=RESOLVER, egress_ca_file=authority, volume_save_interval_s=1)
        user.configure(pool_size=0, gateway_processes=1)
        with lab.host.entered():
            user.first_run = user.cli("run", "--", "python3", "-c", "print(6*7)")
        yield user, lab


@pytest.fixture
def lab(owner_in_lab):
    _, lab = owner_in_lab
    lab.reset()
    with lab.host.entered():
        yield lab


@pytest.fixture
def owner(owner_in_lab, lab):
    return owner_in_lab[0]


@pytest.fixture
def client(owner):
    with owner.connect() as connected:
        yield connected
    with owner.connect() as connected:  # The test may have restarted the server.
        for info in connected.list():
            connected.connect(info.id).delete(missing_ok=True)


def output(sandbox, script, **options):
    return sandbox.run(script, **options).check().stdout


def start_process(sandbox):
    sandbox.spawn(COUNT)
    eventually(lambda: not sandbox.run(IS_ALIVE).exit_code, "the process")


def machine_pids(owner):
    found = set()
    for pid in owner.pids():
        with suppress(FileNotFoundError, ProcessLookupError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox"):
                found.add(pid)
    return found


def test_the_first_run_starts_a_private_server_that_claims_no_limits(owner, client):
    assert owner.first_run.stdout == "42\n"
    assert "limits no sandbox's CPU or memory" in owner.first_run.stderr
    assert not client.create().info().limits_enforced
    for service in ("api", "gateway", "postgres"):
        status = host.status(owner.pid(service))
        assert (status["Uid"][0], status["CapEff"]) == (str(owner.uid), NO_CAPABILITIES)
    gateway, database = (Path(f"/proc/{owner.pid(name)}/ns/net") for name in ("gateway", "postgres"))
    assert not database.samefile(gateway)


def test_the_network_is_closed_and_a_sandbox_forks_and_wakes(lab, client):
    sandbox = client.create(network_policy=policy(["allowed.test"]))
    start_process(sandbox)
    [child] = sandbox.fork()
    output(child, "echo child >/tmp/note")
    sandbox.suspend()
    sandbox.wake()
    assert output(sandbox, f"{IS_ALIVE} && ls /tmp") == "pid\n"
    assert output(child, f"{IS_ALIVE} && cat /tmp/note") == "child\n"
    assert curl(sandbox, "https://allowed.test") == "allowed.test\n"
    assert "Could not resolve host" in curl(sandbox, "https://other.test")
    assert f"{SHARED}:" in curl(sandbox, f"http://{SHARED}")
    assert lab.hosts_requested() == {"allowed.test"}


@pytest.mark.exhaustive
class TestMore:
    def test_doctor_and_the_api_say_what_is_weaker(self, owner, client):
        findings = owner.findings()
        assert [each for each in findings if each["level"] == "problem"] == []
        notes = {each["check"]: each["text"] for each in findings if each["level"] == "note"}
        assert {"users", "services", "limits", "files", "missing"} <= notes.keys()
        assert "cgroups" not in {each["check"] for each in findings}
        assert "enforces no limit on CPU" in owner.cli("info", client.create().id).stdout
        with pytest.raises(FailedPrecondition, match="it needs root"):
            client.create(runtime="qemu")
        assert (
            "hardware-vm" in owner.cli("run", "true", check=False, SPACE_MIN_ISOLATION="hardware-vm").stderr
        )

    def test_no_policy_reaches_the_host_and_a_secret_stays_outside(self, lab, owner, client):
        client.set_secret("token", "hunter2-hunter2", hosts=["allowed.test"])
        rules = policy(["*"], credentials=[credential("token", "allowed.test")])
        sandbox = client.create(network_policy=rules)
        assert curl(sandbox, "https://allowed.test") == "allowed.test\n"
        assert "hunter2-hunter2" in lab.seen("http")[0]["headers"]["authorization"]
        port = owner.installation.url_file.read_text().rpartition(":")[2]
        for address in (HOST, "192.0.0.1"):
            assert (
                "200"
                not in curl(sandbox, "-o", "/dev/null", "-w", "%{http_code}", f"{address}:{port}/healthz")[
                    -3:
                ]
            )
        assert "Could not resolve host" in curl(client.create(), "https://allowed.test")

    def test_a_guest_has_many_users_and_a_disk_of_its_size(self, client):
        sandbox = client.create(disk_mib=512)
        assert output(sandbox, "stat -c %U:%G /home/user /etc/shadow") == "user:user\nroot:shadow\n"
        assert output(sandbox, "touch ~/mine; sudo id -u; stat -c %U ~/mine", user="user") == "0\nuser\n"
        assert sandbox.run("touch /etc/mine", user="user").exit_code
        assert "No space left" in sandbox.run("head -c 600M /dev/zero >/tmp/big").stderr
        assert output(sandbox, "rm /tmp/big; echo alive") == "alive\n"

    def test_a_memory_hog_costs_only_its_command(self, client):
        sandbox = client.create()
        hog = "held = []\nfor _ in range(900): held.append(bytearray(b'x') * 2**20)"
        assert sandbox.run(["python3", "-c", hog]).reason == "out_of_memory"
        assert output(sandbox, "echo alive") == "alive\n"

    def test_a_sandbox_far_past_its_memory_is_ended(self, owner, client):
        """The worker's threshold is lowered, so that the host's memory is not filled."""
        sandbox = client.create()
        [threshold] = owner.installation.runtime_dir.glob("machines/*/*/max-bytes")
        threshold.write_text(str(300 * 2**20))
        assert output(sandbox, "head -c 400M /dev/zero >/tmp/disk; sleep 2; echo alive") == "alive\n"
        sandbox.spawn(["python3", "-c", "import time; held = b'x' * (350 << 20); time.sleep(999)"])
        eventually(lambda: "memory limit" in (sandbox.info().failure or ""), "the sandbox to fail")
        eventually(lambda: not machine_pids(owner), "its processes to end")

    def test_stop_and_rollback_keep_files(self, client):
        sandbox = client.create()
        output(sandbox, "echo one >/srv/a; ln /srv/a /srv/b; chown 1234:99 /srv/a; rm /etc/issue")
        start_process(sandbox)
        saved = sandbox.checkpoint("one", temporary=True)
        output(sandbox, "rm /srv/a")
        sandbox.rollback(saved)
        output(sandbox, IS_ALIVE)
        sandbox.stop()
        sandbox.resize(memory_mib=640)
        sandbox.start_from_disk()
        assert output(sandbox, "stat -c '%u %g %h' /srv/a; cat /srv/b; ! ls /etc/issue") == "1234 99 2\none\n"
        assert "sleep" not in output(sandbox, "ps -eo comm")
        assert sandbox.info().effective_resources["memory_mib"] == 640

    def test_a_volume_is_saved_while_its_writer_runs_and_sleeps(self, client):
        def wait_saved(text):
            def is_saved():
                with client.create(volumes={"/data": "shared:ro"}) as reader:
                    return reader.run("cat /data/note").stdout == text

            eventually(is_saved, "the save")

        client.volumes.create("shared", size_mib=32)
        writer = client.create(volumes={"/data": "shared"})
        output(writer, "echo -n running >/data/note")
        wait_saved("running")
        output(writer, "echo -n suspended >/data/note")
        writer.suspend()
        wait_saved("suspended")
        writer.wake()
        output(writer, "echo -n deleted >/data/note")
        writer.delete()
        wait_saved("deleted")

    def test_a_dockerfile_builds_and_a_directory_is_synced(self, owner):
        (context := owner.home / "app").mkdir()
        (context / "Dockerfile").write_text("FROM base\nRUN rm /etc/issue && echo built >/srv/a\nUSER user\n")
        owner.own(context)
        owner.cli("template", "build", "app", "app")
        script = "cat /srv/a >/src/out; ! ls /etc/issue && id -un"
        assert owner.cli("run", "-t", "app", "-v", "./app:/src", "--", "sh", "-c", script).stdout == "user\n"
        assert (context / "out").read_text() == "built\n"
        assert (context / "out").stat().st_uid == owner.uid
        assert "keeps keys" in owner.cli("run", "-v", "./.local:/src", "true", check=False).stderr

    def test_a_template_that_wants_docker_is_refused(self, client, tmp_path):
        (tar := tmp_path / "docker.tar").write_bytes(oci.layer(("etc/space/docker", "")))
        with pytest.raises(Exception, match="without root cannot run Docker"):
            client.templates.load("with-docker", tar, on_log=lambda line: None)

    def test_sandboxes_outlive_every_service(self, owner, client):
        sandbox = client.create(network_policy=policy(["allowed.test"]))
        start_process(sandbox)
        machines = machine_pids(owner)
        for service in ("supervisor", "worker"):
            os.kill(owner.pid(service), signal.SIGKILL)
        eventually(lambda: not owner.installation.is_up(), "the supervisor's end")
        owner.cli("up", "--detach")
        with owner.connect() as again:
            sandbox = again.connect(sandbox.id)
            output(sandbox, IS_ALIVE)
            eventually(lambda: curl(sandbox, "https://allowed.test") == "allowed.test\n", "the new gateway")
            assert machine_pids(owner) == machines

    def test_down_suspends_and_a_backup_is_written(self, owner, client):
        start_process(sandbox := client.create())
        old_key = owner.installation.api_key_file.read_text().strip()
        owner.cli("secret", "rotate-key")
        owner.cli("down")
        eventually(lambda: not owner.pids(), "its processes to end")
        assert "no server is up" in owner.cli("ls", check=False).stderr
        owner.cli("backup", "backup.tar")
        shutil.rmtree(owner.installation.store_dir / "disks")  # The wake must make the same image again.
        owner.cli("up", "--detach")
        # Whoever listened on the old port meanwhile may have been sent this.
        with http_client(owner.installation.url_file.read_text(), old_key) as http:
            assert http.get("/v1/sandboxes").status_code == Unauthorized.status
        owner.cli("wake", sandbox.id)
        owner.cli("exec", sandbox.id, "--", "sh", "-c", IS_ALIVE)

    def test_the_gateway_sees_none_of_the_users_files(self, owner):
        root = Path(f"/proc/{owner.pid('gateway')}/root")
        seen = root / owner.installation.runtime_dir.relative_to("/")
        assert {path.name for path in seen.parent.iterdir()} == {"run"}
        assert {path.name for path in seen.iterdir()} == {"code", "roots.pem"}

    def test_another_user_has_a_server_of_their_own_and_nothing_of_this_one(self, owner, client):
        installation, sandbox = owner.installation, client.create()
        with new_user() as other:
            for path in (
                installation.api_key_file,
                installation.worker_socket,
                installation.database_socket_dir,
            ):
                assert path.exists()
                assert "Permission denied" in other.run("stat", path, check=False).stderr
            assert (
                other.cli("--data-dir", installation.data_dir, "run", "true", check=False).returncode == 125
            )
            other.copy_downloads()
            other.configure(pool_size=1)
            assert other.cli("run", "echo", "other").stdout == "other\n"
            assert sandbox.id not in other.cli("ls").stdout
            others_key = other.installation.api_key_file.read_text().strip()
            with http_client(installation.url_file.read_text(), others_key) as http:
                assert http.get("/v1/sandboxes").status_code == Unauthorized.status
        assert output(sandbox, "echo alive") == "alive\n"
