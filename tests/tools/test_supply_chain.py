import base64
import http.server
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from importlib.metadata import Distribution

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from space.builds import stock
from space.certificates import key_pem, new_key
from space.linux.netns import NetworkNamespace
from space.model.credentials import Credential
from space.model.limits import MAX_ARGUMENT_BYTES
from tools import ROOT, conda, licences, locks
from tools.stock import STOCK


@pytest.fixture
def offline():
    """In a namespace that has only loopback."""
    namespace = NetworkNamespace.create()
    with namespace.entered():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
    namespace.close()


@pytest.mark.parametrize(
    ("metadata", "is_allowed"),
    [
        ("License-Expression: MIT", True),
        ("License-Expression: GPL-3.0-only OR (MIT AND ISC)", True),
        ("License: mit", True),
        ("License: See the file\nClassifier: License :: OSI Approved :: MIT License", True),
        ("License-Expression: GPL-3.0-only", False),
        ("License-Expression: MIT AND GPL-3.0-only", False),
        ("License-Expression: MIT WITH Some-exception", False),
        ("License-Expression: MIT OR (", False),
        ("License: AGPL-3.0-only\nClassifier: License :: OSI Approved :: MIT License", False),
        ("Classifier: License :: OSI Approved :: MIT License\nClassifier: License :: Other", False),
        ("Summary: It says nothing.", False),
    ],
)
def test_which_licences_pass(tmp_path, metadata, is_allowed):
    (tmp_path / "METADATA").write_text(f"Name: demo\nVersion: 1\n{metadata}\n")
    refused = licences.refusals([Distribution.at(tmp_path)], {"MIT", "ISC"})
    assert [line.partition(":")[0] for line in refused] == ([] if is_allowed else ["demo 1"])


def test_the_hooks_stop_secrets_and_lint_with_no_network(offline, tmp_path):
    for name in (".pre-commit-config.yaml", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    noise = base64.b64encode(random.Random(1).randbytes(45)).decode()
    bad = {
        "space.txt": f"export SPACE_API_KEY={Credential.API_KEY.new()}\n",
        "key.txt": key_pem(new_key()).decode(),
        "url.txt": "postgresql://space:" + "k8Jw2xQp@db.example.com/space\n",
        "noise.txt": f'value = "{noise}"\n',
        "unused.py": "import os\n",
        "ugly.py": "x=1\n",
    }
    good = {"fine.py": f'SHA256 = "{"9f86d081" * 8}"\nURL = "https://user:PASSWORD@example.com"\n'}

    def check(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        argv = [sys.executable, "-m", "pre_commit", "run", "--files", *files]
        env = os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "home")}
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert (passed := check(good)).returncode == 0, passed.stdout
    assert (failed := check(bad)).returncode == 1
    assert [name for name in bad if name not in failed.stdout] == []


class Osv(http.server.BaseHTTPRequestHandler):
    """Knows of one flaw, and breaks down at one name."""

    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked[query["package"]["name"]] = query["version"]
        ranges = [{"type": "ECOSYSTEM", "events": [{"introduced": "0"}, {"fixed": "2.0"}]}]
        flaw = {"id": "TEST-1", "affected": [{"package": query["package"], "ranges": ranges}]}
        self.send_response(500 if query["package"]["name"] == "unlucky" else 200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"vulns": [flaw]} if query["package"]["name"] == "flawed" else {}).encode()
        )


