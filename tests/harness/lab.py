"""A small internet in namespaces of its own, with no route out: a resolver, an authority and origins."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from space.certificates import new_authority
from space.linux.netns import NetworkNamespace
from tests.harness import oci
from tests.harness.waiting import eventually

# They look public, since the gateway refuses every range that is set aside for tests. They lead only here.
HOST = "11.22.0.1"
SHARED, OTHER, GRPC, RESOLVER = "11.22.0.10", "11.22.0.20", "11.22.0.30", "11.22.0.53"
SSH = "11.22.0.40"
OPENED_HOST, OPENED, PRIVATE = "10.9.0.1", "10.9.0.10", "10.8.0.10"

ZONE = {
    "allowed.test": SHARED,
    "forbidden.test": SHARED,
    "api.allowed.test": SHARED,
    "xn--bcher-kva.test": SHARED,
    "impostor.test": SHARED,
    "other.test": OTHER,
    "grpc.test": GRPC,
    "ssh.test": SSH,
    "mirror.test": OPENED,
    "private.test": PRIVATE,
    "host.test": HOST,
    "moving.test": SHARED,
}


def ip(namespace, *commands):
    with namespace.entered():
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Lab:
    """Space runs in `host`. All else is in `internet`."""

    def __init__(self, directory):
        self.directory = directory
        self.authority = directory / "authority.pem"
        self.host, self.internet = NetworkNamespace.create(), NetworkNamespace.create()
        ip(self.host, "link set lo up", f"link add wire type veth peer name wire netns {self.internet.path}")
        self._add(self.host, HOST, OPENED_HOST, "10.8.0.1")
        self._add(self.internet, SHARED, OTHER, GRPC, SSH, RESOLVER, OPENED, PRIVATE)
        self._issue(set(ZONE) - {"impostor.test"})
        self.reset()

    def reset(self):
        self.set_zone()
        (self.directory / "seen").write_text("")

    def serve_image(self, repository, tag, layers):
        """Makes each origin a registry that has this image."""
        manifest, blobs = oci.image(layers, {})
        served = {f"manifests/{tag}": manifest} | {f"blobs/{oci.digest(blob)}": blob for blob in blobs}
        for path, content in served.items():
            (file := self.directory / "files/v2" / repository / path).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_bytes(content)

    def set_zone(self, **changes):
        (self.directory / "zone.new").write_text(json.dumps(ZONE | changes))
        (self.directory / "zone.new").rename(self.directory / "zone")

    def seen(self, kind):
        """What the origins and the resolver have received since `reset`: `http`, `dns`, `tcp` or `udp`."""
        entries = map(json.loads, (self.directory / "seen").read_text().splitlines())
        return [entry for entry in entries if entry["kind"] == kind]

    def hosts_requested(self):
        return {request["headers"]["host"] for request in self.seen("http")}

    def _add(self, namespace, *addresses):
        ip(namespace, *(f"address add {address}/24 dev wire" for address in addresses), "link set wire up")

    def _issue(self, names):
        key_pem, root_pem = new_authority("Lab")
        self.authority.write_bytes(root_pem)
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        issuer = x509.load_pem_x509_certificate(root_pem).subject
        certificate = (
            x509.CertificateBuilder(
                issuer, x509.Name([]), key.public_key(), 1, now - timedelta(1), now + timedelta(1)
            )
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name) for name in names]), critical=True)
            .sign(serialization.load_pem_private_key(key_pem, None), hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        (self.directory / "origin.crt").write_bytes(certificate.public_bytes(pem))
        (self.directory / "origin.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )


@contextmanager
def running_lab(directory, sites=None):
    """`sites` is a command to serve port 443 in place of the usual origins."""
    lab = Lab(directory)

    def is_listening():
        with lab.host.entered(), socket.socket() as probe:
            return probe.connect_ex((OTHER, 443)) == 0

    with ExitStack() as stack:
        stack.callback(lab.host.close)
        stack.callback(lab.internet.close)
        with lab.internet.entered():
            env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
            origins = [sys.executable, "-m", "tests.harness.origins"]
            for argv in [[*origins, "resolver"], sites] if sites else [origins]:
                served = stack.enter_context(subprocess.Popen(argv, cwd=directory, env=env))
                stack.callback(served.terminate)
        eventually(lambda: served.poll() is not None or is_listening(), "the origins")
        assert served.returncode is None
        yield lab
