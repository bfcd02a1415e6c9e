import base64
import gzip
import json
import re
import subprocess
from pathlib import Path

import pytest

from space import Forbidden, InvalidRequest, OperationFailed, SpaceError
from space.storage.repository import published_keys, template_key
from tests.harness import oci
from tests.harness.images import busybox_layer, load
from tests.harness.oci import layer, member
from tests.harness.registry import registry
from tests.harness.waiting import eventually


def test_an_image_from_a_registry_with_whiteouts_hard_links_and_setuid_files(
    server, local_registry, build, run
):
    lower = layer(("gone", "x"), ("opaque/old", "x"), member("suid", "x", mode=0o4755, uid=5), "twin => suid")
    upper = layer(".wh.gone", ("opaque/new", ""), "opaque/.wh..wh..opq", "third => suid")
    layers = [busybox_layer(server, "sh", "ls", "stat"), gzip.compress(lower), gzip.compress(upper)]
    local_registry.push(
        "library/app:1", layers, {"config": {"Env": ["PATH=/opt:/bin"], "WorkingDir": "/made"}}
    )
    digest = server.cli("template", "import", "app", f"{local_registry.host}/library/app:1").stdout.strip()
    script = "ls /gone 2>/dev/null; ls /opaque; stat -c '%a %u %h' /suid /third; echo $PATH $PWD"
    assert run(script, f"app@{digest}") == "new\n4755 5 3\n4755 5 3\n/opt:/bin /made\n"
    build("FROM app:1\nRUN ls /opaque >/seen")
    assert run(script) == run(script, "app")


def test_a_registry_is_reached_only_with_the_operators_leave(server, tmp_path):
    with registry(tmp_path) as other, pytest.raises(SpaceError, match="trusted_registries"):
        server.client.templates.pull("refused", f"{other.host}/app", on_log=print)


def test_a_private_registry_takes_a_login_that_is_kept_nowhere(server, private_registry):
    private_registry.push("private", [busybox_layer(server)], {})
    arguments = ("template", "import", "private", f"{private_registry.host}/private")
    assert server.cli(*arguments, check=False).returncode == 125
    with server.spawn(*arguments, "--login", f"me@{private_registry.host}", stdin=subprocess.PIPE) as process:
        said = b"".join(process.communicate(b"swordfish-swordfish\r\n")).decode()
    assert process.returncode == 0, said
    stored = server.sql("SELECT t::text FROM builds t UNION ALL SELECT t::text FROM build_logs t")
    assert "swordfish" not in said + str(stored) + server.logs()


def test_an_archive_can_neither_leave_its_root_nor_pass_the_limit(server, run, tmp_path):
    through = layer(f"door -> {tmp_path}", ("door/planted", "x"))
    load(server, tmp_path, "through", through)
    with server.client.create("through") as sandbox:
        assert sandbox.files.read_text(f"{tmp_path}/planted") == "x"
    assert not (tmp_path / "planted").exists()
    for archive, kind, words in (
        (layer(("../../planted", "x")), OperationFailed, r"\.\."),
        (gzip.compress(layer(("bomb", bytes(70 * 2**20)))), OperationFailed, "64 MiB"),
        (bytes(70 * 2**20), InvalidRequest, "at most 64 MiB"),
        (b"not an archive", OperationFailed, "tar"),
    ):
        with pytest.raises(kind, match=words):
            load(server, tmp_path, "bad", archive)
    assert list(server.installation.store_dir.glob("scratch/*")) == []


def test_a_saved_template_has_the_files_and_nothing_else_of_its_sandbox(server, run):
    server.client.volumes.create("data", size_mib=16)
    with server.client.create("tiny", env={"TOKEN": "hunter2"}, volumes={"/data": "data"}) as sandbox:
        sandbox.run("echo kept >/file; touch /data/volume /dev/shm/memory").check()
        sandbox.run("(until [ -e /go ]; do sleep 0.1; done; echo $TOKEN) &").check()
        sandbox.run("touch /go; until cat /.space/background/*; do sleep 0.1; done", timeout=60).check()
        digest = server.cli("template", "save", "saved", sandbox.id).stdout.strip()
    assert run("cat /file; ls /data /dev/shm; echo $TOKEN", "saved") == "kept\n/data:\n\n/dev/shm:\n\n"
    rootfs = b"".join(map(Path.read_bytes, (server.installation.templates_dir / digest[7:]).glob("*.tar")))
    assert b"kept" in rootfs
    for absent in (sandbox.id[-12:], server.installation.certificate().splitlines()[1], "hunter2"):
        assert absent.encode() not in rootfs


