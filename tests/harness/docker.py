"""A lab whose only site is a registry, and a server in it that has the template `docker`."""

import gzip
import json
import struct
from contextlib import contextmanager

from space.linux import commands
from tests.harness.lab import RESOLVER, running_lab
from tests.harness.oci import layer, member
from tests.harness.programs import debian_program
from tests.harness.registry import registry
from tests.harness.server import installed

SITE = "allowed.test"
IMAGE = f"{SITE}/tools"
"""It has curl, busybox and `update-ca-certificates`, and like a slim image no list of authorities."""

_NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()


def _layers(server):
    tree = server.image_builder().debian.unpacked("curl", ["curl", "busybox-static", "ca-certificates"])
    left_out = ["--exclude=./usr/share", "--exclude=./dev", "--exclude=gconv", "--exclude=*perl*"]
    root = commands.run(["tar", "--create", *left_out, "."], cwd=tree, timeout_s=600)
    applets = commands.run([tree / "usr/bin/busybox", "--list"]).decode().split()
    added = layer(
        *(f"usr/bin/{name} -> busybox" for name in applets if not (tree / "usr/bin" / name).exists()),
        member("tmp/", mode=0o1777),
        "removed",
        "emptied/old",
        member("capable", pax_headers={"SCHILY.xattr.security.capability": _NET_RAW}),
    )
    removals = layer(".wh.removed", "emptied/", "emptied/.wh..wh..opq", "emptied/new")
    return [gzip.compress(each, compresslevel=1) for each in (root, added, removals)]


@contextmanager
def docker_lab(directory, data_dir):
    """Yields the lab and the server. What needs the package mirrors is done first, outside the lab."""
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(directory / "registry/storage")}},
        "http": {"addr": "0.0.0.0:443", "tls": {"certificate": "origin.crt", "key": "origin.key"}},
    }
    (directory / "site.yml").write_text(json.dumps(config))
    site = [debian_program("docker-registry", "usr/bin/docker-registry"), "serve", "site.yml"]
    with running_lab(directory, site) as lab, installed(data_dir, runtime="gvisor") as server:
        del server.env["SPACE_PACKAGE_MIRRORS"]
        server.up()
        server.client.create("docker").delete()
        server.down()
        with registry(directory / "registry") as same_storage:
            same_storage.push("tools", _layers(server), {"config": {"Cmd": ["sh"]}})
        server.configure(package_mirrors="off", egress_resolvers=RESOLVER, egress_ca_file=lab.authority)
        with lab.host.entered():
            server.up()
        yield lab, server
