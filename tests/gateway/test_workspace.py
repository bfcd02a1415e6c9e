"""Builds and the workspace example, with the lab as their internet."""

import sys
from pathlib import Path

import idna
import pytest

from tests.harness.lab import RESOLVER
from tests.harness.server import installed
from tests.harness.wheels import write_wheel

EXAMPLES = Path(__file__).parents[2] / "examples"
SECRET = "s3cret/Token+0123456789"


@pytest.fixture(scope="module")
def index(shared_lab):
    """Its path, on any of the lab's sites. It has idna, as the tests' own environment does."""
    (directory := shared_lab.directory / "files/index/idna").mkdir(parents=True)
    sources = {f"idna/{path.name}": path.read_text() for path in Path(idna.__file__).parent.glob("*.py")}
    wheel = write_wheel(directory, "idna", "3", sources)
    (directory / "index.html").write_text(f'<a href="{wheel}">idna</a>')
    return "/index"


def test_the_workspace_example(lab, server, index, tmp_path):
    arguments = (EXAMPLES / "workspace.py", tmp_path / "out", f"https://allowed.test{index}")
    assert server.cli(program=(sys.executable, *arguments)).stdout.splitlines() == [
        "before: fails",
        "idna.encode(name.strip()): fails",
        "idna.encode(name, uts46=True): passes",
        "page: xn--bcher-kva.example",
    ]
    assert "uts46=True" in (tmp_path / "out/site_names.py").read_text()
    assert any(request["path"].endswith(".whl") for request in lab.seen("http"))
    assert server.client.list() == []


@pytest.mark.exhaustive
def test_run_reaches_the_mirrors_and_what_it_is_allowed_through_the_gateway(lab, data_dirs, index, tmp_path):
    settings = {"runtimes": "gvisor", "egress_resolvers": RESOLVER, "egress_ca_file": lab.authority}
    # Its address is private, and the operator has opened no range.
    mirrors = f'{{"pip": ["https://private.test{index}"]}}'
    steps = "RUN pip install -q idna && ! curl -sS https://mirror.test\nRUN curl -fsS https://other.test\n"
    (tmp_path / "Dockerfile").write_text(f"FROM base\n{steps}")
    with installed(data_dirs(), package_mirrors=mirrors, **settings) as server:
        server.up()
        refused = server.cli("template", "build", "made", tmp_path, check=False)
        assert "add --allow other.test" in refused.stderr
        assert refused.stderr.endswith("space: line 3: RUN exited with code 6\n")
        assert lab.hosts_requested() == {"private.test"}

        server.client.set_secret("token", SECRET, hosts="other.test")
        server.cli("template", "build", "made", tmp_path, "--secret", "token@other.test")
        assert lab.seen("http")[-1]["headers"]["authorization"] == f"Bearer {SECRET}"
        script = "python3 -c 'import idna' && echo $PIP_INDEX_URL && ! curl -s https://private.test"
        assert server.cli("run", "-t", "made", "--", "sh", "-c", script).stdout == "\n"
        server.cli("run", "--profile", "packages", "--", "pip", "install", "idna")
