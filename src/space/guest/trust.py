"""Makes the template use the gateway's resolver and trust its certificates."""

from contextlib import suppress
from pathlib import Path

from space.guest import java, profile
from space.guest.hostname import HOSTS_MARK
from space.guest.protocol import HOST_ADDRESS

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
OTHER_BUNDLES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem")
# So that it survives when a distribution's tools make the bundle anew.
ANCHORS = ("/usr/local/share/ca-certificates/space.crt", "/etc/pki/ca-trust/source/anchors/space.crt")

VARIABLES = dict.fromkeys(
    (
        "SSL_CERT_FILE",
        "CURL_CA_BUNDLE",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "AWS_CA_BUNDLE",
        "DENO_CERT",
        "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    ),
    BUNDLE,
) | {"NODE_EXTRA_CA_CERTS": ANCHORS[0]}
"""For programs that bring their own list of authorities."""


def join_network(certificate: str) -> None:
    resolver = Path("/etc/resolv.conf")
    resolver.unlink(missing_ok=True)  # It is often a link into a directory that is not there.
    _write(resolver, f"nameserver {HOST_ADDRESS}\n")
    # An image leaves these to its container runtime.
    hosts = Path("/etc/hosts")
    if b"localhost" not in (listed := hosts.read_bytes() if hosts.is_file() else b""):
        hosts.unlink(missing_ok=True)
        hosts.write_bytes(b"127.0.0.1 localhost\n::1 localhost\n" + listed)
    with suppress(FileExistsError):
        Path("/tmp").mkdir()
        Path("/tmp").chmod(0o1777)
    for anchor in map(Path, ANCHORS):
        if anchor == Path(ANCHORS[0]) or anchor.parent.exists():
            _write(anchor, certificate)
    bundles = [path for path in map(Path, (BUNDLE, *OTHER_BUNDLES)) if path.is_file()]
    if not Path(BUNDLE).is_file():
        Path(BUNDLE).unlink(missing_ok=True)
        _write(Path(BUNDLE), bundles[0].read_text(errors="replace") if bundles else "")
    for bundle in {path.resolve() for path in (Path(BUNDLE), *bundles)}:
        with suppress(OSError), bundle.open("a") as file:
            file.write(f"\n{certificate}")
    java.trust(certificate.encode(), Path(BUNDLE))


def original_files() -> dict[Path, bytes | None]:
    """Returns each file's content without the agent's changes, or None if the agent created it."""
    before: dict[Path, bytes | None] = dict.fromkeys(map(Path, (*ANCHORS, "/etc/hostname")))
    with suppress(OSError):
        lines = Path("/etc/hosts").read_bytes().splitlines(keepends=True)
        before[Path("/etc/hosts")] = b"".join(line for line in lines if HOSTS_MARK not in line)
    with suppress(OSError):
        certificate = Path(ANCHORS[0]).read_bytes()
        before |= java.original_files(certificate)
        for bundle in {path.resolve() for path in map(Path, (BUNDLE, *OTHER_BUNDLES)) if path.is_file()}:
            before[bundle] = bundle.read_bytes().replace(b"\n" + certificate, b"\n").rstrip(b"\n") + b"\n"
    return before | profile.original_file()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
