"""Sandboxes from an image, which is imported at its first use."""

import asyncio
import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from space import AsyncClient, Client, FailedPrecondition, InvalidRequest, NotFound
from space.model.limits import MAX_BUILDS_AT_ONCE
from tests.harness.http import refusal
from tests.harness.images import busybox_layer, load
from tests.harness.mcp import over_stdio
from tests.harness.oci import layer
from tests.harness.waiting import eventually

LOGIN = ("me", "swordfish-swordfish")


@pytest.fixture
def push(server, local_registry):
    """Every image has the same first layer, and says which it is in $WHICH."""

    def push(name, which="", *layers, registry=local_registry, architecture=None, **config):
        root = busybox_layer(server, "sh", "cat", "id", "sleep", "touch")
        whole = {"config": {"Env": ["PATH=/bin", f"WHICH={which}"], **config}}
        return registry.push(
            name, [root, *layers], whole | ({"architecture": architecture} if architecture else {})
        )

    yield push
    for info in server.client.list():
        server.client.connect(info.id).delete()


def imports_of(server, name):
    return server.sql("SELECT * FROM builds WHERE template = $1", name)


def listed(server, name):
    return [info.tags for info in server.client.templates.list() if info.name == name]


def which(client, *template, **options):
    with client.create(*template, on_build_log=lambda line: None, **options) as sandbox:
        return sandbox.run("echo $WHICH").stdout.strip()


def post(server, path="/v1/sandboxes", headers=None, **body):
    return server.http.post(path, json=body, headers=headers)


def test_run_imports_once_and_starts_nothing_of_the_images(server, push):
    push("library/python:3.12-slim", Entrypoint=["sh", "-c"], Cmd=["touch /started; sleep 1000"])
    script = "[ -e /started ] || echo $((6*7))"
    first = server.cli("run", "--image", "python:3.12-slim", "--", "sh", "-c", script)
    assert first.stdout == "42\n"
    assert "Importing python:3.12-slim" in first.stderr
    again = server.cli("run", "--image", "docker.io/python:3.12-slim", "sh", "-c", script)
    assert (again.stdout, again.stderr) == ("42\n", "")

    made = server.cli("create", "--image", "index.docker.io/library/python:3.12-slim", "--json").stdout
    assert json.loads(made)["template"] == "docker.io/library/python:3.12-slim"
    assert server.client.connect(json.loads(made)["id"]).processes() == []
    assert len(imports_of(server, "docker.io/library/python:3.12-slim")) == 1

    async def through_asyncio_and_mcp():
        async with (
            AsyncClient(server.url, server.api_key) as client,
            await client.create(image="python:3.12-slim", pull="never") as sandbox,
        ):
            assert (await sandbox.run(script)).stdout == "42\n"
        async with over_stdio(server, "--image", "python:3.12-slim") as agent:
            assert "/bin/busybox" in await agent.output("echo /bin/busy*")

    asyncio.run(through_asyncio_and_mcp())


def test_first_uses_share_one_import_and_commands_wait_for_the_images_user(server, push):
    push("library/shared:1", "shared", User="app", WorkingDir="/etc")
    spellings = ["shared:1", "library/shared:1", "docker.io/shared:1"]
    with ThreadPoolExecutor() as pool:
        with server.stopped("worker"):  # So that none of them finds the import done.
            singles = list(pool.map(lambda name: post(server, image=name).json(), spellings))
            hurry = {"Prefer": "respond-async"}
            batch = post(server, "/v1/sandboxes:batch_create", hurry, image="shared:1", count=2).json()[
                "data"
            ]
            path = f"/v1/sandboxes/{singles[0]['sandbox_id']}/commands"
            early = pool.submit(
                post, server, path, command=["sh", "-c", "echo $WHICH $PWD; id -u"], stream=False
            )
        assert len({accepted["build_id"] for accepted in singles + batch}) == 1
        answer = early.result()
    eventually(lambda: len(server.client.list(state="running")) == 5, "all of them")
    if answer.status_code == 503:  # A slow import outlasts its wait.
        answer = post(server, path, command=["sh", "-c", "echo $WHICH $PWD; id -u"], stream=False)
    assert answer.json()["stdout"] == "shared /etc\n1234\n"


