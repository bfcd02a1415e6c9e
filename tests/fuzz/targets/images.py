"""Archives, patterns for what they hold, and a registry's replies."""

import gzip
import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from space.builds.registry_endpoint import _challenges
from space.client.unpacking import Unpacker
from space.images.layers.tool.archives import image_in
from space.images.layers.tool.differences import difference
from space.images.layers.tool.headers import MemberType
from space.images.layers.tool.limits import BadArchive
from space.images.layers.tool.patterns import Wildcard
from space.images.layers.tool.reading import Inode, members
from space.images.layers.tool.spans import FileSpan, Scratch
from space.images.layers.tool.stacking import Stack
from space.images.layers.tool.tree import Tree
from space.images.layers.tool.writing import measure, write_layer
from space.model.errors import GuestError
from tests.fuzz.targets.table import target

_MOST_BYTES = 2**22


def _tar(form):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=form) as tar:
        for name, kind, link in (
            ("d", tarfile.DIRTYPE, ""),
            ("d/" + "é" * 60, tarfile.REGTYPE, ""),
            ("d/s", tarfile.SYMTYPE, "../d"),
            ("d/s2/.wh.x", tarfile.REGTYPE, ""),
            ("h", tarfile.LNKTYPE, "d/" + "é" * 60),
        ):
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, link, 3 * (kind == tarfile.REGTYPE)
            tar.addfile(member, io.BytesIO(b"abc"))
    return packed.getvalue()[: tar.offset]


def _with_checksums(data):
    """Or the fuzzer would never get a changed header past its checksum."""
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in blocks:
        if len(block) == 512 and block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:155] = b"%06o\0" % sum(block)
    return b"".join(blocks)


@target(_tar(tarfile.PAX_FORMAT), _tar(tarfile.GNU_FORMAT), gzip.compress(_tar(tarfile.PAX_FORMAT), mtime=0))
def layer(data):
    """What we write, another reader must find to stay in its root."""
    with ExitStack() as stack, suppress(BadArchive):
        source, spare = (stack.enter_context(tempfile.NamedTemporaryFile()) for _ in range(2))
        os.write(source.fileno(), _with_checksums(data))
        scratch, layers, output = Scratch(spare.name, _MOST_BYTES), Stack(), io.BytesIO()
        stack.callback(os.close, scratch._fd)
        root = {}
        for _ in range(2):
            layers.add(members(FileSpan(source.fileno(), 0, len(data)), scratch), whiteouts=True)
            below, root = root, layers.finish().listing()
        measure(root, _MOST_BYTES)
        write_layer(root | difference(below, root), output)
        with tarfile.open(fileobj=io.BytesIO(output.getvalue())) as tar:
            assert not [name for name in tar.getnames() if name.startswith("/") or ".." in name.split("/")]
            return tar.getnames()


@target(_tar(tarfile.PAX_FORMAT), _tar(tarfile.GNU_FORMAT))
def download(data):
    with tempfile.TemporaryDirectory() as scratch:
        (beside := Path(scratch, "beside")).mkdir()
        try:
            with suppress(GuestError), Unpacker(beside / "in", max_bytes=_MOST_BYTES) as unpacker:
                unpacker.feed(_with_checksums(data))
                unpacker.finish()
                return True
        finally:
            assert {each.name for top in (beside, beside.parent) for each in top.iterdir()} <= {
                "in",
                "beside",
            }


_CONFIG = b'{"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": ["@0"]}}'


def _archive(data, fd):
    """Files end at a NUL. The last is the index. `@2` is the third's digest, which no fuzzer would find."""
    tree, digests = Tree(), []

    def add(path, content):
        span = FileSpan(fd, os.lseek(fd, 0, os.SEEK_CUR), os.write(fd, content))
        tree.add(path, Inode(MemberType.FILE, content=span))

    for content in data.split(b"\0")[:10]:
        for number, digest in enumerate(digests):
            content = content.replace(b"@%d" % number, b"sha256:" + digest)
        add(b"%d" % len(digests), content)
        digests.append(hashlib.sha256(content).hexdigest().encode())
        add(b"blobs/sha256/" + digests[-1], content)
    for name in (b"manifest.json",) if content.startswith(b"[") else (b"index.json", b"oci-layout"):
        add(name, content)
    return tree


