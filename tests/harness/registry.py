"""A real registry on loopback, Debian's docker-registry, and small images to put in it."""

import gzip
import hashlib
import io
import json
import platform
import shutil
import socket
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.harness.waiting import eventually

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"

_CACHE = Path("/var/cache/space-tests")


def member(name, content=b"", **fields):
    """`dir/`, `symlink -> target`, `link => target` or a file. `fields` are those of a TarInfo."""
    info = tarfile.TarInfo(name)
    content = content.encode() if isinstance(content, str) else content
    if " -> " in name:
        info.type, info.mode, (info.name, info.linkname) = tarfile.SYMTYPE, 0o777, name.split(" -> ")
    elif " => " in name:
        info.type, (info.name, info.linkname) = tarfile.LNKTYPE, name.split(" => ")
    elif name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def layer(*members):
    """A plain tar. Each member is a name as `member` takes it, a (name, content) pair, or a `member`."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for given in members:
            given = (given,) if isinstance(given, str) else given
            info, content = member(*given) if isinstance(given[0], str) else given
            tar.addfile(info, io.BytesIO(content))
    return output.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def described(media_type, data, **more):
    return {"mediaType": media_type, "digest": digest(data), "size": len(data), **more}


def index(*descriptors):
    return json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": descriptors}).encode()


def image(layers, config):
    """The manifest, and the blobs that it names. `config` gains a platform and diff ids if it lacks them."""
    is_gzip = [data.startswith(b"\x1f\x8b") for data in layers]
    diff_ids = [
        digest(gzip.decompress(data) if zipped else data)
        for data, zipped in zip(layers, is_gzip, strict=True)
    ]
    whole = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": {"type": "layers", "diff_ids": diff_ids}}
    document = json.dumps(whole | config).encode()
    listed = [described(LAYER + "+gzip" * zipped, data) for data, zipped in zip(layers, is_gzip, strict=True)]
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": described(CONFIG, document)}
    return json.dumps(manifest | {"layers": listed}).encode(), [document, *layers]


def oci_layout(top, blobs):
    files = {f"blobs/{digest(blob).replace(':', '/')}": blob for blob in blobs}
    return layer(("oci-layout", '{"imageLayoutVersion": "1.0.0"}'), ("index.json", top), *files.items())


def oci_archive(layers, config):
    manifest, blobs = image(layers, config)
    return oci_layout(index(described(MANIFEST, manifest)), [manifest, *blobs])


class LocalRegistry:
    def __init__(self, host, http):
        self.host = host
        self._http = http

    def push(self, name, layers, config):
        """`name` is REPOSITORY[:TAG]. Returns the manifest's digest."""
        repository, _, tag = name.partition(":")
        manifest, blobs = image(layers, config)
        for blob in blobs:
            upload = self._http.post(f"/v2/{repository}/blobs/uploads/").raise_for_status()
            url = httpx.URL(upload.headers["Location"]).copy_add_param("digest", digest(blob))
            self._http.put(url, content=blob).raise_for_status()
        path = f"/v2/{repository}/manifests/{tag or 'latest'}"
        self._http.put(path, content=manifest, headers={"Content-Type": MANIFEST}).raise_for_status()
        return digest(manifest)


def _program(package, path):
    """Unpacked and not installed, since installing would start a service."""
    if program := shutil.which(Path(path).name):
        return program
    if not (cached := _CACHE / Path(path).name).exists():
        if not shutil.which("apt-get"):
            pytest.skip(f"needs {cached.name} on PATH, or apt-get to fetch it")
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            download = ["apt-get", "download", "--quiet", package]
            if subprocess.run(download, cwd=scratch).returncode:
                subprocess.run(["apt-get", "update", "--quiet"], check=True)
                subprocess.run(download, cwd=scratch, check=True)
            subprocess.run(["dpkg", "-x", *Path(scratch).glob("*.deb"), scratch], check=True)
            Path(scratch, path).replace(cached)
    return cached


def _bcrypt(password):
    """The only hash that the registry reads. Python is losing `crypt`; Perl is on every Debian."""
    script = "print crypt(<STDIN>, '$2b$04$' . '.' x 22)"
    return subprocess.run(["perl", "-e", script], input=password, capture_output=True, text=True).stdout


@contextmanager
def registry(directory, login=None):
    """In plain HTTP. With `login`, a (user, password) pair, it asks for Basic authentication."""
    program = _program("docker-registry", "usr/bin/docker-registry")
    directory.mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(directory / "storage")}},
        "http": {"addr": host},
    }
    if login:
        (directory / "htpasswd").write_text(f"{login[0]}:{_bcrypt(login[1])}\n")
        config["auth"] = {"htpasswd": {"realm": "tests", "path": str(directory / "htpasswd")}}
    (directory / "config.yml").write_text(json.dumps(config))

    def is_ready():
        assert process.poll() is None, (directory / "log").read_text()
        try:
            return http.get("/v2/").raise_for_status()
        except httpx.TransportError:
            return False

    with (
        httpx.Client(base_url=f"http://{host}", auth=login, trust_env=False, timeout=60) as http,
        (directory / "log").open("wb") as log,
        subprocess.Popen(
            [program, "serve", directory / "config.yml"], env={}, stdout=log, stderr=log
        ) as process,
    ):
        try:
            eventually(is_ready, "the registry")
            yield LocalRegistry(host, http)
        finally:
            process.kill()
