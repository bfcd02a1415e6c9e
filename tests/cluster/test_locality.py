"""Creates go where their template's layers are, and a node fetches a template while its create waits."""

import time

import pytest

from space.control.scheduler import locality
from space.images.templates import TemplateStore
from space.linux import files
from space.model.digests import hex_of
from tests.harness.cluster import two_hosts
from tests.harness.images import busybox_layer
from tests.harness.mock_registry import mock_registry
from tests.harness.oci import image, layer
from tests.harness.waiting import eventually

pytestmark = pytest.mark.exhaustive

# Each host has room for one sandbox.
SETTINGS = {"memory_capacity_mib": 1300, "memory_overcommit": 1, "trusted_registries": "127.0.0.1:5000"}


def test_creates_follow_layers_and_those_that_wait_get_theirs_fetched(tmp_path, data_dirs):
    with two_hosts(tmp_path, data_dirs, **SETTINGS) as cluster, mock_registry(port=5000) as registry:
        client, hosts = cluster.client, {"local": cluster.local, "far": cluster.far}
        stores = {name: TemplateStore(host.installation.templates_dir) for name, host in hosts.items()}
        base, names = busybox_layer(cluster.local, "sh", "cat"), [f"{registry.host}/{n}" for n in range(4)]
        for number in range(4):
            registry.serve(str(number), *image([base, layer(("which", str(number)))], {}))
        digests = [each.digest for each in client.templates.import_images(names)]
        stacks = {digest: stack for store in stores.values() for digest, stack in store.stacks().items()}

        def is_unpacked(name, number):
            top = hosts[name].installation.store_dir / "roots" / hex_of(stacks[digests[number]][-1])
            return stores[name].has(digests[number]) and top.exists()

        def evict(name, keeping=None):
            for digest, stack in stores[name].stacks().items():
                if stack[0] == stacks[digests[0]][0] and digest != keeping:
                    stores[name].remove(digest)
                    if len(stack) > 1 and stack != stacks[digests[0]]:
                        files.remove(hosts[name].installation.store_dir / "roots" / hex_of(stack[-1]))

        assert all(is_unpacked("local", n) or is_unpacked("far", n) for n in range(4))

        for name, other in (("far", "local"), ("local", "far")):
            cluster.create(name, image=names[0]).delete()
            evict(name, keeping=digests[0])
            evict(other)
            eventually(lambda: not any(node.committed_mib for node in client.nodes.list()), "empty nodes")
            time.sleep(locality._SURVEY_VALID_S)  # The api has not seen the eviction.
            for number in (0, 1):
                with client.create(image=names[number]) as sandbox:
                    assert (sandbox.info().node, sandbox.run("cat /which").stdout) == (name, str(number))
                eventually(lambda: not any(node.committed_mib for node in client.nodes.list()), "room")
                time.sleep(locality._SURVEY_VALID_S)

        # The preferred node is full after the first.
        running = client.create_many(2, image=names[0])
        assert {sandbox.info().node for sandbox in running} == set(hosts)
        for name in hosts:
            evict(name, keeping=digests[0])
        # Only the first in the queue gets to a node by itself.
        ahead = client.create_many(1, image=names[2], queue_timeout="10m", wait=False)
        waiting = client.create_many(2, image=names[3], queue_timeout="10m", wait=False)
        eventually(lambda: all(is_unpacked(name, 3) for name in hosts), "both nodes to fetch it")
        assert [sandbox.info().state for sandbox in waiting] == ["creating"] * 2
        for sandbox in ahead + running:
            sandbox.delete()
        for sandbox in waiting:
            with sandbox.wait_ready():
                assert sandbox.run("cat /which").stdout == "3"
