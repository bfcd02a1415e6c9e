"""Where requests meet each other, or the native API."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from uuid import UUID

import pytest

from space import NotFound, credential, policy
from tests.harness import sites
from tests.harness.e2b_box import Box
from tests.harness.tenants import tenant_of
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


def refused(answer, status=400):
    assert answer.status_code == answer.json()["code"] == status, answer.text
    return answer.json()["message"]


def test_a_name_is_a_snapshots_or_a_templates(server):
    box = Box(server)
    assert "template's name" in refused(
        server.http.post(f"/sandboxes/{box.id}/snapshots", json={"name": "base"})
    )
    server.http.post(f"/sandboxes/{box.id}/snapshots", json={"name": "taken"}).raise_for_status()
    assert "snapshot's name" in refused(server.http.post("/v3/templates", json={"name": "taken:v1"}))
    copy = Box(server, templateID="taken")
    for named, found in (("taken", copy), ("taken:default", copy), ("base", box), ("base:default", box)):
        listed = server.http.get("/v2/sandboxes", params={"template": named}).json()
        assert {each["sandboxID"] for each in listed} & {box.id, copy.id} == {found.id}


def test_a_template_starts_by_its_listed_build_id_although_no_such_build_is_recorded(server):
    """So it is with any template a week after its build. Harbor always starts one by this id."""
    [tag] = server.http.get("/templates/base/tags").json()
    assert Box(server, templateID=f"base:{tag['buildID']}").native.run("echo up").stdout == "up\n"
    unknown = {"templateID": f"base:{UUID(int=1)}"}
    assert "not found" in refused(server.http.post("/sandboxes", json=unknown), 404)


def test_a_native_fork_has_no_public_port_and_no_deadline(server):
    box = Box(server, timeout=600)
    sites.serve(box.native)
    [child] = box.native.fork()
    host = box.host(sites.HTTP_PORT)["Host"].replace(box.id, child.id[4:].replace("-", ""))
    assert box.http.get("/", headers=box.host(sites.HTTP_PORT)).status_code == 200
    assert box.http.get("/", headers={"Host": host}).status_code == 403
    ours, its = (server.http.get(f"/v1/sandboxes/{each.id}").json() for each in (box.native, child))
    assert ours["expires_at"] < its["expires_at"]
    assert its["idle_action"] == "suspend"


def test_the_saved_history_has_e2bs_commands_and_a_shells_calls_but_no_variables(server):
    box = Box(server)
    process = {"cmd": "/bin/bash", "args": ["-l", "-c", "echo e2b; exit 3"], "envs": {"TOKEN": "hunter2"}}
    message = json.dumps({"process": process, "stdin": False}).encode()
    headers = box.headers | {"Content-Type": "application/connect+json"}
    frame = struct.pack(">BI", 0, len(message)) + message
    box.http.post("/process.Process/Start", headers=headers, content=frame).raise_for_status()
    shell = box.native.open_shell()
    shell.run(r"mkdir $'/tmp/\xff' && cd $'/tmp/\xff'; sleep 600 >/dev/null 2>&1 &")
    shell.run("echo shell")
    [left] = box.native.background_processes()

    box.native.suspend()
    second, first, of_e2b = listed = box.native.history()
    assert (of_e2b.exit_code, of_e2b.user, of_e2b.command[-1]) == (3, "user", "echo e2b; exit 3")
    assert (second.command[-1], second.cwd, left.origin_id) == ("echo shell", "/tmp/\ufffd", first.id)
    assert [box.native.process(each.id).output().stdout for each in listed] == ["shell\n", "", "e2b\n"]
    assert "hunter2" not in server.http.get(f"/v1/sandboxes/{box.native_id}/commands").text


def test_only_the_pause_that_asked_for_it_loses_memory(server):
    box = Box(server, autoPause=True)
    server.http.post(f"/sandboxes/{box.id}/pause", json={"memory": False}).raise_for_status()
    box.native.wake()
    process = box.native.start("sleep 999")
    for _ in range(3):  # Each connect races the pause.
        server.http.post(f"/sandboxes/{box.id}/timeout", json={"timeout": 0}).raise_for_status()
        eventually(lambda: box.native.info().state != "running", "the pause")
        assert server.http.post(f"/v2/sandboxes/{box.id}/connect", json={}).status_code == 201
    assert [info.id for info in box.native.processes()] == [process.id]


def test_a_mount_waits_for_a_write_and_one_that_is_cut_changes_nothing(server):
    volume = server.http.post("/volumes", json={"name": "crossed"}).json()
    holder, url = server.http_with(volume["token"]), f"/volumecontent/{volume['volumeID']}/file?path=/f"
    has_begun, may_end = Event(), Event()

    def slowly():
        yield b"new"
        has_begun.set()
        assert may_end.wait(WAIT_TIMEOUT_S)
        yield b"er"

    def broken():
        yield b"part"
        raise InterruptedError

    holder.put(f"{url}&uid=7", content="old").raise_for_status()
    with pytest.raises(InterruptedError):
        holder.put(url, content=broken())
    refused(holder.put(f"{url}&force=false", content="other"), 409)
    assert (holder.get(url).text, holder.get(url.replace("/file", "/path")).json()["uid"]) == ("old", 7)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(holder.put, url, content=slowly())
        assert has_begun.wait(WAIT_TIMEOUT_S)
        listing = url.replace("/file?path=/f", "/dir?path=/")
        eventually(
            lambda: len(server.http_with(volume["token"]).get(listing).json()) > 1, "the write to begin"
        )
        mounting = pool.submit(Box, server, volumeMounts=[{"name": "crossed", "path": "/data"}])
        with pytest.raises(TimeoutError):
            mounting.result(1)
        may_end.set()
        assert writing.result().status_code == 201
        assert mounting.result().native.files.read("/data/f") == b"newer"
    mounting.result().native.delete()
    server.http.delete(f"/volumes/{volume['volumeID']}").raise_for_status()


def test_no_metadata_makes_a_users_sandbox_one_of_spaces_helpers(server):
    volume_id = server.client.volumes.create("marked", size_mib=16).id
    volume = server.http.get(f"/volumes/{volume_id}").json()
    holder, url = server.http_with(volume["token"]), f"/volumecontent/{volume['volumeID']}/file"
    holder.put(url, params={"path": "/f"}, content="kept").raise_for_status()
    helpers = server.sql("SELECT metadata::text FROM sandboxes WHERE helper_for = $1", volume_id)
    assert [row[0] for row in helpers] == ["{}"]

    mounts = [{"name": "marked", "path": "/data"}]
    box = Box(server, volumeMounts=mounts)
    body = {"template": "marked", "dockerfile": "FROM base\nRUN sleep 600"}
    build_id = server.http.post("/v1/template-builds", json=body).json()["id"]
    marks = {"template_build": build_id, "volume_caretaker": volume_id}
    server.http.patch(f"/v1/sandboxes/{box.native_id}", json={"metadata": marks}).raise_for_status()

    def helping():
        listed = server.http.get("/v1/sandboxes").json()["data"]
        return {each["id"][4:].replace("-", "") for each in listed if each["helper_for"] == build_id}

    builder = eventually(helping, "the build's sandbox")
    listed = {each["sandboxID"] for each in server.http.get("/v2/sandboxes").json()}
    assert listed & {box.id, *builder} == {box.id}
    server.http.post(f"/v1/template-builds/{build_id}:cancel").raise_for_status()
    eventually(lambda: not helping(), "the build's sandbox to go")
    refused(server.http.post("/sandboxes", json={"templateID": "base", "volumeMounts": mounts}), 409)
    assert box.native.files.read("/data/f") == b"kept"
    box.native.delete()
    server.client.volumes.delete("marked")


def test_a_write_that_is_cut_changes_nothing_and_one_beside_a_fork_goes_on(server):
    box = Box(server)

    def post(parts):
        headers = box.headers | {"Content-Type": "application/octet-stream"}
        box.http.post("/files?path=/e/f", content=parts, headers=headers).raise_for_status()

    def call(method, **body):
        reply = box.http.post(f"/filesystem.Filesystem/{method}", json=body, headers=box.headers)
        return reply.raise_for_status().json()

    def halves(between):
        yield b"ne"
        eventually(lambda: len(box.native.files.list("/e")) == 2, "the write to begin")
        between()
        yield b"w"

    post(b"old")
    watcher, children = call("CreateWatcher", path="/e"), []
    with pytest.raises(ZeroDivisionError):
        post(halves(lambda: 1 / 0))
    eventually(lambda: len(box.native.files.list("/e")) == 1, "the write to be undone")
    assert box.native.files.read("/e/f") == b"old"
    post(halves(lambda: children.extend(box.native.fork())))
    assert (box.native.files.read("/e/f"), box.native.files.stat("/e/f").uid) == (b"new", 1000)
    assert (children[0].files.read("/e/f"), len(children[0].files.list("/e"))) == (b"old", 1)
    replaced = [{"name": "f", "type": f"EVENT_TYPE_{kind}"} for kind in ("CHMOD", "WRITE")]
    assert call("GetWatcherEvents", **watcher) == {"events": replaced}


def test_a_native_secret_keeps_its_capitals(server):
    server.client.set_secret("MY_TOKEN", "0123456789", hosts="example.com", headers="X-Key")
    placeholder = server.http.get("/secrets/MY_TOKEN").json()["placeholder"]
    box = Box(
        server, network={"rules": {"example.com": [{"transform": {"headers": {"X-Key": placeholder}}}]}}
    )
    assert "'MY_TOKEN'" in str(server.http.get(f"/v1/sandboxes/{box.native.id}/network-policy").json())
    server.http.delete("/secrets/MY_TOKEN").raise_for_status()
    with pytest.raises(NotFound):
        server.client.delete_secret("MY_TOKEN")


def rules_for(host, value, header="X-Key"):
    return {"rules": {host: [{"transform": {"headers": {header: value}}}]}}


def test_a_secret_is_bound_once_by_the_key_that_stored_it(server):
    with tenant_of(server) as tenant:
        made = tenant.http.post("/secrets", json={"name": "token", "value": "0123456789"}).json()
        other = server.http_with(tenant.key("member")["key"])

        def create(http, host, header="X-Key", template="base"):
            rules = rules_for(host, made["placeholder"], header)
            return http.post("/sandboxes", json={"templateID": template, "network": rules})

        assert "token is not bound" in refused(create(other, "theirs.test"))
        assert create(tenant.http, "mistyped.test", template="none-such").is_client_error
        assert tenant.client.secrets()[0].hosts == []
        created = create(tenant.http, "first.test").raise_for_status().json()
        assert [(each.hosts, each.headers) for each in tenant.client.secrets()] == [
            (["first.test"], ["x-key"])
        ]
        assert "--host second.test" in refused(create(tenant.http, "second.test"))
        assert "--header x-kept" in refused(create(other, "first.test", "X-Kept"))
        for host, status in (("second.test", 400), ("first.test", 204)):
            rules = rules_for(host, made["placeholder"], "Authorization")
            assert other.put(f"/sandboxes/{created['sandboxID']}/network", json=rules).status_code == status
        assert len(tenant.http.get("/v2/sandboxes").json()) == 1
        tenant.http.post("/secrets/token", json={"value": "9876543210"}).raise_for_status()
        assert tenant.client.secrets()[0].hosts == ["first.test"]


def test_a_fork_copies_only_header_values_and_they_keep_their_host(server):
    box, own = Box(server, network=rules_for("first.test", "written out")), "e2b-header-first-1"
    server.client.set_secret(own, "a user's own", hosts="second.test", sandbox_id=box.native_id)
    rules = [credential(name, "second.test", header=name) for name in ("e2b-header-first-0", own)]
    box.native.set_network_policy(policy(credentials=rules))
    [child] = server.http.post(f"/sandboxes/{box.id}/fork").json()
    server.http.put(f"/sandboxes/{box.id}/network", json={}).raise_for_status()
    ids = {box.native_id: "parent", f"sbx_{UUID(child['sandbox']['sandboxID'])}": "child"}
    assert {
        ids[each.sandbox_id]: (each.name, each.hosts)
        for each in server.client.secrets()
        if each.sandbox_id in ids
    } == {"parent": (own, ["second.test"]), "child": ("e2b-header-first-0", ["first.test"])}


def test_an_uploads_url_is_never_renewed(server):
    first = server.http.get("/templates/any/files/renewed").json()["url"]
    server.sql("UPDATE build_uploads SET asked_at = now() - interval '61 min'")
    assert server.http_with(None).put(first, content="x").status_code == 401
    second = server.http.get("/templates/any/files/renewed").json()["url"]
    assert [server.http_with(None).put(url, content="x").status_code for url in (first, second)] == [401, 200]


RULE = [{"transform": {"headers": {"X-Key": "value"}}}]


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({"allowOut": ["example.com"]}, "shuts nothing out"),
        ({"denyOut": ["example.com"]}, "not a name"),
        ({"allowOut": ["https://example.com/"]}, "not a URL"),
        ({"allowOut": ["11.0.0.0/8"], "denyOut": ["0.0.0.0/0"], "rules": {"example.com": RULE}}, "by name"),
        ({"rules": {"example.com": [{"transform": {"headers": {"a\0": "${e2b.secrets.x}"}}}]}}, "NUL"),
        ({"rules": {"example.com": [{"transform": {"headers": {"Host": "value"}}}]}}, "connection"),
        ({"rules": {"example.com": [{"transform": {"headers": {"A": "b\r\nC: d"}}}]}}, "printable"),
    ],
)
def test_network_options_that_would_not_do_what_they_say(api, network, words):
    assert words in refused(api.http.post("/v2/sandboxes", json={"templateID": "base", "network": network}))


def test_a_list_takes_any_date(api):
    for since in ("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"):
        assert api.http.get("/v2/sandboxes", params={"startedAfter": since}).status_code == 200
