"""Space works when it is installed, with no checkout in sight: whole, or the client alone."""

import configparser
import email
import zipfile

import httpx
import pytest

from space import __version__
from tests.harness.distributions import (
    MAX_CLIENT_DISTRIBUTIONS,
    ROOT,
    UV,
    Environment,
    committed_copy,
    run,
    wheel_of,
)

PROGRAM = ROOT / "tests/distributions/client_program.py"
NEEDS_THE_SERVER = "only Space's client is installed"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return committed_copy(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def full(repository, tmp_path_factory):
    """Installing from git builds this same wheel, so its tests cover both ways."""
    return wheel_of(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def client(repository, tmp_path_factory):
    return wheel_of(f"git+{repository.as_uri()}#subdirectory=sdk/python", tmp_path_factory.mktemp("client"))


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


def files_of(wheel):
    """By their paths, in which the metadata's directory has no version."""
    with zipfile.ZipFile(wheel) as opened:
        return {name.rpartition(".dist-info/")[2]: opened.read(name) for name in opened.namelist()}


def modules_of(wheel):
    return {name.removeprefix("space/") for name in files_of(wheel) if name.endswith(".py")}


@pytest.mark.slow
def test_an_installed_space_runs_a_command(full, environment, own_server):
    environment.install(full)
    done = own_server.cli("run", "--", "python3", "-c", "print(6*7)", program=[environment.space])
    assert done.stdout == "42\n"
    assert "admin" in own_server.cli("whoami", program=[f"{environment.space}-admin-cli"]).stdout
    for name in ("", "main.js", "css/theme.css", "xterm/xterm.js"):
        url = f"{own_server.installation.url_file.read_text()}/console/{name}"
        assert httpx.get(url, trust_env=False, timeout=None).status_code == 200
    own_server.down()


@pytest.mark.slow
def test_the_client_alone_is_small_and_works(client, environment, server, tmp_path):
    environment.install(client)
    assert len(environment.versions()) <= MAX_CLIENT_DISTRIBUTIONS
    remote = {"SPACE_API_URL": server.url, "SPACE_API_KEY": server.api_key, "XDG_STATE_HOME": f"{tmp_path}/s"}
    assert server.cli(PROGRAM, program=[environment.python], **remote).stdout == "done\n"
    assert server.cli("run", "echo", "42", program=[environment.space], **remote).stdout == "42\n"
    for line, advice in (
        ("ls", 'pip install "./sdk/python[cli]"'),
        ("mcp", 'pip install "./sdk/python[mcp]"'),
        ("up", NEEDS_THE_SERVER),
        (f"--data-dir {tmp_path}/none run true", NEEDS_THE_SERVER),
    ):
        done = server.cli(*line.split(), program=[environment.space], check=False)
        assert (done.returncode, advice in done.stderr) == (125, True), done.stderr


@pytest.mark.slow
def test_the_client_has_the_same_source_extras_and_entry_points(full, client):
    whole, part = files_of(full), files_of(client)
    sources = {name: content for name, content in part.items() if name.startswith("space/")}
    assert sources.items() < whole.items()
    assert {name for name in whole if name.startswith("space/integrations/")} <= sources.keys()
    assert "space/py.typed" in sources
    assert part["extra_metadata/LICENSE"] == (ROOT / "LICENSE").read_bytes()

    def declared(files):
        metadata = email.message_from_bytes(files["METADATA"])
        (points := configparser.ConfigParser()).read_string(files["entry_points.txt"].decode())
        of_frameworks = [
            text
            for text in metadata.get_all("Requires-Dist")
            if "extra ==" in text and not text.endswith(("'cli'", "'mcp'"))
        ]
        return (
            set(metadata.get_all("Provides-Extra")) - {"cli", "mcp"},
            of_frameworks,
            {name: dict(points[name]) for name in points},
        )

    assert declared(part) == declared(whole)


@pytest.mark.slow
def test_one_distribution_replaces_the_other_whole(full, client, environment):
    for wheel, suffix in ((client, "+client"), (full, ""), (client, "+client")):
        environment.install("--no-deps", wheel)
        assert environment.versions() == {"space-sandbox": __version__ + suffix}
        assert environment.modules() == modules_of(wheel)


@pytest.mark.exhaustive
def test_a_path_and_an_sdist_give_the_same_wheel_as_git(repository, client, tmp_path):
    run(*UV, "build", "--sdist", "--out-dir", tmp_path, repository / "sdk/python")
    [sdist] = tmp_path.glob("*.tar.gz")
    assert files_of(wheel_of(sdist, tmp_path / "of-sdist")) == files_of(client)
    assert files_of(wheel_of(repository / "sdk/python", tmp_path / "of-path")) == files_of(client)


@pytest.mark.exhaustive
@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize("system", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-apple-darwin"])
def test_the_client_is_small_and_needs_no_compiler_elsewhere(client, tmp_path, system, python):
    (wanted := tmp_path / "wanted.in").write_text(str(client))
    options = ["--python-platform", system, "--python-version", python, "--only-binary", ":all:"]
    resolved = run(*UV, "pip", "compile", "--no-header", "--no-annotate", *options, wanted).splitlines()
    assert 1 < len(resolved) <= MAX_CLIENT_DISTRIBUTIONS


@pytest.mark.exhaustive
def test_the_extras_give_the_command_line_and_the_mcp_server(repository, environment, server):
    environment.install(f"{repository}/sdk/python[cli]")
    with server.client.create() as sandbox:
        assert sandbox.id in server.cli("ls", program=[environment.space]).stdout
    assert "restore-disks" in server.cli("--help", program=[environment.space]).stdout
    for line in ("up", "down", "doctor", "bench", "serve api", "secret rotate-key"):
        assert NEEDS_THE_SERVER in server.cli(*line.split(), program=[environment.space], check=False).stderr
    assert "[mcp]" in server.cli("mcp", program=[environment.space], check=False).stderr
    environment.install(f"{repository}/sdk/python[mcp]")
    server.cli("mcp", program=[environment.space])
