"""Space runs inside the lab, and so do these tests: whatever gets out of a guest, it stays in there."""

import shutil
import tarfile

import pytest

from space import Sandbox, policy
from space.images.catalog import read_catalog
from space.images.templates import TemplateStore
from tests.harness.lab import RESOLVER, running_lab
from tests.harness.server import installed

TOOLS = ["nodejs", "npm", "python3-grpcio", "python3-websockets", "tmux"]


def add_tools_template(server):
    """`tools`: the default template with more clients, and with a default policy."""
    installation, image_builder = server.installation, server.image_builder()
    base = TemplateStore(installation.templates_dir).manifest(read_catalog(installation).tags["base:latest"])
    packages = image_builder.debian.unpacked("test clients", TOOLS)

    def build(target):
        shutil.copy(next(installation.templates_dir.glob("*/rootfs.tar")), target)
        with tarfile.open(target, "a") as tar:
            present = set(tar.getnames())
            for path in sorted((packages / "usr").rglob("*")):
                if (name := f"./{path.relative_to(packages)}") not in present and "/share/doc/" not in name:
                    tar.add(path, name, recursive=False)

    rootfs = image_builder.cache.get(
        "template-tools", [base.rootfs, packages.name], "Building the tools template", build
    )
    server.add_template("tools:latest", rootfs, network_policy=policy(["allowed.test"]))


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory, data_dirs):
    with running_lab(tmp_path_factory.mktemp("lab")) as made:
        yield made


@pytest.fixture(scope="session")
def lab_server(shared_lab, data_dirs):
    settings = {
        "runtimes": "gvisor,qemu",
        "runtime": "gvisor",
        "egress_resolvers": RESOLVER,
        "egress_ca_file": shared_lab.authority,
        "egress_profiles": '{"Mirrors": ["mirror.test", "other.test"]}',
        "egress_permit_exemptions": True,
        "gateway_processes": 1,  # So that neighbours really share one.
        "listen": "0.0.0.0",
    }
    with installed(data_dirs(), **settings) as server:
        server.cli("setup")
        add_tools_template(server)
        with shared_lab.host.entered():
            server.up("--egress-private-cidr", "10.9.0.0/24")
        yield server


@pytest.fixture
def lab(shared_lab, lab_server):
    shared_lab.reset()
    with shared_lab.host.entered():
        yield shared_lab


@pytest.fixture
def server(lab, lab_server):
    yield lab_server
    for info in lab_server.client.list():
        Sandbox(info.id, lab_server.client).delete(missing_ok=True)
    for secret in lab_server.client.secrets():
        lab_server.client.delete_secret(secret.name, scope=secret.scope)
    lab_server.assert_no_leaks()


@pytest.fixture
def create(server):
    """A sandbox with the policy that these arguments make."""

    def create(*allow, template="base", runtime=None, more=None, **rules):
        return server.client.create(
            template, runtime=runtime, network_policy=policy(allow, **rules) | (more or {})
        )

    return create
