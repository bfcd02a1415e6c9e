"""What a second image, a build and a saved sandbox add to the layers that they begin with."""

import gzip
import random
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from space import Client, SpaceError
from space.images.templates import TemplateStore
from space.linux import files
from space.model.limits import MIB
from tests.harness import oci
from tests.harness.images import busybox_layer
from tests.harness.oci import layer


@pytest.fixture
def hub(hub_mirrors):
    """A registry that lists what it was asked for."""
    yield hub_mirrors[0]
    for mirror in hub_mirrors:
        mirror.reset()


def downloads(hub):
    return Counter(path.rpartition("/")[2] for path, _ in hub.seen if "/blobs/" in path)


def pull(client, name):
    return client.templates.pull(name, name, on_log=lambda line: None)


def layers_of(server, digest):
    return TemplateStore(server.installation.templates_dir).tars(digest)


def disk_bytes(server, *digests):
    """Of the templates' tars and unpacked trees, with each file counted once."""
    templates, sizes = TemplateStore(server.installation.templates_dir), {}
    for digest in digests:
        stack = templates.manifest(digest).stack
        trees = [server.installation.store_dir / "roots" / each.removeprefix("sha256:") for each in stack]
        assert all(tree.is_dir() for tree in trees)
        for path in [*templates.tars(digest), *(path for tree in trees for path in tree.rglob("*"))]:
            status = path.lstat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def test_images_on_one_base_download_and_store_it_once_for_each_organization(server, hub, run):
    rng = random.Random(21)
    lowest = gzip.compress(layer(("large", rng.randbytes(20 * MIB)), "gone"), compresslevel=0)
    base = [lowest, busybox_layer(server, "sh", "ls")]
    tops = {name: layer((name, rng.randbytes(MIB)), ".wh.gone") for name in ("shares1", "shares2", "shares3")}
    for name, top in tops.items():
        hub.serve(f"library/{name}", *oci.image([*base, top], {}))
    blobs_before = set(server.installation.store_dir.glob("blobs/*"))

    with ThreadPoolExecutor() as threads:
        digests = list(threads.map(lambda name: pull(server.client, name), ("shares1", "shares2")))
    digests.append(pull(server.client, "shares3"))
    assert [downloads(hub)[oci.digest(each)] for each in (*base, *tops.values())] == [1] * 5
    assert set(server.installation.store_dir.glob("blobs/*")) <= blobs_before
    for name in tops:
        assert run("ls /gone /large /shares* 2>/dev/null || true", name) == f"/large\n/{name}\n"
    first = disk_bytes(server, digests[0])
    assert first > 40 * MIB
    assert disk_bytes(server, *digests) - first < 2 * 2.1 * MIB

    # Its manifest names the layer, but the registry has other bytes.
    hub.routes[f"/v2/library/shares1/blobs/{oci.digest(lowest)}"] = bytes(len(lowest))
    with Client(server.url, server.key_for("layer-namers")) as other, pytest.raises(SpaceError):
        pull(other, "shares1")
    assert downloads(hub)[oci.digest(lowest)] == 2


def test_a_pull_continues_a_failed_one_and_replaces_lost_layers(server, hub):
    image = [busybox_layer(server, "sh", "resumed"), layer("resumed")]
    hub.serve("library/resumed", *oci.image(image, {}))
    del hub.routes[f"/v2/library/resumed/blobs/{oci.digest(image[1])}"]
    with pytest.raises(SpaceError):
        pull(server.client, "resumed")
    hub.serve("library/resumed", *oci.image(image, {}))
    digest = pull(server.client, "resumed")
    assert downloads(hub)[oci.digest(image[0])] == 1

    # These have names or are in the build cache, so the server is not removing them too.
    templates = TemplateStore(server.installation.templates_dir)
    stack = templates.manifest(digest).stack
    for each in [each for each, other in templates.stacks().items() if other == stack]:
        files.remove(templates.directory(each))
    hub.serve("library/resumed", *oci.image([image[0], layer("another")], {}))
    pull(server.client, "resumed")
    assert downloads(hub)[oci.digest(image[0])] == 2


def test_a_build_and_a_saved_sandbox_add_one_layer_of_their_changes(server, build, run):
    def files_in(tar):
        with tarfile.open(tar) as opened:
            found = {each.name: "removed" if each.ischr() else "file" for each in opened if not each.isdir()}
        return {name: kind for name, kind in found.items() if not name.startswith("./etc/")}

    built = build("FROM tiny\nRUN touch /kept /passing\nRUN busybox rm /passing /bin/sort")
    with server.client.create("made") as sandbox:
        sandbox.run("busybox mv /kept /moved").check()
        saved = server.cli("template", "save", "saved-layers", sandbox.id).stdout.strip()
    lowest, middle, highest = layers_of(server, saved)
    assert all(map(type(lowest).samefile, layers_of(server, built), (lowest, middle)))
    assert files_in(middle) == {"./kept": "file", "./bin/sort": "removed"}
    assert files_in(highest) == {"./moved": "file", "./kept": "removed"}
    build("FROM tiny\nCOPY --from=saved-layers / /copy/")
    assert run("ls /copy/kept /copy/moved /copy/bin/sort 2>/dev/null || true") == "/copy/moved\n"
