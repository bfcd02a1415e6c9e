"""Downloads of Firecracker and gVisor, from a server on loopback."""

import datetime
import functools
import hashlib
import http.server
import io
import json
import tarfile
import threading

import pytest

from space.images.catalog import Environments, read_catalog
from space.linux.hardware import architecture
from space.model.digests import hex_of
from space.model.errors import HostError
from space.settings import Settings
from space.worker.runtimes.firecracker import release as firecracker
from space.worker.runtimes.gvisor import release as gvisor
from tests.harness.cache import CACHE_DIR


@pytest.fixture
def mirror(tmp_path):
    """Its directory and its URL."""
    (served := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield served, f"http://user:hunter2@127.0.0.1:{server.server_port}"
        server.shutdown()


def write_archive(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path.read_bytes()


def test_firecracker_must_match_its_pinned_sum(own_server, mirror, tmp_path, monkeypatch):
    served, url = mirror
    own_server.configure(firecracker_url=url, firecracker_dir="", cache_dir=tmp_path / "cache")
    with pytest.raises(HostError, match="status 404") as failed:
        firecracker.programs(own_server.image_builder())
    assert "hunter2" not in failed.value.message

    suffix = f"v1.16.1-{architecture()}"
    names = (f"firecracker-{suffix}", f"firecracker-{suffix}.debug", f"jailer-{suffix}", "../../escaped")
    archive = write_archive(
        served / f"v1.16.1/firecracker-{suffix}.tgz",
        {f"release-{suffix}/{name}": name.encode() for name in names},
    )
    with pytest.raises(HostError, match="does not match its sha256 sum"):
        firecracker.programs(own_server.image_builder())

    monkeypatch.setitem(firecracker.SHA256, architecture(), hashlib.sha256(archive).hexdigest())
    unpacked = {
        path.name: path.read_text() for path in firecracker.programs(own_server.image_builder()).iterdir()
    }
    assert unpacked == {"firecracker": f"firecracker-{suffix}", "jailer": f"jailer-{suffix}"}


def test_gvisor_must_match_its_pinned_sum_whatever_is_published(own_server, mirror, tmp_path, monkeypatch):
    served, url = mirror
    assert Settings.model_fields["gvisor_url"].default.get_secret_value().endswith(f"/{gvisor.VERSION}")
    for release in (gvisor.VERSION, "later"):
        (served / release).mkdir()
        path = served / release / architecture() / "gvisor.tar.bz2"
        published = hashlib.sha512(write_archive(path, {"runsc": release.encode()})).hexdigest()
        path.with_suffix(".bz2.sha512").write_text(published)

    def fetch(release, pin=""):
        own_server.configure(gvisor_url=f"{url}/{release}", gvisor_sha512=pin)
        image_builder = own_server.image_builder()
        assert (gvisor.sources(image_builder)[0]() / "runsc").read_text() == release
        return image_builder.notes

    own_server.configure(gvisor_dir="", cache_dir=tmp_path / "cache")
    with pytest.raises(HostError, match="does not match its sha512 sum"):
        fetch(gvisor.VERSION)
    true_sum = (served / gvisor.VERSION / architecture() / "gvisor.tar.bz2.sha512").read_text()
    monkeypatch.setitem(gvisor.SHA512, architecture(), true_sum)
    assert fetch(gvisor.VERSION) == []

    assert "gvisor_sha512 pins one" in fetch("later")[0]
    with pytest.raises(HostError, match="does not match its sha512 sum"):
        fetch("later", pin=true_sum)
    assert fetch("later", pin=published.upper()) == []


def test_a_failed_download_is_a_note_and_the_next_choice(own_server, mirror):
    _, url = mirror
    own_server.configure(runtimes="firecracker,gvisor", firecracker_url=url, gvisor_url=url)
    own_server.configure(firecracker_dir="", gvisor_dir="")
    said = own_server.cli("setup").stderr
    assert "Note: firecracker as hardware-vm is not available" in said
    assert "Note: using Debian's gVisor, not the official release: cannot download" in said
    assert "hunter2" not in said
    found = json.loads(own_server.cli("doctor", "--json", check=False).stdout)
    assert any("lacks later security fixes" in finding["text"] for finding in found)


@pytest.fixture
def cache_without_downloads(tmp_path):
    """It shares the host's builds. A cache keeps few downloads, and these must not displace real ones."""
    (entries := tmp_path / "cache/v1").mkdir(parents=True)
    for entry in (CACHE_DIR / "v1").glob("*"):
        if not entry.name.startswith("download-"):
            (entries / entry.name).symlink_to(entry)
    return entries.parent


@pytest.mark.parametrize("works", [True, False])
def test_gvisors_own_release_is_preferred_if_it_runs(
    own_server, gvisor_copy, cache_without_downloads, mirror, works
):
    served, url = mirror
    programs = [path for path in gvisor_copy.rglob("*") if path.is_file()]
    members = {str(path.relative_to(gvisor_copy)): path.read_bytes() for path in programs}
    members |= {"gvisor-bin/marker": b""} | ({} if works else {"runsc": b"not a program"})
    archive = write_archive(served / f"{architecture()}/gvisor.tar.bz2", members)
    (served / f"{architecture()}/gvisor.tar.bz2.sha512").write_text(
        f"{hashlib.sha512(archive).hexdigest()}  x\n"
    )
    own_server.configure(gvisor_url=url, gvisor_dir="", cache_dir=cache_without_downloads)
    assert ("using Debian's gVisor" in own_server.cli("setup").stderr) != works
    installation = own_server.installation
    [digest] = read_catalog(installation).environments
    chosen = installation.artifacts_dir / hex_of(
        Environments(installation.environments_dir).get(digest).runtime.binaries
    )
    assert (chosen / "runsc").exists()
    assert (chosen / "gvisor-bin/marker").exists() == works

    if works:
        own_server.up()
        (served / f"{architecture()}/gvisor.tar.bz2.sha512").unlink()
        own_server.installation.catalog_file.unlink()
        assert "using an earlier download of gVisor" in own_server.cli("setup").stderr


@pytest.mark.parametrize(
    ("version", "is_old"),
    [
        ("0.0~20240729.0", True),
        ("release-20260817.0", False),
        ("VERSION_MISSING", False),
        ("g20999999", False),
    ],
)
def test_which_releases_are_old(version, is_old):
    assert bool(gvisor.advice_on(version, datetime.date(2026, 9, 1))) == is_old