@target(
    b"layer\0" + _CONFIG + b'\0[{"Config": "1", "RepoTags": ["a:b"], "Layers": ["0"]}]',
    b"layer\0" + _CONFIG + b'\0{"config": {"digest": "@1"}, "layers": [{"digest": "@0"}]}\0'
    b'{"manifests": [{"digest": "@0", "platform": {"os": "unknown"}},'
    b' {"digest": "@2", "platform": {"architecture": "amd64", "variant": "v2"}}]}\0'
    b'{"manifests": [{"digest": "@3", "annotations": {"io.containerd.image.name": "a"}}]}',
)
def image_archive(data):
    """An image is for our platform, in strict JSON, and has a digest to check each layer by."""
    with tempfile.TemporaryFile() as file, suppress(BadArchive):
        if image := image_in(_archive(data, file.fileno()), "amd64"):
            json.dumps(image.config, allow_nan=False, ensure_ascii=False).encode()
            assert (image.config.get("os") or "linux") == "linux"
            assert (image.config.get("architecture") or "amd64") == "amd64"
            for each in image.layers:
                assert re.fullmatch("sha(256|512):[0-9a-f]+", each.digest or each.diff_id)
                actual = hashlib.sha256(b"".join(each.content.chunks())).hexdigest()
                assert each.digest in (None, f"sha256:{actual}")
        return image


def _terms(pattern):
    """By the grammar of Go's `filepath.Match`: None for a star, or else (is negated, ranges)."""
    left = list(pattern)

    def take(mark):
        return left[:1] == [mark] and left.pop(0)

    def character(forbidden):
        if (not take("\\") and left and left[0] in forbidden) or not left:
            raise ValueError
        return left.pop(0)

    while left:
        if take("*"):
            yield None
        elif take("?"):
            yield True, []
        elif take("["):
            is_negated, ranges = bool(take("^")), []
            while not (ranges and take("]")):
                low = character("-]")
                ranges.append((low, character("-]") if take("-") else low))
            yield is_negated, ranges
        else:
            yield False, [(character(""),) * 2]


def _fits(terms, name):
    ends = {0}
    for term in terms:
        if term is None:
            ends = set(range(min(ends), len(name) + 1)) if ends else ends
        else:
            is_negated, ranges = term
            ends = {
                at + 1
                for at in ends
                if at < len(name) and any(low <= name[at] <= high for low, high in ranges) != is_negated
            }
    return len(name) in ends


@target(b"a*b?*[^a-c\\]]\\*/aabbcd*", "[é-üz-a]*.py/ö.py.py".encode())
def wildcard(data):
    """A pattern, a slash and a name. It agrees with a matcher that tries every way."""
    pattern, _, name = data[:256].partition(b"/")
    found = expected = None
    with suppress(BadArchive):
        found = Wildcard(pattern).matches(name)
    with suppress(ValueError):
        terms = _terms(pattern.decode(errors="surrogateescape"))
        expected = _fits(terms, name.decode(errors="surrogateescape"))
    assert found == expected
    return found


@target(b'Basic realm="a", Bearer realm="https://a.test/t?a=\\"b,c\\"",service=a.test, scope = "a:b"')
def challenges(data):
    """Whatever a quoted value holds, it is read back, and starts no parameter or scheme of its own."""
    text = data.decode("latin-1")
    quoted = re.sub(r'(["\\])', r"\\\1", text)
    assert _challenges(f'Basic realm="{quoted}", BEARER Realm="{quoted}",service=a') == {
        "basic": {"realm": text},
        "bearer": {"realm": text, "service": "a"},
    }
    return _challenges(text)
