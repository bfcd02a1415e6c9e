import secrets
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509

from space import Client, ServiceUnavailable
from space.certificates import Authority, key_pem, new_authority, new_key
from tests.harness import sites
from tests.harness.waiting import eventually


def test_the_api_serves_tls_and_takes_up_a_renewed_certificate(own_server, tmp_path, monkeypatch):
    authority = Authority(b"".join(new_authority("Test")))
    roots, certificate_file, key_file = (tmp_path / name for name in ("roots.pem", "api.crt", "api.key"))
    roots.write_bytes(authority.certificate)

    def issue():
        key, name = new_key(), x509.IPAddress(ip_address("127.0.0.1"))
        certificate = authority.issue(key.public_key(), name, datetime.now(UTC), timedelta(days=1))
        # As certbot does it: new files, and the links led to them.
        for link, content in (
            (certificate_file, b"\xef\xbb\xbf" + certificate.replace(b"\n", b"\r\n")),
            (key_file, key_pem(key).strip()),
        ):
            (issued := tmp_path / secrets.token_hex(4)).touch(0o600)
            issued.write_bytes(content)
            link.unlink(missing_ok=True)
            link.symlink_to(issued)
        return certificate.decode()

    issue()
    key_file.write_bytes(key_pem(new_key()))
    own_server.configure(tls_certificate_file=certificate_file, tls_key_file=key_file)
    assert "the key is not the certificate's" in own_server.cli("up", "--detach", check=False).stderr

    first = issue()
    own_server.up()
    address = ("127.0.0.1", httpx.URL(own_server.url).port)
    with pytest.raises(ServiceUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        own_server.client.list()
    monkeypatch.setenv("SSL_CERT_FILE", str(roots))
    with Client(own_server.url, own_server.api_key) as client:
        sandbox = client.create()
        assert sandbox.run("cat", input="by WebSocket").stdout == "by WebSocket"
        sites.serve(sandbox)
        port = sandbox.ports.open(sites.HTTP_PORT)
        headers = {"Host": port.url.removeprefix("https://"), "X-Space-Token": port.token}
        assert httpx.get(own_server.url, headers=headers, verify=ssl.create_default_context()).is_success

    key_file.write_text("half written")
    eventually(lambda: "keeping the certificate in use" in own_server.logs(), "a warning")
    assert ssl.get_server_certificate(address) == first
    second = issue()
    eventually(lambda: ssl.get_server_certificate(address) == second, "the new certificate")
    assert "PRIVATE KEY" not in own_server.logs()
