"""These install real packages, from the host's own mirrors. Nothing else is allowed to them."""

import json
import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from playwright.sync_api import sync_playwright

from space import FailedPrecondition
from space.certificates import Authority, key_pem, new_authority, new_key

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def server(builder):
    return builder


def build_ids(server):
    return {build["id"] for build in server.http.get("/v1/template-builds").json()["data"]}


@pytest.mark.slow
def test_a_stock_build_that_fails_says_why_and_leaves_nothing(shared_server):
    lines = []
    with pytest.raises(FailedPrecondition, match="python-data-science:latest could not be built: line 3"):
        shared_server.client.create("python-data-science", on_build_log=lines.append)
    assert any("was refused" in line for line in lines)
    assert not [info for info in shared_server.client.list() if info.template.startswith("python")]


@pytest.mark.exhaustive
def test_the_documented_requests_work_as_typed(server):
    earlier = build_ids(server)
    first = server.http.post("/v1/sandboxes", json={"template": "python-data-science"}).json()
    assert first["status"] == "creating"
    shown = server.cli(
        "run", "-t", "python-data-science", "--", "python3", "-c", "import pandas, scipy, matplotlib"
    )
    assert "Successfully installed" in shown.stderr
    with server.client.create("python-data-science") as sandbox:
        compiled = sandbox.run("find /usr/local/lib -name '*.pyc'").check().stdout
    assert "/scipy/cluster/__pycache__/" in compiled  # Nothing has imported it.
    assert "/tests/" not in compiled
    assert build_ids(server) - earlier == {first["build_id"]}

    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    script = re.search(r"```sh\n([^`]*python-data-science[^`]*)```", manual)[1]
    env = {"SPACE_API_KEY": server.api_key, "PATH": server.env["PATH"]}
    typed = script.replace("http://localhost:8080", server.url)
    created, ran, suspended = map(
        json.loads, subprocess.check_output(["bash", "-e"], input=typed.encode(), env=env).splitlines()
    )
    assert (created["status"], ran["stdout"], suspended["status"]) == ("ready", "привет\n", "suspended")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("python", "echo 'int main(){}' | g++ -xc++ - && ./a.out && pytest --version && uv --version"),
        ("node", "node -e 'process.exit(6 * 7 - 42)' && npm --version"),
    ],
)
def test_languages(server, template, script):
    with server.client.create(template) as sandbox:
        assert sandbox.run(script).check().stdout


@pytest.mark.exhaustive
def test_playwright_drives_the_browser_through_a_port_and_behind_the_gateway(server):
    with (
        server.client.create("browser") as sandbox,
        sandbox.ports.forward(9222) as forward,
        sync_playwright() as driver,
    ):
        sandbox.files.write("/www/index.html", "<button onclick='this.innerText = 6 * 7'>press</button>")
        next(iter(sandbox.start("python3 -u -m http.server -d /www 8000")))
        page = driver.chromium.connect_over_cdp(forward.url).new_page()
        page.goto("http://localhost:8000")
        page.click("button")
        assert page.inner_text("button") == "42"
        assert page.screenshot().startswith(b"\x89PNG")
        with pytest.raises(Exception, match="ERR_NAME_NOT_RESOLVED"):
            page.goto("https://forbidden.example.com")
        assert "forbidden.example.com" in {event.name for event in sandbox.egress_events(decision="deny")}


_SERVE_TLS = """
import http.server, ssl, sys
site = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(f"/{sys.argv[1]}.pem")
site.socket = context.wrap_socket(site.socket, server_side=True)
print("listening", flush=True)
site.serve_forever()
"""


@pytest.mark.exhaustive
def test_the_browser_trusts_the_gateways_authority_and_no_other(server):
    """The guest itself serves what the gateway would show it, so that nothing has to be reached."""
    authorities = {
        4431: server.installation.authority_file.read_bytes(),
        4432: b"".join(new_authority("Other")),
    }
    with (
        server.client.create("browser") as sandbox,
        sandbox.ports.forward(9222) as forward,
        sync_playwright() as driver,
    ):
        for port, authority in authorities.items():
            key, name = new_key(), x509.DNSName("localhost")
            certificate = Authority(authority).issue(key.public_key(), name, datetime.now(UTC), timedelta(1))
            sandbox.files.write(f"/{port}.pem", certificate + key_pem(key))
            next(iter(sandbox.start(["python3", "-c", _SERVE_TLS, str(port)])))
        page = driver.chromium.connect_over_cdp(forward.url).new_page()
        assert page.goto("https://localhost:4431").ok
        with pytest.raises(Exception, match="ERR_CERT_AUTHORITY_INVALID"):
            page.goto("https://localhost:4432")
