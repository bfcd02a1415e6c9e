import pytest

from tests.harness.cluster import two_hosts

# Short, so that certificates are renewed many times under every test's feet.
SETTINGS = {"node_lease_s": 12, "certificate_s": 60, "guest_silence_s": 5}


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory, data_dirs):
    """test_losses.py must sort last: the others expect a cluster that has lost no host."""
    with two_hosts(tmp_path_factory.mktemp("cluster"), data_dirs, **SETTINGS) as made:
        yield made


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.lab.reset()
    yield shared_cluster
    for name in ("local", "far"):
        shared_cluster.client.nodes.uncordon(name)
        shared_cluster.wait_state(name, "ready")
    for info in shared_cluster.client.list():
        shared_cluster.client.connect(info.id).delete()
    for host in (shared_cluster.local, shared_cluster.far):
        host.assert_no_leaks()
