"""Space's image, built from this checkout and unpacked into a containerd root that nodes start from."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from space.host import mirrors
from space.images.debian import Debian
from space.linux import files
from space.linux.commands import run
from space.model.digests import hex_of
from space.settings import load_settings
from tests.harness.kubernetes import tools
from tests.harness.waiting import eventually

ROOT = Path(__file__).parents[3]
REPOSITORY, TAG = "localhost/space", "test"
IMAGE = f"{REPOSITORY}:{TAG}"
PAUSE = "localhost/pause:test"

_REPLACED = f"{REPOSITORY}:replaced"
_SUITE = "bookworm"
_SOURCES = ("deploy/Containerfile", "deploy/build-image", "requirements/runtime.txt", "src/space")
_BLOBS = "io.containerd.content.v1.content/blobs/sha256"
_STORAGE = (
    "--root",
    tools.CACHE_DIR / "buildah",
    "--runroot",
    "/run/space-buildah",
    "--storage-driver=overlay",
)
_WITHIN_S = 3600


def containerd_root():
    """To be copied with `clone`."""
    found = (path for source in _SOURCES for path in [ROOT / source, *sorted((ROOT / source).rglob("*"))])
    sources = [path for path in found if path.is_file() and "__pycache__" not in path.parts]
    inputs = {str(path.relative_to(ROOT)): files.digest_file(path) for path in [*sources, Path(__file__)]}
    return tools.cache().get("containerd", inputs, "Building the image", _build)


def clone(root, target):
    """Layers never change, so links will do; only the databases are written in place."""
    same_disk = root.stat().st_dev == target.parent.stat().st_dev
    run(["cp", "--archive", *(["--link"] if same_disk else []), root, target], timeout_s=_WITHIN_S)
    for database in root.glob("*/*.db"):
        (copy := target / database.relative_to(root)).unlink()
        shutil.copy(database, copy)


def _build(target):
    base = _base_image()
    options = ["--build-arg", f"BASE={base}", "--pull-never", "--isolation=chroot", *_STORAGE]
    env = {"BUILDER": "buildah", "SPACE_RUNTIMES": "gvisor"}
    subprocess.run([ROOT / "deploy/build-image", IMAGE, *options], env=os.environ | env, check=True)
    _buildah("rmi", "--prune")
    # Starting from the last build, only the layers that differ are unpacked.
    if earlier := tools.cache().entries("containerd"):
        clone(earlier[0], target)
    with _containerd(target) as ctr:
        if earlier:  # Or a collection could take the layers that the new image is about to reuse.
            run([*ctr, "images", "tag", IMAGE, _REPLACED])
        for name in (PAUSE, IMAGE):
            _load(name, target, ctr)
        run([*ctr, "images", "remove", "--sync", _REPLACED])  # Collects the layers that were replaced.


def _base_image():
    """In place of the registry's Debian, and set up for this host's mirrors."""
    rootfs = tools.cache().get("debian", _SUITE, f"Building Debian {_SUITE}", _bootstrap)
    name = f"localhost/debian:{rootfs.name}"
    if not {name, PAUSE} <= set(_buildah("images", "--format={{.Name}}:{{.Tag}}").split()):
        container = _buildah("from", "scratch")
        try:
            _buildah("add", container, rootfs, "/")
            _buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
            _buildah("config", "--cmd=sleep infinity", container)
            _buildah("commit", container, name)
        finally:
            _buildah("rm", container)
        _buildah("tag", name, PAUSE)
    return name


def _bootstrap(target):
    index = mirrors.pip_indexes()[0]
    pip_config = shlex.quote(f"[global]\nindex-url = {index}" if index else "")
    authorities = "/usr/local/share/ca-certificates"
    hooks = [f'echo {pip_config} >"$1/etc/pip.conf"']
    if Path(authorities).is_dir():
        hooks += [f'mkdir -p "$1{authorities}" && cp -rL {authorities}/. "$1{authorities}"']
    options = ["--variant=apt", "--format=tar", "--dpkgopt=force-unsafe-io"]
    options += [f"--dpkgopt=path-exclude=/usr/share/{what}/*" for what in ("man", "info", "locale", "doc")]
    mirror = load_settings().debian_mirror
    Debian(tools.cache(), mirror and mirror.get_secret_value(), _SUITE).bootstrap(
        target, [*options, *(f"--customize-hook={hook}" for hook in hooks)]
    )


def _buildah(*arguments):
    return run(["buildah", *_STORAGE, *arguments], timeout_s=_WITHIN_S).decode().strip()


@contextmanager
def _containerd(root):
    """The start of a `ctr` command."""
    with tempfile.TemporaryDirectory() as scratch:
        socket, config = Path(scratch, "socket"), Path(scratch, "config.toml")
        config.write_text(
            'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]'
        )
        argv = ["unshare", "--mount", "--net", "containerd", "--log-level=fatal", f"--config={config}"]
        argv += [f"--root={root}", f"--state={scratch}/state", f"--address={socket}"]
        with subprocess.Popen(argv) as daemon:
            try:
                eventually(lambda: daemon.poll() is not None or socket.exists(), "containerd")
                yield ["ctr", f"--address={socket}", "--namespace=k8s.io"]
            finally:
                daemon.terminate()


def _load(name, root, ctr):
    with tempfile.TemporaryDirectory(prefix=".layout", dir=root.parent) as scratch:
        layout, archive = Path(scratch, "layout"), Path(scratch, "image.tar")
        (blobs := layout / "blobs/sha256").parent.mkdir(parents=True)
        # To a plain directory, since buildah compresses every layer of an OCI layout whatever it is told.
        _buildah("push", "--quiet", "--disable-compression", "--format=oci", name, f"dir:{blobs}")
        (blobs / "version").unlink()
        digest = files.digest_file(blobs / "manifest.json")
        manifest = {
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "digest": digest,
            "size": (blobs / "manifest.json").rename(blobs / hex_of(digest)).stat().st_size,
            "annotations": {"io.containerd.image.name": name},
        }
        (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
        (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        for known in (root / _BLOBS).glob("*"):
            (blobs / known.name).unlink(missing_ok=True)
        run(["tar", "--create", "--file", archive, "index.json", "oci-layout", "blobs"], cwd=layout)
        run([*ctr, "images", "import", archive], timeout_s=_WITHIN_S)
