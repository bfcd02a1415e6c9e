import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import stat
import struct
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.images import layers
from space.images.layers import confinement
from space.images.layers.tool import tree
from space.images.layers.tool.layering import restored
from space.images.layers.tool.limits import BadArchive
from space.images.layers.tool.patterns import Wildcard
from space.images.layers.tool.reading import members
from space.images.layers.tool.spans import FileSpan, Scratch
from space.images.layers.tool.stacking import Stack
from space.images.layers.tool.writing import measure, write_layer
from space.model.dockerfile.selectors import Selector
from space.model.errors import HostError, InvalidRequest
from tests.harness.oci import (
    INDEX,
    MANIFEST,
    described,
    digest,
    image,
    index,
    layer,
    member,
    oci_archive,
    oci_layout,
)

MIB = 1024 * 1024
AMD64 = {"architecture": "amd64"}

jailed = pytest.mark.usefixtures("requires_root")


def zstd(data):
    return subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout


COMPRESSORS = [gzip.compress, zstd, lzma.compress, bz2.compress]


def listing(data):
    """In the spelling that `layer` takes."""
    found = []
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        for info in tar:
            name = info.name.removeprefix("./")
            if info.issym() or info.islnk():
                found.append(f"{name} {'->' if info.issym() else '=>'} {info.linkname.removeprefix('./')}")
            elif info.size:
                found.append((name, tar.extractfile(info).read().decode(errors="replace")))
            elif info.name != ".":
                found.append(name + "/" * info.isdir())
    return found


class Desk:
    def __init__(self, directory):
        self.directory = directory
        self.target = directory / "made/out.tar"
        self.target.parent.mkdir()

    def file(self, data):
        path = self.directory / digest(data)[7:]
        path.write_bytes(data)
        path.chmod(0o644)
        return path

    def flatten(self, *tars, max_bytes=8 * MIB):
        return self._flattened(layers.stack([], [self.file(tar) for tar in tars], self.target, max_bytes))

    def load(self, archive, architecture="amd64"):
        return self._flattened(layers.import_archive(self.file(archive), self.target, 8 * MIB, architecture))

    def _flattened(self, root):
        """Leaves the tree of all the layers in `target`."""
        if root.tars[1:]:
            with self._opened([tar.read_bytes() for tar in root.tars]) as (spans, scratch):
                for tar in root.tars:
                    tar.unlink()
                with self.target.open("wb") as output:
                    write_layer(restored(spans, scratch).finish().listing(), output)
        return root

    def select(self, source, *patterns, **options):
        return layers.select([self.file(source)], Selector(list(patterns), **options), self.target, 8 * MIB)

    def listing(self):
        return listing(self.target.read_bytes())

    def stack(self, *tars):
        """As `flatten`, but without the cost of a jail."""
        stack, output = Stack(), io.BytesIO()
        with self._opened(tars) as (spans, scratch):
            for span in spans:
                stack.add(members(span, scratch), whiteouts=True)
            measure(root := stack.finish().listing(), 8 * MIB)
            write_layer(root, output)
        return listing(output.getvalue())

    @contextlib.contextmanager
    def _opened(self, tars):
        scratch = Scratch(self.file(b""), 8 * MIB)
        spans = [FileSpan.of_file(self.file(tar)) for tar in tars]
        try:
            yield spans, scratch
        finally:
            for fd in (scratch._fd, *(span.fd for span in spans)):
                os.close(fd)


def size_of(root):
    return root.disk_bytes, root.entries


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    yield desk
    assert set(desk.target.parent.iterdir()) <= {desk.target}


