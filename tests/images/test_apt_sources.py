"""What a guest's apt is given, for each way in which a host's can be set up. The real apt reads both."""

import gzip
import hashlib
import http.server
import subprocess
import tarfile
import threading
from urllib.parse import urlsplit

import pytest

from space.host import mirrors, packages
from space.host.terminal import Terminal
from space.images import apt_sources
from space.images.cache import ArtifactCache
from space.images.debian import SUITE, Debian, debian_architecture
from space.linux.commands import find, run
from space.model.errors import HostError

MIRROR, OTHER = "http://one.test/debian/", "http://two.test/debian/"
LOGIN = "user:pass%40word@"
UNSIGNED = "--aptopt=APT::Get::AllowUnauthenticated true"


@pytest.fixture(scope="module")
def archives(requires_root, tmp_path_factory):
    """Each has the one package `tiny`."""
    packages.install(
        [] if find("mmdebstrap") else ["mmdebstrap", "debian-archive-keyring"], Terminal(assume_yes=True)
    )
    root = tmp_path_factory.mktemp("archives")
    control = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    (root / "tiny/DEBIAN").mkdir(parents=True)
    (root / "tiny/DEBIAN/control").write_text(control)
    (root / "tiny/unpacked").touch()
    run(["dpkg-deb", "--build", "tiny"], cwd=root)
    package = (root / "tiny.deb").read_bytes()
    index = (
        f"{control}Filename: tiny.deb\nSize: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
    )
    name = f"main/binary-{debian_architecture()}/Packages"
    for archive, label, suite in (
        ("debian", "Debian", SUITE),
        ("security", "Debian-Security", f"{SUITE}-security"),
        ("ubuntu", "Ubuntu", SUITE),
    ):
        (path := root / archive / "dists" / suite / name).parent.mkdir(parents=True)
        path.write_text(index)
        (root / archive / "tiny.deb").write_bytes(package)
        (root / archive / "dists" / suite / "Release").write_text(
            f"Label: {label}\nSuite: {suite}\nDate: Sat, 01 Jan 2022 00:00:00 UTC\nComponents: main\n"
            f"Architectures: {debian_architecture()}\n"
            f"SHA256:\n {hashlib.sha256(index.encode()).hexdigest()} {len(index)} {name}\n"
        )
    return root


