"""What the native API only warns of, E2B's refuses."""

import os

import pytest

from tests.harness.e2b_box import Box
from tests.harness.waiting import eventually

HOLDS = "exec 3>/tmp/held; rm /tmp/held; sleep 1000 >/dev/null 2>&1 &"


def test_no_copy_gets_a_volume_whose_writes_would_be_lost(server):
    server.client.volumes.create("copied", size_mib=64)
    box = Box(server, volumeMounts=[{"name": "copied", "path": "/data"}])
    snapshot = box.native.checkpoint()
    for refused in (
        server.http.post(f"/sandboxes/{box.id}/fork"),
        server.http.post("/sandboxes", json={"templateID": snapshot.id}),
    ):
        assert refused.status_code == 400
        assert "mounts volume copied" in refused.json()["message"]
    box.native.delete()
    server.client.delete_snapshot(snapshot)
    server.client.volumes.delete("copied")


def test_a_stop_keeps_a_paused_sandbox_past_its_timeout_and_no_traffic_starts_it(server):
    box = Box(server, timeout=3600)
    change = {"auto_lifecycle": {"mode": "set", "policy": {"wake": {"on": ["access"]}}}}
    server.http.patch(f"/v1/sandboxes/{box.native_id}", json=change).raise_for_status()
    assert server.http.post(f"/sandboxes/{box.id}/pause").status_code == 204
    box.native.stop()
    assert box.http.get("/files?path=/etc/passwd", headers=box.headers).status_code == 502
    info = box.native.info()
    assert (info.state, info.expires_at) == ("stopped", None)


def test_a_save_that_would_lose_the_processes_fails_unless_it_asks_only_for_files(server):
    box = Box(server, autoPause=True)
    if box.native.info().runtime != "gvisor" or os.environ.get("SPACE_GVISOR_DIR"):
        pytest.skip("only Debian's gVisor cannot save a process that holds a deleted file")
    box.native.run(HOLDS).check()
    url, before = f"/sandboxes/{box.id}", {info.id for info in server.client.list()}
    for route in ("pause", "snapshots"):
        refused = server.http.post(f"{url}/{route}")
        assert refused.is_client_error
        assert "tmp/held" in refused.json()["message"]
    assert "tmp/held" in server.http.post(f"{url}/fork").json()[0]["error"]["message"]
    eventually(lambda: {info.id for info in server.client.list()} <= before, "its copy to go")

    server.http.post(f"{url}/timeout", json={"timeout": 1}).raise_for_status()
    query = "SELECT error FROM operations WHERE sandbox_id = $1 AND arguments->>'cause' = 'timeout'"
    [error] = eventually(
        lambda: [row[0] for row in server.sql(query, box.native_id) if row[0]], "the timeout"
    )
    assert "tmp/held" in str(error)
    assert box.native.run("cat /proc/[0-9]*/comm").stdout.count("sleep") == 1

    assert server.http.post(f"{url}/pause", json={"memory": False}).status_code == 204
    assert box.native.info().state == "suspended"
