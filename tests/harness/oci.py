"""Layers, manifests and archives of small images."""

import gzip
import hashlib
import io
import json
import platform
import tarfile

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"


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
