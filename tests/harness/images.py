"""Small roots, which build and boot quickly."""

import gzip

from space.linux import commands
from tests.harness.oci import layer, member


def busybox_layer(server, *applets):
    """It has no Python and no C library; without `sh` among the applets, no shell."""
    program = (server.image_builder().guest_packages / "usr/bin/busybox").read_bytes()
    return layer(
        member("bin/busybox", program, mode=0o755),
        *(f"bin/{applet} -> busybox" for applet in applets),
        ("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n"),
        ("etc/group", "root:x:0:\napp:x:1234:\nstaff:x:50:\n"),
    )


def python_layers(server):
    """Debian's Python, where Docker's image has its own, and a shell."""
    tree = server.image_builder().debian.unpacked("Python", ["python3-minimal", "busybox-static"])
    root = commands.run(["tar", "--create", "--exclude=./usr/share", "."], cwd=tree, timeout_s=600)
    links = layer("usr/local/bin/python -> /usr/bin/python3", "usr/bin/sh -> busybox")
    return [gzip.compress(root, compresslevel=1), links]


def load(server, directory, name, archive, **options):
    (path := directory / f"{name}.tar").write_bytes(archive)
    return server.client.templates.load(name, path, on_log=lambda line: None, **options)
