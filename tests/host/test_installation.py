"""`space setup`, `doctor`, `up`, `env` and `down`."""

import json
import os
import pwd
import signal
import socket
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from space import Client, Sandbox, SpaceError
from tests.harness import host
from tests.harness.server import SPACE
from tests.harness.waiting import eventually


def findings(server):
    done = server.cli("doctor", "--json", check=False)
    found = json.loads(done.stdout)
    assert done.returncode == any(finding["level"] == "problem" for finding in found)
    return {(finding["check"], finding["level"]) for finding in found}


def test_set_up_survives_being_killed_and_then_has_nothing_to_do(own_server):
    installation = own_server.installation
    assert ("set-up", "problem") in findings(own_server)
    for is_under_way in (
        lambda: any(installation.data_dir.glob(".postgres.partial/*")),
        lambda: any(installation.artifacts_dir.glob("*")),
    ):
        with own_server.spawn("setup", start_new_session=True) as setup:
            eventually(is_under_way, "set-up to get going")
            os.killpg(setup.pid, signal.SIGKILL)
    own_server.cli("setup")
    assert own_server.cli("setup").stderr.splitlines()[-1].endswith("is set up.")
    assert "..." not in own_server.cli("setup").stderr
    assert ("set-up", "problem") not in findings(own_server)

    next(installation.artifacts_dir.glob("*/runsc")).write_bytes(b"damaged")
    assert ("set-up", "problem") in findings(own_server)
    assert own_server.cli("run", "echo", "mended").stdout == "mended\n"


def test_run_brings_up_a_server_with_a_warm_pool(own_server):
    del own_server.env["SPACE_POOL_SIZE"]
    done = own_server.cli("run", "--", "python3", "-c", "print(6*7)")
    assert done.stdout == "42\n"
    assert "Space is up at http://127.0.0.1:" in done.stderr
    assert "already up" in own_server.up().stderr
    own_server.wait_pools_full()
    created = own_server.http.post("/v1/sandboxes", json={"template": "base"}).json()
    assert created["operation"]["result"]["controller_response"] == {"start": "pool"}
    pooled = own_server.client.connect(created["sandbox_id"])
    names = pooled.run("hostname; cat /etc/hostname; awk '/^127.0.1.1/ {print $2}' /etc/hosts").stdout
    assert names.split() == [f"sbx-{pooled.id[-12:]}"] * 3  # Nothing is left of the pool's placeholder.
    own_server.wait_pools_full()
    assert [pool.ready for pool in own_server.pools()] == [2]
    assert {("server", "ok"), ("pool", "ok")} <= findings(own_server)


@pytest.mark.slow
def test_down_suspends_the_sandboxes_unless_told_not_to(own_server):
    own_server.up()
    key, sandbox_id = own_server.api_key, own_server.client.create().id
    paused = own_server.client.connect(sandbox_id).fork()[0]
    paused.run("echo kept >/dev/shm/file")
    paused.pause()
    (busy := own_server.client.connect(sandbox_id)).set_timeout("1h")

    busy.run("exec 3>/tmp/held; rm /tmp/held; sleep 1000 >/dev/null 2>&1 &").check()
    loses_processes = busy.info().runtime == "gvisor" and not os.environ.get("SPACE_GVISOR_DIR")

    def keep_waking():
        with Client(own_server.url, key) as client:
            while own_server.installation.is_up():
                with suppress(SpaceError):
                    Sandbox(busy.id, client).processes()
                time.sleep(0.05)

    with ThreadPoolExecutor() as pool:
        waking = pool.submit(keep_waking)
        said = own_server.down().stderr
    waking.result()
    assert (f"{busy.id}: the files were saved, and not the processes" in said) == loses_processes
    assert paused.id not in said
    assert "was not up" in own_server.cli("down").stderr
    assert "no server is up" in own_server.cli("ls", check=False).stderr
    own_server.up()
    assert own_server.api_key == key
    assert [info.state for info in own_server.client.list()] == ["suspended"] * 2
    own_server.cli("wake", paused.id)
    assert own_server.cli("exec", paused.id, "cat", "/dev/shm/file").stdout == "kept\n"

    own_server.down("--no-suspend")
    own_server.up()
    sandbox = own_server.client.connect(paused.id)
    assert "was stopped" in eventually(lambda: sandbox.info().failure, "the new state")
    sandbox.delete()


def test_down_unmounts_a_store_whose_image_was_removed(own_server):
    own_server.cli("setup")
    # An image that is there is used, even on a filesystem that needs none.
    if not (image := own_server.installation.data_dir / "store.btrfs").exists():
        subprocess.run(["truncate", "--size=8G", image], check=True)
        subprocess.run(["mkfs.btrfs", "--quiet", image], check=True)
    own_server.up()
    assert own_server.installation.store_dir.is_mount()
    image.unlink()
    own_server.cli("down")
    assert host.mounts_under(own_server.installation.data_dir) == []


def test_ctrl_c_stops_a_server_in_the_foreground(own_server):
    with own_server.spawn("up") as up:
        assert any(b"Ctrl-C" in line for line in up.stderr)
        up.send_signal(signal.SIGINT)
        assert up.wait() == 0
    own_server.assert_nothing_left()


def test_what_cannot_start_says_why_and_leaves_nothing(own_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = own_server.cli("up", "--port", str(taken.getsockname()[1]), check=False)
    assert done.returncode == 125
    assert "Address already in use" in done.stderr
    done = own_server.cli("up", "--detach", "--runtime", "ch", check=False)
    assert done.returncode == 125
    assert "cloud-hypervisor is not available" in done.stderr
    own_server.assert_nothing_left()


def test_an_alias_serves_one_runtime_with_another_and_a_wide_pythonpath_opens_no_jail(own_server):
    own_server.configure(runtimes="gvisor,qemu")
    own_server.env["PYTHONPATH"] = "/"
    assert "Runtime qemu, " in own_server.up("--runtime", "qemu", "--runtime-alias", "ch=gvisor").stderr
    assert own_server.runtimes().choose(None, {}).runtime == "qemu"
    assert own_server.client.create(runtime="ch").info().runtime == "gvisor"

    process = eventually(lambda: host.children(own_server.pid("gateway")), "a process of the gateway's")[0]
    assert Path(f"/proc/{process}/root/usr").exists()
    assert not Path(f"/proc/{process}/root{own_server.installation.data_dir}").exists()


def test_env_points_any_client_at_the_server(server):
    script = f'eval "$({" ".join(SPACE)} env)"; echo $SPACE_API_URL $SPACE_API_KEY $SPACE_API_TOKEN'
    said = subprocess.check_output(["sh", "-c", script], env=server.env, text=True)
    assert said.split() == [server.url, server.api_key, server.api_key]


def test_only_the_worker_is_root_and_only_root_reads_the_key(server):
    users = {
        name: pwd.getpwuid(int(host.status(server.pid(name))["Uid"][0]))
        for name in ("api", "postgres", "worker")
    }
    assert {name: user.pw_name for name, user in users.items()} == {
        "api": "space-api",
        "postgres": "space-db",
        "worker": "root",
    }
    assert stat.S_IMODE(server.installation.api_key_file.stat().st_mode) == 0o600
    seen_by_api = Path(f"/proc/{server.pid('api')}/root")
    assert (seen_by_api / server.installation.worker_socket.relative_to("/")).exists()
    assert [
        path.name for path in (seen_by_api / server.installation.data_dir.relative_to("/")).iterdir()
    ] == ["keys"]
    assert server.api_key.encode() not in Path(f"/proc/{server.pid('api')}/environ").read_bytes()
