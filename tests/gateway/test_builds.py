"""What a build fetches, with the lab as its internet."""

import gzip
import hashlib
import subprocess

import pytest

from space import OperationFailed, policy
from tests.harness.oci import layer

HISTORY = """
git() { command git -c user.name=t -c user.email=t@example.com "$@"; }
git init -q --initial-branch=main
mkdir dev; echo old >dev/page; git add .; git commit -qm first; git tag -am tagged v1
echo new >dev/page; git commit -qam second; git rev-parse v1^{} HEAD
"""


@pytest.fixture
def build(server, tmp_path):
    def build(steps, *allow):
        (tmp_path / "Dockerfile").write_text(f"FROM scratch\n{steps}")
        build.log = []
        server.client.templates.build(
            "added", tmp_path, network_policy=policy(allow), on_log=build.log.append
        )

    yield build
    server.client.templates.prune()


def read(server, *paths):
    with server.client.create("added") as sandbox:
        return [sandbox.files.read_text(path) for path in paths]


def test_add_downloads_under_the_builds_policy(lab, server, build):
    (lab.directory / "files").mkdir(exist_ok=True)
    (lab.directory / "files/packed.tgz").write_bytes(packed := gzip.compress(layer(("inner", "unpacked"))))
    pinned = f"ADD --unpack --checksum=sha256:{hashlib.sha256(packed).hexdigest()}"
    steps = f"{pinned} https://allowed.test/packed.tgz /d\nADD https://me:hunter2@allowed.test/dev /d/\n"
    with pytest.raises(OperationFailed, match=r"^line 2: ADD's download exited with code 6$"):
        build(steps)
    assert "Egress to allowed.test was refused; to allow it, add --allow allowed.test" in build.log
    assert lab.hosts_requested() == set()

    build(steps, "allowed.test")
    assert "hunter2" not in str(build.log)
    assert read(server, "/d/inner", "/d/dev") == ["unpacked", "allowed.test\n"]
    with pytest.raises(OperationFailed, match=r"^line 2: "):
        build(f"{pinned} https://allowed.test/other /", "allowed.test")
    assert any(line.startswith("  Its checksum is sha256:") for line in build.log)


@pytest.mark.exhaustive
def test_add_checks_a_repository_out(lab, server, build):
    (repository := lab.directory / "git/added.git").mkdir(parents=True)
    tagged, last = subprocess.check_output(["sh", "-ec", HISTORY], cwd=repository, text=True).split()
    url = "https://me:hunter2@allowed.test/git/added.git"
    build(
        f"ADD --checksum={tagged[:8]} {url}#v1:dev /old\nADD --keep-git-dir {url}#{last} /new", "allowed.test"
    )
    old, new, head, config = read(server, "/old/page", "/new/dev/page", "/new/.git/HEAD", "/new/.git/config")
    assert (old, new, head) == ("old\n", "new\n", f"{last}\n")
    assert "https://allowed.test/git/added.git" in config
    with pytest.raises(OperationFailed):
        build(f"ADD --checksum={tagged} {url} /", "allowed.test")
    assert f"  The commit is {last}" in build.log


def test_a_step_with_no_network_reaches_nothing_and_the_next_does(lab, build):
    steps = "FROM base\nRUN --network=none ! curl -sS https://allowed.test/closed\n"
    steps += "RUN curl -sS https://allowed.test/open && exit 9"  # Failing spares the export.
    with pytest.raises(OperationFailed, match="line 4: RUN exited with code 9"):
        build(steps, "allowed.test")
    assert [request["path"] for request in lab.seen("http")] == ["/open"]