def test_more_images_than_builds_at_once_take_turns(server, push):
    names = [f"many:{number}" for number in range(MAX_BUILDS_AT_ONCE + 1)]
    for name in names:
        push(f"library/{name}", "", b"not a tar" * 100)  # So that none takes the time to start.
    with server.stopped("worker"):
        accepted = [post(server, image=name).json() for name in names]
        with server.http.stream("GET", f"/v1/template-builds/{accepted[-1]['build_id']}/logs") as log:
            assert "Waiting for 1 of" in next(line for line in log.iter_lines() if line.startswith("data:"))
    for each in accepted:
        operation = server.http.get(f"/v1/operations/{each['operation_id']}", headers={"Prefer": "wait=200"})
        assert "not a tar" in operation.json()["terminal_error"]["message"]
    logs = [server.http.get(f"/v1/template-builds/{each['build_id']}/logs").text for each in accepted]
    assert ["Waiting for" in log for log in logs] == [False] * MAX_BUILDS_AT_ONCE + [True]


def test_a_moved_tag_is_followed_only_when_asked(server, push):
    old = push("library/moving:1", "old")
    assert which(server.client, image="moving:1") == "old"
    push("library/moving:1", "new")
    assert which(server.client, image="moving:1") == "old"
    key = {"Idempotency-Key": "pull", "Prefer": "wait=200"}
    first, replay = (post(server, headers=key, image="moving:1", pull="always").json() for _ in range(2))
    assert first["sandbox_id"] == replay["sandbox_id"]
    assert len(imports_of(server, "docker.io/library/moving:1")) == 2
    assert which(server.client, image="moving:1") == "new"
    assert listed(server, "docker.io/library/moving") == [["1"]]

    assert (
        which(server.client, image=f"moving:1@{old}") == which(server.client, image=f"moving@{old}") == "old"
    )
    assert listed(server, "docker.io/library/moving") == [[old], ["1"]]
    server.cli("template", "rm", f"docker.io/library/moving@{old}")
    assert listed(server, "docker.io/library/moving") == [["1"]]


def test_an_image_and_a_template_of_one_name_are_apart(server, push, tmp_path):
    push("library/twin:1", "image")
    digest = load(server, tmp_path, "twin:1", busybox_layer(server, "sh"))
    assert (which(server.client, image="twin:1"), which(server.client, "twin:1")) == ("image", "")
    assert [info.digest for info in server.client.templates.list() if info.name == "twin"] == [digest]
    assert "docker.io/library/twin " in server.cli("template", "ls").stdout
    assert server.http.get("/v1/templates/docker.io/library/twin").json()["variants"][0]["tags"] == ["1"]
    with pytest.raises(InvalidRequest):
        server.client.templates.tag("tiny", "docker.io/library/twin:1")
    with pytest.raises(InvalidRequest, match="--image"):
        server.client.create("docker.io/library/twin:1")

    server.cli("template", "rm", "twin:1")
    assert (listed(server, "twin"), listed(server, "docker.io/library/twin")) == ([], [["1"]])
    server.cli("template", "rm", "twin:1")
    assert listed(server, "docker.io/library/twin") == []
    with pytest.raises(NotFound):
        server.client.templates.delete("docker.io/library/twin")
    with pytest.raises(FailedPrecondition, match="has not been imported"):
        server.client.create(image="twin:1", pull="never")


def test_a_build_asks_for_no_login_unless_it_names_an_image(server, push, tmp_path):
    push("library/node:22")
    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "absent"}))

    def asks(base):
        (tmp_path / "Dockerfile").write_text(f"FROM {base}")
        done = server.cli("template", "build", "made", tmp_path, DOCKER_CONFIG=str(tmp_path))
        return "docker-credential-absent" in done.stderr

    assert [asks(base) for base in ("tiny", "space/tiny", "node:22")] == [False, False, True]


