"""The image of a rootless server's guest, as Linux's own tools read it."""

import hashlib
import os
import random
import stat

import pytest

from space.images.layers.tool.erofs import write_image
from space.images.layers.tool.limits import BadArchive
from space.images.layers.tool.reading import members
from space.images.layers.tool.spans import FileSpan, Scratch
from space.images.layers.tool.stacking import add_all
from space.images.layers.tool.tree import Tree
from space.linux import commands
from space.model.limits import MIB
from tests.harness.oci import layer, member

SAMPLE = (
    member("etc/secret", "text", mode=0o4640, uid=70_000, gid=42, mtime=1_700_000_000),
    "etc/again => etc/secret",
    "link -> etc/secret",
    ("etc/empty", ""),
    ("etc/!before the dots", "x" * 4096),
    "nothing/",
)


def image_of(directory, *given, max_bytes=64 * MIB):
    (tar := directory / "layer.tar").write_bytes(layer(*given))
    (directory / "scratch").touch()
    span, scratch, tree = FileSpan.of_file(tar), Scratch(directory / "scratch", MIB), Tree()
    try:
        add_all(tree, members(span, scratch))
        with (image := directory / "image").open("wb") as output:
            write_image(tree.root, output, max_bytes)
    finally:
        os.close(span.fd)
        os.close(scratch._fd)
    return image


def test_the_bytes_are_those_that_stored_snapshots_expect(tmp_path):
    digest = hashlib.sha256(image_of(tmp_path, *SAMPLE).read_bytes()).hexdigest()
    assert digest[:16] == "eacd5ccb80775d9c"  # pragma: allowlist secret


def test_an_image_has_a_limit(tmp_path):
    with pytest.raises(BadArchive, match="larger than the limit"):
        image_of(tmp_path, *((f"file{number}", "x") for number in range(300)), max_bytes=MIB)


@pytest.mark.usefixtures("shared_server")  # Its set-up installs fsck.erofs.
def test_fsck_extracts_the_same_tree(tmp_path):
    seeded = random.Random(1)
    many = {
        f"{number}{'é' * seeded.randrange(120)}": seeded.randbytes(seeded.choice([0, 1, 4095, 4096, 4097]))
        for number in range(400)
    }
    image = image_of(tmp_path, *SAMPLE, *((f"many/{name}", content) for name, content in many.items()))
    commands.run(["fsck.erofs", f"--extract={tmp_path}/tree", "--preserve", image])
    tree = tmp_path / "tree"
    assert {path.name: path.read_bytes() for path in (tree / "many").iterdir()} == many
    status = (tree / "etc/again").stat()
    assert (stat.S_IMODE(status.st_mode) & 0o777, status.st_uid, status.st_gid) == (0o640, 70_000, 42)
    assert (status.st_mtime, (tree / "link").read_text()) == (1_700_000_000, "text")
    assert list((tree / "nothing").iterdir()) == []
