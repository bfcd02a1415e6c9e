"""A registry on loopback, and the images that the benchmark puts in it."""

import gzip
import hashlib
import io
import itertools
import json
import random
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from space.images.debian import debian_architecture
from space.images.programs import copy_programs
from space.model.digests import digest_of_bytes

COMMAND = ["/usr/bin/cat", "/task/name"]
"""It prints the image's name."""

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
_TASK_FILES = 100


@dataclass(frozen=True)
class Layer:
    descriptor: dict[str, object]
    diff_id: str


class LoopbackRegistry(ThreadingHTTPServer):
    """It serves only what a pull needs, in plain HTTP."""

    request_queue_size = 128

    def __init__(self, directory: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.files: dict[str, Path] = {}
        """By digest or tag."""
        self._directory = directory

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._directory.mkdir()
        threading.Thread(target=self.serve_forever).start()
        try:
            yield
        finally:
            self.shutdown()

    def add_bases(self, root: Path, size_bytes: int, count: int) -> list[Layer]:
        """Makes layers of `cat` and of other files from `root`, which differ in their first file."""
        plain = _tar_of_files(root, size_bytes)
        packed, bases = gzip.compress(plain, compresslevel=1), []
        for number in range(count):
            # Both tars and gzip streams can be joined, so the rest is compressed only once.
            first = tarfile.TarInfo(f"base-{number}").tobuf()
            digest = hashlib.sha256(first)
            digest.update(plain)
            descriptor = self._add(_LAYER, gzip.compress(first) + packed)
            bases.append(Layer(descriptor, f"sha256:{digest.hexdigest()}"))
        return bases

    def add_image(self, tag: str, base: Layer, size_bytes: int) -> str:
        """Adds a layer of random files to `base`, and returns the image's name."""
        name, chance = f"{self.host}/task:{tag}", random.Random(tag)
        contents = {f"task/{n}": chance.randbytes(size_bytes // _TASK_FILES) for n in range(_TASK_FILES)}
        with tarfile.open(fileobj=(output := io.BytesIO()), mode="w") as tar:
            for path, content in (contents | {"task/name": name.encode()}).items():
                (info := tarfile.TarInfo(path)).size = len(content)
                tar.addfile(info, io.BytesIO(content))
        plain = output.getvalue()
        config = {
            "os": "linux",
            "architecture": debian_architecture(),
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": [base.diff_id, digest_of_bytes(plain)]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": self._add(_CONFIG, json.dumps(config).encode()),
            "layers": [base.descriptor, self._add(_LAYER, gzip.compress(plain, compresslevel=0))],
        }
        self.files[tag] = self.files[str(self._add(_MANIFEST, json.dumps(manifest).encode())["digest"])]
        return name

    def _add(self, media_type: str, data: bytes) -> dict[str, object]:
        digest = digest_of_bytes(data)
        self.files[digest] = self._directory / digest
        self.files[digest].write_bytes(data)
        return {"mediaType": media_type, "digest": digest, "size": len(data)}


class _Handler(BaseHTTPRequestHandler):
    server: LoopbackRegistry

    def handle(self) -> None:
        with suppress(OSError):  # A client tries TLS first, and hangs up.
            super().handle()

    def do_GET(self) -> None:
        path = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(200 if path or self.path == "/v2/" else 404)
        self.send_header(
            "Content-Type", _MANIFEST if "/manifests/" in self.path else "application/octet-stream"
        )
        self.send_header("Content-Length", str(path.stat().st_size if path else 0))
        self.end_headers()
        if path:
            with path.open("rb") as file:
                self.connection.sendfile(file)

    def log_message(self, *_: object) -> None:
        pass


def _tar_of_files(root: Path, size_bytes: int) -> bytes:
    """The files go round again if `root` is smaller than that."""
    paths = sorted(path for path in root.rglob("*") if not path.is_symlink() and path.is_file())
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", dereference=True) as tar:
        with tempfile.TemporaryDirectory() as programs:
            copy_programs(root, COMMAND[:1], Path(programs))
            for top in sorted(Path(programs).iterdir()):
                tar.add(top, top.name)
        for lap, path in ((lap, path) for lap in itertools.count() for path in paths):
            if output.tell() + path.stat().st_size <= size_bytes:
                tar.add(path, f"opt/{lap}/{path.relative_to(root)}")
            if output.tell() >= 0.99 * size_bytes:
                break
    return output.getvalue()
