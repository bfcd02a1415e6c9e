"""Runs the manual's examples as written, with local servers in place of example.com and Docker Hub."""

import doctest
import re
import subprocess

import pytest

from tests.harness.images import python_layers
from tests.harness.lab import RESOLVER, SHARED
from tests.harness.server import hub_at, installed
from tools import ROOT

SITE = "allowed.test"
HUB = f"{SHARED}:80"  # Pulls do not use the lab's resolver.


@pytest.fixture(scope="module")
def reader(shared_lab, data_dirs):
    """An installation that is down. Whatever needs a package mirror is done here, outside the lab."""
    settings = {"runtimes": "gvisor", "egress_resolvers": RESOLVER, "egress_ca_file": shared_lab.authority}
    with installed(data_dirs(), registry_aliases=hub_at(HUB), trusted_registries=HUB, **settings) as server:
        server.cli("setup", program=[ROOT / "bin/space"])
        layers = python_layers(server)
        for tag in ("3.12-slim", "3.13-slim"):
            shared_lab.serve_image("library/python", tag, layers)
        yield server


@pytest.fixture
def follow(reader, shared_lab, tmp_path):
    """Runs an example in a directory like a checkout's, and returns what it prints."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/space").symlink_to(ROOT / "bin/space")
    env = reader.env | {"PATH": f"{tmp_path}/bin:{reader.env['PATH']}"}

    def follow(language, text):
        program = {"sh": ["bash", "-e", "-o", "pipefail"], "python": [ROOT / ".venv/bin/python"]}[language]
        with shared_lab.host.entered():
            done = subprocess.run(
                [*program, "-c", text.replace("example.com", SITE)],
                cwd=tmp_path,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
        assert done.returncode == 0, text + done.stderr
        return done.stdout.replace(SITE, "example.com")

    shared_lab.reset()
    return follow


def blocks(page):
    """The language and text of each code block that is not marked `<!-- not run -->`."""
    found = re.findall(r"(?ms)^(<!-- not run -->\n\n)?```(\w*)\n(.*?)^```$", (ROOT / page).read_text())
    return [(language, text) for is_skipped, language, text in found if not is_skipped]


def follow_page(follow, page):
    """A `text` block is the expected output of the example before it."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    printed, compared = None, 0
    for language, text in blocks(page):
        if language == "text":
            assert doctest.OutputChecker().check_output(text, printed, flags), (text, printed)
            compared += 1
        elif language in ("sh", "python"):
            printed = follow(language, text)
    assert compared


@pytest.mark.exhaustive
def test_getting_started(follow, reader):
    follow_page(follow, "docs/getting-started.md")
    assert not reader.installation.is_up()


def test_the_readme(follow, tmp_path):
    for name, content in {
        "bin/test": "#!/bin/sh\n",  # The real one would run this test again.
        "app/Dockerfile": "FROM base\nENV BUILT=yes\n",
        "project/notes": "copied\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "bin/test").chmod(0o755)

    first, python, images, workspace = (follow(*block) for block in blocks("README.md"))
    assert first == "42\n"
    assert python.split() == ["hello"]
    assert re.fullmatch(r"42\nsha256:\w+\nDockerfile\n", images)
    assert re.search(r"(?m)^example\.com$", workspace)
    assert re.search(r"(?m)^http://\S+localhost:\d+/", workspace)
    assert follow("sh", "space exec work -- sh -c 'echo $BUILT; cat /srv/project/notes'") == "yes\ncopied\n"


def test_the_credentials_guide(follow, shared_lab):
    follow("sh", "space up --detach")
    follow_page(follow, "docs/credentials.md")
    sent = [request["headers"].get("authorization") for request in shared_lab.seen("http")]
    assert sent == ["Bearer not-a-real-token", "Bearer another-fake-token", None]
    assert shared_lab.seen("http")[-1]["query"] == "key=not-a-real-key&q=1"


@pytest.mark.exhaustive
@pytest.mark.parametrize("guide", ["agents", "commands", "evaluations", "rollouts", "shells"])
def test_the_other_guides(follow, guide):
    follow("sh", "space up --detach")
    follow_page(follow, f"docs/{guide}.md")