USR = ["usr/", "usr/lib/", "usr/lib/a", "lib -> usr/lib"]
STACKS = {
    "directories merge": ([["d/", "d/a"], ["d/", "d/b"]], ["d/", "d/a", "d/b"]),
    "a file replaces a directory": ([["d/a"], ["d"]], ["d"]),
    "a directory replaces a file": ([["d"], ["d/", "d/a"]], ["d/", "d/a"]),
    "names are cleaned": ([["/a", "./b", "c/../d"]], ["a", "b", "d"]),
    "a whiteout hides a tree": ([["d/a", "e"], [".wh.d"]], ["e"]),
    "a late whiteout spares its layer": ([["d/a"], ["d/b", ".wh.d"]], ["d/", "d/b"]),
    "a late opaque marker spares its layer": (
        [["d/a", "d/e/old"], ["d/e/new", "d/.wh..wh..opq"]],
        ["d/", "d/e/", "d/e/new"],
    ),
    "a whiteout cannot name a parent": ([["d/a"], ["d/.wh...", "d/.wh..", "d/.wh."]], ["d/", "d/a"]),
    "a symlinked parent is followed": (
        [USR, ["lib/b", "lib/.wh.a"]],
        ["lib -> usr/lib", "usr/", "usr/lib/", "usr/lib/b"],
    ),
    "a replaced symlink is not followed": (
        [USR, ["lib/.wh..wh..opq", "lib/"]],
        ["lib/", "usr/", "usr/lib/", "usr/lib/a"],
    ),
    "symlinks stay inside": (
        [["d/up -> ../../../x", "d/abs -> /y", "d/up/a", "d/abs/b"]],
        ["d/", "d/abs -> /y", "d/up -> ../../../x", "x/", "x/a", "y/", "y/b"],
    ),
    "the first name in order holds the content": ([[("z", "1")], ["a => z"]], [("a", "1"), "z => a"]),
    "a link outlives a replaced name": ([[("a", "1"), "b => a"], [("a", "2")]], [("a", "2"), ("b", "1")]),
    "a link outlives a hidden name": ([[("a", "1")], ["b => a", ".wh.a"]], [("b", "1")]),
    "a link outlives a dropped name": ([[("dev/a", "1"), "b => dev/a"]], [("b", "1")]),
    "devices are dropped": ([["a"], [member("a", type=tarfile.CHRTYPE), "b => a", "c"]], ["c"]),
    "reserved directories end empty or absent": (
        [["dev/", "dev/a", "proc -> etc", "proc/b", "sys", "s -> .space", "s/agent"]],
        [".space/", "dev/", "s -> .space"],
    ),
    "a name may look compressed": ([["BZh91AY"]], ["BZh91AY"]),
}


@pytest.mark.parametrize(("stacked", "expected"), STACKS.values(), ids=STACKS)
def test_layers_stack_by_the_oci_rules(desk, stacked, expected):
    assert desk.stack(*(layer(*names) for names in stacked)) == expected


TWO = layer(("a", "1"), ("b", "2" * 600))
REFUSED = [
    ("climbs out", layer("a/../../b")),
    ("climbs out", layer("a => ../b")),
    ("missing or a directory", layer("a => b")),
    ("missing or a directory", layer("d/", "a => d")),
    ("not a directory", layer("a", "a/b")),
    ("not a directory", layer(". -> /etc")),
    ("limit of 40", layer("a -> b", "b -> a", "a/c")),
    ("limit of 255 bytes", layer("n" * 256)),
    ("limit of 4000 bytes", layer("/".join(["n" * 200] * 21))),
    ("limit of 4000 bytes", layer("s -> " + "/".join(["n" * 200] * 19), "s/" + "n" * 200)),
    ("limit of 256 directories", layer("d/" * 257)),
    ("limit of 1 MiB", layer(member("a", pax_headers={"comment": "x" * MIB}))),
    ("limit of 65536 bytes", layer(member("a", pax_headers={"SCHILY.xattr.user.a": "x" * 70_000}))),
    ("owner", layer(member("a", uid=2**32))),
    ("NUL", layer(member("a", pax_headers={"path": "a\0b"}))),
    ("needs a target", layer("a -> ")),
    ("unknown type", layer(member("a", type=b"M"))),
    ("not a tar", b""),
    ("not a tar", b"text" * 200),
    ("truncated", TWO[:1024]),
    ("truncated", TWO[:1800]),
    ("corrupt header", TWO[:1024] + b"c" + TWO[1025:]),
    ("corrupt header", TWO[:1024] + bytes(512) + TWO[1536:]),
]