def test_tags_and_removal(server, build, run):
    digest = build("FROM tiny\nRUN echo named >/file", "named:1")
    server.cli("template", "tag", "named:1", "named")
    listed = json.loads(server.cli("template", "ls", "--json").stdout)
    assert [(each["tags"], each["digest"]) for each in listed if each["name"] == "named"] == [
        (["1", "latest"], digest)
    ]
    assert [each["digest"] for each in listed if each["name"] == "browser"] == [None]
    server.cli("template", "rm", "named:1")
    with pytest.raises(Forbidden):
        server.client.templates.delete("base")

    with server.client.create("named") as user:
        server.cli("template", "rm", "named")
        server.cli("template", "prune")
        with pytest.raises(InvalidRequest, match="no template named"):
            server.client.create("named")
        user.suspend()
        server.empty_cache()
        user.wake()
        assert user.files.read_text("/file") == "named\n"
    held = (
        server.installation.templates_dir / digest[7:],
        (server.installation.objects_dir / "v2" / template_key(digest, published_keys(digest))).parent,
    )
    eventually(lambda: not any(path.exists() for path in held), "its files to go")
    assert run("echo still", "tiny") == "still\n"


def test_templates_are_listed_in_pages(organization):
    for name in ("tiny", "another"):
        organization.client.templates.tag("base", name)
    names, cursor = [], {}
    while cursor is not None:
        page = organization.http.get("/v1/templates", params={"limit": 2, **cursor}).json()
        names += [each["name"] for each in page["data"]]
        cursor = page["next_cursor"] and {"cursor": page["next_cursor"]}
    assert names == sorted({info.name for info in organization.client.templates.list()})
    assert {"base", "python", "tiny"} <= set(names)


@pytest.fixture
def mirrors(hub_mirrors):
    yield hub_mirrors
    for mirror in hub_mirrors:
        mirror.reset()


def test_the_hubs_mirrors_are_tried_in_order_and_never_get_its_login(server, local_registry, mirrors, run):
    def pulled(**options):
        log = []
        server.client.templates.pull("made", "mirrored", on_log=log.append, **options)
        return run("echo $SOURCE"), "".join(log)

    def parts(source):
        return [busybox_layer(server, "sh"), layer(source)], {"config": {"Env": [f"SOURCE={source}"]}}

    first, second = mirrors
    local_registry.push("library/mirrored", *parts("hub"))
    for mirror, source in zip(mirrors, ("first", "second"), strict=True):
        mirror.serve("library/mirrored", *oci.image(*parts(source)))
    first.routes[f"/v2/library/mirrored/blobs/{oci.digest(layer('first'))}"] = bytes(len(layer("first")))
    second.guard = lambda request: (
        not request.headers["Authorization"] and (401, {"WWW-Authenticate": "Basic"}, b"")
    )
    hub_login = {"https://index.docker.io/v1/": ("me", "for-the-hub")}

    source, log = pulled(logins=hub_login)
    assert source == "hub\n"
    assert re.search(f"mirror {first.host}: .*digest.*mirror {second.host}: .*needs a login", log, re.DOTALL)
    assert first.authorizations() == second.authorizations() == {None}
    assert pulled(logins=hub_login | {second.host: ("me", "own")})[0] == "second\n"
    assert second.authorizations() == {None, "Basic " + base64.b64encode(b"me:own").decode()}

    first.reset()
    with pytest.raises(SpaceError, match="does not exist"):
        server.client.templates.pull("made", f"{local_registry.host}/library/mirrored:2", on_log=print)
    assert not first.seen


def test_a_bad_image_gets_one_line_with_its_name_and_the_cure_and_leaves_nothing(
    server, local_registry, private_registry
):
    local_registry.push("library/foreign", [layer("a")], {"architecture": "s390x"})
    local_registry.push("library/broken", [b"this is no tar" * 100], {})
    private = f"{private_registry.host}/private"
    wrong = {private_registry.host: ("me", "wrong")}
    for name, logins, words in (
        ("foreign:2", {}, "docker.io/library/foreign:2 does not exist; check its name and tag"),
        ("no/such", {}, "docker.io/no/such:latest does not exist; check its name and tag"),
        ("foreign", {}, "docker.io/library/foreign:latest is for linux/s390x, .* --platform linux/"),
        ("broken", {}, "cannot unpack docker.io/library/broken:latest: .*push the image again"),
        (private, {}, f"{private}:latest needs a login.*`docker login {private_registry.host}`"),
        (private, wrong, f"the login failed or may not pull {private}:latest.* again"),
    ):
        with pytest.raises(SpaceError, match=words) as refused:
            server.client.templates.pull("unmade", name, on_log=print, logins=logins)
        assert "\n" not in refused.value.message
    assert "unmade" not in {info.name for info in server.client.templates.list()}
    assert server.client.list() == []
    eventually(lambda: not list(server.installation.store_dir.glob("scratch/*")), "scratch files to go")