def test_the_audit_passes_only_what_is_known_to_be_clean(offline, tmp_path):
    for name in ("flawed", "unlucky"):
        (tmp_path / f"{name}.txt").write_text(f"{name}==1.0 --hash=sha256:{'0' * 64}\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Osv) as osv:
        osv.asked = {}
        threading.Thread(target=osv.serve_forever).start()

        def audit(*files):
            argv = [ROOT / "bin/audit", f"--osv-url=http://127.0.0.1:{osv.server_port}"]
            argv += [f"--cache-dir={tmp_path}/cache", *(f"--lock={file}" for file in files)]
            return subprocess.run(argv, env=os.environ | {"no_proxy": "*"}, capture_output=True, text=True)

        try:
            clean, asked = audit(locks.RUNTIME), dict(osv.asked)
            found = audit(tmp_path / "flawed.txt", tmp_path / "unlucky.txt")
        finally:
            osv.shutdown()
    assert clean.returncode == 0, clean.stderr
    assert asked == locks.versions(locks.RUNTIME)
    assert found.returncode == 1
    assert re.search(r"flawed +1\.0 +TEST-1 +2\.0", found.stdout)
    assert found.stderr.endswith(f"audited: {tmp_path}/flawed.txt, {tmp_path}/unlucky.txt\n")


def bill(server, subject):
    """Its components by reference, and what each depends on."""
    text = server.cli(subject, program=[ROOT / "bin/sbom"]).stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    components = {each["bom-ref"]: each for each in [bom["metadata"]["component"], *bom["components"]]}
    return {
        components[each["ref"]]["name"]: [components[ref] for ref in each["dependsOn"]]
        for each in bom["dependencies"]
        if "dependsOn" in each
    }


def test_the_packages_bill_has_all_that_is_locked(server):
    needs = bill(server, "package")
    needed = {each["name"]: each for components in needs.values() for each in components}
    assert {name: each["version"] for name, each in needed.items()} == locks.versions(locks.RUNTIME)
    assert needed["starlette"] in needs["fastapi"]
    assert needed["starlette"]["licenses"] == [{"expression": "BSD-3-Clause"}]


def test_the_guests_bill_is_what_a_guest_has(server):
    needs = bill(server, "guest")
    system, base = ({each["name"]: each["version"] for each in needs[n]} for n in ("system", "template-base"))
    with server.client.create() as sandbox:
        installed = sandbox.run(["dpkg-query", "-Wf", "${Package} ${Version}\n"]).check().stdout
        busybox = sandbox.run("/.space/bin/busybox 2>&1").stdout
    assert base == dict(line.split() for line in installed.splitlines())
    assert f"(Debian {system['busybox']}" in busybox
    assert any(re.fullmatch("linux(-signed-.*)?", name) for name in system)


def test_every_python_package_has_a_sum():
    assert {locks.RUNTIME, locks.DEVELOPMENT, STOCK / "python.txt"} <= set(locks.every())
    for lock in locks.every():
        for line in lock.read_text().replace("\\\n", "").splitlines():
            assert re.fullmatch(r"[\w.-]+==\S+( ;[^-]+)?( +--hash=sha256:[0-9a-f]{64})+", line), lock


@pytest.mark.parametrize("name", sorted(stock.DESCRIPTIONS))
def test_a_stock_template_installs_only_pinned_python_packages(name):
    text = stock.request_for(name).source.text
    assert len(text.encode()) < MAX_ARGUMENT_BYTES
    installs = re.findall(r"(?m)^[^#\n]*pip install.*", text)
    assert all("--require-hashes" in line for line in installs)
    wanted = STOCK / f"{name}.in"
    assert bool(installs) == wanted.exists()
    if installs:
        names = set(re.findall(r"(?m)^[\w-]+", wanted.read_text()))
        assert names <= locks.versions(wanted.with_suffix(".txt")).keys(), "run `bin/lock`"


def test_every_image_has_a_digest():
    text = "".join(
        (ROOT / "deploy" / name).read_text() for name in ("Containerfile", "helm/space/values.yaml")
    )
    images = re.findall(r"(?m)^(?:ARG BASE=| +image: )(\S+)", text)
    assert len(images) == 3
    assert all(re.search("@sha256:[0-9a-f]{64}$", image) for image in images)


def test_the_conda_lock_is_for_what_is_wanted():
    locked = json.loads(conda.LOCK.read_text())["programs"]
    assert {name: entry["wanted"] for name, entry in locked.items()} == conda.WANTED, "run `bin/lock`"


def test_a_conda_package_with_another_sum_is_refused(tmp_path):
    try:
        pins = conda.pins_of("mdbook")
        conda.install(pins, tmp_path / "right")
    except conda.Unavailable as error:
        pytest.skip(str(error))
    with pytest.raises((subprocess.CalledProcessError, ValueError)):
        conda.install(pins | {max(pins): "0" * 64}, tmp_path / "wrong")
    assert [path.parts[-3] for path in tmp_path.glob("*/bin/mdbook")] == ["right"]