def test_a_private_image_takes_dockers_login_and_stays_in_its_organization(
    server, push, private_registry, tmp_path
):
    push("team/app:1", "private", registry=private_registry)
    name = f"{private_registry.host}/team/app:1"
    auth = base64.b64encode(":".join(LOGIN).encode()).decode()
    (tmp_path / "config.json").write_text(json.dumps({"auths": {private_registry.host: {"auth": auth}}}))
    done = server.cli("run", "--image", name, "sh", "-c", "echo $WHICH", DOCKER_CONFIG=str(tmp_path))
    assert done.stdout == "private\n"
    assert which(server.client, image=name) == "private"

    with Client(server.url, server.key_for("outsiders")) as outsider:
        with pytest.raises(FailedPrecondition, match="login"):
            which(outsider, image=name)
        assert not [info for info in outsider.templates.list() if "/" in info.name]
        assert which(outsider, image=name, logins={private_registry.host: LOGIN}) == "private"

    # A request's digest is stored, so a login must be no part of it.
    first, replay = (
        post(server, headers={"Idempotency-Key": "login"}, image=name, logins=logins).json()
        for logins in ([{"registry": "a.test", "username": "me", "password": LOGIN[1]}], [])
    )
    assert first["sandbox_id"] == replay["sandbox_id"]
    tables = [row[0] for row in server.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
    stored = server.sql(" UNION ALL ".join(f"SELECT t::text FROM {table} t" for table in tables))
    for secret in (LOGIN[1], auth):
        assert secret not in "".join([*(row[0] for row in stored), done.stderr, server.logs()])


def test_a_bad_image_gets_one_line_and_leaves_nothing(server, push, private_registry):
    push("library/bad:foreign", architecture="s390x")
    push("library/bad:broken", "", b"not a tar" * 100)
    push("bad:1", registry=private_registry)
    before = server.client.templates.list()
    for name, full, words in (
        ("bad:absent", "docker.io/library/bad:absent", "tag"),
        ("bad:foreign", "docker.io/library/bad:foreign", "s390x"),
        ("bad:broken", "docker.io/library/bad:broken", "tar"),
        (f"{private_registry.host}/bad:1", f"{private_registry.host}/bad:1", "login"),
        ("Bad:1", "Bad:1", "lower-case"),
    ):
        done = server.cli("run", "--image", name, "true", check=False)
        [line] = [line for line in done.stderr.splitlines() if line.startswith("space: ")]
        assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (125, "", line)
        assert full in line
        assert words in line
        assert server.client.list() == []
    assert server.client.templates.list() == before


def test_the_disk_is_checked_against_the_image(server, push):
    push("library/large:1", "large", layer(("large", bytes(30 * 2**20))))
    with pytest.raises(FailedPrecondition, match=r"large:1: .* a disk of at least"):
        which(server.client, image="large:1", disk_mib=16)
    assert server.client.list() == []


def test_what_cannot_go_with_an_image_is_refused_and_imports_nothing(api):
    snapshot = "snap_00000000-0000-7000-8000-000000000000"
    for body, field in (
        ({"image": "unasked", "template": "base"}, "image"),
        ({"image": "unasked", "snapshot": snapshot}, "image"),
        ({"image": ""}, "image"),
        ({"image": "unasked", "pull": "sometimes"}, "pull"),
        ({"template": "base", "pull": "always"}, "pull"),
        (
            {"image": "unasked", "network_policy": {"egress": {"profiles": ["x"]}}},
            "network_policy.egress.profiles",
        ),
    ):
        assert refusal(post(api, **body)) == (400, "invalid_request", field)
    with pytest.raises(InvalidRequest, match="cannot go with template"):
        api.client.create("base", image="unasked")
    done = api.cli("run", "--image", "unasked", "-t", "base", "true")
    assert (done.returncode, "cannot go with --template" in done.stderr) == (2, True)
    assert imports_of(api, "docker.io/library/unasked:latest") == []


def test_a_create_that_waits_fails_with_its_imports_api_whatever_its_lease(server, push):
    push("library/cut:1", "cut")
    with server.stopped("worker"):
        accepted = post(server, image="cut:1").json()
        os.kill(server.pid("api"), signal.SIGSTOP)  # Or it would renew the lease.
        lease = "UPDATE sandboxes SET lease_expires_at = now() + '1 day' WHERE id = $1"
        server.sql(lease, accepted["sandbox_id"])
        server.kill("api")
    operation = server.http.get(f"/v1/operations/{accepted['operation_id']}", headers={"Prefer": "wait=200"})
    message = operation.json()["terminal_error"]["message"]
    assert message.startswith("docker.io/library/cut:1 could not be imported: the server was stopped")
    assert server.client.list() == []
    assert which(server.client, image="cut:1") == "cut"
