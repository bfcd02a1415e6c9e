"""What only the E2B edge asks of a guest's kernel."""

from uuid import UUID

from tests.harness.waiting import eventually


def test_attributes_watchers_and_metrics_go_through_a_suspension(server, create):
    sandbox = create()
    opened = server.http.post(f"/v2/sandboxes/{sandbox.id}/connect", json={}).json()
    assert UUID(opened["sandboxID"]) == UUID(sandbox.id.removeprefix("sbx_"))
    http = server.http_with(None)
    http.headers["X-Access-Token"] = opened["envdAccessToken"]

    def call(method, **message):
        return http.post(f"/filesystem.Filesystem/{method}", json=message).raise_for_status().json()

    def metrics():
        return server.http.get(f"/sandboxes/{sandbox.id}/metrics").json()

    assert 0 < metrics()[0]["memUsed"] < metrics()[0]["memTotal"] <= 512 * 2**20
    watcher = call("CreateWatcher", path="/etc")["watcherId"]
    assert http.post("/files?path=/etc/new", content="x", headers={"X-Metadata-Kind": "test"}).is_success
    sandbox.suspend()
    sandbox.wake()
    sandbox.run("rm /etc/issue").check()

    entry = call("Stat", path="/etc/new")["entry"]
    assert (entry["owner"], entry["metadata"]) == ("user", {"kind": "test"})
    events = [
        (event["name"], event["type"]) for event in call("GetWatcherEvents", watcherId=watcher)["events"]
    ]
    assert events[:3] == [("new", f"EVENT_TYPE_{kind}") for kind in ("CREATE", "CHMOD", "WRITE")]
    assert events[-1] == ("issue", "EVENT_TYPE_REMOVE")

    sandbox.start("head -c 20M /dev/urandom >/big; while :; do :; done")
    eventually(lambda: any(m["cpuUsedPct"] > 10 and m["diskUsed"] > 20e6 for m in metrics()), "a busy sample")