@pytest.mark.parametrize(("reason", "tar"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_a_bad_layer_is_refused_with_its_cause(desk, reason, tar):
    with pytest.raises(BadArchive, match=reason):
        desk.stack(tar)


def test_made_parents_count_as_entries(desk, monkeypatch):
    monkeypatch.setattr(tree, "MAX_ENTRIES", 3)
    assert desk.stack(layer("a/b/c"))
    with pytest.raises(BadArchive, match="limit of 3"):
        desk.stack(layer("a/b/c/d"))


def test_damaged_headers_are_refused_or_give_a_readable_tar(desk):
    tar = layer(member("d/" + "n" * 120, "x", pax_headers={"SCHILY.xattr.user.a": "b"}), "s -> d", "s/f")

    @given(
        st.lists(st.tuples(st.integers(0, 3071), st.sampled_from(b"\0 019/.=\nxLKSg\x80\xff")), max_size=6)
    )
    def check(edits):
        data = bytearray(tar)
        for at, value in edits:
            data[at] = value
        for at in (0, 1024, 2048, 2560):  # Or little would get past the checksum.
            data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
        with contextlib.suppress(BadArchive):
            desk.stack(bytes(data))

    check()


@pytest.mark.parametrize("compress", COMPRESSORS)
@jailed
def test_compression_is_recognised_and_checked(desk, compress):
    tar = layer(("a", "x" * 3 * MIB))
    whole = compress(tar[:1000]) + compress(tar[1000:])
    assert size_of(desk.flatten(whole)) == (3 * MIB, 1)
    for damaged in (whole[:-3], whole[:-30] + bytes(byte ^ 0x55 for byte in whole[-30:-20]) + whole[-20:]):
        with pytest.raises(BadArchive, match=r"truncated|corrupt"):
            desk.stack(damaged)
    with pytest.raises(BadArchive, match="limit of 8 MiB"):
        desk.stack(whole, whole, whole)


@jailed
def test_the_size_limit_is_exact_and_a_refusal_leaves_nothing(desk):
    tar = layer(("n" * 150, "x" * 5000))
    desk.flatten(tar)
    size = desk.target.stat().st_size
    desk.flatten(tar, max_bytes=size)
    desk.target.unlink()
    with pytest.raises(InvalidRequest, match=f"limit of {size - 1} bytes"):
        desk.flatten(tar, max_bytes=size - 1)
    assert not desk.target.exists()


@pytest.mark.parametrize("how", ["--format=gnu", *(f"--sparse-version={v}" for v in ("0.0", "0.1", "1.0"))])
def test_sparse_files_are_expanded_and_count_in_full(desk, how):
    def archived(size):
        with (desk.directory / "holes").open("wb") as file:
            for piece in range(30):
                os.pwrite(file.fileno(), b"data", piece * 16_384 + 8192)
            file.truncate(size)
        return subprocess.check_output(["tar", "-cS", "--format=pax", how, "holes"], cwd=desk.directory)

    assert desk.stack(archived(MIB)) == [("holes", (desk.directory / "holes").read_text())]
    with pytest.raises(BadArchive, match="limit of 8 MiB"):
        desk.stack(archived(1024 * MIB))


@jailed
def test_gnu_tar_extracts_all_that_is_kept(desk):
    capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
    xattrs = {"user.a": b"\xff\n=", "security.capability": capability, "trusted.overlay.opaque": b"y"}
    pax = {f"SCHILY.xattr.{key}": os.fsdecode(value) for key, value in xattrs.items()}
    odd = [os.fsdecode(name) for name in (b"\xff\n \\", b"\xfe" * 255, "é".encode() * 100)]
    longest = "/".join(["n" * 199] * 20) + "n"
    root = desk.flatten(
        layer(
            member("bin/ping", "x", mode=0o6755, uid=3_000_000, gid=7, mtime=1234, pax_headers=pax),
            member("tmp/", mode=0o1777, mtime=99),
            member("tmp/pipe", type=tarfile.FIFOTYPE),
            "bin/pong => bin/ping",
            f"link -> /{odd[1]}",
            "same => link",
            longest,
            *odd,
        )
    )
    assert size_of(root) == (4096, 30)
    assert (desk.target.stat().st_uid, stat.S_IMODE(desk.target.stat().st_mode)) == (0, 0o644)
    (top := desk.directory / "top").mkdir()
    argv = ["tar", "-xpf", desk.target, "-C", top, "--numeric-owner", "--xattrs", "--xattrs-include=*"]
    done = subprocess.run(argv, capture_output=True, env=os.environ | {"LC_ALL": "C.UTF-8"})
    assert (done.returncode, done.stderr) == (0, b"")
    ping = (top / "bin/ping").stat()
    assert (ping.st_mode, ping.st_uid, ping.st_gid, ping.st_mtime, ping.st_nlink) == (
        0o106755,
        3e6,
        7,
        1234,
        2,
    )
    del xattrs["trusted.overlay.opaque"]
    assert {key: os.getxattr(top / "bin/ping", key) for key in os.listxattr(top / "bin/ping")} == xattrs
    assert [(top / name).stat().st_mode for name in ("bin", "tmp")] == [0o40755, 0o41777]
    assert (top / "tmp").stat().st_mtime == 99
    assert (top / "tmp/pipe").is_fifo()
    assert all((top / name).is_file() for name in odd)
    assert str((top / "link").readlink()) == str((top / "same").readlink()) == f"/{odd[1]}"


@jailed
def test_the_output_depends_only_on_the_tree(desk):
    desk.flatten(layer("d/b", "a"))
    first = desk.target.read_bytes()
    desk.flatten(layer("a", "x"), layer("d/", "d/b", ".wh.x"))
    assert desk.target.read_bytes() == first
    assert tarfile.open(fileobj=io.BytesIO(first)).getnames() == [".", "./a", "./d", "./d/b"]  # noqa: SIM115


@jailed
def test_from_no_layers_to_the_limit(desk):
    assert size_of(desk.flatten()) == (0, 0)
    desk.flatten(*[layer("a", ".wh.a")] * 256)
    assert desk.listing() == ["a"]
    with pytest.raises(InvalidRequest, match="limit is 256"):
        desk.flatten(*[layer()] * 257)


@jailed
def test_a_refusal_names_the_layer_and_cannot_drive_a_terminal(desk):
    with pytest.raises(InvalidRequest, match=r"layer 2: '../\\x1b\[2J\\xff' climbs out"):
        desk.flatten(layer(), layer("../\x1b[2J\udcff"))


@jailed
def test_the_tool_is_confined(desk, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    probe = """
import json, os, resource, socket
seen = [os.getuid(), os.getenv("SECRET"), [name for _, name in socket.if_nameindex()]]
seen += [resource.getrlimit(resource.RLIMIT_AS)[1] >> 20, os.path.exists("/etc")]
seen += [os.access(path, os.W_OK) for path in ("/inputs/0", "/scratch", "/dev/shm", "/scratch/output")]
print(json.dumps({"disk_bytes": 0, "entries": 0, "config": {"seen": seen}, "kept": 0, "ends": [1]}))
"""
    monkeypatch.setattr(confinement, "_START", probe)
    assert desk.flatten(layer()).config["seen"] == [
        65_534,
        None,
        ["lo"],
        2048,
        False,
        False,
        False,
        False,
        True,
    ]


def answering(**changes):
    answer = {"disk_bytes": 0, "entries": 0, "config": None, "kept": 0, "ends": [1]} | changes
    return f"print({json.dumps(answer)!r})"


@pytest.mark.parametrize(
    ("program", "error", "reason"),
    [
        (answering(disk_bytes=-1), HostError, "malformed"),
        (answering(kept=1, ends=[]), HostError, "malformed"),
        ("print('[' * 100000)", HostError, "malformed"),
        ("raise SystemExit('broken')", HostError, "exit code 1: broken"),
        ("import time; time.sleep(60)", InvalidRequest, "took longer than the limit"),
    ],
)
@jailed
def test_a_tool_that_misbehaves_is_not_believed(desk, monkeypatch, program, error, reason):
    monkeypatch.setattr(confinement, "_START", program)
    if "sleep" in program:
        monkeypatch.setattr(confinement, "TIMEOUT_S", 0.2)
    with pytest.raises(error, match=reason):
        desk.flatten()
    assert not desk.target.exists()


def saved(*tags, architecture="amd64", second=None):
    """As Docker before 25 saves an image whose first and last layers are the same."""
    tars = [layer("a", "b"), layer(".wh.a", ".wh.c", "d"), layer("a", "b")]
    _, (config, *_) = image(tars, {"architecture": architecture})
    paths = [f"{number}/layer.tar" for number in range(3)]
    listed = [{"Config": f"{tag}.json", "RepoTags": [tag], "Layers": paths} for tag in tags]
    files = [(paths[0], tars[0]), (paths[1], second or tars[1]), f"{paths[2]} -> ../{paths[0]}"]
    return layer(*files, (f"{tags[0]}.json", config), ("manifest.json", json.dumps(listed)))


@jailed
def test_an_oci_archive_gives_its_root_and_configuration(desk):
    archive = oci_archive(
        [gzip.compress(layer("a", "b")), layer(".wh.a")], AMD64 | {"config": {"Cmd": ["é"]}}
    )
    assert desk.load(zstd(archive)).config["config"] == {"Cmd": ["é"]}
    assert desk.listing() == ["b"]


@jailed
def test_the_platform_is_picked_from_a_nested_index(desk):
    listed, blobs = [], []
    for name, platform in {
        "attestation": {"os": "unknown", "architecture": "unknown"},
        "v3": {"os": "linux", "architecture": "amd64", "variant": "v3"},
        "arm": {"os": "linux", "architecture": "arm64"},
        "baseline": {"os": "linux", "architecture": "amd64"},
    }.items():
        manifest, parts = image([layer(name)], platform)
        listed.append(described(MANIFEST, manifest, platform=platform))
        blobs += [manifest, *parts]
    archive = oci_layout(index(described(INDEX, index(*listed))), [index(*listed), *blobs])
    for architecture, name in (("amd64", "baseline"), ("arm64", "arm")):
        desk.load(archive, architecture)
        assert desk.listing() == [name]


@jailed
def test_a_saved_image_may_symlink_its_layers(desk):
    assert desk.load(saved("app:1")).config["os"] == "linux"
    assert desk.listing() == ["a", "b", "d"]


@jailed
def test_any_other_tar_is_a_root_filesystem(desk):
    assert desk.load(gzip.compress(layer(("manifest.json", "[1]"), ".wh.a", "dev/", "dev/a"))).config is None
    assert desk.listing() == [".wh.a", "dev/", ("manifest.json", "[1]")]


def two_images():
    named = {name: image([layer(name)], AMD64)[0] for name in ("one", "two")}
    key = "org.opencontainers.image.ref.name"
    return oci_layout(
        index(*(described(MANIFEST, named[name], annotations={key: name}) for name in named)), []
    )


BAD_ARCHIVES = [
    (r"several images \('one', 'two'\)", two_images()),
    (r"several images \('a:1', 'b:1'\)", saved("a:1", "b:1")),
    ("no image for linux/amd64, only for 'windows/amd64'", oci_archive([], AMD64 | {"os": "windows"})),
    ("only for 'linux/arm64'", saved("a:1", architecture="arm64")),
    ("layer 1: .* digest", oci_archive([layer(("a", "good"))], AMD64).replace(b"good", b"evil")),
    ("layer 2: .* digest", saved("a:1", second=layer("other"))),
    ("match its digest", oci_archive([], AMD64 | {"author": "good"}).replace(b"good", b"evil")),
    ("not valid JSON", oci_archive([], AMD64 | {"author": "\ud800"})),
    ("lacks 'blobs/", oci_layout(index(described(MANIFEST, b"{}")), [])),
    ("not a SHA-256", oci_layout(index({"digest": "sha256:../../index.json"}), [])),
]


@pytest.mark.parametrize(("reason", "archive"), BAD_ARCHIVES, ids=[reason for reason, _ in BAD_ARCHIVES])
@jailed
def test_a_bad_archive_is_refused_with_its_cause(desk, reason, archive):
    with pytest.raises(InvalidRequest, match=reason):
        desk.load(archive)


CONTEXT = layer(
    ("a.txt", "a"),
    ("b.txt", "b"),
    "current -> /src",
    "alias -> ../a.txt",
    "broken -> gone",
    ("src/x", "x"),
    "src/y => src/x",
    "src/sub/up -> ../x",
)
SRC = ["sub/", "sub/up -> ../x", ("x", "x"), "y => x"]


@pytest.mark.parametrize(
    ("patterns", "expected", "is_single_file"),
    [
        (["./a.txt"], [("a.txt", "a")], True),
        (["*.txt"], [("a.txt", "a"), ("b.txt", "b")], False),
        (["s?c/[x]", "*.none"], [("x", "x")], True),
        (["current/"], SRC, False),
        (["src/x", "src/y"], [("x", "x"), "y => x"], False),
        (["alias", "a.txt"], [("a.txt", "a"), ("alias", "a")], False),
    ],
)
@jailed
def test_selection_follows_docker(desk, patterns, expected, is_single_file):
    assert desk.select(CONTEXT, *patterns).is_single_file == is_single_file
    assert desk.listing() == expected


@pytest.mark.parametrize(
    ("patterns", "reason"),
    [
        (["*.txt", "gone"], "no file or directory 'gone'"),
        (["broken"], "no file or directory 'broken'"),
        (["../a.txt"], "climbs out"),
    ],
)
@jailed
def test_a_selection_that_finds_nothing_is_refused(desk, patterns, reason):
    with pytest.raises(InvalidRequest, match=reason):
        desk.select(CONTEXT, *patterns)


@jailed
def test_a_wildcard_may_match_nothing(desk):
    assert desk.select(CONTEXT, "*.none").is_empty
    assert not desk.select(layer("empty/"), "empty").is_empty


@jailed
def test_a_context_has_no_special_names(desk):
    desk.select(gzip.compress(layer("./", ".wh.a", "dev/a", "sys")), ".")
    with tarfile.open(desk.target) as tar:
        assert tar.getnames() == [".wh.a", "dev", "dev/a", "sys"]


@jailed
def test_only_tars_are_unpacked(desk):
    source = layer(("a.bin", zstd(layer("./", ("d/a", "1")))), ("b.gz", gzip.compress(b"text" * MIB)))
    assert not desk.select(source, "a.bin", unpack=True).is_single_file
    assert desk.listing() == ["d/", ("d/a", "1")]
    assert desk.select(source, "b.gz", unpack=True).is_single_file
    assert desk.select(source, "a.bin").is_single_file


@jailed
def test_a_selections_digest_covers_all_but_times(desk):
    first, *others = (
        desk.select(layer(one), ".").digest
        for one in (
            member("a", "1"),
            member("a", "1", mtime=5),
            member("b", "1"),
            member("a", "2"),
            member("a", "1", mode=0o755),
            member("a", "1", uid=1),
            "a -> b",
            "a -> c",
        )
    )
    assert first == others[0]
    assert len(set(others)) == len(others)


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("*", ".hidden", None),
        ("a*b*c", "abxbc", "abcx"),
        ("?", "é", "ab"),
        ("[a-cx]", "x", "d"),
        ("[^a-c]", "d", "b"),
        ("[!a]", "!", "b"),
        (r"[\]\-]\*", "]*", "]a"),
        ("[z-ab]", "b", "m"),
        ("*a" * 40 + "b", "a" * 40 + "b", "a" * 255),
    ],
)
def test_wildcards_are_gos(pattern, matched, unmatched):
    assert Wildcard(pattern.encode()).matches(matched.encode())
    assert not unmatched or not Wildcard(pattern.encode()).matches(unmatched.encode())


@pytest.mark.parametrize("pattern", [b"[", b"[]", b"[^]", b"[a-]", b"[-a]", b"*\\"])
def test_malformed_wildcards_are_refused(pattern):
    with pytest.raises(BadArchive, match="not a valid pattern"):
        Wildcard(pattern)