@pytest.fixture(scope="module")
def proxy(archives):
    """It answers for every host itself, so apt sends nothing beyond loopback."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            if (
                url.hostname == "private.test"
                and self.headers["Authorization"] != "Basic dXNlcjpwYXNzQHdvcmQ="
            ):
                return self.send_error(401)
            return self.send_error(404) if url.hostname == "down.test" else super().do_GET()

        def translate_path(self, path):
            return f"{archives}{urlsplit(path).path}"

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def debian(archives, proxy, tmp_path, monkeypatch):
    """Gives Debian as seen from a host with these addresses in its sources. ARCHIVES is their directory."""
    for directory in ("etc/apt/sources.list.d", "var/lib/apt/lists", "var/cache/apt"):
        (tmp_path / directory).mkdir(parents=True)
    (config := tmp_path / "apt.conf").write_text(
        f'Dir "{tmp_path}"; APT::Sandbox::User "root"; Acquire::AllowInsecureRepositories "true";\n'
        f'Acquire::Retries "0"; Acquire::http::Proxy "{proxy}"; Acquire::https::Proxy "{proxy}";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(config))

    def with_sources(*uris, listed="", security=None, setting=None):
        def filled(text):
            return text.replace("ARCHIVES", str(archives))

        (archives / "list").write_text(filled(listed))
        (archives / "list.gz").write_bytes(gzip.compress(filled(listed).encode()))
        suites = [(uri, SUITE) for uri in uris] + ([(security, f"{SUITE}-security")] if security else [])
        (tmp_path / "etc/apt/sources.list.d/host.sources").write_text(
            "\n".join(
                f"Types: deb\nURIs: {filled(uri)}\nSuites: {to}\nComponents: main\n" for uri, to in suites
            )
        )
        return Debian(ArtifactCache(tmp_path / "cache", Terminal().step), setting and filled(setting))

    return with_sources


@pytest.fixture(scope="module")
def defaults(archives):
    found = apt_sources.defaults(SUITE)
    assert found[SUITE][0].is_for_guests
    return found


def urls(sources):
    return {suite: [mirror.url for mirror in found] for suite, found in sources.items()}


@pytest.mark.parametrize(
    ("uris", "listed"),
    [
        ([MIRROR], ""),
        ([f"http://{LOGIN}one.test/debian/"], ""),
        (["mirror+file://ARCHIVES/list"], f"{MIRROR}\n"),
        (["mirror+file:ARCHIVES/list"], f"# Ours\r\n\r\n{MIRROR}\r\n"),
        (["mirror+copy:ARCHIVES/list.gz"], MIRROR),
        (["mirror+file:ARCHIVES/list"], f"file:ARCHIVES/debian\tpriority:1\n{MIRROR}\n"),
        (["mirror://lists.test/list"], MIRROR),
        (["mirror+http://lists.test/list.gz"], MIRROR),
        (["file:ARCHIVES/debian", MIRROR], ""),
        (["http://localhost:3142/debian", "http://127.0.0.1/debian", MIRROR], ""),
        (["http://one.test/ubuntu", MIRROR], ""),
    ],
)
def test_a_guest_gets_the_network_address_behind_the_hosts_source(debian, uris, listed):
    assert urls(debian(*uris, listed=listed).guest_sources()) == {SUITE: [MIRROR]}


def test_a_list_may_need_a_login_and_one_from_the_network_names_no_file(debian):
    debian(listed=f"file:ARCHIVES/debian\n{MIRROR}\n")
    assert apt_sources.resolved(f"mirror+http://{LOGIN}private.test/list") == [apt_sources.Mirror(MIRROR)]
    with pytest.raises(HostError, match="401"):
        apt_sources.resolved("mirror+http://private.test/list")


def test_a_host_with_no_debian_source_gets_debians_own(debian, defaults):
    assert debian("http://one.test/ubuntu").guest_sources() == defaults


def test_a_mirror_on_disk_serves_the_build_and_guests_get_debians_own(debian, defaults, tmp_path):
    on_disk = debian("file:ARCHIVES/debian", security="http://one.test/security/")
    on_disk.bootstrap(tmp_path / "tree", ["--variant=extract", "--include=tiny", UNSIGNED])
    assert (tmp_path / "tree/unpacked").exists()
    assert urls(on_disk.guest_sources()) == {
        SUITE: urls(defaults)[SUITE],
        f"{SUITE}-security": ["http://one.test/security/"],
    }


def test_the_setting_may_name_a_list_but_not_an_empty_one(debian, tmp_path):
    assert urls(debian(listed=OTHER, setting="mirror+file:ARCHIVES/list").guest_sources()) == {SUITE: [OTHER]}
    with pytest.raises(HostError, match="names no mirror"):
        debian(listed="# None\n", setting="mirror+file:ARCHIVES/list").bootstrap(tmp_path / "tree", [])


def test_a_guests_apt_falls_back_as_the_hosts_does_and_has_no_password(debian, tmp_path):
    listed = f"http://down.test/debian/\tpriority:1\nhttp://{LOGIN}two.test/debian/\tpriority:2\n"
    host = debian("mirror+file:ARCHIVES/list", listed=listed, security="http://one.test/security/")
    host.bootstrap(rootfs := tmp_path / "rootfs.tar", ["--variant=custom", "--format=tar"])

    assert set(mirrors.discover(rootfs).others) == {
        "http://down.test/debian/",
        OTHER,
        "http://one.test/security/",
    }
    assert b"pass%40word" not in rootfs.read_bytes()
    with tarfile.open(rootfs) as archive:
        wanted = [member for member in archive if member.name.startswith("./etc/apt")]
        archive.extractall(tmp_path / "guest", wanted)
    script = (
        'mount --bind "$0" /etc/apt && apt() { apt-get -oDir::Etc=/etc/apt "$@"; } && '
        "apt update && apt download --allow-unauthenticated tiny"
    )
    subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, tmp_path / "guest/etc/apt"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "tiny_1_all.deb").exists()
